"""How closely the gateway foresaw the engines' cache hits, by its token log."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import msgspec

_SHARE = 0.05


class _Record(msgspec.Struct):
    prompt_tokens: int | None = None
    expected_cached_tokens: int | None = None
    cached_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class Accuracy:
    requests: int
    within_block: int
    within_share: int  # 5% of the prompt.


def read_accuracy(log: Path, records: int, block_size: int) -> Accuracy | None:
    """Over the first `records`. None if there is no log, or no served request in it."""
    if not log.exists():
        return None
    with log.open("rb") as file:
        read = [msgspec.json.decode(line, type=_Record) for line in islice(file, records)]
    errors = [
        (abs((each.expected_cached_tokens or 0) - each.cached_tokens), each.prompt_tokens)
        for each in read
        if each.cached_tokens is not None and each.prompt_tokens
    ]
    within_block = sum(error <= block_size for error, _ in errors)
    within_share = sum(error <= _SHARE * prompt for error, prompt in errors)
    return Accuracy(len(errors), within_block, within_share) if errors else None
