"""Words for the messages that people read."""


def some(count: int, noun: str) -> str:
    """Return "1 replica" or "2 replicas"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
