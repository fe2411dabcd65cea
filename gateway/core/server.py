"""A core at work: its clock, its fleet, and its links to the relays."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from math import inf
from pathlib import Path
from time import monotonic

from prefixgate.config.changes import check_change
from prefixgate.config.errors import SettingsError
from prefixgate.config.settings import Settings
from prefixgate.gateway.core.admin import AdminHandlers
from prefixgate.gateway.core.control import Announcer
from prefixgate.gateway.core.core import Core
from prefixgate.gateway.core.model_pool import ModelPool
from prefixgate.gateway.core.peer import RelayPeer
from prefixgate.gateway.core.traffic import Traffic
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.link import messages as m
from prefixgate.gateway.link.rpc import NoAnswer, Rpc
from prefixgate.gateway.link.transport import Link
from prefixgate.replicas.fleet import Fleet, Prepared
from prefixgate.replicas.replica import State
from prefixgate.replicas.state_store import StateError, StateRow, StateStore
from prefixgate.replicas.tasks import Tasks

_log = logging.getLogger(__name__)

_TIMER_RESOLUTION_S = 0.001
_FIRST_LOOK_S, _POLL_S = 1.5, 0.02
_ROUND_S = 1.0
_SILENT_ROUNDS = 6  # Counted in rounds, so that a stall of our own is not blamed on a relay.
_TIDY_ROUNDS = 60


class CoreServer:
    def __init__(self, settings: Settings, runtime_dir: Path | None, store: StateStore) -> None:
        """Raises SettingsError."""
        self.core = Core(settings, monotonic, self._wake_at)
        self._announcer = Announcer(self.core)
        self.fleet = Fleet(settings, self.core, runtime_dir, self._announcer, store)
        self._store = store
        self.traffic = Traffic(self.core, monotonic())
        self.admin = AdminHandlers(self.core, self.fleet, self.traffic)
        self._linked: set[RelayPeer] = set()  # Whether welcomed yet or not.
        self._settling = asyncio.Lock()  # Held while any relay has settings prepared.
        self._timer: asyncio.TimerHandle | None = None
        self._due = inf
        self._plans: Prepared | None = None
        self._tasks = Tasks()

    async def prepare(self) -> None:
        """The slow part of a start, which another core may still be running through."""
        self._plans = await self.fleet.prepare(self.core.settings)

    async def start(self, indexes: dict[str, bytes], *, successor: bool) -> None:
        """Raises SettingsError. `stop` must follow either way."""
        self._store.on_write = self._share_state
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
        self._tasks.keep_running(self._keep_watch)

    async def stop(self, *, keep_replicas: bool = False) -> None:
        self._tasks.cancel()
        for peer in list(self._linked):
            peer.link.close()
        if self._timer:
            self._timer.cancel()
        await self.admin.close()
        if keep_replicas:
            await self.fleet.detach()
        await self.fleet.stop()

    def greet(self, link: Link, hello: m.Hello) -> None:
        """Takes over a link whose first message this was."""
        if cause := m.mismatch(hello, self.core.settings):
            link.send(m.Rejected(cause))
            return
        peer = RelayPeer(hello, link, Rpc(link, self.admin.answer))
        link.on_message, link.on_close = partial(self._handle, peer), partial(self._drop, peer)
        self._linked.add(peer)
        self._tasks.start(self._welcome(peer))

    async def apply(self, settings: Settings) -> None:
        """Adopts new settings everywhere, or raises SettingsError and changes nothing."""
        async with self._settling:
            check_change(self.core.settings, settings)
            models = self.core.prepare(settings)
            try:
                asked = (_prepare(peer, settings) for peer in self.core.peers)
                for refusal in await asyncio.gather(*asked):
                    if refusal:
                        raise SettingsError(refusal)
                plans = await self.fleet.prepare(settings)
            except BaseException:
                self.core.broadcast(m.Commit(apply=False))
                raise
            self.core.broadcast(m.Commit(apply=True))
            self.core.commit(settings, models)
            self.fleet.commit(plans)
        await self._announcer.barrier()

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

    def _share_state(self, rows: list[StateRow]) -> None:
        if self.core.settings.cluster:
            self.core.broadcast(m.StateRows(rows))

    def _merge_state(self, rows: list[StateRow]) -> None:
        """Another gateway's copy may hold orders that were given while this one was away."""
        try:
            if newer := self._store.merge(rows):
                self._share_state(newer)
                self.fleet.reload_orders()
        except StateError as error:
            _log.error("The state of another gateway could not be stored: %s", error)

    def _handle(self, peer: RelayPeer, message: m.Message) -> None:
        if isinstance(message, m.Report | m.RecordSummary | m.Unauthorized):
            self.traffic.record(peer, message, monotonic())
        elif isinstance(message, m.Ask | m.Answer):
            peer.rpc.handle(message)
        elif isinstance(message, m.StateRows):
            self._merge_state(message.rows)
        elif isinstance(message, m.Unreachable):
            self.admin.crashes.take_out(message.replica, message.generation)
        else:
            self.core.handle(peer, message, monotonic())
            if isinstance(message, m.Heartbeat):
                peer.heartbeat, peer.silent_rounds = message, 0
                self.traffic.metrics[peer.hello.gateway].record_heartbeat(peer.hello.pid, message)
                peer.link.send(m.HeartbeatAck())

    def _drop(self, peer: RelayPeer) -> None:
        self._linked.discard(peer)
        peer.rpc.close()
        self.core.drop(peer)

    def _wake_at(self, due: float) -> None:
        if due < self._due:
            if self._timer:
                self._timer.cancel()
            delay = max(due - monotonic(), 0) + _TIMER_RESOLUTION_S
            self._due, self._timer = due, asyncio.get_running_loop().call_later(delay, self._wake)

    def _wake(self) -> None:
        self._due, self._timer = inf, None
        self.core.start_due(monotonic())

    async def _keep_watch(self) -> None:
        while True:
            for _ in range(_TIDY_ROUNDS):
                await asyncio.sleep(_ROUND_S)
                for peer in list(self._linked):
                    peer.silent_rounds += 1
                    if peer.silent_rounds > _SILENT_ROUNDS:
                        peer.link.close()
            self.traffic.forget_the_gone()


def _has_been_seen(model: ModelPool) -> bool:
    listed = [replica for replica in model.replicas.values() if not replica.launched]
    return bool(model.replicas) and all(replica.state is not State.STARTING for replica in listed)


async def _prepare(peer: RelayPeer, settings: Settings) -> str | None:
    """Why the relay cannot take them. One that has left gets them when it comes back."""
    try:
        with suppress(NoAnswer):
            await peer.rpc.ask(m.Prepare(settings))
    except ApiError as error:
        return error.message
    return None
