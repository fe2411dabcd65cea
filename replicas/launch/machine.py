"""What the launched replicas share: ports, GPUs, memory and the gateway's runtime folder."""

import secrets
import socket
from contextlib import ExitStack
from pathlib import Path

from prefixgate.replicas.launch.gpus import GpuLedger
from prefixgate.replicas.launch.runtime_dir import LOOPBACK, RunDir, hold, runtime_dir_for
from prefixgate.replicas.tiers.memory import MemoryLedger

# Below the range that systems hand out themselves, where vLLM finds its internal ports and
# outgoing connections could take ours while the engine loads.
_PORTS = range(20_000, 32_000)


class Machine:
    def __init__(self, runtime_dir: Path | None, host: str = LOOPBACK) -> None:
        self.host = host  # Its engines listen here.
        self.gpus = GpuLedger()
        self.memory = MemoryLedger()
        self._runtime_dir = runtime_dir or runtime_dir_for(secrets.token_hex(6))
        self._held: ExitStack | None = None
        self._ports: dict[int, range] = {}  # The reserved ranges, by their first port.

    @property
    def name(self) -> str:
        """It is the same for a gateway and its successors, and differs between gateways."""
        return f"{socket.gethostname()}-{self._runtime_dir.name}"

    def take_port(self, previous: int | None = None, count: int = 1) -> int:
        """Reserve `count` ports in a row, at `previous` if free. Return the first."""
        self._ports.pop(previous or 0, None)
        taken = {port for each in self._ports.values() for port in each}
        port = previous or secrets.choice(_PORTS)
        for _ in _PORTS:
            if all(
                each not in taken and _is_free(self.host, each)
                for each in range(port, port + count)
            ):
                return self.keep_port(port, count)
            port = secrets.choice(_PORTS)
        raise OSError(f"no port from {_PORTS.start} to {_PORTS.stop - 1} is free")

    def keep_port(self, port: int, count: int = 1) -> int:
        self._ports[port] = range(port, port + count)
        return port

    def release_port(self, port: int) -> None:
        self._ports.pop(port, None)

    def earlier_runs(self) -> list[RunDir]:
        return RunDir.all_in(self._hold()) if self._runtime_dir.exists() else []

    def new_run(self) -> RunDir:
        return RunDir.make(self._hold())

    def _hold(self) -> Path:
        """Make the runtime folder on first use, so a gateway that launches nothing writes none."""
        if self._held is None or not self._runtime_dir.exists():
            self._held = self._held or ExitStack()
            self._held.enter_context(hold(self._runtime_dir))
        return self._runtime_dir

    def close(self) -> None:
        if self._held:
            self._held.close()


def _is_free(host: str, port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind((host, port))
        except OSError:
            return False
    return True
