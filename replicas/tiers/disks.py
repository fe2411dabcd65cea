"""The folders that launched replicas share, as the gateway sees them: each has a janitor."""

import asyncio
import logging
import sys
from array import array
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import msgpack

from prefixgate.replicas.replica import Engine, FleetError, Observer, Replica
from prefixgate.replicas.tasks import cancel, in_thread, spawn
from prefixgate.replicas.tiers import janitor
from prefixgate.replicas.tiers.folder import empty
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


@dataclass(slots=True)
class _User:
    replica: Replica
    folder: Path  # The subfolder for its weights.
    update: Callable[..., None]
    sized: Callable[[float], None]  # It is called with the bytes that a token takes.


@dataclass(slots=True)
class _Disk:
    cap_bytes: int | None = None
    uses: deque[Use] = field(default_factory=lambda: deque(maxlen=_MAX_USES))
    task: asyncio.Task[None] | None = None


class Disks:
    """Runs a janitor for each disk tier, and passes on what it deletes to the prefix index."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._named: set[Path] = set()  # The folders that the settings name.
        self._disks: dict[Path, _Disk] = {}
        self._users: dict[str, _User] = {}  # By replica.

    def follow(self, caps: dict[Path, int | None]) -> None:
        """Apply the settings' caps. A folder that they drop keeps its cap while it is in use."""
        self._named = set(caps)
        for path, cap in caps.items():
            self._disk(path).cap_bytes = cap

    def attach(
        self,
        replica: Replica,
        folder: Path,
        update: Callable[..., None],
        sized: Callable[[float], None],
    ) -> None:
        self._users[replica.id] = _User(replica, folder, update, sized)
        self._disk(folder.parent)

    def detach(self, replica: Replica) -> None:
        self.cleared(replica)
        self._users.pop(replica.id, None)

    def cleared(self, replica: Replica) -> None:
        for engine in replica.engines:
            self.record(engine, [CacheCleared()])

    def record(self, engine: Engine, events: Iterable[CacheEvent]) -> None:
        if (user := self._users.get(engine.replica.id)) is None:
            return
        whose, uses = (user.folder.name, engine.id), self._disk(user.folder.parent).uses
        for event in events:
            if isinstance(event, BlocksStored):
                uses.append(Use(*whose, "stored", _packed(event.hashes), event.parent))
            elif isinstance(event, BlocksRemoved) and event.medium is Medium.GPU:
                uses.append(Use(*whose, "removed", _packed(event.hashes)))
            elif isinstance(event, CacheCleared):
                uses.append(Use(*whose, "cleared"))

    async def empty(self, folders: Iterable[Path]) -> None:
        """Delete every block in these subfolders. Raises FleetError."""
        for folder in list(folders):
            try:
                await in_thread(empty, folder)
            except OSError as error:
                raise FleetError(f"The disk tier cannot be emptied: {error}.") from None
            self._send(folder, DiskDropped(folder.name, None))

    def close(self) -> None:
        self._named, self._users = set(), {}

    async def finished(self) -> None:
        """Give each janitor a moment to write down what it knows."""
        if tasks := [disk.task for disk in self._disks.values() if disk.task]:
            await asyncio.wait(tasks, timeout=_LAST_S)
            await cancel(*tasks)

    def _disk(self, path: Path) -> _Disk:
        if path not in self._disks:
            self._disks[path] = disk = _Disk()
            disk.task = spawn(self._look_after(path, disk), f"janitor of {path}")
        return self._disks[path]

    def _users_of(self, path: Path) -> list[_User]:
        return [user for user in self._users.values() if user.folder.parent == path]

    def _wanted(self, path: Path) -> bool:
        return path in self._named or bool(self._users_of(path))

    async def _look_after(self, path: Path, disk: _Disk) -> None:
        while self._wanted(path):
            try:
                await self._employ(path, disk)
            except (OSError, EOFError) as error:
                _log.warning("%s is not being trimmed just now: %s.", path, error)
                await asyncio.sleep(_RETRY_S)
        del self._disks[path]

    async def _employ(self, path: Path, disk: _Disk) -> None:
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-m", janitor.__name__, path, stdin=pipe, stdout=pipe
        )
        orders, reports = process.stdin, process.stdout
        assert orders is not None
        assert reports is not None
        try:
            last = False
            while not last:
                await asyncio.sleep(_ORDER_S)
                last = not self._wanted(path)
                in_use = [user.folder.name for user in self._users_of(path)]
                if orders.is_closing():
                    raise EOFError("its janitor has ended")
                orders.write(
                    janitor.framed(JanitorOrder(disk.cap_bytes, in_use, [*disk.uses], last))
                )
                disk.uses.clear()
                length = int.from_bytes(await reports.readexactly(janitor.LENGTH_BYTES))
                if report := msgpack.decode(
                    await reports.readexactly(length), type=JanitorReport | None
                ):
                    await self._announce(path, report)
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def _announce(self, path: Path, report: JanitorReport) -> None:
        users = self._users_of(path)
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
                self._send(path / name, DiskDropped(name, some))
                await asyncio.sleep(0)

    def _send(self, folder: Path, dropped: DiskDropped) -> None:
        """Report dropped blocks once for each pool, through a ready replica if there is one."""
        replicas = [user.replica for user in self._users.values() if user.folder == folder]
        replicas.sort(key=lambda replica: replica.routable)
        for replica in {(each.model, each.prefills): each for each in replicas}.values():
            self._observer.cache_events(replica.engines[0], [dropped])


def _packed(hashes: list[int]) -> bytes:
    return array("Q", hashes).tobytes()
