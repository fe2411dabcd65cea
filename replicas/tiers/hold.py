"""One launched replica's hold on the memory and the folder of its tiers, from run to run."""

import logging
import secrets
from pathlib import Path
from time import monotonic
from typing import Any

from prefixgate.replicas.launch.command import Launch
from prefixgate.replicas.launch.launcher import Choice, Launcher
from prefixgate.replicas.lifecycle import FleetContext, ReplicaWriter
from prefixgate.replicas.tiers.choice import TierRequest, engines_of, shares_memory
from prefixgate.replicas.tiers.flags import Tiers, has_own_tiers

_log = logging.getLogger(__name__)

# An automatic tier is dropped once a serving engine has crashed this often within this time.
_MOST_CRASHES = 3
_CRASH_WINDOW_S = 3600
_THIS_GATEWAY = secrets.token_hex(8)


class TierHold:
    def __init__(self, writer: ReplicaWriter, context: FleetContext) -> None:
        self.failed_with: Launch | None = None  # This launch starts with no automatic tier.
        self._writer, self._replica = writer, writer.replica
        self._memory, self._disks = context.machine.memory, context.disks
        self._desired = context.desired(writer.replica.model)
        self._tiers = Tiers()
        self._crashed_at: list[float] = []

    async def choose(self, launcher: Launcher, launch: Launch, port: int, side_port: int) -> Choice:
        """Have the launcher decide on a run that is about to start. Raises OSError."""
        self._tiers = Tiers()
        choice = await launcher.choose(launch, self._request(launch), port, side_port)
        for level, note in choice.notes:
            _log.log(level, "%s", note)
        return choice

    def _request(self, launch: Launch) -> TierRequest:
        return TierRequest(
            replica=self._replica.id,
            automatic=self.failed_with != launch,
            gateway=_THIS_GATEWAY,
            mark=self._desired.mark,
            folders=[*map(str, self._desired.folders)],
            sleepers=self._memory.demand.sleepers,
        )

    def drop_after_failure(self, launch: Launch, *, was_ready: bool) -> bool:
        """Note that the last run failed, and return whether the next goes without its tier.

        Only an automatic tier is dropped: at once if the engine did not start with it, and after
        repeated crashes if it did.
        """
        if not self._tiers.automatic:
            return False
        now = monotonic()
        self._crashed_at = [at for at in self._crashed_at if now - at < _CRASH_WINDOW_S] + [now]
        if was_ready and len(self._crashed_at) < _MOST_CRASHES:
            return False
        self.failed_with, self._crashed_at = launch, []
        return True

    def take(self, launcher: Launcher, launch: Launch, tiers: Tiers) -> None:
        """Claim the memory and the folder of a run that is starting or being adopted."""
        self._tiers = tiers
        if not launch.on_ray:  # An agent keeps the ledger of its own node.
            shared = shares_memory(launch)
            self._memory.take(self, engines_of(launch), tiers.host_bytes, shared=shared)
        if tiers.disk and launch.model.control:
            self._desired.folders.add(Path(tiers.disk))
        if tiers.disk:
            self._disks.attach(
                self._replica, launcher, Path(tiers.disk), self._writer.update, self._sized
            )
        else:
            self._disks.detach(self._replica)

    def facts(self, launch: Launch) -> dict[str, Any]:
        """Return what is known of the tiers before the engine runs, as fields of its `Replica`."""
        tiers = self._tiers
        return {
            "host_tokens": None if tiers.host_bytes or has_own_tiers(launch.model) else 0,
            "disk": self._disks.name_for(self._replica),
            "disk_tokens": self._replica.disk_tokens if tiers.disk else None,
        }

    def _sized(self, token_bytes: float) -> None:
        if self._replica.host_tokens is None and self._tiers.disk:  # Not all engines report it.
            each_bytes = self._tiers.host_bytes / self._replica.ranks
            self._writer.update(host_tokens=int(each_bytes / token_bytes))

    async def weights_changed(self, launcher: Launcher, launch: Launch) -> bool:
        """Whether the weights changed while the engine loaded, so nobody knows which it has."""
        if not (self._tiers.disk and self._tiers.engine_version):
            return False
        return await launcher.weights_changed(launch, self._request(launch), self._tiers)

    def mark_allocated(self) -> None:
        self._memory.mark_allocated(self)

    def release(self) -> None:
        """Give back the memory of a run that has ended. The folder stays in use until `leave`."""
        self._memory.release(self)
        self._disks.cleared(self._replica)

    def leave(self) -> None:
        self._disks.detach(self._replica)
