"""The role that carries: a pipeline, kept in step with the core's settings and replicas."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Any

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
from prefixgate.gateway.link.rpc import NoAnswer
from prefixgate.gateway.records.record import in_words
from prefixgate.gateway.records.usage import UsageFileError, UsageLedger
from prefixgate.gateway.records.writer import check_path
from prefixgate.gateway.relay.handler import RequestHandler
from prefixgate.gateway.relay.models.catalog import Catalog
from prefixgate.gateway.relay.models.model import LoadedModel
from prefixgate.gateway.relay.models.token_texts import show_prompt
from prefixgate.gateway.relay.recorder import Recorder
from prefixgate.gateway.relay.tracing import Tracing
from prefixgate.replicas.tasks import Tasks

_log = logging.getLogger(__name__)

_LAST_LOOK_UPS_S = 5
_LAST_REPLIES_S = 2
_QUICKEST_SWEEP_S = 0.05
_FOR_A_CORE_S = 3  # How long an operator's question waits for one.


class Relay:
    def __init__(
        self, settings: Settings, gateway: str, dial: Dial, *, has_admin_port: bool = False
    ) -> None:
        """Raises SettingsError."""
        self.settings = settings
        self.admin_key: AdminKey | None = None
        self.keyring = Keyring(settings.server.api_keys)
        self._has_admin_port = has_admin_port
        self.draining = False  # New requests are refused.
        self.models = Catalog()
        self.core = CoreClient(dial, m.hello_from(gateway, settings), self)
        self.ledger = UsageLedger(settings.usage)
        self.recorder = Recorder(settings.token_log, self.core, self.ledger)
        self.handler = RequestHandler(lambda: self.settings, self.models, self.core, self.recorder)
        self.tracing = Tracing()
        self.on_settings: list[Callable[[Settings], None]] = []  # Told of each that is applied.
        self._prepared: tuple[Settings, list[LoadedModel], AdminKey | None] | None = None
        self._hurried = False
        self._tasks = Tasks()

    @property
    def ready(self) -> bool:
        return self.models.ready and not self.draining

    async def start(self) -> None:
        """Raises SettingsError. `stop` must follow either way."""
        await self._prepare(self.settings)
        self._commit(apply=True)
        self._tasks.keep_running(self.core.run)
        self._tasks.keep_running(self._keep_sweeping)
        self._tasks.keep_running(self.ledger.keep_writing)

    async def ask(self, question: m.Question, kind: Any) -> Any:
        """For an operator. Raises ApiError."""
        if isinstance(question, m.Show | m.Preview):  # These can safely be asked twice.
            with suppress(NoAnswer):
                return await self.core.ask(question, kind)
        return await self.core.ask(question, kind, _FOR_A_CORE_S)

    async def metrics_page(self, *, of_replicas: bool = False) -> bytes:
        """What the main port shows to anyone. Raises ApiError."""
        page: bytes = await self.ask(m.Show("engine_metrics" if of_replicas else "metrics"), bytes)
        return page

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
            self.recorder.log.close()
            await self.ledger.close()
            await self.tracing.close()

    def handle(
        self, message: m.Welcome | m.ReplicaChanged | m.ReplicaRemoved | m.Abandon | m.Commit
    ) -> None:
        match message:
            case m.ReplicaChanged(replica):
                self.models.update(replica)
                self.handler.replicas_changed(replica.model)
                if replica.weights:
                    self.handler.weights_changed()
            case m.ReplicaRemoved(model, name):
                self.models.remove(model, name)
                self.handler.replicas_changed(model)
            case m.Welcome(replicas):
                self.models.replace(replicas)
            case m.Commit(apply):
                self._commit(apply=apply)
            case m.Abandon(model, url, cause):
                self.handler.abandon_at(model, url, cause)

    def hold(self, hold: m.Hold) -> None:
        if (model := self.models.by_name.get(hold.model)) is None:
            return
        if hold.orders.aborting:
            model.aborted_at = monotonic()
        model.hold = hold
        self.handler.replicas_changed(model.name)
        self.models.changes.notify()

    async def answer(self, question: m.ToRelay) -> object:
        try:
            match question:
                case m.Prepare(settings):
                    await self._prepare(settings)
                    return None
                case m.Barrier():
                    return None
                case m.Inspect(record):
                    return await self._inspect(record)
                case m.Flush():
                    return await self.ledger.identity()
                case m.Rows(first, last, stored):
                    return await self.ledger.rows(first, last, stored=stored)
                case m.FindTenant(response):
                    return await self.ledger.owner_of(response)
        except (SettingsError, UsageFileError) as error:
            raise ApiError(400 if isinstance(error, SettingsError) else 500, str(error)) from None

    def heartbeat(self, lag_s: float | None) -> m.Heartbeat:
        output, log = self.handler.growth(), self.recorder.log
        tasks = len(asyncio.all_tasks())
        return m.Heartbeat(output, lag_s, tasks, log.written, log.dropped, log.oldest_time)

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

    async def _prepare(self, settings: Settings) -> None:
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
        await self.tracing.prepare(settings.tracing)
        self._prepared = settings, loaded, admin_key

    def _commit(self, *, apply: bool) -> None:
        prepared, self._prepared = self._prepared, None
        self.tracing.commit(apply=apply)
        if not (apply and prepared):
            return
        self.settings = prepared[0]
        self.admin_key = prepared[2]
        self.keyring = Keyring(self.settings.server.api_keys)
        self.ledger.settings = self.settings.usage
        self.models.configure(prepared[1])
        try:
            self.recorder.configure(self.settings.token_log)
        except SettingsError as error:  # The path was good a moment ago.
            _log.error("The token log stays where it was: %s", error)
        for follow in self.on_settings:
            follow(self.settings)

    async def _inspect(self, id_: str) -> bytes | None:
        if (record := self.recorder.recent.find(id_)) is None:
            return None
        prompt = await show_prompt(record, self.models.by_name.get(record.model or ""))
        fields = {k: v for k, v in asdict(record).items() if not isinstance(v, Raw | Struct)}
        remarks = {warning: in_words(warning, record) for warning in record.warnings}
        return dumps(fields | {"remarks": remarks, "prompt": prompt})

    async def _until_idle(self, timeout_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self.handler.idle.wait()

    async def _keep_sweeping(self) -> None:
        while True:
            stall_s, grace_s = self.settings.health.stall_s, self.settings.retry.move_after_s
            await asyncio.sleep(min(stall_s / 4, max(grace_s / 4, _QUICKEST_SWEEP_S), 1))
            for endpoint in self.models.endpoints():
                endpoint.connections.close_idle()
            self.handler.sweep()
