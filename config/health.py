"""The `health` section: how replicas are watched."""

from typing import Annotated

from msgspec import Meta

from prefixgate.config.section import Section


class HealthSettings(Section, frozen=True, kw_only=True):
    interval_s: Annotated[float, Meta(gt=0, description="Time between health checks.")] = 2
    stall_s: Annotated[
        float,
        Meta(
            gt=0, description="Work in flight and no progress for this long: the replica is hung."
        ),
    ] = 120
    start_timeout_s: Annotated[
        float, Meta(gt=0, description="Time that a replica has to become ready.")
    ] = 1800
    drain_timeout_s: Annotated[
        float, Meta(ge=0, description="Time that running requests have to finish before a stop.")
    ] = 120
    log_dir: Annotated[
        str, Meta(min_length=1, description="Folder for the output of launched replicas.")
    ] = "logs/replicas"
    orphan_s: Annotated[
        float,
        Meta(ge=0, description="Time that launched replicas wait for a new gateway if this dies."),
    ] = 0
    shared_load_interval_s: Annotated[
        float,
        Meta(ge=0.05, description="No effect any more; see `cluster`."),
    ] = 0.25
