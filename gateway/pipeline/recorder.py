"""The one exit of every call: its metrics, and a token-log record for each of its prompts."""

import asyncio
import logging
import os
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import count
from time import gmtime, monotonic, strftime

import msgspec
from msgspec import Raw
from xxhash import xxh3_64_hexdigest

from prefixgate.gateway.metrics import Metrics
from prefixgate.gateway.pipeline.call import Call
from prefixgate.gateway.pipeline.late_ids import LateIds
from prefixgate.gateway.pipeline.tokenising import first_difference
from prefixgate.gateway.relay.notes import Notes, count_ids
from prefixgate.gateway.tokenlog.record import IdsFrom, Record
from prefixgate.gateway.tokenlog.writer import TokenLog
from prefixgate.routing.tokens.lazy_ids import LazyIds

_logger = logging.getLogger(__name__)

_MAX_NAME = 256
# Made in a row, records cost far less than one after each request, with the CPU's caches cold.
_BATCH_S, _BATCH_CALLS = 0.03, 32
_MAX_BATCHED_BYTES = 64 << 10  # A call holds its body.

Listener = Callable[[Call, Record], None]


class Recorder:
    def __init__(self, log: TokenLog, metrics: Metrics, *, enabled: bool) -> None:
        self.enabled = enabled
        self.late_ids = LateIds()
        # Both kinds must be quick. The first hears as a call ends, so it turns batching off.
        self.listeners: list[Listener] = []
        self.patient_listeners: list[Listener] = []
        self._log = log
        self._metrics = metrics
        self._run = os.urandom(5).hex()
        self._serial = count()
        self._batch: list[tuple[Call, Notes, float]] = []
        self._timer: asyncio.TimerHandle | None = None
        metrics.before_render.append(self.flush)

    def record(self, call: Call) -> None:
        self._add(call)
        self.flush()

    def record_soon(self, call: Call) -> None:
        """Whoever reads the results, or changes where they go, calls `flush` first."""
        self._add(call)
        large = len(call.body.raw) > _MAX_BATCHED_BYTES
        if large or self.listeners or not call.notes.prompt_ids or len(self._batch) >= _BATCH_CALLS:
            self.flush()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_BATCH_S, self._on_timer)

    def flush(self) -> None:
        batch, self._batch = self._batch, []
        for call, notes, total_s in batch:
            try:
                self._record(call, notes, total_s)
            except Exception:  # The other records must not be lost with it.
                _logger.exception("Request %s could not be recorded.", call.request_id)

    def _add(self, call: Call) -> None:
        total_s, notes = monotonic() - call.arrived, call.notes
        if call.first_token_s is None and notes.timings:
            # A whole reply shows no first token, but the engine says when it had one.
            waits = (notes.timings.queue_time_ms, notes.timings.time_to_first_token_ms)
            call.first_token_s = call.queue_s + sum(filter(None, waits)) / 1000
        self._batch.append((call, notes, total_s))

    def _on_timer(self) -> None:
        self._timer = None
        self.flush()

    def _record(self, call: Call, notes: Notes, total_s: float) -> None:
        self._metrics.observe(call, notes, total_s)
        if call.route.utility:
            return
        lacking = len(notes.prompt_ids) < len(call.prompts) and not call.ids_from_engine
        given_ids = call.prompts[0].ids or (call.pool and call.pool.model.tokens_only)
        if lacking and self.enabled and not given_ids:
            self.late_ids.look_up(call, lambda ids: self._write(call, notes, ids, total_s))
        else:
            self._write(call, notes, {}, total_s)

    def _write(self, call: Call, notes: Notes, late: dict[int, bytes], total_s: float) -> None:
        for index in range(len(call.prompts)):
            record = self._describe(call, notes, index, total_s)
            warnings = dict(call.warnings)
            reported = notes.prompt_ids.get(index) or late.get(index)
            ids, record.ids_from = _best_ids(call, index, reported)
            if ids is None:
                warnings.setdefault("ids_unavailable", None)
            else:
                warnings.pop("ids_unavailable", None)
                record.prompt_token_ids = Raw(ids)
                single = len(call.prompts) == 1
                record.prompt_tokens = (single and notes.prompt_tokens) or count_ids(ids)
                if call.pool and (verdict := call.pool.bos.verdict(ids)):
                    warnings.setdefault(verdict)
            if reported and call.ids and (drift := _drift(call.ids[index], reported)) is not None:
                warnings["tokenizer_drift"] = {"position": drift}
            if warnings:
                record.warnings = list(warnings)
                record.details = {name: more for name, more in warnings.items() if more}
                self._metrics.warn(call, warnings)
            self._log.write(record)
            for listener in self.patient_listeners + self.listeners:
                listener(call, record)

    def _describe(self, call: Call, notes: Notes, index: int, total_s: float) -> Record:
        pool, lease, fields = call.pool, call.lease, call.body.fields
        model, salt = fields.get("model"), fields.get("cache_salt")
        choices = range(index * call.n, index * call.n + min(call.n, len(notes.output) or 1))
        single = len(call.prompts) == 1
        second, millisecond = divmod(int(call.wall_time * 1000), 1000)
        record = Record(
            id=f"{self._run}-{next(self._serial):x}",
            time=f"{_utc(second)}.{millisecond:03}Z",
            request_id=call.request_id,
            route=call.path,
            model=pool.name if pool else model[:_MAX_NAME] if isinstance(model, str) else None,
            status=call.status,
            prompt_index=call.first_index + index,
            prompt_tokens=notes.prompt_tokens if single else None,
            # Of several prompts, the engine reports the hit of one, and does not say which.
            cached_tokens=notes.cached_tokens if single else None,
            tokenizer=pool.tokenizer if pool else None,
            adapter=call.adapter and call.adapter[:_MAX_NAME],
            salt_digest=_digest(salt) if isinstance(salt, str) else None,
            media_digests=list(call.prompts[index].media),
            stream=call.streamed,
            output_tokens=(single and notes.output_tokens) or notes.output_count(choices),
            output_token_ids=Raw(notes.output_ids(choices[0]) or b"null"),
            finish_reason=notes.finish_reasons.get(choices[0]),
            queue_ms=_ms(call.queue_s),
            first_token_ms=None if call.first_token_s is None else _ms(call.first_token_s),
            total_ms=_ms(total_s),
            attempts=call.attempts,
            replica_generation=call.generation,
        )
        if lease:
            record.replica, record.decision = lease.replica, lease.decision
            record.expected_cached_tokens = None if index else lease.expected_cached_tokens
        return record


def _best_ids(
    call: Call, index: int, reported: bytes | None
) -> tuple[bytes | None, IdsFrom | None]:
    if reported:
        return reported, "engine"
    if (sent := call.prompts[index].ids) is not None:
        return msgspec.json.encode(sent), "client"
    if call.ids:
        return _as_json(call.ids[index]), "engine" if call.ids_from_engine else "gateway"
    return None, None


def _as_json(ids: Sequence[int]) -> bytes:
    return ids.json() if isinstance(ids, LazyIds) else msgspec.json.encode(ids)


def _drift(ours: Sequence[int], reported: bytes) -> int | None:
    if _as_json(ours) == reported:
        return None
    try:
        return first_difference(ours, msgspec.json.decode(reported))
    except ValueError:
        return 0


@lru_cache(maxsize=256)
def _utc(second: int) -> str:
    return strftime("%Y-%m-%dT%H:%M:%S", gmtime(second))


def _digest(salt: str) -> str:
    return xxh3_64_hexdigest(salt.encode(errors="surrogatepass"))


def _ms(seconds: float) -> float:
    return int(seconds * 1e6) / 1000
