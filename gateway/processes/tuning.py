"""What each process of a serving gateway sets for itself."""

import gc

from prefixgate.gateway.logs import configure_logs
from prefixgate.gateway.processes.parts import CorePart, RelayPart

_YOUNG_OBJECTS = 10_000  # Requests make no cycles, so frequent collections would find nothing.


def settle_down() -> None:
    gc.freeze()  # What has been loaded so far stays, so the collector need not look at it.
    gc.set_threshold(_YOUNG_OBJECTS)


def follow_logging(part: CorePart | RelayPart) -> None:
    owner = part.seat if isinstance(part, CorePart) else part.relay
    owner.on_settings.append(lambda settings: configure_logs(settings.logging))
