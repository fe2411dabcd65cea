"""The one exit of every call: a report to the core, and a record for each of its prompts."""

import logging
import os
from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import count
from operator import attrgetter
from random import random
from time import gmtime, monotonic, strftime

import msgspec
from msgspec import Raw
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from prefixgate.config.settings import TokenLogSettings
from prefixgate.gateway.link.core_client import CoreClient
from prefixgate.gateway.link.messages import Charge, RecordSummary, Report
from prefixgate.gateway.records.record import (
    NULL,
    Ending,
    IdsFrom,
    Record,
    ending_of,
    without_input,
)
from prefixgate.gateway.records.usage import Counts, UsageLedger
from prefixgate.gateway.records.writer import TokenLog
from prefixgate.gateway.relay.late_ids import LateIds
from prefixgate.gateway.relay.models.model import Model
from prefixgate.gateway.relay.models.tokenizing import first_difference
from prefixgate.gateway.relay.request import CLIENT_LEFT, Call
from prefixgate.gateway.relay.upstream.chunks import ReplyState, count_ids, count_output
from prefixgate.routing.prompt.hashing import LazyIds

_MAX_RECORDS = 500  # Of each ending, so that failures outlast the successes around them.
_MAX_ID_BYTES = 16 << 20  # The rest of a record is small.

_logger = logging.getLogger("prefixgate.requests")

_MAX_NAME = 256
_MAX_ERROR = 2000
_MAX_TOKENS = 1 << 40  # Whatever an engine says, sums must fit in 64 bits.
_SUMMARY = attrgetter(*RecordSummary.__struct_fields__)


# A relay's latest records, whose prompts the status page may ask for.


class _RecordRing:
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


class RecentRecords:
    """Keeps prompts only for the share of requests that the token log would keep them for."""

    def __init__(self, settings: TokenLogSettings) -> None:
        self._rings = {
            ending: _RecordRing(_MAX_ID_BYTES if ending is Ending.SERVED else _MAX_ID_BYTES // 4)
            for ending in Ending
        }
        self._share = _share_kept(settings)

    def configure(self, settings: TokenLogSettings) -> None:
        """An operator who asks for fewer prompts to be kept means those already here too."""
        before, self._share = self._share, _share_kept(settings)
        if self._share < before:
            for ring in self._rings.values():
                ring.drop_prompts()

    def add(self, record: Record) -> None:
        self._rings[ending_of(record)].add(record, random() < self._share)

    def find(self, id_: str) -> Record | None:
        records = (record for ring in self._rings.values() for record in ring.records)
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


class Recorder:
    def __init__(self, settings: TokenLogSettings, core: CoreClient, ledger: UsageLedger) -> None:
        """Raises SettingsError."""
        self.log = TokenLog(settings)
        self.recent = RecentRecords(settings)
        self.ledger = ledger
        self.late_ids = LateIds()
        self.listeners: list[Callable[[Call, Record], None]] = []  # They must be quick.
        self._enabled = settings.enabled
        self._core = core
        self._run = os.urandom(5).hex()
        self._serial = count()

    def configure(self, settings: TokenLogSettings) -> None:
        """Raises SettingsError, and changes nothing, for a bad path."""
        self.log.configure(settings)
        self.recent.configure(settings)
        self._enabled = settings.enabled

    def record(self, call: Call, model: Model | None) -> None:
        try:
            self._record(call, model, call.reply_state, monotonic() - call.arrived)
        except Exception:  # The client has its reply, and must not get an error for this.
            _logger.exception("Request %s could not be recorded.", call.request_id)

    def _record(
        self, call: Call, model: Model | None, reply_state: ReplyState, total_s: float
    ) -> None:
        if call.first_token_s is None and reply_state.timings:
            # A whole reply shows no first token, but the engine says when it had one.
            waits = (reply_state.timings.queue_time_ms, reply_state.timings.time_to_first_token_ms)
            call.first_token_s = call.sent_s + call.prefill_s + sum(filter(None, waits)) / 1000
        used = _used(call, reply_state)
        self._count(call, used)
        self._core.send(_report(call, reply_state, used, total_s))
        if call.route.utility:
            return
        lacking = len(reply_state.prompt_ids) < len(call.prompts) and not call.ids_from_engine
        given_ids = call.prompts[0].ids or (model and model.settings.tokens_only)
        # A stream of /v1/responses counts its prompt only at its end, which it may not reach.
        uncounted = used.output_tokens and not used.prompt_tokens

        def finish(late: dict[int, bytes]) -> None:
            if uncounted:
                self._count(call, Counts(prompt_tokens=sum(map(count_ids, late.values()))))
            self._write(call, model, late, total_s)

        if lacking and (self._enabled or uncounted) and not given_ids:
            self.late_ids.look_up(call, model, finish)
        else:
            finish({})

    def _count(self, call: Call, used: Counts) -> None:
        if any(used) and call.model:
            self.ledger.count(call.client.name if call.client else "", call.model, used)

    def _write(
        self, call: Call, model: Model | None, late: dict[int, bytes], total_s: float
    ) -> None:
        reply_state = call.reply_state
        for index in range(len(call.prompts)):
            record = self._describe(call, reply_state, index, total_s)
            record.tokenizer = model.tokenizer if model else None
            warnings = dict(call.warnings)
            reported = reply_state.prompt_ids.get(index) or late.get(index)
            ids, record.ids_from = _best_ids(call, index, reported)
            if ids is None:
                warnings.setdefault("ids_unavailable", None)
            else:
                warnings.pop("ids_unavailable", None)
                record.prompt_token_ids = Raw(ids)
                single = len(call.prompts) == 1
                record.prompt_tokens = (single and reply_state.prompt_tokens) or count_ids(ids)
                if model and (verdict := model.bos.verdict(ids)):
                    warnings.setdefault(verdict)
            if reported and call.ids and (drift := _drift(call.ids[index], reported)) is not None:
                warnings["tokenizer_drift"] = {"position": drift}
            if record.cached_tokens == 0 and call.wants_prompt_logprobs:
                warnings["cache_skipped"] = None
            if warnings:
                record.warnings = list(warnings)
                record.details = {name: more for name, more in warnings.items() if more}
            self._publish(call, record)

    def _publish(self, call: Call, record: Record) -> None:
        self.log.write(record)
        self.recent.add(record)
        summary = RecordSummary(*_SUMMARY(record))
        if summary.error:
            summary.error = _name(without_input(summary.error))
        self._core.send(summary)
        if _logger.isEnabledFor(logging.DEBUG):
            _logger.debug("%s", _one_line(record))
        for listener in self.listeners:
            listener(call, record)

    def _describe(self, call: Call, reply_state: ReplyState, index: int, total_s: float) -> Record:
        grant, fields = call.grant, call.body.fields
        salt = fields.get("cache_salt")
        choices = range(index * call.n, index * call.n + min(call.n, len(reply_state.output) or 1))
        single = len(call.prompts) == 1
        second, millisecond = divmod(int(call.wall_time * 1000), 1000)
        record = Record(
            id=f"{self._run}-{next(self._serial):x}",
            time=f"{_utc(second)}.{millisecond:03}Z",
            request_id=call.request_id,
            route=call.path,
            model=call.model or _name(fields.get("model")),
            status=call.status,
            prompt_index=call.first_index + index,
            prompt_tokens=reply_state.prompt_tokens if single else None,
            # Of several prompts, the engine reports the hit of one, and does not say which.
            cached_tokens=reply_state.cached_tokens if single else None,
            adapter=call.adapter and call.adapter[:_MAX_NAME],
            salt_digest=_digest(salt) if isinstance(salt, str) else None,
            media_digests=list(call.prompts[index].media),
            stream=call.streamed,
            output_tokens=(single and reply_state.output_tokens)
            or reply_state.output_count(choices),
            output_token_ids=Raw(reply_state.output_ids(choices[0]) or b"null"),
            finish_reason=reply_state.finish_reasons.get(choices[0]),
            queue_ms=_ms(call.queue_s),
            first_token_ms=None if call.first_token_s is None else _ms(call.first_token_s),
            total_ms=_ms(total_s),
            attempts=call.attempts,
            replica_generation=call.generation,
            key=call.client.name if call.client else None,
            tenant=call.tenant or None,
            error=_name(call.error, _MAX_ERROR),
            reply_id=_name(reply_state.reply_id),
            custom_id=_name(call.custom_id),
            weights=",".join(call.weights) or None,
        )
        if grant:
            record.replica, record.decision = grant.replica, grant.decision
            record.sent_ms, record.emptied_at = _ms(call.sent_s), call.emptied_at
            record.rank = None if call.route.pooling else grant.rank  # There vLLM chooses.
            if leg := call.prefill_grant:
                record.prefill_replica, record.prefill_rank = leg.replica, leg.rank
            if not index:
                record.expected_cached_tokens = grant.expected_cached_tokens
                record.expected_tiers = grant.expected_tiers
        return record


def _used(call: Call, reply_state: ReplyState) -> Counts:
    """As the engine told the client or, if it did not get that far, by the ids that were seen."""
    if call.grant is None or call.route.utility:
        return Counts()
    prompt = reply_state.prompt_tokens or sum(map(count_ids, reply_state.prompt_ids.values()))
    output = reply_state.output_tokens or sum(map(count_output, reply_state.output.values()))
    if not (output or call.route.returns_ids or call.status == 200):
        output = reply_state.events
    if not output and (call.status not in (200, CLIENT_LEFT) or reply_state.error_status):
        return Counts()
    tokens = (min(max(n, 0), _MAX_TOKENS) for n in (prompt, reply_state.cached_tokens or 0, output))
    return Counts(int(not call.first_index), *tokens)


def _settlement(call: Call, used: Counts) -> Charge | None:
    """A client that left before its prompt was counted has paid the estimate."""
    if call.client is None or not call.charged:
        return None
    prompt = used.prompt_tokens or (call.charged if any(used) else 0)
    return Charge(call.client.account, prompt + used.output_tokens - call.charged)


def _report(call: Call, reply_state: ReplyState, used: Counts, total_s: float) -> Report:
    grant = call.grant
    return Report(
        call.model or "",
        grant.replica if grant else "",
        call.path,
        call.status,
        len(call.warnings.get("retried", ())),
        len(call.warnings.get("resumed", ())),
        call.queue_s,
        call.first_token_s,
        total_s,
        used.prompt_tokens,
        None if reply_state.cached_tokens is None else used.cached_tokens,
        used.output_tokens,
        grant.expected_cached_tokens if grant else 0,
        grant.expected_tiers if grant else None,
        call.client.name if call.client and any(used) else "",
        used.requests,
        _settlement(call, used),
    )


def _one_line(record: Record) -> str:
    return (
        f"Request {record.request_id} at {record.route}: {record.status} from "
        f"{record.replica or 'the gateway'} in {record.total_ms} ms, "
        f"{record.cached_tokens or 0} of {record.prompt_tokens or 0} prompt tokens seen cached."
    )


def _name(given: object, most: int = _MAX_NAME) -> str | None:
    return given[:most].encode(errors="replace").decode() if isinstance(given, str) else None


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
