"""A core at work: its clock, its fleet, and its links to the relays."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from pathlib import Path
from time import monotonic

from prefixgate.config.changes import check_change
from prefixgate.config.errors import SettingsError
from prefixgate.config.settings import Settings
from prefixgate.gateway.core.admin import AdminHandlers
from prefixgate.gateway.core.control import Announcer, abort_requests
from prefixgate.gateway.core.core import Core
from prefixgate.gateway.core.failures import FailureJudge
from prefixgate.gateway.core.model_pool import ModelPool
from prefixgate.gateway.core.peer import RelayPeer
from prefixgate.gateway.core.quotas import SAVE_EVERY_S
from prefixgate.gateway.core.status import DescribeBatches, Status
from prefixgate.gateway.core.traffic import Traffic
from prefixgate.gateway.core.usage import UsageFiles
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.link import messages as m
from prefixgate.gateway.link.rpc import Handlers, NoAnswer, Rpc
from prefixgate.gateway.link.transport import Link
from prefixgate.replicas.control.scaling import Demand
from prefixgate.replicas.fleet import Fleet, Prepared
from prefixgate.replicas.health.probe import ProbeClient
from prefixgate.replicas.replica import State
from prefixgate.replicas.state_store import StateError, StateRow, StateStore
from prefixgate.replicas.tasks import Tasks, until_tick

_log = logging.getLogger(__name__)

RELAY_SILENT_BEATS = 24  # A relay that misses this many heartbeats loses its link and its leases.

_TIMER_RESOLUTION_S = 0.001
_FIRST_LOOK_S, _POLL_S = 1.5, 0.02
_TIDY_S = 60
_MEASURE_S = 2  # The load is sampled as often as the gauges are read, and at least this often.
_NOT_ORDERS = {"quota", "settings", "usage"}


class CoreServer:
    def __init__(
        self,
        settings: Settings,
        runtime_dir: Path | None,
        store: StateStore,
        differing_files: Callable[[], list[str]],
        describe_batches: DescribeBatches,
    ) -> None:
        """`differing_files` lists the gateways whose files are outdated. Raises SettingsError."""
        self.core = core = Core(settings, store, monotonic, self._wake_at)
        self._announcer = Announcer(core)
        self.fleet = Fleet(settings, core, runtime_dir, self._announcer, store)
        self.traffic = Traffic(core, monotonic())
        self._store = store
        self._client = ProbeClient()
        self._usage = UsageFiles(core, store)
        self._judge = FailureJudge(self.fleet, self._client, core.retry_budget, core.quarantine)
        status = Status(core, self.fleet, self.traffic, differing_files, describe_batches)
        self.admin = AdminHandlers(
            core, self.fleet, self.traffic, status, self._usage, self._client
        )
        self._linked: set[RelayPeer] = set()  # This includes those that are not welcomed yet.
        self._settling = asyncio.Lock()  # It is held while any relay has settings prepared.
        self._timer: asyncio.TimerHandle | None = None
        self._due = inf
        self._plans: Prepared | None = None
        self._tasks = Tasks()

    async def prepare(self) -> None:
        """Do the slow part of a start, during which another core may still be running."""
        self._plans = await self.fleet.prepare(self.core.settings)

    async def start(self, indexes: dict[str, bytes], *, successor: bool) -> None:
        """Raises SettingsError. `stop` must follow either way."""
        self._store.on_write = self._share_state
        self.core.quotas.restore(monotonic())
        if successor:
            self.core.expect_relays()
        await self.fleet.start(self._plans, successor=successor)
        if successor or indexes:  # The relays' last table is better than one that is half made.
            for _ in range(int(_FIRST_LOOK_S / _POLL_S)):
                if all(map(_has_been_seen, self.core.serving)):
                    break
                await asyncio.sleep(_POLL_S)
            self.core.restore(indexes)
            self.core.expect_relays()
        self._tasks.keep_running(self._keep_saving_debts)
        self._tasks.keep_running(self._keep_tidying)
        self._tasks.keep_running(self._keep_measuring)

    def hang_up(self) -> None:
        """Close the links to all relays, which first hear the latest debts."""
        self._tasks.cancel()
        self.core.quotas.save(monotonic())
        for peer in list(self._linked):
            peer.link.close()

    async def stop(self, *, keep_replicas: bool = False) -> None:
        self.hang_up()
        if self._timer:
            self._timer.cancel()
        self.admin.close()
        self.core.quarantine.close()
        await self._client.aclose()
        if keep_replicas:
            await self.fleet.detach()
        await self.fleet.stop()

    def greet(self, link: Link, hello: m.Hello) -> None:
        """Take over a link whose first message this was."""
        if cause := m.mismatch(hello, self.core.settings):
            link.send(m.Rejected(cause))
            link.close()  # What else another version sends may be unreadable.
            return
        peer = RelayPeer(hello, link)
        peer.rpc = Rpc(link, self._handlers(peer))
        link.on_message, link.on_close = peer.rpc.handle, partial(self._drop, peer)
        self._linked.add(peer)
        self._tasks.start(self._welcome(peer))

    async def apply(
        self, settings: Settings, before_commit: Callable[[], None] = lambda: None
    ) -> None:
        """Adopt new settings everywhere, or raise SettingsError and change nothing."""
        async with self._settling:
            check_change(self.core.settings, settings)
            prepared = self.core.prepare(settings)
            try:
                asked = (_prepare(peer, settings) for peer in self.core.peers)
                for refusal in await asyncio.gather(*asked):
                    if refusal:
                        raise SettingsError(refusal)
                plans = await self.fleet.prepare(settings)
                before_commit()
            except BaseException:
                self.core.broadcast(m.Commit(apply=False))
                raise
            self.core.broadcast(m.Commit(apply=True))
            self.core.commit(prepared)
            self.fleet.commit(plans)
        await self._announcer.barrier()

    def _handlers(self, peer: RelayPeer) -> Handlers:
        """What the core does with each message and question from this relay."""
        core, traffic = self.core, self.traffic
        return {
            m.Admit: partial(core.admit, peer),
            m.Submit: partial(core.submit, peer),
            m.FirstToken: partial(core.first_token, peer),
            m.Done: partial(core.done, peer),
            m.RequestEnded: partial(self._end_request, peer),
            m.RecordSummary: lambda summary: traffic.record_summary(peer, summary, monotonic()),
            m.Unauthorized: lambda _: traffic.record_unauthorized(peer, monotonic()),
            m.ResponseStored: lambda told: core.stored.record(told.response, told.holder),
            m.SpentAlone: lambda spent: core.quotas.add(spent.by_account, monotonic()),
            m.RelayStats: partial(self._record_stats, peer),
            m.StateRows: self._merge_state,
            m.Unreachable: lambda told: self._judge.take_out(told.replica, told.generation),
            m.AttemptFailed: self._judge_failure,
            m.Locate: self._locate,
            m.Preview: self._preview,
            m.AbortRequests: partial(abort_requests, core),
            m.CountRequests: self._count_requests,
            m.IdentifySession: core.identify_session,
            m.FinishSession: self._finish_session,
            m.AdminCall: self.admin.answer,
        }

    async def _welcome(self, peer: RelayPeer) -> None:
        async with self._settling:
            refusal = await _prepare(peer, self.core.settings)
            peer.link.send(m.Commit(apply=not refusal))
            if refusal:
                peer.link.send(m.Rejected(refusal.rstrip(".")))
            elif not peer.link.closed:
                if self.core.settings.cluster:
                    peer.link.send(m.StateRows(self._store.export()))
                self.core.welcome(peer)

    def _drop(self, peer: RelayPeer) -> None:
        self._linked.discard(peer)
        peer.rpc.close()
        self.core.drop(peer)

    def _end_request(self, peer: RelayPeer, ended: m.RequestEnded) -> None:
        if ended.sampled and (model := self.core.models.get(ended.report.model)):
            model.sampled_turns.add(ended.sampled)
        if ended.done:
            self.core.done(peer, ended.done)
        now = monotonic()
        if ended.charge:
            self.core.quotas.charge(ended.charge, now)
        self.traffic.record_report(peer, ended.report)
        for summary in ended.summaries:
            self.traffic.record_summary(peer, summary, now)

    def _record_stats(self, peer: RelayPeer, stats: m.RelayStats) -> None:
        self.traffic.record_stats(peer, stats, monotonic())
        peer.stats = stats
        self.core.record_output(peer, stats.output)
        if stats.usage_file:
            self._usage.record_in_use(peer, stats.usage_file)

    async def _judge_failure(self, failure: m.AttemptFailed) -> m.RetryVerdict:
        core, known = self.core, self.fleet.replicas.get(failure.replica)
        model = core.models.get(known.model) if known else None
        self.traffic.activity.attempt_failed(
            model.name if model else None, failure.replica, failure.cause, monotonic()
        )
        replica = self._judge.living(failure.replica, failure.generation)
        held = (ticket.submit.digest for ticket in (core.tickets_on(replica) if replica else ()))
        outliers = model.outliers if model else None
        return await self._judge.judge(failure, core.settings.retry, outliers, held)

    async def _locate(self, asked: m.Locate) -> m.ResponseOwner:
        if known := self.core.stored.holder(asked.response):
            return known
        return await self._usage.owner_of(asked.response) if asked.thorough else m.ResponseOwner()

    async def _preview(self, asked: m.Preview) -> m.Grant:
        return self.core.preview(asked)

    async def _count_requests(self, asked: m.CountRequests) -> int:
        models = filter(None, map(self.core.models.get, asked.models))
        return sum(len(it.waiting) + sum(map(len, it.running.values())) for it in models)

    async def _finish_session(self, told: m.FinishSession) -> None:
        for model in self.core.models.values():
            model.scheduler.sessions.finish(told.account, told.session)

    def _share_state(self, rows: list[StateRow]) -> None:
        if self.core.settings.cluster:
            self.core.broadcast(m.StateRows(rows))

    def _merge_state(self, copy: m.StateRows) -> None:
        """Another gateway's copy may hold what happened while this one was away."""
        try:
            if newer := self._store.merge(copy.rows):
                self._share_state(newer)
            kinds = {row.kind for row in newer}
            if "quota" in kinds:
                self.core.quotas.restore(monotonic())
            if kinds - _NOT_ORDERS:
                self.fleet.reload_orders()
        except StateError as error:
            _log.error("The state of another gateway could not be stored: %s", error)

    def _wake_at(self, due: float) -> None:
        if due < self._due:
            if self._timer:
                self._timer.cancel()
            delay = max(due - monotonic(), 0) + _TIMER_RESOLUTION_S
            self._due, self._timer = due, asyncio.get_running_loop().call_later(delay, self._wake)

    def _wake(self) -> None:
        self._due, self._timer = inf, None
        self.core.start_due(monotonic())

    async def _keep_saving_debts(self) -> None:
        while True:
            await asyncio.sleep(until_tick(SAVE_EVERY_S))
            self.core.quotas.set_relays(len(self.core.peers))
            self.core.quotas.save(monotonic())

    async def _keep_measuring(self) -> None:
        while True:
            demands = {}
            for model in self.core.serving:
                model.measure(self.fleet.start_s(model.name), monotonic())
                demands[model.name] = Demand(model.wanted.need, model.cache_values)
                await asyncio.sleep(0)
            self.fleet.follow_demand(demands)
            await asyncio.sleep(min(_MEASURE_S, max(self.core.settings.health.interval_s, 0.25)))

    async def _keep_tidying(self) -> None:
        while True:
            await asyncio.sleep(_TIDY_S)
            self.traffic.forget_the_gone()


def _has_been_seen(model: ModelPool) -> bool:
    listed = [replica for replica in model.replicas.values() if not replica.launched]
    return bool(model.replicas) and all(replica.state is not State.STARTING for replica in listed)


async def _prepare(peer: RelayPeer, settings: Settings) -> str | None:
    """Return why the relay cannot take them. One that has left gets them when it comes back."""
    try:
        with suppress(NoAnswer):
            await peer.rpc.ask(m.Prepare(settings))
    except ApiError as error:
        return error.message
    return None
