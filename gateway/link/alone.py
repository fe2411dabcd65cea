"""Places requests while there is no core: no learning, no queue, and alike on every relay."""

from collections.abc import Mapping

from xxhash import xxh3_64_intdigest

from prefixgate.routing.messages import Job

_EARLY_KEYS = 32  # Likely past a system prompt, and within a conversation's first turn.
_SPARE = 2  # A replica with more than this many times the mean load, and this many, is passed over.


def place(job: Job, loads: Mapping[str, int]) -> str | None:
    """`loads` are this relay's open requests on each replica that can be tried."""
    able = [name for name in loads if job.only is None or name in job.only]
    able = [name for name in able if name not in job.avoid] or able
    if not able:
        return None
    keys = memoryview(job.prefix.keys).cast("Q")
    if not keys:
        return min(able, key=loads.__getitem__)
    key = keys[min(len(keys), _EARLY_KEYS) - 1]
    most = _SPARE * (1 + sum(loads[name] for name in able) / len(able))
    roomy = (name for name in able if loads[name] <= most)
    return max(roomy, key=lambda name: xxh3_64_intdigest(name.encode(), key))
