"""A token log as traffic for `prefixgate simulate`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import click
import msgspec

from prefixgate.gateway.moments import unix_time
from prefixgate.gateway.tokenlog.reader import BadLines, read_records
from prefixgate.gateway.tokenlog.record import Record
from prefixgate.loadtest.simulator.logs import Logged
from prefixgate.loadtest.simulator.workload import TraceError
from prefixgate.routing.hashing import root_key

_IDS = msgspec.json.Decoder(list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]] | None)


@dataclass(slots=True)
class Seen:
    """What really happened, to set beside the simulation."""

    replicas: set[str] = field(default_factory=set)
    prompt_tokens: int = 0
    cached_tokens: int = 0

    def add(self, record: Record) -> None:
        self.replicas.update(filter(None, [record.replica]))
        if record.prompt_tokens and record.cached_tokens is not None:
            self.prompt_tokens += record.prompt_tokens
            self.cached_tokens += record.cached_tokens

    @property
    def hit_rate(self) -> float | None:
        return self.cached_tokens / self.prompt_tokens if self.prompt_tokens else None


def logged(log: Path, model: str | None, seen: Seen) -> Iterator[Logged]:
    bad, models, skipped, blind = BadLines(), Counter[str | None](), 0, 0
    try:
        for record in read_records(log, bad):
            request = _request(record)
            models[record.model] += request is not None
            if model not in (None, record.model):
                continue
            skipped += request is None
            if request is not None:
                blind += request.ids is None
                seen.add(record)
                yield request
    except OSError as error:
        raise TraceError(f"{log} cannot be read: {error.strerror}") from error
    for count, what in [
        (bad.count, f"lines cannot be read, such as {''.join(bad.examples[:1])}"),
        (skipped, "records are left out: they were rejected, or lack a time or a length"),
        (blind, "records have no ids, and are replayed as prompts that match nothing"),
    ]:
        if count:
            click.echo(f"warning: {count} {what}", err=True)
    if models.total() and (len(+models) > 1 if model is None else not models[model]):
        raise TraceError(f"choose a model with --model: {', '.join(map(str, +models))}")


def _request(record: Record) -> Logged | None:
    try:
        ids = _IDS.decode(record.prompt_token_ids)
    except msgspec.DecodeError:
        return None
    tokens = len(ids) if ids else record.prompt_tokens or 0
    if (
        (time := unix_time(record.time)) is None
        or tokens < 1
        or (400 <= record.status < 499 and record.status != 429)
    ):
        return None
    root = root_key(record.adapter or "", repr((record.salt_digest, record.media_digests)))
    return Logged(time, ids or None, root, tokens, record.output_tokens or 1, record.stream)
