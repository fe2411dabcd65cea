"""A relay: it serves requests, and keeps in step with the core's settings and replicas."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from msgspec import Raw, Struct
from msgspec.structs import asdict

from prefixgate.config.errors import SettingsError
from prefixgate.config.settings import Settings
from prefixgate.gateway.admin_key import AdminKey, generated_key
from prefixgate.gateway.body import dumps
from prefixgate.gateway.errors import ApiError, shutting_down
from prefixgate.gateway.keys import Keyring
from prefixgate.gateway.link import messages as m
from prefixgate.gateway.link.core_client import CoreClient, Dial
from prefixgate.gateway.link.rpc import Handlers, NoAnswer
from prefixgate.gateway.link.shared_page import SharedPage
from prefixgate.gateway.records.record import in_words
from prefixgate.gateway.records.usage import Counts, Slot, UsageFileError, UsageLedger
from prefixgate.gateway.records.writer import check_path
from prefixgate.gateway.relay.handler import RequestHandler
from prefixgate.gateway.relay.models.catalog import Catalog
from prefixgate.gateway.relay.models.model import LoadedModel
from prefixgate.gateway.relay.models.token_texts import show_prompt
from prefixgate.gateway.relay.recorder import Recorder
from prefixgate.gateway.relay.tracing import Tracing
from prefixgate.replicas.tasks import Tasks, until_tick
from prefixgate.routing.messages import Job

_T = TypeVar("_T")
_log = logging.getLogger(__name__)

_LAST_LOOK_UPS_S = 5
_LAST_REPLIES_S = 2
_QUICKEST_SWEEP_S = 0.05
_TASK_COUNT_S = 5  # A busy relay counts its tasks only this often, since that walks all of them.
_FOR_A_CORE_S = 3  # How long an operator's question waits for one.


class _Prepared(NamedTuple):
    """Settings, with all that is built from them."""

    settings: Settings
    models: list[LoadedModel]
    keyring: Keyring
    admin_key: AdminKey | None


class Relay:
    """It holds its process's settings, which all of its parts read from here."""

    def __init__(
        self, settings: Settings, gateway: str, dial: Dial, *, has_admin_port: bool = False
    ) -> None:
        """Raises SettingsError."""
        self.settings = settings
        self.keyring = Keyring(settings.server.api_keys)
        self.admin_key: AdminKey | None = None
        self.draining = False  # New requests are refused.
        self.models = Catalog()
        self.core = CoreClient(dial, m.hello_from(gateway, settings), self)
        self.ledger = UsageLedger(lambda: self.settings.usage)
        self.recorder = Recorder(settings.token_log, self.core, self.ledger)
        self.handler = RequestHandler(lambda: self.settings, self.models, self.core, self.recorder)
        self.tracing = Tracing()
        self.on_settings: list[Callable[[Settings], None]] = []  # Each is called after a commit.
        self._has_admin_port = has_admin_port
        self._prepared: _Prepared | None = None
        self._public_pages = defaultdict[str, SharedPage[m.AdminReply]](
            lambda: SharedPage(reuse=False)
        )
        self._hurried = False
        self._tasks = Tasks()
        self._task_count, self._tasks_counted_at = 0, -inf

    @property
    def ready(self) -> bool:
        return self.models.ready and not self.draining

    async def start(self) -> None:
        """Raises SettingsError. `stop` must follow either way."""
        await self._prepare(self.settings)
        self._commit(apply=True)
        self._tasks.keep_running(self.core.run)
        self._tasks.keep_running(self._keep_sweeping)
        self._tasks.keep_running(self.handler.exact_turns.keep_tidying)
        self._tasks.keep_running(self.ledger.keep_writing)

    async def call_core(self, call: m.AdminCall) -> m.AdminReply:
        """Pass on an operator's call. Raises ApiError."""
        reply: m.AdminReply = await self._ask(call, m.AdminReply, repeatable=call.method == "GET")
        return reply

    async def preview(self, model: str, job: Job) -> m.Grant:
        """Ask where a job would go now. Raises ApiError."""
        grant: m.Grant = await self._ask(m.Preview(model, job), m.Grant, repeatable=True)
        return grant

    async def metrics_page(self, *, of_replicas: bool = False) -> bytes:
        """What the main port shows to anyone. Scrapes that overlap share a call to the core."""
        call = m.AdminCall("GET", m.REPLICA_METRICS if of_replicas else m.PUBLIC_METRICS)
        return (await self._public_pages[call.path].get(partial(self.call_core, call))).body

    async def drain(self) -> None:
        """Takes no new requests, and waits up to `drain_timeout_s` for the open ones."""
        self.draining = True
        for model in self.models.by_name.values():
            if not model.routable():
                self.core.refuse_waiting(shutting_down(), model.name)
        await self._until_idle(self.settings.health.drain_timeout_s)

    def hurry(self) -> None:
        """Cuts a drain or a stop short: open requests get an error."""
        self._hurried = True
        self.handler.cut_off()

    async def stop(self) -> None:
        self.draining = True
        try:
            self.handler.cut_off()
            await self._until_idle(_LAST_REPLIES_S)
            await self.recorder.late_ids.close(0 if self._hurried else _LAST_LOOK_UPS_S)
        finally:
            self._tasks.cancel()
            self.core.close()
            self.models.close()
            self.handler.exact_turns.store.close()
            self.recorder.log.close()
            await self.ledger.close()
            await self.tracing.close()

    # What the core's client needs of its relay.

    def handlers(self) -> Handlers:
        return {
            m.ReplicaChanged: self._replica_changed,
            m.ReplicaRemoved: self._replica_removed,
            m.Abandon: lambda news: self.handler.abandon_at(news.model, news.url, news.cause),
            m.Hold: self._hold,
            m.Preempt: lambda order: self.handler.preempt(order.ids),
            m.Prepare: self._prepare_for_core,
            m.Commit: lambda commit: self._commit(apply=commit.apply),
            m.Barrier: self._pass_barrier,
            m.AbortRequests: lambda order: self.handler.abort(order),
            m.CountOthers: lambda asked: self.handler.count_others(asked),
            m.Inspect: self._inspect,
            m.FlushUsage: lambda _: _usage_explained(self.ledger.identity()),
            m.ReadUsage: self._read_usage,
            m.FindTenant: lambda question: self.ledger.owner_of(question.response),
        }

    def welcomed(self, replicas: list[m.ReplicaView]) -> None:
        self.models.replace(replicas)

    def core_lost(self) -> None:
        self._commit(apply=False)

    def stats(self, lag_s: float | None) -> m.RelayStats:
        log, now = self.recorder.log, monotonic()
        if not self.handler.attempts or now - self._tasks_counted_at > _TASK_COUNT_S:
            self._task_count, self._tasks_counted_at = len(asyncio.all_tasks()), now
        return m.RelayStats(
            output=self.handler.growth(),
            lag_s=lag_s,
            tasks=self._task_count,
            log_written=log.written,
            log_dropped=log.dropped,
            log_oldest=log.oldest_time,
            usage_file=self.ledger.last_file,
        )

    def loads(self, model: str) -> dict[str, int]:
        able = self.models.by_name[model].routable() if model in self.models.by_name else ()
        return {endpoint.replica.id: endpoint.open_attempts for endpoint in able}

    def replica(self, model: str, id_: str) -> m.ReplicaView | None:
        known = self.models.by_name.get(model)
        endpoint = (known.endpoints.get(id_) or known.prefillers.get(id_)) if known else None
        return endpoint.replica if endpoint else None

    def queue_timeout_s(self, model: str) -> float:
        known = self.models.by_name.get(model)
        return 0 if known is None else inf if known.hold.held else known.routing.queue_timeout_s

    # Messages from the core.

    def _replica_changed(self, news: m.ReplicaChanged) -> None:
        self.models.update(news.replica)
        self.handler.replicas_changed(news.replica.model)
        if news.replica.weights:
            self.handler.weights_changed()

    def _replica_removed(self, news: m.ReplicaRemoved) -> None:
        self.models.remove(news.model, news.replica)
        self.handler.replicas_changed(news.model)

    def _hold(self, hold: m.Hold) -> None:
        if (model := self.models.by_name.get(hold.model)) is None:
            return
        if hold.orders.aborting:
            model.aborted_at = monotonic()
        model.hold = hold
        self.handler.replicas_changed(model.name)
        self.models.changes.notify()

    async def _pass_barrier(self, _: m.Barrier) -> None:
        """Messages are handled in order, so there is nothing to wait for."""

    async def _read_usage(self, asked: m.ReadUsage) -> list[tuple[Slot, Counts]]:
        rows = self.ledger.rows(asked.first_hour, asked.last_hour, asked.by, stored=asked.stored)
        return await _usage_explained(rows)

    async def _prepare_for_core(self, prepare: m.Prepare) -> None:
        try:
            await self._prepare(prepare.settings)
        except SettingsError as error:
            raise ApiError(400, str(error)) from None

    async def _prepare(self, settings: Settings) -> None:
        """Do all that can fail with these settings. Raises SettingsError."""
        loaded = []
        for model in settings.models:
            old, routing = self.models.by_name.get(model.name), settings.routing_for(model)
            loaded.append(await asyncio.to_thread(LoadedModel.load, model, routing, old))
        if settings.token_log != self.settings.token_log:
            check_path(settings.token_log)
        if settings.usage != self.settings.usage or not self.models.by_name:
            await self.ledger.check(settings.usage)
        admin_key = None
        if settings.server.admin_key:
            admin_key = AdminKey(settings.server.admin_key)
        elif self._has_admin_port:
            admin_key = await asyncio.to_thread(generated_key, settings.server.state_path)
        keyring = await asyncio.to_thread(Keyring, settings.server.api_keys)
        await self.tracing.prepare(settings.tracing)
        self._prepared = _Prepared(settings, loaded, keyring, admin_key)

    def _commit(self, *, apply: bool) -> None:
        prepared, self._prepared = self._prepared, None
        self.tracing.commit(apply=apply)
        if not (apply and prepared):
            return
        self.settings, self.keyring = prepared.settings, prepared.keyring
        self.admin_key = prepared.admin_key
        self.core.quotas.configure(prepared.keyring.clients)
        self.models.configure(prepared.models)
        try:
            self.recorder.configure(self.settings.token_log)
        except SettingsError as error:  # The path was good a moment ago.
            _log.error(
                "The token log cannot move to its new path, so it stays where it was: %s", error
            )
        for follow in self.on_settings:
            follow(self.settings)

    async def _inspect(self, asked: m.Inspect) -> bytes | None:
        if (record := self.recorder.recent.find(asked.record)) is None:
            return None
        prompt = await show_prompt(record, self.models.by_name.get(record.model or ""))
        fields = {k: v for k, v in asdict(record).items() if not isinstance(v, Raw | Struct)}
        remarks = {warning: in_words(warning, record) for warning in record.warnings}
        return dumps(fields | {"remarks": remarks, "prompt": prompt})

    async def _ask(self, question: m.Question, kind: Any, *, repeatable: bool) -> Any:
        """Wait a moment for a core. A `repeatable` question also outlasts the loss of one."""
        if repeatable:
            with suppress(NoAnswer):
                return await self.core.ask(question, kind)
        return await self.core.ask(question, kind, _FOR_A_CORE_S)

    async def _until_idle(self, timeout_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self.handler.idle.wait()

    async def _keep_sweeping(self) -> None:
        while True:
            stall_s, grace_s = self.settings.health.stall_s, self.settings.retry.move_after_s
            period_s = min(stall_s / 4, max(grace_s / 4, _QUICKEST_SWEEP_S), 1)
            await asyncio.sleep(until_tick(period_s))
            for endpoint in self.models.endpoints():
                endpoint.connections.close_idle()
            self.handler.sweep()


async def _usage_explained(work: Awaitable[_T]) -> _T:
    try:
        return await work
    except UsageFileError as error:
        raise ApiError(500, str(error)) from None
