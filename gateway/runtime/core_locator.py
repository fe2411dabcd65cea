"""A gateway's way to the core: it runs one, or carries its relays' links to the one that does.

What is each gateway's own stays here either way: its settings file, its copy of the state store,
and its processes' metrics.
"""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from msgspec.structs import replace
from prometheus_client import generate_latest

from prefixgate.config.changes import check_change, with_own_parts
from prefixgate.config.errors import SettingsError
from prefixgate.config.settings import Settings
from prefixgate.gateway.batch.overview import describe_open_batches
from prefixgate.gateway.body import dumps
from prefixgate.gateway.core.metrics import Processes
from prefixgate.gateway.core.server import RELAY_SILENT_BEATS, CoreServer
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.link import messages as m
from prefixgate.gateway.link.rpc import Handlers, NoAnswer, Rpc
from prefixgate.gateway.link.transport import DirectLink, Link
from prefixgate.gateway.runtime.index_snapshots import Indexes, IndexSnapshotStore
from prefixgate.gateway.runtime.reload import Reloader, SettingsFile
from prefixgate.gateway.runtime.settings_history import SettingsHistory
from prefixgate.replicas.state_store import StateError, StateRow, StateStore
from prefixgate.replicas.tasks import Tasks

if TYPE_CHECKING:
    from prefixgate.gateway.runtime.election import GatewayPeer, LeaderElection

_log = logging.getLogger(__name__)

_ELECTION_S = 0.25
_RELOAD = ("POST", "/admin/reload")
_OUTDATED = (
    "It differs from the cluster's newer settings. Copy those settings into this file. Or, to "
    "apply this file everywhere, run `prefixgate reload` at this gateway."
)


class CoreLocator:
    def __init__(
        self,
        settings: Settings,
        source: SettingsFile | None,
        gateway: str,
        store: StateStore,
        runtime_dir: Path | None = None,
    ) -> None:
        self.file_settings = settings  # The last that were accepted from this gateway's own file.
        self.running: CoreServer | None = None
        self.reloader = Reloader(source, self.apply, lambda: self.file_settings)
        self.on_settings: list[Callable[[Settings], None]] = []  # Each is called after a reload.
        self.closing = False
        self._gateway, self._runtime_dir, self._store = gateway, runtime_dir, store
        self._snapshots = IndexSnapshotStore(runtime_dir) if runtime_dir else None
        self._successor = False  # Relays may have requests open that another core placed.
        self._next: CoreServer | None = None  # It is prepared, and has not started.
        self._relays: dict[Link, int] = {}  # The links of this gateway's relays, and their pids.
        self._tasks = Tasks()
        self._hurrying: asyncio.Task[None] | None = None

        # The rest is used only in a cluster.
        cluster = settings.cluster
        self._history = SettingsHistory(store, settings, cluster) if cluster else None
        self._file_state = self._history.state_of(settings) if self._history else "unchanged"
        self._election: LeaderElection | None = None
        self._followed: GatewayPeer | None = None
        self._standby_settings = settings  # Those in force, while another gateway is the core.
        self._in_step = False  # The followed core has given its settings to a relay of ours.
        self._proposed: Settings | None = None
        self._prepared: dict[Link, Settings] = {}  # What each relay was last asked to prepare.
        self._callers: WeakSet[Link] = WeakSet()  # Other gateways, even before they speak.
        self._members: dict[str, m.Join] = {}  # The latest from each other gateway.

    @property
    def settings(self) -> Settings:
        """The settings in force. In a cluster, they may come from another gateway's file."""
        return self.running.core.settings if self.running else self._standby_settings

    async def prepare(self) -> None:
        """Raises SettingsError if no core could start here. It disturbs no running one."""
        self._next = await self._prepared_core(self.file_settings)

    async def start(
        self, cluster_port: socket.socket | None = None, *, successor: bool = False
    ) -> None:
        """Raises SettingsError. `stop` must follow either way."""
        self._successor = successor
        settings = self.file_settings
        if settings.cluster and cluster_port and self._history:
            from prefixgate.gateway.runtime.election import LeaderElection  # It is slow to load.

            self._election = LeaderElection(settings, settings.cluster, self._join_request)
            await self._election.start(cluster_port, self._accept_gateway)
            await self._follow(await self._election.find_core())
            self._tasks.keep_running(partial(self._keep_electing, self._election))
            self._tasks.keep_running(partial(self._keep_newest_in_force, self._history))
        else:
            await self._follow(None)
        self._tasks.keep_running(self.reloader.watch)
        if successor:
            await self.reloader.catch_up()
        self._successor = True

    def keep_index(self, *, replaceable: bool) -> None:
        """Keep saving the index, if another core may follow. A `replaceable` one always may."""

        async def export() -> Indexes:
            if self.running is None:
                indexes: Indexes = await self._ask_core(m.ExportIndex(), Indexes)
                return indexes
            wanted = replaceable or self.settings.health.orphan_s
            return self.running.core.export() if wanted else {}

        if self._snapshots:
            self._tasks.keep_running(partial(self._snapshots.keep_writing, export))

    def hurry(self) -> None:
        """End the replicas with no grace."""
        if self.running:
            self._hurrying = self._hurrying or asyncio.create_task(
                self.running.fleet.stop(now=True)
            )

    async def stop(self, *, keep_replicas: bool = False) -> None:
        self.closing = True
        self._tasks.cancel()
        self.reloader.close()
        if self.running:
            self.running.hang_up()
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

    # Settings.

    async def apply(self, settings: Settings) -> None:
        """Adopt this gateway's settings everywhere, or raise SettingsError and change nothing."""
        if self.closing:
            raise SettingsError("the gateway is stopping.")
        check_change(self.file_settings, settings)
        self._proposed = settings
        try:
            await self._offer(settings, "edited")
        finally:
            self._proposed = None
        self.file_settings = settings
        self._mark_file_seen()
        for follow in self.on_settings:
            follow(settings)

    async def _offer(self, file: Settings, state: m.FileState) -> None:
        """Put the settings of this gateway's file to the core. Raises SettingsError."""
        if self.running:
            await self._apply_if_newer(self.running, file, state)
            return
        try:
            await self._ask_core(m.Propose(file, state), None)
        except ApiError as error:
            raise SettingsError(error.message) from None

    async def _apply_if_newer(self, core: CoreServer, file: Settings, state: m.FileState) -> None:
        if self._history is None:
            await core.apply(file)
        elif self._history.wins(file, state):
            await core.apply(file, before_commit=partial(self._history.record, file))

    def _mark_file_seen(self) -> None:
        self._file_state = "unchanged"
        if self._history:
            self._history.mark_seen(self.file_settings)

    async def _keep_newest_in_force(self, history: SettingsHistory) -> None:
        """Check once for each core, and again whenever the history has changed."""
        checked = None
        while True:
            await asyncio.sleep(_ELECTION_S)
            situation = self.running or self._followed, history.newest
            if situation == checked or self._proposed or not (self.running or self._in_step):
                continue
            checked = situation
            try:
                if not self._file_is_in_force():
                    await self._offer(self.file_settings, self._file_state)
                if self._file_state != "unchanged":
                    self._mark_file_seen()
                if self.running and history.digest(self.settings) != history.newest:
                    await self.running.apply(history.without_revoked_keys(self.settings))
            except SettingsError as error:
                _log.error("The cluster's newest settings could not be applied: %s", error)

    def _file_is_in_force(self) -> bool:
        history = self._history
        return not history or history.digest(self.file_settings) == history.digest(self.settings)

    def _differing_files(self) -> list[str]:
        """The addresses of the gateways whose files are not what is in force."""
        if not (self._history and self.running):
            return []
        present = {peer.hello.gateway for peer in self.running.core.peers}
        members = [join for gateway, join in self._members.items() if gateway in present]
        in_force = self._history.digest(self.settings)
        files = (self._join_request(), *members)
        return sorted(join.address for join in files if join.file_digest != in_force)

    # The links of this gateway's relays.

    def dial(self) -> Link:
        """Open a link for a relay in this process."""
        link = DirectLink()
        self.accept(link.other)
        return link

    def accept(self, link: Link) -> None:
        link.close_if_silent(RELAY_SILENT_BEATS)
        link.on_message = partial(self._bridge, link)

    def _bridge(self, relay: Link, hello: m.Hello) -> None:
        """Join a relay's link to the core. Most messages pass through untouched."""
        if self.closing or not (core := self._dial_core()):
            relay.close()
            return
        reloads = Rpc(relay, {m.AdminCall: self._reload})

        def to_core(message: m.Message) -> None:
            if not (isinstance(message, m.Ask) and isinstance(message.question, m.AdminCall)):
                core.send(message)
            elif (message.question.method, message.question.path) == _RELOAD:
                reloads.handle(message)
            else:
                core.send(m.Ask(message.id, self._with_own_state(message.question)))

        def close() -> None:
            del self._relays[relay]
            self._prepared.pop(relay, None)
            reloads.close()
            core.close()

        self._relays[relay] = hello.pid
        relay.on_message, relay.on_close = to_core, close
        core.on_message = relay.send if self.running else partial(self._from_followed, core, relay)
        core.on_close = relay.close
        core.send(hello)
        if self.running is None:
            core.send(m.StateRows(self._store.export()))

    def _from_followed(self, core: Link, relay: Link, message: m.Message) -> None:
        """Pass on a message from another gateway's core, keeping our own parts of its settings."""
        if isinstance(message, m.StateRows):
            self._keep_copy(message.rows)
            return
        if isinstance(message, m.Ask) and isinstance(message.question, m.Prepare):
            try:
                own = self._proposed or self.file_settings
                self._prepared[relay] = with_own_parts(message.question.settings, own)
            except SettingsError as error:
                core.send(m.Answer(message.id, None, m.Refusal.of(ApiError(400, str(error)))))
                return
            message = m.Ask(message.id, m.Prepare(self._prepared[relay]))
        elif isinstance(message, m.Commit):
            prepared = self._prepared.pop(relay, None)
            if prepared and message.apply:
                self._standby_settings, self._in_step = prepared, True
        relay.send(message)

    def _dial_core(self) -> Link | None:
        if self.running is None:
            return self._followed.dial() if self._followed else None
        link = DirectLink()
        link.other.on_message = partial(self.running.greet, link.other)
        return link

    def _with_own_state(self, call: m.AdminCall) -> m.AdminCall:
        reloader = self.reloader
        problem = reloader.refusal or (self._election.problem if self._election else None)
        reload_status = m.ReloadStatus(
            gateway=self._gateway,
            path=str(reloader.source.path) if reloader.source else None,
            problem=problem or (None if self._file_is_in_force() else _OUTDATED),
            applied=reloader.applied,
            refused=reloader.refused,
        )
        if call.path in (m.PUBLIC_METRICS, "/metrics"):
            processes = Processes({os.getpid(), *self._relays.values()})
            call = replace(call, process_metrics=generate_latest(processes))
        return replace(call, reload_status=reload_status)

    async def _reload(self, _: m.AdminCall) -> m.AdminReply:
        try:
            path = await self.reloader.reload()
        except SettingsError as error:
            raise ApiError(400, f"The old settings stay in force: {error}") from None
        return m.AdminReply(dumps({"path": str(path)}))

    def _keep_copy(self, rows: list[StateRow]) -> None:
        try:
            self._store.merge(rows)
        except StateError as error:
            _log.error("This gateway cannot keep a copy of the core's state: %s", error)

    # The links of the cluster's other gateways.

    def _accept_gateway(self, link: Link) -> Link:
        """Another gateway's link is for one of its relays, or else for its own questions."""
        handlers: Handlers = {
            m.Join: self._answer_join,
            m.Propose: self._answer_proposal,
            m.ExportIndex: self._export_index,
            m.ExportState: self._export_state,
        }

        def first(message: m.Message) -> None:
            if not isinstance(message, m.Hello):
                Rpc.on(link, handlers).handle(message)
            elif self.running:
                self.running.greet(link, message)
            else:
                link.close()

        link.on_message = first
        link.close_if_silent(RELAY_SILENT_BEATS)
        self._callers.add(link)
        return link

    def _join_request(self) -> m.Join:
        file = self.file_settings
        assert file.cluster is not None
        assert self._history is not None
        hello = m.hello_from(self._gateway, file)
        return m.Join(hello, address=file.cluster.address, file_digest=self._history.digest(file))

    async def _answer_join(self, join: m.Join) -> m.Role:
        if cause := m.mismatch(join.hello, self.settings):
            raise ApiError(409, cause)
        if join.hello.gateway == self._gateway:
            return "yourself"
        self._members[join.hello.gateway] = join
        return "core" if self.running else "follower"

    async def _answer_proposal(self, proposal: m.Propose) -> None:
        if self.running is None:
            raise NoAnswer
        try:
            settings = with_own_parts(proposal.settings, self.file_settings)
            await self._apply_if_newer(self.running, settings, proposal.file_state)
        except SettingsError as error:
            raise ApiError(400, str(error)) from None

    async def _export_index(self, _: m.ExportIndex) -> Indexes:
        if self.running is None:
            raise NoAnswer
        return self.running.core.export()

    async def _export_state(self, _: m.ExportState) -> m.GatewayState:
        return m.GatewayState(rows=self._store.export(), settings=self.settings)

    async def _ask_core(self, question: m.ToGateway, kind: Any) -> Any:
        if self._followed is None:
            raise NoAnswer
        return await self._followed.rpc.ask(question, kind)

    # Which gateway is the core.

    async def _keep_electing(self, election: "LeaderElection") -> None:
        while True:
            await asyncio.sleep(_ELECTION_S)
            try:
                await self._follow(await election.find_core())
            except SettingsError as error:
                _log.error("This gateway cannot be the core: %s", error)

    async def _follow(self, core: "GatewayPeer | None") -> None:
        """Use the core of that gateway or, for None, run one here."""
        before, self._followed = self._followed, core
        if core is before and (core or self.running):
            return
        self._in_step = False
        if self.running:
            self.running.hang_up()
        for link in list(self._relays):
            link.close()
        if core is None:
            await self._become_core()
            return
        _log.info("The core is the gateway at %s.", core.address)
        self._standby_settings = self.settings
        unused, self.running, self._next = self.running or self._next, None, None
        if unused:
            await unused.stop()

    async def _become_core(self) -> None:
        indexes: Indexes = {}
        if self._election and self._history:
            await self._prepare_newest(self._election, self._history)
            indexes = await self._election.borrow_index()
        running, self._next = self._next or await self._prepared_core(self.settings), None
        try:
            indexes = indexes or (self._snapshots.read() if self._snapshots else {})
            await running.start(indexes, successor=self._successor)
        except BaseException:
            await running.stop(keep_replicas=True)
            raise
        self.running = running
        if self._election:
            _log.info("This gateway is the core.")

    async def _prepare_newest(self, election: "LeaderElection", history: SettingsHistory) -> None:
        """Prepare the next core with the cluster's newest settings, wherever they are."""
        others = await election.borrow_state()
        self._store.merge(row for other in others for row in other.rows)
        file = self.file_settings
        if history.wins(file, self._file_state):
            await self._prepare_next(file)
            history.record(file)
            return
        for known in (self.settings, *(other.settings for other in others)):
            if history.digest(known) == history.newest:
                with suppress(SettingsError):  # They may not suit this machine.
                    newest = with_own_parts(known, file)
                    check_change(file, newest)
                    await self._prepare_next(newest)
                    return
        _log.warning(
            "This gateway's settings are older than the cluster's, which it cannot get now. "
            "It serves with its own, less the keys that have been revoked since."
        )
        await self._prepare_next(history.without_revoked_keys(self.settings))

    async def _prepare_next(self, settings: Settings) -> None:
        if self._next is None or self._next.core.settings is not settings:
            unused, self._next = self._next, await self._prepared_core(settings)
            if unused:
                await unused.stop(keep_replicas=True)

    async def _prepared_core(self, settings: Settings) -> CoreServer:
        core = CoreServer(
            settings, self._runtime_dir, self._store, self._differing_files, describe_open_batches
        )
        try:
            await core.prepare()
        except BaseException:
            await core.stop(keep_replicas=True)
            raise
        return core
