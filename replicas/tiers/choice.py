"""Which tiers each run of a launched replica gets, and its hold on their memory and folder."""

import logging
import math
import secrets
from pathlib import Path

from prefixgate.config.engine_args import flag_values
from prefixgate.replicas.launch.command import Launch, environment
from prefixgate.replicas.launch.gpus import engine_version, gpu_bytes
from prefixgate.replicas.lifecycle import FleetContext, ReplicaWriter
from prefixgate.replicas.tasks import in_thread
from prefixgate.replicas.tiers.flags import Tiers, has_own_tiers
from prefixgate.replicas.tiers.folder import make_private, own_name
from prefixgate.replicas.tiers.memory import GIB
from prefixgate.replicas.tiers.weights import settings_name, weights_bytes, weights_name

_log = logging.getLogger(__name__)

# A tier is written through, so it adds only what it holds beyond the GPU's own cache.
_WORTH = 1.5
_MOST = 4  # Times the GPUs' memory. Pinning more slows the start, for few hits.
_GPU_USED = 0.9
_UNKNOWN_GPU_BYTES = 80 * GIB
_PASSAGE_BYTES = 2 * GIB  # For a disk's blocks to pass through, if nothing else sets the size.
_THIS_GATEWAY = secrets.token_hex(8)


def shares_memory(launch: Launch) -> bool:
    """Its host tier, if any, is a share of what is free."""
    model = launch.model
    return bool(launch.need.amount) and model.cache.host_mb == "auto" and not has_own_tiers(model)


def engines_of(launch: Launch) -> int:
    return 0 if launch.model.engine == "sim" else max(1, math.ceil(launch.need.amount))


def _stated_bytes(launch: Launch) -> int:
    """Of a host tier that is no share of what is free."""
    cache = launch.model.cache
    if isinstance(cache.host_mb, int):
        return cache.host_mb * 2**20
    return _PASSAGE_BYTES if cache.disk else 0


def tiers_in_words(launch: Launch) -> str:
    cache, host = launch.model.cache, "none"
    if has_own_tiers(launch.model):
        return "as its own arguments say"
    if shares_memory(launch):
        host = "a share of the free host memory" + ", if that is worth having" * (not cache.disk)
    elif size := _stated_bytes(launch):
        host = f"{size >> 20:,} MB of host memory"
    return f"{host}, and {cache.disk}" if cache.disk else host


class TierChoice:
    """For one replica, over all its runs."""

    def __init__(self, writer: ReplicaWriter, context: FleetContext) -> None:
        self.failed_with: Launch | None = None  # It starts with no automatic tier.
        self._writer, self._replica = writer, writer.replica
        self._memory, self._disks = context.machine.memory, context.disks
        self._desired = context.desired(writer.replica.model)
        self._tiers = Tiers()
        self._version = ""

    async def choose(self, launch: Launch) -> Tiers:
        """Raises OSError."""
        cache, disk = launch.model.cache, None
        if has_own_tiers(launch.model):
            return Tiers()
        if cache.disk:
            self._version = await engine_version(launch.command[0], environment(launch.model))
            disk = str(await in_thread(self._folder, launch, True))
        automatic = shares_memory(launch) and (disk or self.failed_with != launch)
        host = await self._automatic(launch) if automatic else _stated_bytes(launch)
        on_cpu = bool(host and launch.model.engine == "vllm" and not launch.need.amount)
        return Tiers(host, disk, bool(host and cache.host_mb == "auto" and not disk), on_cpu)

    async def _automatic(self, launch: Launch) -> int:
        model, env = launch.model, environment(launch.model)
        gpus = ((await gpu_bytes(env)) or _UNKNOWN_GPU_BYTES) * launch.need.amount
        cache = max(gpus * _GPU_USED - await in_thread(weights_bytes, model, env), GIB)
        stated = "".join(flag_values(model.engine_args, "--kv-cache-memory-bytes") or ())
        if stated.isdecimal():
            cache = int(stated) * engines_of(launch)
        share = min(self._memory.share(launch.need.amount), int(_MOST * gpus))
        if model.cache.disk:
            return max(share, _PASSAGE_BYTES // 4)
        if flag_values(model.engine_args, "--no-enable-prefix-caching") is not None:
            reason = "prefix caching is off"
        elif "expandable_segments:True" in env.get("PYTORCH_CUDA_ALLOC_CONF", ""):
            reason = "vLLM refuses one with `expandable_segments:True`"
        elif share < _WORTH * cache:
            reason = (
                f"its share of the free memory and /dev/shm is {share / GIB:.0f} GiB, and its GPU "
                f"cache may hold {cache / GIB:.0f} GiB. Set `cache.host_mb` to have one anyway"
            )
        else:
            return share
        _log.info("Replica %s has no cache tier in host memory: %s.", self._replica.id, reason)
        return 0

    def _folder(self, launch: Launch, ask_hub: bool) -> Path:
        model, env = launch.model, environment(launch.model)
        name = weights_name(model, env, self._version, ask_hub=ask_hub)
        if name is None and ask_hub:
            message = "The weights of %s cannot be identified, so its disk tier starts empty."
            _log.warning(message, model.name)
        name = name or settings_name(model, env, _THIS_GATEWAY)
        if model.control:
            name = own_name(name, self._desired.mark, self._desired.folders)
        return make_private(Path(str(model.cache.disk)), name)

    def take(self, launch: Launch, tiers: Tiers) -> None:
        """For a run that is starting, or that is adopted."""
        self._tiers = tiers
        self._memory.take(self, engines_of(launch), tiers.host_bytes, shared=shares_memory(launch))
        if tiers.disk and launch.model.control:
            self._desired.folders.add(Path(tiers.disk))
        if tiers.disk:
            self._disks.attach(self._replica, Path(tiers.disk), self._writer.update, self._sized)
        else:
            self._disks.detach(self._replica)

    def facts(self, launch: Launch) -> dict[str, object]:
        """For the replica's record. Its metrics and its files tell the rest."""
        tiers = self._tiers
        return {
            "host_tokens": None if tiers.host_bytes or has_own_tiers(launch.model) else 0,
            "disk": Path(tiers.disk).name if tiers.disk else None,
            "disk_tokens": self._replica.disk_tokens if tiers.disk else None,
        }

    def _sized(self, token_bytes: float) -> None:
        if self._replica.host_tokens is None and self._tiers.disk:  # vLLM tells it from 0.35 on.
            each_bytes = self._tiers.host_bytes / self._replica.ranks
            self._writer.update(host_tokens=int(each_bytes / token_bytes))

    async def weights_changed(self, launch: Launch) -> bool:
        """While the engine was loading, so that nobody knows which it has."""
        if not (self._tiers.disk and self._version):
            return False
        return str(await in_thread(self._folder, launch, False)) != self._tiers.disk

    def mark_allocated(self) -> None:
        self._memory.mark_allocated(self)

    def release(self) -> None:
        """Its run has ended. It still speaks for its folder, until `leave`."""
        self._memory.release(self)
        self._disks.cleared(self._replica)

    def leave(self) -> None:
        self._disks.detach(self._replica)
