"""A replica that someone else runs: it is ejected and readmitted, never restarted."""

from time import monotonic

from prefixgate.replicas.discovery.findings import Pod
from prefixgate.replicas.health.monitor import Monitor
from prefixgate.replicas.health.probe import Fault
from prefixgate.replicas.owner import Owner
from prefixgate.replicas.replica import State
from prefixgate.replicas.writer import Context, ReplicaWriter


class ListedOwner(Owner):
    def __init__(self, writer: ReplicaWriter, context: Context, pod: Pod | None) -> None:
        super().__init__(writer, context)
        self.pod = pod  # Another pod at the same address is another replica.

    async def _serve(self) -> None:
        self._monitor = monitor = Monitor(self.writer, self._context, steward=self.steward)
        self.steward.forget()
        given_up_at: float | None = None
        while True:
            lost = await monitor.check()
            if self.replica.state is State.FAILED:
                self.failures += 1
                self.explanation = f"Replica {self.replica.id}: {self.replica.problem}"
            # The last one standing goes on getting requests, which may well succeed. Only a hang or
            # a long silence is a reason to keep giving up on them.
            fault = monitor.trouble.fault if monitor.trouble else None
            overdue = monotonic() - (given_up_at or 0) >= self._context.settings.health.stall_s
            if not (lost and fault):
                given_up_at = None
            elif given_up_at is None or fault is Fault.HUNG or (fault is Fault.SILENT and overdue):
                given_up_at = monotonic()
                self._abandon(fault.cause)
            await monitor.pause()
