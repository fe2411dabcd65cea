"""The caches below the GPU's: host memory, and a disk that engines may share.

As in vLLM, both are written through with a prompt's blocks, and the disk is read through the host.
"""

import hashlib
from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import msgspec
from msgspec import Struct

from prefixgate.replicas.sim.errors import StartError

Medium = Literal["CPU", "STORAGE"]
PULL_TOKEN_S = 5.2e-6  # From another engine: 131 kB a token, at 200 Gbit/s.

_SHARED_MEMORY = Path("/dev/shm")


class Moved(NamedTuple):
    """What a tier took in, and what it let go to make room."""

    medium: Medium
    stored: list[int]
    removed: list[int]


class Store(Protocol):
    def count(self, keys: Sequence[int]) -> int:
        """How many of the leading `keys` it holds."""

    def keep(self, keys: Sequence[int]) -> tuple[list[int], list[int]]:
        """A prompt's leading blocks have been used. Returns the new ones, and those evicted."""


class LruStore:
    """Least recently used out, tails first."""

    def __init__(self, blocks: int) -> None:
        self.capacity = blocks
        self._keys: OrderedDict[int, None] = OrderedDict()

    def count(self, keys: Sequence[int]) -> int:
        return bisect_left(keys, True, key=lambda key: key not in self._keys)

    def keep(self, keys: Sequence[int]) -> tuple[list[int], list[int]]:
        held, keys = self._keys, keys[: self.capacity]
        new = list(keys[self.count(keys) :])
        held.update(dict.fromkeys(new))
        deque(map(held.move_to_end, reversed(keys)), maxlen=0)
        return new, [held.popitem(last=False)[0] for _ in range(len(held) - self.capacity)]

    def clear(self) -> None:
        self._keys.clear()


@dataclass(slots=True)
class SimTiers:
    """One engine's. The speeds are those of 131 kB a token at 25 and 5 GB/s."""

    host: LruStore
    disk: Store | None = None
    host_token_s: float = 5.2e-6
    disk_token_s: float = 26e-6  # All the way to the GPU.
    _read_at: float = field(default=float("-inf"), init=False)
    _copied_at: float = field(default=float("-inf"), init=False)

    def match(self, keys: Sequence[int]) -> tuple[int, int]:
        """How many of the leading `keys` would load from the host, and how many from the disk."""
        keys = keys[: self.host.capacity]
        in_host = self.host.count(keys)
        return in_host, 0 if self.disk is None else self.disk.count(keys[in_host:])

    def read(self, tokens: int, now: float) -> float:
        """When they will have come from the disk to the host. Reads take turns."""
        seconds = tokens * max(0, self.disk_token_s - self.host_token_s)
        self._read_at = max(self._read_at, now) + seconds
        return self._read_at

    def copy(self, tokens: int, now: float) -> float:
        """The same from the host to the GPU."""
        self._copied_at = max(self._copied_at, now) + tokens * self.host_token_s
        return self._copied_at

    def keep(self, keys: Sequence[int]) -> list[Moved]:
        moves = [Moved("CPU", *self.host.keep(keys))]
        if self.disk is not None:
            moves.append(Moved("STORAGE", *self.disk.keep(keys)))
        return [move for move in moves if move.stored or move.removed]


class SecondaryTier(Struct):
    """An entry of `secondary_tiers` in `--kv-transfer-config`."""

    type: str
    root_dir: str = ""
    enable_kv_events: bool = False
    locality: str | None = None


class _Extra(Struct):
    cpu_bytes_to_use: float = 0
    secondary_tiers: list[SecondaryTier] = []
    offload_prompt_only: bool = True
    kv_lease_duration: float = 30
    connectors: list["TransferConfig"] = []


class TransferConfig(Struct):
    """`--kv-transfer-config`. Connectors other than the offloading one and NIXL do nothing."""

    kv_connector: str | None = None
    engine_id: str | None = None
    extra: _Extra = msgspec.field(name="kv_connector_extra_config", default_factory=_Extra)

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


def open_tiers(
    config: TransferConfig, model: str, block_bytes: int, speed: float
) -> SimTiers | None:
    """Raises StartError."""
    if not (blocks := config.host_blocks(block_bytes)):
        return None
    tiers = SimTiers(LruStore(blocks))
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
