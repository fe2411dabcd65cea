"""A gateway's place at the core: it runs one, or carries its relays' links to the one that does.

What is each gateway's own stays here either way: its settings file, and its processes' metrics.
"""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from msgspec.structs import replace
from prometheus_client import generate_latest

from prefixgate.config.changes import check_change, with_own_parts
from prefixgate.config.errors import SettingsError
from prefixgate.config.settings import Settings
from prefixgate.gateway.core.metrics import Processes
from prefixgate.gateway.core.server import CoreServer
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.link import messages as m
from prefixgate.gateway.link.rpc import NoAnswer, Rpc
from prefixgate.gateway.link.transport import DirectLink, Link
from prefixgate.gateway.runtime.index_snapshots import Indexes, IndexSnapshotStore
from prefixgate.gateway.runtime.reload import Reloader, SettingsFile
from prefixgate.replicas.state_store import StateError, StateRow, StateStore
from prefixgate.replicas.tasks import Tasks

if TYPE_CHECKING:
    from prefixgate.gateway.runtime.election import GatewayPeer, LeaderElection

_log = logging.getLogger(__name__)

_ELECTION_S = 0.25


class CoreLocator:
    def __init__(
        self,
        settings: Settings,
        source: SettingsFile | None,
        gateway: str,
        store: StateStore,
        runtime_dir: Path | None = None,
    ) -> None:
        self.settings = settings  # Those of this gateway's own file.
        self.running: CoreServer | None = None
        self.reloader = Reloader(source, self.apply, settings)
        self.on_settings: list[Callable[[Settings], None]] = []  # Told of each that is applied.
        self.closing = False
        self._gateway, self._runtime_dir = gateway, runtime_dir
        self._snapshots = IndexSnapshotStore(runtime_dir) if runtime_dir else None
        self._store = store
        self._successor = False  # Relays may have requests open that another core placed.
        self._election: LeaderElection | None = None
        self._next: CoreServer | None = None
        self._followed: GatewayPeer | None = None
        self._relays: dict[Link, int] = {}  # With their pids.
        self._callers: WeakSet[Link] = WeakSet()  # Other gateways, even before they speak.
        self._tasks = Tasks()
        self._hurrying: asyncio.Task[None] | None = None

    async def prepare(self) -> None:
        """Raises SettingsError if no core could start here. It disturbs no running one."""
        self._next = CoreServer(self.settings, self._runtime_dir, self._store)
        await self._next.prepare()

    async def start(
        self, cluster_port: socket.socket | None = None, *, successor: bool = False
    ) -> None:
        """Raises SettingsError. `stop` must follow either way."""
        self._successor = successor
        if self.settings.cluster and cluster_port:
            from prefixgate.gateway.runtime.election import LeaderElection  # Slow to load.

            hello = m.hello_from(self._gateway, self.settings)
            self._election = LeaderElection(self.settings, self.settings.cluster, hello)
            await self._election.start(cluster_port, self._accept_gateway)
            await self._follow(await self._election.find_core())
            self._tasks.keep_running(partial(self._keep_electing, self._election))
        else:
            await self._follow(None)
        self._tasks.keep_running(self.reloader.watch)
        if successor:
            await self.reloader.catch_up(self.settings)
        self._successor = True

    def keep_index(self, *, replaceable: bool) -> None:
        """From now on, if a core may follow this one. `replaceable`: it has its own process."""

        async def export() -> Indexes:
            if self.running is None:
                indexes: Indexes = await self._ask_core(m.Export(), Indexes)
                return indexes
            wanted = replaceable or self.settings.health.orphan_s
            return self.running.core.export() if wanted else {}

        if self._snapshots:
            self._tasks.keep_running(partial(self._snapshots.keep_writing, export))

    def hurry(self) -> None:
        """The replicas are ended with no grace."""
        if self.running:
            self._hurrying = self._hurrying or asyncio.create_task(
                self.running.fleet.stop(now=True)
            )

    async def stop(self, *, keep_replicas: bool = False) -> None:
        self.closing = True
        self._tasks.cancel()
        self.reloader.close()
        for link in [*self._relays, *self._callers]:
            link.close()
        if self._election:
            await self._election.stop()
        if self._snapshots and keep_replicas and self.running:
            self._snapshots.write(self.running.core.export())
        elif self._snapshots and not keep_replicas:
            self._snapshots.discard()
        if self._next:
            await self._next.stop(keep_replicas=True)
        if self.running:
            await self.running.stop(keep_replicas=keep_replicas)
        self._store.close()

    def dial(self) -> Link:
        """For a relay in this process."""
        link = DirectLink()
        self.accept(link.other)
        return link

    def accept(self, link: Link) -> None:
        """From one of this gateway's relays."""
        link.on_message = partial(self._bridge, link)

    async def apply(self, settings: Settings) -> None:
        """Adopts new settings on every gateway, or raises SettingsError and changes nothing."""
        if self.closing:
            raise SettingsError("the gateway is stopping.")
        check_change(self.settings, settings)
        old, self.settings = self.settings, settings
        try:
            if self.running:
                await self.running.apply(settings)
            else:
                await self._ask_core(m.Propose(settings), None)
        except (ApiError, SettingsError) as error:
            self.settings = old
            raise SettingsError(str(error)) from None
        for follow in self.on_settings:
            follow(settings)

    def _bridge(self, link: Link, hello: m.Hello) -> None:
        if self.closing or not (core := self._dial_core()):
            link.close()
            return
        rpc = Rpc(link, self._answer_relay)

        def up(message: m.Message) -> None:
            if isinstance(message, m.Ask) and isinstance(message.question, m.Show | m.Reload):
                rpc.handle(message)
            else:
                core.send(message)

        def down(message: m.Message) -> None:
            if isinstance(message, m.StateRows):
                self._keep_copy(message.rows)
                return
            if isinstance(message, m.Ask) and isinstance(message.question, m.Prepare):
                try:
                    ours = with_own_parts(message.question.settings, self.settings)
                except ValueError as error:
                    core.send(m.Answer(message.id, None, m.Refusal.of(ApiError(400, str(error)))))
                    return
                message = m.Ask(message.id, m.Prepare(ours))
            link.send(message)

        def close() -> None:
            del self._relays[link]
            rpc.close()
            core.close()

        self._relays[link] = hello.pid
        link.on_message, link.on_close = up, close
        core.on_message, core.on_close = link.send if self.running else down, link.close
        core.send(hello)
        if self.running is None:
            core.send(m.StateRows(self._store.export()))

    def _keep_copy(self, rows: list[StateRow]) -> None:
        try:
            self._store.merge(rows)
        except StateError as error:
            _log.error("This gateway cannot keep a copy of the core's state: %s", error)

    def _dial_core(self) -> Link | None:
        if self.running is None:
            return self._followed.dial() if self._followed else None
        link = DirectLink()
        link.other.on_message = partial(self.running.greet, link.other)
        return link

    async def _ask_core(self, question: m.Question, kind: Any) -> Any:
        if self._followed is None:
            raise NoAnswer
        return await self._followed.rpc.ask(question, kind)

    async def _answer_relay(self, question: m.Show | m.Reload) -> bytes | str | None:
        reloader = self.reloader
        path = str(reloader.source.path) if reloader.source else None
        if isinstance(question, m.Reload):
            try:
                await reloader.reload()
            except SettingsError as error:
                raise ApiError(400, f"The old settings stay in force: {error}") from None
            return path
        problem = reloader.refusal or (self._election.problem if self._election else None)
        reload_status = m.ReloadStatus(
            self._gateway, path, problem, reloader.applied, reloader.refused
        )
        show = replace(question, reload_status=reload_status)
        page: bytes = await (
            self._answer_gateway(show) if self.running else self._ask_core(show, bytes)
        )
        if show.page == "metrics":
            page += generate_latest(Processes({os.getpid(), *self._relays.values()}))
        return page

    def _accept_gateway(self, link: Link) -> Link:
        """Another gateway's link is for one of its relays, or else for its own questions."""

        def first(message: m.Message) -> None:
            if not isinstance(message, m.Hello):
                Rpc.on(link, self._answer_gateway)
                link.on_message(message)
            elif self.running:
                self.running.greet(link, message)
            else:
                link.close()

        link.on_message = first
        self._callers.add(link)
        return link

    async def _answer_gateway(
        self, question: m.Join | m.Propose | m.Show | m.Export | m.ExportState
    ) -> Any:
        if isinstance(question, m.ExportState):
            return self._store.export()
        if isinstance(question, m.Join):
            if cause := m.mismatch(question.hello, self.settings):
                raise ApiError(409, cause)
            if question.hello.gateway == self._gateway:
                return "yourself"
            return "core" if self.running else "follower"
        if self.running is None:
            raise NoAnswer
        if isinstance(question, m.Show):
            return await self.running.admin.show(question)
        if isinstance(question, m.Export):
            return self.running.core.export()
        try:
            return await self.running.apply(with_own_parts(question.settings, self.settings))
        except (SettingsError, ValueError) as error:
            raise ApiError(400, str(error)) from None

    async def _keep_electing(self, election: "LeaderElection") -> None:
        while True:
            await asyncio.sleep(_ELECTION_S)
            try:
                await self._follow(await election.find_core())
            except SettingsError as error:
                _log.error("This gateway cannot be the core: %s", error)

    async def _follow(self, core: "GatewayPeer | None") -> None:
        """None: run one here."""
        before, self._followed = self._followed, core
        if core is before and (core or self.running):
            return
        for link in list(self._relays):
            link.close()
        if core:
            _log.info("The core is the gateway at %s.", core.address)
            running, self.running, self._next = self.running or self._next, None, None
            if running:
                await running.stop()
            return
        running = self._next or CoreServer(self.settings, self._runtime_dir, self._store)
        self._next = None
        try:
            if self._election:
                self._store.merge(await self._election.borrow_state())
            indexes = await self._election.borrow_index() if self._election else {}
            indexes = indexes or (self._snapshots.read() if self._snapshots else {})
            await running.start(indexes, successor=self._successor)
        except BaseException:
            await running.stop(keep_replicas=True)
            raise
        self.running = running
        if self._election:
            _log.info("This gateway is the core.")
