"""Words for the messages that people read."""


def some(count: float, noun: str) -> str:
    """Return "1 replica", "2 replicas" or "0.5 GPUs"."""
    number = f"{count:,}" if isinstance(count, int) else f"{count:,g}"
    return f"{number} {noun}{'' if count == 1 else 's'}"
