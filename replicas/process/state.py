"""What a gateway writes down of each engine, so that a successor can adopt it."""

from contextlib import suppress
from typing import Literal

import msgspec

from prefixgate.replicas.control.course import Orders
from prefixgate.replicas.process.launch import Launch
from prefixgate.replicas.process.run import Run
from prefixgate.replicas.replica import Failure
from prefixgate.replicas.tiers.flags import Tiers


class RunState(msgspec.Struct, kw_only=True):
    """A stored format. A new field needs a default, and older gateways pass over it."""

    version: Literal[1] = 1
    id: str
    launch: Launch  # Whole, so that a replica can go back to it if new settings fail.
    port: int
    key: str
    gpus: tuple[str, ...]
    tiers: Tiers = Tiers()
    ready: bool = False  # It has been, at some time.
    generation: int = 0
    restarts: int = 0
    last_failure: Failure | None = None
    orders: Orders = Orders()
    emptied_at: float | None = None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def save(self, run: Run) -> None:
        with suppress(OSError):  # It serves all the same, and a successor would replace it.
            run.write(run.state, msgspec.json.encode(self))


def read_state(run: Run) -> RunState | None:
    try:
        return msgspec.json.decode(run.state.read_bytes(), type=RunState)
    except (OSError, ValueError):
        return None
