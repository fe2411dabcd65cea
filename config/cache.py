"""A model's `cache` section: where its launched replicas keep what leaves the GPU."""

from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import force_setattr

from prefixgate.config.section import Section


class CacheSettings(Section, frozen=True, kw_only=True):
    host_mb: Annotated[
        Annotated[int, Meta(ge=0)] | Literal["auto", "off"],
        Meta(description="Host memory for each launched replica; 0 is off. `auto` needs GPUs."),
    ] = "auto"
    disk: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        Meta(description="A folder that the launched replicas share."),
    ] = None
    disk_mb: Annotated[
        Annotated[int, Meta(gt=0)] | Literal["auto"],
        Meta(description="The most that the folder may hold. `auto`: what the disk can spare."),
    ] = "auto"

    def __post_init__(self) -> None:
        if self.host_mb == "off":
            force_setattr(self, "host_mb", 0)
        if str(self.disk).lower() in ("off", "no", "false", "none"):
            force_setattr(self, "disk", None)
        if str(self.disk).lower() in ("on", "yes", "true", "auto"):
            raise ValueError("disk: name a folder, such as /mnt/nvme/kv")
        if self.disk and self.host_mb == 0:
            raise ValueError("host_mb: cannot be 0 with `disk`, whose blocks pass through it")
