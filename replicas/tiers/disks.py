"""The folders that launched replicas share, as the gateway sees them: each has a janitor."""

import asyncio
import logging
from array import array
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from msgspec import msgpack

from prefixgate.replicas.replica import Engine, FleetError, Observer, Replica, State
from prefixgate.replicas.tasks import cancel, spawn
from prefixgate.replicas.tiers import janitor
from prefixgate.replicas.tiers.janitor import JanitorOrder, JanitorReport, Use
from prefixgate.routing.messages import (
    BlocksRemoved,
    BlocksStored,
    CacheCleared,
    CacheEvent,
    DiskDropped,
    Medium,
)

_log = logging.getLogger(__name__)
_ORDER_S = 0.25
_RETRY_S = 5
_LAST_S = 2
# The most events that wait for a janitor. Older ones are lost, which only blurs its ranking.
_MAX_USES = 200_000
_DROPS_AT_ONCE = 1024  # So that the index takes them between two turns of the loop.
_NOTABLE = 0.05  # A change in a folder's size that is worth announcing.


class DiskHost(Protocol):
    """A machine that has a disk tier: this one, or a node of a Ray cluster."""

    @property
    def host(self) -> str: ...

    def janitor(
        self, disk: Path
    ) -> AbstractAsyncContextManager[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
        """Run a janitor for the folder, and give its output and its input."""

    async def empty(self, weights: Path) -> None:
        """Delete every block in this subfolder."""


class _Place(NamedTuple):
    host: DiskHost
    path: Path


@dataclass(slots=True)
class _User:
    replica: Replica
    host: DiskHost
    folder: Path  # The subfolder for its weights.
    update: Callable[..., None]
    sized: Callable[[float], None]  # It is called with the bytes that a token takes.

    @property
    def place(self) -> _Place:
        return _Place(self.host, self.folder.parent)


@dataclass(slots=True)
class _Disk:
    uses: deque[Use] = field(default_factory=lambda: deque(maxlen=_MAX_USES))
    task: asyncio.Task[None] | None = None


class Disks:
    """Runs a janitor for each disk tier, and passes on what it deletes to the prefix index."""

    def __init__(self, observer: Observer, local: DiskHost) -> None:
        self._observer, self._local = observer, local
        self._caps: dict[Path, int | None] = {}
        self._named: set[_Place] = set()  # The folders on this machine that the settings name.
        self._disks: dict[_Place, _Disk] = {}
        self._users: dict[str, _User] = {}  # By replica.

    def follow(self, caps: dict[Path, int | None], *, here: bool) -> None:
        """Apply the settings' caps. A folder that they drop keeps its cap while it is in use."""
        self._caps |= caps
        self._named = {_Place(self._local, path) for path in caps if here}
        for place in self._named:
            self._disk(place)

    def attach(
        self,
        replica: Replica,
        host: DiskHost,
        folder: Path,
        update: Callable[..., None],
        sized: Callable[[float], None],
    ) -> None:
        self._users[replica.id] = user = _User(replica, host, folder, update, sized)
        self._disk(user.place)

    def name_for(self, replica: Replica) -> str | None:
        """The name under which the index knows its store. Each node has a store of its own."""
        user = self._users.get(replica.id)
        return self._name(user.host, user.folder.name) if user else None

    def detach(self, replica: Replica) -> None:
        self.cleared(replica)
        self._users.pop(replica.id, None)

    def cleared(self, replica: Replica) -> None:
        for engine in replica.engines:
            self.record(engine, [CacheCleared()])

    def record(self, engine: Engine, events: Iterable[CacheEvent]) -> None:
        if (user := self._users.get(engine.replica.id)) is None:
            return
        whose, uses = (user.folder.name, engine.id), self._disk(user.place).uses
        for event in events:
            if isinstance(event, BlocksStored):
                uses.append(Use(*whose, "stored", _packed(event.hashes), event.parent))
            elif isinstance(event, BlocksRemoved) and event.medium is Medium.GPU:
                uses.append(Use(*whose, "removed", _packed(event.hashes)))
            elif isinstance(event, CacheCleared):
                uses.append(Use(*whose, "cleared"))

    async def empty(self, folders: Iterable[Path]) -> None:
        """Delete every block in these subfolders, on every machine. Raises FleetError.

        A node on which no engine uses a subfolder empties it before the next one starts there.
        """
        for folder in list(folders):
            users = [user for user in self._users.values() if user.folder == folder]
            running = (user.host for user in users if user.replica.state is not State.STOPPED)
            for host in {self._local, *running}:
                try:
                    await host.empty(folder)
                except OSError as error:
                    if host is self._local or any(
                        it.replica.pid for it in users if it.host == host
                    ):
                        raise FleetError(f"The disk tier cannot be emptied: {error}.") from None
            for host in {user.host for user in users}:
                self._send(_Place(host, folder.parent), folder.name, None)

    def close(self) -> None:
        self._named, self._users = set(), {}

    async def finished(self) -> None:
        """Give each janitor a moment to write down what it knows."""
        if tasks := [disk.task for disk in self._disks.values() if disk.task]:
            await asyncio.wait(tasks, timeout=_LAST_S)
            await cancel(*tasks)

    def _name(self, host: DiskHost, weights: str) -> str:
        return weights if host is self._local else f"{weights}@{host.host}"

    def _disk(self, place: _Place) -> _Disk:
        if place not in self._disks:
            self._disks[place] = disk = _Disk()
            disk.task = spawn(self._look_after(place, disk), f"janitor of {place.path}")
        return self._disks[place]

    def _users_of(self, place: _Place) -> list[_User]:
        return [user for user in self._users.values() if user.place == place]

    def _wanted(self, place: _Place) -> bool:
        return place in self._named or bool(self._users_of(place))

    async def _look_after(self, place: _Place, disk: _Disk) -> None:
        while self._wanted(place):
            try:
                await self._employ(place, disk)
            except (OSError, EOFError) as error:
                name = self._name(place.host, str(place.path))
                _log.warning(
                    "%s is not being trimmed just now, so it may outgrow `cache.disk_mb`: %s.",
                    name,
                    error,
                )
                await asyncio.sleep(_RETRY_S)
        del self._disks[place]

    async def _employ(self, place: _Place, disk: _Disk) -> None:
        async with place.host.janitor(place.path) as (reports, orders):
            last = False
            while not last:
                await asyncio.sleep(_ORDER_S)
                last = not self._wanted(place)
                in_use = [user.folder.name for user in self._users_of(place)]
                if orders.is_closing():
                    raise EOFError("the process that trims it has ended")
                cap = self._caps.get(place.path)
                orders.write(janitor.framed(JanitorOrder(cap, in_use, [*disk.uses], last)))
                disk.uses.clear()
                length = int.from_bytes(await reports.readexactly(janitor.LENGTH_BYTES))
                if report := msgpack.decode(
                    await reports.readexactly(length), type=JanitorReport | None
                ):
                    await self._announce(place, report)

    async def _announce(self, place: _Place, report: JanitorReport) -> None:
        users = self._users_of(place)
        for user in users:
            replica, block_bytes = user.replica, report.block_bytes.get(user.folder.name)
            if block_bytes and replica.block_size:
                user.sized(block_bytes / replica.block_size)
                tokens = report.cap_bytes // block_bytes * replica.block_size
                if abs(tokens - (replica.disk_tokens or 0)) > _NOTABLE * tokens:
                    user.update(disk_tokens=tokens)
        for name, packed in report.dropped.items():
            hashes = array("Q", packed or b"")
            for start in range(0, len(hashes) or 1, _DROPS_AT_ONCE):
                some = hashes[start : start + _DROPS_AT_ONCE].tolist() if packed else None
                self._send(place, name, some)
                await asyncio.sleep(0)

    def _send(self, place: _Place, weights: str, hashes: list[int] | None) -> None:
        """Report dropped blocks once for each pool, through a ready replica if there is one."""
        dropped = DiskDropped(self._name(place.host, weights), hashes)
        replicas = [user.replica for user in self._users_of(place) if user.folder.name == weights]
        replicas.sort(key=lambda replica: replica.routable)
        for replica in {(each.model, each.prefills): each for each in replicas}.values():
            self._observer.cache_events(replica.engines[0], [dropped])


def _packed(hashes: list[int]) -> bytes:
    return array("Q", hashes).tobytes()
