"""Accounts for a request that has ended: its usage, a report to the core, and its records."""

import logging
import os
from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import count
from operator import attrgetter
from random import random
from time import gmtime, monotonic, strftime
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from prefixgate.config.settings import TokenLogSettings
from prefixgate.gateway.link.core_client import CoreClient
from prefixgate.gateway.link.messages import Charge, Grant, RecordSummary, Report, SampledTurn
from prefixgate.gateway.records.record import (
    CLIENT_LEFT,
    NULL,
    DriftCause,
    Ending,
    IdsFrom,
    Output,
    Record,
    Warn,
    ending_of,
    without_input,
    without_output,
)
from prefixgate.gateway.records.usage import Counts, UsageLedger
from prefixgate.gateway.records.writer import TokenLog
from prefixgate.gateway.relay.late_ids import LateIds, Lookup
from prefixgate.gateway.relay.models.tokenizing import first_difference
from prefixgate.gateway.relay.progress import AttemptReport, Progress
from prefixgate.gateway.relay.request import Request
from prefixgate.gateway.relay.targets import Times, times_of
from prefixgate.gateway.relay.turns.drift import Drift, find_drift, sampled_turn
from prefixgate.gateway.relay.upstream.chunks import ReplyState, count_ids, count_output
from prefixgate.gateway.routes import Kind, Route
from prefixgate.routing.prompt.hashing import LazyIds

_MAX_RECORDS = 500  # Of each ending, so that failures outlast the successes around them.
_MAX_ID_BYTES = 16 << 20  # The rest of a record is small.

_logger = logging.getLogger("prefixgate.requests")

_MAX_NAME = 256
_MAX_ERROR = 2000
_MAX_TOKENS = 1 << 40  # Whatever an engine says, sums must fit in 64 bits.
# The summary takes each field but its last from the field of the record that has the same name.
_SUMMARY = attrgetter(*RecordSummary.__struct_fields__[:-1])
_OF_FAILED_ATTEMPTS = Warn.PREFILL_FAILED, Warn.RETRIED, Warn.RESUMED
_NO_LOOKUP = Lookup()


class _RecordRing:
    """The latest records of one ending, within a limit on their number and their ids."""

    def __init__(self, max_bytes: int) -> None:
        self.records: deque[Record] = deque()
        self._bytes, self._max_bytes = 0, max_bytes

    def add(self, record: Record, with_prompt: bool) -> None:
        if with_prompt and len(record.prompt_token_ids) <= self._max_bytes // 2:
            kept = without_output(record)
            kept.media_digests = []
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
    """A relay's latest records, whose prompts the status page may ask for.

    It keeps prompts only for the share of requests that the token log would keep them for.
    """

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
        without_output(record),
        prompt_token_ids=NULL,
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
        self.listeners: list[Callable[[Progress, Record], None]] = []  # They must be quick.
        self._enabled, self._keeps_output = settings.enabled, settings.output_ids
        self._core = core
        self._run = os.urandom(5).hex()
        self._serial = count()

    def configure(self, settings: TokenLogSettings) -> None:
        """Raises SettingsError, and changes nothing, for a bad path."""
        self.log.configure(settings)
        self.recent.configure(settings)
        self._enabled, self._keeps_output = settings.enabled, settings.output_ids

    def record(self, progress: Progress) -> None:
        """Count the request's usage, report it to the core, and write its records."""
        try:
            self._record(progress, monotonic() - progress.request.arrived)
        except Exception:  # The client has its reply, and must not get an error for this.
            _logger.exception("Request %s could not be recorded.", progress.request.request_id)

    def _record(self, progress: Progress, total_s: float) -> None:
        reply_state, report = progress.reply_state, progress.report
        model = progress.target.model if progress.target else None
        warnings = progress.all_warnings()
        used = _reported_usage(progress, reply_state)
        if model and report and used.output_tokens:
            outputs = len(progress.prompts) * progress.n
            model.pace.observe(
                used.output_tokens / outputs, total_s - report.sent_s - report.halted_s
            )
            model.pace.observe_stream(reply_state.output_tokens or 0, reply_state.events)
        elif estimate := _unseen_output(progress, total_s) or _uncounted_events(progress):
            used = used._replace(output_tokens=estimate)
            warnings[Warn.USAGE_ESTIMATED.value] = {"output_tokens": estimate}
        self._count(progress, used)
        summaries: Sequence[RecordSummary] = ()
        sampled, times = None, times_of(progress, reply_state, total_s)
        try:
            if progress.request.route.utility or _is_unsent_line(progress):
                return
            sampled, drift = _follow_turn(progress, reply_state)
            if drift:
                summaries = self._write_drifted(progress, reply_state, drift, warnings, times)
            elif used.prompt_tokens and len(reply_state.prompt_ids) >= len(progress.prompts):
                summaries = self._write(progress, reply_state, warnings, _NO_LOOKUP, times)
            else:
                summaries = self._write_or_look_up(progress, reply_state, used, warnings, times)
        finally:
            self._core.end_request(
                lease=report.grant.id if report else None,
                report=_report(progress, reply_state, used, times),
                charge=_settlement(progress, used) if progress.charged else None,
                summaries=summaries,
                sampled=sampled,
            )

    def _write_drifted(
        self,
        progress: Progress,
        reply_state: ReplyState,
        drift: Drift,
        warnings: dict[str, Any],
        times: Times,
    ) -> list[RecordSummary]:
        """Write the record once the drift's cause is known. The result is as for a look-up."""

        def write(cause: DriftCause) -> list[RecordSummary]:
            warnings[Warn.TURN_DRIFT.value] = drift.details(cause)
            return self._write(progress, reply_state, warnings, _NO_LOOKUP, times)

        def write_late(cause: DriftCause) -> None:
            for summary in write(cause):
                self._core.send(summary)

        if not self.late_ids.has_room(progress):
            return write(DriftCause.UNKNOWN)
        self.late_ids.find_cause(progress, drift, write_late)
        return []

    def _write_or_look_up(
        self,
        progress: Progress,
        reply_state: ReplyState,
        used: Counts,
        warnings: dict[str, Any],
        times: Times,
    ) -> list[RecordSummary]:
        """Make up for a reply that did not tell all of its prompts.

        Return the records' summaries, unless those must wait for the ids and are sent later.
        """
        keys, report = progress.keys, progress.report
        # A reply that was left early, or that never ended, may not have told its prompt's length.
        uncounted = not used.prompt_tokens and bool(report and report.delivered and any(used))

        def write(late: Lookup) -> list[RecordSummary]:
            if uncounted and (used.output_tokens or progress.result.status == CLIENT_LEFT):
                self._count(progress, Counts(prompt_tokens=_prompt_tokens(progress, late)))
            return self._write(progress, reply_state, warnings, late, times)

        def write_late(late: Lookup) -> None:
            for summary in write(late):
                self._core.send(summary)

        lacking = len(reply_state.prompt_ids) < len(progress.prompts)
        known = progress.prompts[0].ids or (keys and keys.ids_from_engine)
        if lacking and (self._enabled or uncounted) and not (known or _tokens_only(progress)):
            if not (problem := self.late_ids.obstacle(progress)):
                self.late_ids.look_up(progress, write_late)
                return []
            return write(Lookup(problem=problem))
        return write(_NO_LOOKUP)

    def _count(self, progress: Progress, used: Counts) -> None:
        if any(used) and progress.target:
            client = progress.request.client
            self.ledger.count(client.name if client else "", progress.target.model.name, used)

    def _write(
        self,
        progress: Progress,
        reply_state: ReplyState,
        shared: dict[str, Any],
        late: Lookup,
        times: Times,
    ) -> list[RecordSummary]:
        """Write a record for each prompt. `shared` has the warnings about the whole request."""
        keys, summaries = progress.keys, []
        model = progress.target.model if progress.target else None
        for index in range(len(progress.prompts)):
            record = self._describe(progress, reply_state, index, times)
            warnings = dict(shared)
            reported = reply_state.prompt_ids.get(index) or late.ids.get(index)
            ids, record.ids_from = _best_ids(progress, index, reported)
            if late.rendered_here:
                record.ids_from = "gateway"
            if ids is None:
                warnings[Warn.IDS_UNAVAILABLE.value] = late.problem and {"reason": late.problem}
            else:
                record.prompt_token_ids = Raw(ids)
                record.prompt_tokens = record.prompt_tokens or count_ids(ids)
                if model and (verdict := model.bos.verdict(ids)):
                    warnings.setdefault(verdict.value)
                    if verdict is Warn.DOUBLE_BOS:  # Any repair has then had no effect.
                        warnings.pop(Warn.DOUBLE_BOS_FIXED, None)
            ours = keys.ids[index] if keys and keys.ids else None
            if reported and ours and (drift := _drift(ours, reported)) is not None:
                warnings[Warn.TOKENIZER_DRIFT.value] = {"position": drift}
            if record.cached_tokens == 0 and progress.request.wants_prompt_logprobs:
                warnings[Warn.CACHE_SKIPPED.value] = None
            if warnings:
                record.warnings = list(warnings)
                record.details = {name: more for name, more in warnings.items() if more}
            self._publish(progress, record)
            summaries.append(_summary_of(record))
        return summaries

    def _publish(self, progress: Progress, record: Record) -> None:
        self.log.write(record)
        self.recent.add(record)
        if _logger.isEnabledFor(logging.DEBUG):
            _logger.debug("%s", _one_line(record))
        for listener in self.listeners:
            listener(progress, record)

    def _describe(
        self, progress: Progress, reply_state: ReplyState, index: int, times: Times
    ) -> Record:
        request, n, first_token_s = progress.request, progress.n, times.first_token_s
        first_choice = index * n
        second, millisecond = divmod(int(request.wall_time * 1000), 1000)
        record = Record(
            id=f"{self._run}-{next(self._serial):x}",
            time=f"{_utc(second)}.{millisecond:03}Z",
            request_id=request.request_id,
            route=request.path,
            model=progress.model or _name(request.body.fields.get("model")),
            status=progress.result.status,
            prompt_index=request.first_index + index,
            stream=progress.streamed,
            output_token_ids=Raw(reply_state.output_ids(first_choice) or b"null"),
            finish_reason=reply_state.finish_reasons.get(first_choice),
            queue_ms=_ms(progress.queue_s),
            first_token_ms=None if first_token_s is None else _ms(first_token_s),
            total_ms=_ms(times.total_s),
            attempts=progress.attempts,
            reply_id=_name(reply_state.reply_id),
            session=progress.session,
            asked_model=progress.asked_model,
            canary=progress.canary,
            background=request.background,
            in_time=times.in_time,
        )
        # Of several prompts, the engine reports the hit of one, and does not say which.
        if len(progress.prompts) == 1:
            record.prompt_tokens = reply_state.prompt_tokens
            record.cached_tokens = reply_state.cached_tokens
            record.output_tokens = reply_state.output_tokens
        if not record.output_tokens:
            seen = min(n, len(reply_state.output) or 1)
            record.output_tokens = reply_state.output_count(
                range(first_choice, first_choice + seen)
            )
        if progress.turn or self._keeps_output:
            _describe_outputs(record, progress, first_choice)
        timings, tokens = reply_state.timings, record.output_tokens
        # The engine's count covers only the last attempt.
        if timings and timings.speculative_decoding and tokens and not progress.failovers:
            steps = tokens - timings.speculative_decoding.num_accepted_draft_tokens
            record.tokens_per_step = round(tokens / max(1, steps), 3)
        _describe_sender(record, request)
        if media := progress.prompts[index].media:
            record.media_digests = list(media)
        if progress.result.error is not None:
            record.error = _name(progress.result.error, _MAX_ERROR)
        if target := progress.target:
            record.tokenizer = target.model.tokenizer
            record.adapter = target.adapter and target.adapter[:_MAX_NAME]
        if progress.report:
            _describe_attempt(record, progress.report, request.route, first_prompt=not index)
        return record


def _is_unsent_line(progress: Progress) -> bool:
    """A batch takes back its waiting lines when it stops, and may send them again later."""
    taken_back = progress.result.status == CLIENT_LEFT and not progress.attempts
    return taken_back and bool(progress.request.deadline)


def _follow_turn(
    progress: Progress, reply_state: ReplyState
) -> tuple[SampledTurn | None, Drift | None]:
    """Return what its next turn is checked against, and where it has left the turn before it."""
    keys, grant = progress.history, progress.grant
    if not (keys and grant and any(reply_state.output.values())):
        return None, None
    prompt = reply_state.prompt_ids.get(0)
    if prompt is None and progress.request.route.kind is Kind.TOKENS:
        prompt = _best_ids(progress, 0, None)[0]
    if prompt is None:
        return None, None
    drift = find_drift(grant.earlier_turns, prompt) if grant.earlier_turns else None
    return sampled_turn(progress.request, keys, prompt, reply_state), drift


def _describe_outputs(record: Record, progress: Progress, first_choice: int) -> None:
    """Add what each choice sampled. `n` may be any number that the engine has refused."""
    reply_state, report, turn = progress.reply_state, progress.report, progress.turn
    replies = turn.replies if turn and turn.link else []
    outputs = []
    for offset in range(min(progress.n, len(reply_state.output))):
        choice = first_choice + offset
        length = reply_state.output_count(range(choice, choice + 1)) or 0
        spans = report.weight_spans(choice, length) if report else None
        outputs.append(
            Output(
                output_token_ids=Raw(reply_state.output_ids(choice) or b"null"),
                output_logprobs=replies[offset].logprobs if replies else None,
                output_weights=spans or (reply_state.weight_spans or {}).get(choice),
                finish_reason=reply_state.finish_reasons.get(choice),
            )
        )
    if outputs:
        first, *others = outputs
        record.output_logprobs, record.output_weights = first.output_logprobs, first.output_weights
        record.other_choices = others or None
    record.turn = turn.link if turn else None


def _describe_sender(record: Record, request: Request) -> None:
    if request.client:
        record.key = request.client.name
    if request.tenant:
        record.tenant = request.tenant
    if request.custom_id is not None:
        record.custom_id = _name(request.custom_id)
    if isinstance(salt := request.body.fields.get("cache_salt"), str):
        record.salt_digest = _digest(salt)


def _describe_attempt(
    record: Record, report: AttemptReport, route: Route, *, first_prompt: bool
) -> None:
    grant = report.grant
    record.replica, record.decision = grant.replica, grant.decision
    record.replica_generation = report.generation
    if report.weights:
        record.weights = ",".join(report.weights)
    record.adapter_version, record.cache_sizes = report.adapter_version, report.cache_sizes
    record.sent_ms, record.emptied_at = _ms(report.sent_s), report.emptied_at
    record.rank = None if route.pooling else grant.rank  # There vLLM chooses.
    if leg := report.prefill_grant:
        record.prefill_replica, record.prefill_rank = leg.replica, leg.rank
    if first_prompt:
        expected = record.expected_cached_tokens = _forecast(grant, record.prompt_tokens)
        tiers = record.expected_tiers = grant.expected_tiers
        if tiers and expected != grant.expected_cached_tokens:
            scale = expected / grant.expected_cached_tokens
            record.expected_tiers = {tier: int(tokens * scale) for tier, tokens in tiers.items()}


def _forecast(grant: Grant, prompt_tokens: int | None) -> int:
    """A text's tokens are only estimated. If that came out too high, the share still holds."""
    if prompt_tokens and grant.expected_cached_tokens >= prompt_tokens:
        return int(min(grant.match, 1) * (prompt_tokens - 1))
    return grant.expected_cached_tokens


def _tokens_only(progress: Progress) -> bool:
    return progress.target is not None and progress.target.model.settings.tokens_only


def _summary_of(record: Record) -> RecordSummary:
    summary = RecordSummary(*_SUMMARY(record))
    if not (record.error or record.attempts > 1):
        return summary
    failures = (each for name in _OF_FAILED_ATTEMPTS for each in record.details.get(name, ()))
    return replace(
        summary,
        error=_name(without_input(record.error)),
        failed_attempts=[_name(without_input(each)) for each in failures],
    )


def _reported_usage(progress: Progress, reply_state: ReplyState) -> Counts:
    """Return the usage as the engine told it or, failing that, by the ids that were seen."""
    request, status = progress.request, progress.result.status
    if progress.grant is None or request.route.utility:
        return Counts()
    prompt = reply_state.prompt_tokens or sum(map(count_ids, reply_state.prompt_ids.values()))
    output = reply_state.output_tokens or sum(map(count_output, reply_state.output.values()))
    if not (output or request.route.returns_ids or status == 200) and progress.target:
        output = progress.target.model.pace.tokens_in(reply_state.events)
    if not output and (status not in (200, CLIENT_LEFT) or reply_state.error_status):
        return Counts()
    tokens = [prompt, reply_state.cached_tokens or 0, output]
    if min(tokens) < 0 or max(tokens) > _MAX_TOKENS:
        tokens = [min(max(n, 0), _MAX_TOKENS) for n in tokens]
    return Counts(int(not request.first_index), *tokens)


def _unseen_output(progress: Progress, total_s: float) -> int:
    """Estimate the output of a whole reply that its client left, or of a cancelled background job.

    The engine reports neither, so they are reckoned from the time that it had, at its usual pace.
    """
    request, report, target = progress.request, progress.report, progress.target
    if not (target and report and report.delivered and request.route.generates):
        return 0
    fields, status = request.body.fields, progress.result.status
    left = status == CLIENT_LEFT and fields.get("stream") is not True
    in_background = status in (200, CLIENT_LEFT) and fields.get("background") is True
    if not (left or in_background) or progress.reply_state.output_tokens is not None:
        return 0
    working_s = max(total_s - report.sent_s - report.prefill_s - report.halted_s, 0)
    tokens = int(working_s / target.model.pace.token_s)
    most = request.max_output or target.entry.get("max_model_len") or tokens
    return min(min(tokens, most) * len(progress.prompts) * progress.n, _MAX_TOKENS)


def _uncounted_events(progress: Progress) -> int:
    """An OpenAI server's stream has usage only if its client asks, so each event counts as one."""
    reply_state, target = progress.reply_state, progress.target
    unreported = target and target.model.openai and reply_state.output_tokens is None
    return reply_state.events if unreported and not reply_state.error_status else 0


def _prompt_tokens(progress: Progress, late: Lookup) -> int:
    """Count the prompts by their ids if all are known, and else by their size."""
    arrays = [_best_ids(progress, i, late.ids.get(i))[0] for i in range(len(progress.prompts))]
    if all(arrays):
        return sum(map(count_ids, filter(None, arrays)))
    return progress.keys.estimated_tokens if progress.keys else 0


def _settlement(progress: Progress, used: Counts) -> Charge | None:
    """Return what the advance payment missed. An uncounted prompt keeps its estimate."""
    client, charged = progress.request.client, progress.charged
    if client is None:
        return None
    prompt = used.prompt_tokens or (charged if any(used) else 0)
    return Charge(account=client.account, tokens=prompt + used.output_tokens - charged)


def _report(progress: Progress, reply_state: ReplyState, used: Counts, times: Times) -> Report:
    client, grant = progress.request.client, progress.report.grant if progress.report else None
    return Report(
        model=progress.model or "",
        replica=grant.replica if grant else "",
        route=progress.request.path,
        status=progress.result.status,
        retries=progress.retries,
        failovers=progress.failovers,
        queue_s=progress.queue_s,
        first_token_s=times.first_token_s,
        total_s=times.total_s,
        prompt_tokens=used.prompt_tokens,
        cached_tokens=None if reply_state.cached_tokens is None else used.cached_tokens,
        output_tokens=used.output_tokens,
        expected_cached_tokens=_forecast(grant, used.prompt_tokens) if grant else 0,
        key=client.name if client and any(used) else "",
        requests=used.requests,
        in_time=times.in_time,
        background=progress.request.background,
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
    progress: Progress, index: int, reported: bytes | None
) -> tuple[bytes | None, IdsFrom | None]:
    if reported:
        return reported, "engine"
    if (sent := progress.prompts[index].ids) is not None:
        return msgspec.json.encode(sent), "client"
    if (keys := progress.keys) and keys.ids:
        return _as_json(keys.ids[index]), "engine" if keys.ids_from_engine else "gateway"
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
