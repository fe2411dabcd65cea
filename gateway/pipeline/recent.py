"""A relay's latest records, whose prompts the status page may ask for."""

from collections import deque
from random import random

from msgspec.structs import replace

from prefixgate.config.tokens import TokenLogSettings
from prefixgate.gateway.tokenlog.outcomes import Ending, ending_of
from prefixgate.gateway.tokenlog.record import NULL, Record, without_input

_MAX_RECORDS = 500  # Of each ending, so that failures outlast the successes around them.
_MAX_ID_BYTES = 16 << 20  # The rest of a record is small.


class _Shelf:
    def __init__(self, max_bytes: int) -> None:
        self.records: deque[Record] = deque()
        self._bytes, self._max_bytes = 0, max_bytes

    def add(self, record: Record, with_prompt: bool) -> None:
        if with_prompt and len(record.prompt_token_ids) <= self._max_bytes // 2:
            kept = replace(record, output_token_ids=NULL, media_digests=[])
        else:
            kept = _without_prompt(record)
        self.records.append(kept)
        self._bytes += len(kept.prompt_token_ids)
        while len(self.records) > _MAX_RECORDS or self._bytes > self._max_bytes:
            self._bytes -= len(self.records.popleft().prompt_token_ids)

    def drop_prompts(self) -> None:
        self.records = deque(map(_without_prompt, self.records))
        self._bytes = sum(len(record.prompt_token_ids) for record in self.records)


class Recent:
    """Keeps prompts only for the share of requests that the token log would keep them for."""

    def __init__(self, settings: TokenLogSettings) -> None:
        self._shelves = {
            ending: _Shelf(_MAX_ID_BYTES if ending is Ending.SERVED else _MAX_ID_BYTES // 4)
            for ending in Ending
        }
        self._share = _share_kept(settings)

    def configure(self, settings: TokenLogSettings) -> None:
        """An operator who asks for fewer prompts to be kept means those already here too."""
        before, self._share = self._share, _share_kept(settings)
        if self._share < before:
            for shelf in self._shelves.values():
                shelf.drop_prompts()

    def add(self, record: Record) -> None:
        self._shelves[ending_of(record)].add(record, random() < self._share)

    def find(self, id_: str) -> Record | None:
        records = (record for shelf in self._shelves.values() for record in shelf.records)
        return next((record for record in records if record.id == id_), None)


def _share_kept(settings: TokenLogSettings) -> float:
    return settings.sample if settings.enabled else 0


def _without_prompt(record: Record) -> Record:
    """A warning's details may quote the request."""
    return replace(
        record,
        prompt_token_ids=NULL,
        output_token_ids=NULL,
        media_digests=[],
        details={},
        error=without_input(record.error),
    )
