"""A model's `idle` section: what becomes of its replicas while nobody uses it."""

from typing import Annotated, Literal

from msgspec import Meta

from prefixgate.config.section import Section


class IdleSettings(Section, frozen=True, kw_only=True):
    after_s: Annotated[
        Annotated[float, Meta(gt=0)] | None,
        Meta(description="Unused this long, it gives up its GPUs. Such models can share GPUs."),
    ] = None
    action: Annotated[
        Literal["sleep", "stop"],
        Meta(description="`sleep` keeps the weights in host memory, and implies `control`."),
    ] = "sleep"
