"""A replica that someone else runs: it is ejected and readmitted, never restarted."""

from prefixgate.replicas.discovery.findings import Pod
from prefixgate.replicas.member import Context, Member
from prefixgate.replicas.monitor import Monitor
from prefixgate.replicas.owner import Owner
from prefixgate.replicas.probe import Fault
from prefixgate.replicas.replica import State


class ListedOwner(Owner):
    def __init__(self, member: Member, context: Context, pod: Pod | None) -> None:
        super().__init__(member, context)
        self.pod = pod  # Another pod at the same address is another replica.

    async def _serve(self) -> None:
        self._monitor = monitor = Monitor(self.member, self._context)
        given_up = False
        while True:
            lost = await monitor.check()
            if self.replica.state is State.FAILED:
                self.failures += 1
                self.explanation = f"Replica {self.replica.id}: {self.replica.problem}"
            # The last one standing goes on getting requests, which may well succeed: only a
            # hang is a reason to keep giving up on them.
            hung = monitor.trouble is not None and monitor.trouble.fault is Fault.HUNG
            if lost and (hung or not given_up):
                self._abandon()
            given_up = lost
            await monitor.pause()
