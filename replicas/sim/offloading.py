"""vLLM's flags for tiers, and the files that they leave."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from msgspec import Struct, field

from prefixgate.replicas.sim.errors import StartError
from prefixgate.replicas.sim.tiers import LruStore, Tiers

_SHARED_MEMORY = Path("/dev/shm")


class SecondaryTier(Struct):
    type: str
    root_dir: str = ""
    enable_kv_events: bool = False
    locality: str | None = None


class _Extra(Struct):
    cpu_bytes_to_use: float = 0
    secondary_tiers: list[SecondaryTier] = []
    kv_lease_duration: float = 30
    connectors: list["TransferConfig"] = []


class TransferConfig(Struct):
    """`--kv-transfer-config`. Connectors other than the offloading one and NIXL do nothing."""

    kv_connector: str | None = None
    engine_id: str | None = None
    extra: _Extra = field(name="kv_connector_extra_config", default_factory=_Extra)

    def part(self, connector: str) -> "TransferConfig | None":
        """Itself, or one of a MultiConnector's."""
        return next(
            (c for c in (self, *self.extra.connectors) if c.kv_connector == connector), None
        )

    @property
    def folder(self) -> SecondaryTier | None:
        tiers = (self.part("OffloadingConnector") or self).extra.secondary_tiers
        return next((tier for tier in tiers if tier.type == "fs"), None)

    def host_blocks(self, block_bytes: int) -> int:
        """Raises StartError."""
        if (offloading := self.part("OffloadingConnector")) is None:
            return 0
        if (blocks := int(offloading.extra.cpu_bytes_to_use // block_bytes)) < 1:
            raise StartError(f"cpu_bytes_to_use must hold a block, of {block_bytes} bytes")
        return blocks


class Folder:
    """A file for each block, named as vLLM names it. It has the block's size, but is sparse."""

    def __init__(self, root: Path, model: str, block_bytes: int) -> None:
        name = f"{model.replace('/', '_')}_{_digest(f'{model} {block_bytes}')[:12]}"
        (root / name).mkdir(parents=True, exist_ok=True)
        (root / name / "config.json").write_text("{}")
        self._base, self._block_bytes = root / f"{name}_r0", block_bytes

    def count(self, keys: Sequence[int]) -> int:
        return len(list(takewhile(Path.exists, map(self._path, keys))))

    def keep(self, keys: Sequence[int]) -> tuple[list[int], list[int]]:
        new = []
        for key in keys:
            path = self._path(key)
            with suppress(OSError):  # It is there, or the disk fails, which costs only hits.
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("xb") as file:
                    file.truncate(self._block_bytes)
                new.append(key)
        return new, []

    def _path(self, key: int) -> Path:
        name = f"{_digest(str(key))[:48]}{key:016x}"
        return self._base / name[:3] / f"{name[3:5]}_g0" / f"{name}.bin"


def open_tiers(config: TransferConfig, model: str, block_bytes: int, speed: float) -> Tiers | None:
    """Raises StartError."""
    if not (blocks := config.host_blocks(block_bytes)):
        return None
    tiers = Tiers(LruStore(blocks))
    tiers.host_token_s /= speed
    tiers.disk_token_s /= speed
    try:
        if config.folder is not None:
            tiers.disk = Folder(Path(config.folder.root_dir), model, block_bytes)
            if config.engine_id:  # vLLM leaves this behind, however it ends.
                (_SHARED_MEMORY / f"vllm_offload_{config.engine_id}.mmap").touch()
    except OSError as error:
        raise StartError(f"cannot set up the disk tier: {error}") from error
    return tiers


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
