"""A relay's latest records, whose prompts the status page may ask for."""

from collections import deque
from random import random

from msgspec.structs import replace

from prefixgate.config.tokens import TokenLogSettings
from prefixgate.gateway.tokenlog.record import NULL, Record

_MAX_RECORDS = 500
_MAX_ID_BYTES = 16 << 20  # The rest of a record is small.


class Recent:
    """Keeps prompts only for the share of requests that the token log would keep them for."""

    def __init__(self, settings: TokenLogSettings) -> None:
        self._records: deque[Record] = deque()
        self._bytes = 0
        self._share = _share_kept(settings)

    def configure(self, settings: TokenLogSettings) -> None:
        """An operator who asks for fewer prompts to be kept means those already here too."""
        before, self._share = self._share, _share_kept(settings)
        if self._share < before:
            self._records = deque(map(_without_prompt, self._records))
            self._bytes = sum(len(record.prompt_token_ids) for record in self._records)

    def add(self, record: Record) -> None:
        if random() < self._share and len(record.prompt_token_ids) <= _MAX_ID_BYTES // 2:
            kept = replace(record, output_token_ids=NULL, media_digests=[])
        else:
            kept = _without_prompt(record)
        records = self._records
        records.append(kept)
        self._bytes += len(kept.prompt_token_ids)
        while len(records) > _MAX_RECORDS or self._bytes > _MAX_ID_BYTES:
            self._bytes -= len(records.popleft().prompt_token_ids)

    def find(self, id_: str) -> Record | None:
        return next((record for record in self._records if record.id == id_), None)


def _share_kept(settings: TokenLogSettings) -> float:
    return settings.sample if settings.enabled else 0


def _without_prompt(record: Record) -> Record:
    """A warning's details may quote the request."""
    return replace(
        record, prompt_token_ids=NULL, output_token_ids=NULL, media_digests=[], details={}
    )
