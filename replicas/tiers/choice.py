"""Which tiers each run of a launched replica gets, and its hold on their memory and folder."""

import logging
import math
import secrets
from collections.abc import Iterable
from pathlib import Path
from time import monotonic
from typing import Any

from prefixgate.config.engine_args import flag_value, flag_values, parse_size
from prefixgate.config.models import ModelSettings
from prefixgate.replicas.launch.command import Launch, environment
from prefixgate.replicas.launch.gpus import engine_version, gpu_bytes
from prefixgate.replicas.lifecycle import FleetContext, ReplicaWriter
from prefixgate.replicas.tasks import in_thread
from prefixgate.replicas.tiers.durability import drop_unsynced_blocks
from prefixgate.replicas.tiers.flags import Tiers, has_own_tiers
from prefixgate.replicas.tiers.folder import make_private, own_name
from prefixgate.replicas.tiers.memory import GIB
from prefixgate.replicas.tiers.weights import settings_name, weights_bytes, weights_name

_log = logging.getLogger(__name__)

# A tier holds copies of what the GPU has, so it must be this much larger to be worth having.
_WORTH = 1.5
_MOST_PER_GPU_BYTE = 4  # Pinning more than this slows the start, for few hits.
# The smaller a model, the less a hit saves: one of 0.6B parameters computes a token about as fast
# as it would load it. This estimate gives an 8B model up to 240 GiB, and that one 22 GiB.
_MOST_PER_WEIGHT_BYTE = 16
_GPU_USED = 0.9
_PASSAGE_BYTES = 2 * GIB  # For a disk's blocks to pass through, if nothing else sets the size.
# An automatic tier is dropped once a serving engine has crashed this often within this time.
_MOST_CRASHES = 3
_CRASH_WINDOW_S = 3600
_HOW_TO_HAVE_ONE = "Set `cache.host_mb` to have one anyway"
_THIS_GATEWAY = secrets.token_hex(8)


def shares_memory(launch: Launch) -> bool:
    """Whether its host tier, if it gets one, is a share of the free memory."""
    model = launch.model
    return bool(launch.need.amount) and model.cache.host_mb == "auto" and not has_own_tiers(model)


def engines_of(launch: Launch) -> int:
    """Count the engine processes of one replica that take much host memory."""
    return 0 if launch.model.engine == "sim" else max(1, math.ceil(launch.need.amount))


def _stated_bytes(launch: Launch) -> int:
    """Return the size of a host tier that does not depend on the free memory."""
    cache = launch.model.cache
    if isinstance(cache.host_mb, int):
        return cache.host_mb * 2**20
    return _PASSAGE_BYTES if cache.disk else 0


def _sleeping_bytes(sleepers: Iterable[ModelSettings], one_gpu: int) -> int:
    """Return the host memory that these replicas' weights take while they sleep. This blocks.

    Weights of unknown size are taken to fill their GPUs.
    """
    return sum(
        weights_bytes(model, environment(model)) * model.ranks
        or int(one_gpu * model.gpus_per_replica * _GPU_USED)
        for model in sleepers
    )


def tiers_in_words(launch: Launch) -> str:
    """Describe the tiers that a launch would get, for `prefixgate check`."""
    cache, host = launch.model.cache, "none"
    if has_own_tiers(launch.model):
        return "as its own arguments say"
    if shares_memory(launch):
        host = "a share of the free host memory" + ", if that is worth having" * (not cache.disk)
    elif size := _stated_bytes(launch):
        host = f"{size >> 20:,} MB of host memory"
    return f"{host}, and {cache.disk}" if cache.disk else host


class TierChoice:
    """Chooses the tiers for each run of one replica, and holds their memory and folder."""

    def __init__(self, writer: ReplicaWriter, context: FleetContext) -> None:
        self.failed_with: Launch | None = None  # This launch starts with no automatic tier.
        self._writer, self._replica = writer, writer.replica
        self._memory, self._disks = context.machine.memory, context.disks
        self._desired = context.desired(writer.replica.model)
        self._tiers = Tiers()
        self._crashed_at: list[float] = []

    async def choose(self, launch: Launch) -> Tiers:
        """Decide the tiers for a run that is about to start. Raises OSError."""
        model, cache = launch.model, launch.model.cache
        self._tiers, version, disk = Tiers(), "", None
        if model.engine == "vllm" or cache.disk:
            version = await engine_version(launch.command[0], environment(model))
        if has_own_tiers(model):
            return Tiers(engine_version=version)
        if cache.disk:
            disk = str(await in_thread(self._folder, launch, version, True))
            await in_thread(drop_unsynced_blocks, Path(cache.disk))
        automatic = shares_memory(launch) and (disk or self.failed_with != launch)
        host = await self._automatic(launch) if automatic else _stated_bytes(launch)
        return Tiers(
            host_bytes=host,
            disk=disk,
            automatic=bool(host and cache.host_mb == "auto" and not disk),
            on_cpu=bool(host and model.engine == "vllm" and not launch.need.amount),
            engine_version=version,
        )

    def drop_after_failure(self, launch: Launch, *, was_ready: bool) -> bool:
        """Note that the last run failed, and return whether the next goes without its tier.

        Only an automatic tier is dropped: at once if the engine did not start with it, and after
        repeated crashes if it did.
        """
        if not self._tiers.automatic:
            return False
        now = monotonic()
        self._crashed_at = [at for at in self._crashed_at if now - at < _CRASH_WINDOW_S] + [now]
        if was_ready and len(self._crashed_at) < _MOST_CRASHES:
            return False
        self.failed_with, self._crashed_at = launch, []
        return True

    async def _automatic(self, launch: Launch) -> int:
        """Size a host tier that the settings leave to the gateway. 0 means that there is none."""
        model, env = launch.model, environment(launch.model)
        one_gpu = await gpu_bytes(env)
        if one_gpu is None:  # Its memory may be the host's own, as on a DGX Spark.
            if model.cache.disk:
                return _PASSAGE_BYTES
            return self._no_tier(f"the size of its GPU's memory is unknown. {_HOW_TO_HAVE_ONE}")
        gpus, weights = one_gpu * launch.need.amount, await in_thread(weights_bytes, model, env)
        sleeping = await in_thread(_sleeping_bytes, self._memory.demand.sleepers, one_gpu)
        useful = min(_MOST_PER_GPU_BYTE * gpus, _MOST_PER_WEIGHT_BYTE * weights or math.inf)
        share = min(self._memory.share(launch.need.amount, sleeping), int(useful))
        if model.cache.disk:
            return max(share, _PASSAGE_BYTES // 4)
        if flag_values(model.engine_args, "--no-enable-prefix-caching") is not None:
            return self._no_tier("prefix caching is off")
        if "expandable_segments:True" in env.get("PYTORCH_CUDA_ALLOC_CONF", ""):
            return self._no_tier("vLLM refuses one with `expandable_segments:True`")
        cache = max(gpus * _GPU_USED - weights * model.ranks, GIB)
        if stated := parse_size(flag_value(model.engine_args, "--kv-cache-memory-bytes")):
            cache = stated * engines_of(launch)
        if useful < _WORTH * cache:
            return self._no_tier(f"so small a model gains little from one. {_HOW_TO_HAVE_ONE}")
        if share < _WORTH * cache:
            return self._no_tier(
                f"its share of the free memory and /dev/shm is {share / GIB:.0f} GiB, and its GPU "
                f"cache may hold {cache / GIB:.0f} GiB. {_HOW_TO_HAVE_ONE}"
            )
        return share

    def _no_tier(self, reason: str) -> int:
        _log.info("Replica %s has no cache tier in host memory: %s.", self._replica.id, reason)
        return 0

    def _folder(self, launch: Launch, version: str, ask_hub: bool) -> Path:
        """Make the disk tier's subfolder for the weights as they are now. This blocks."""
        model, env = launch.model, environment(launch.model)
        name = weights_name(model, env, version, ask_hub=ask_hub)
        if name is None and ask_hub:
            message = "The weights of %s cannot be identified, so its disk tier starts empty."
            _log.warning(message, model.name)
        name = name or settings_name(model, env, _THIS_GATEWAY)
        if model.control:
            name = own_name(name, self._desired.mark, self._desired.folders)
        return make_private(Path(str(model.cache.disk)), name)

    def take(self, launch: Launch, tiers: Tiers) -> None:
        """Claim the memory and the folder of a run that is starting or being adopted."""
        self._tiers = tiers
        self._memory.take(self, engines_of(launch), tiers.host_bytes, shared=shares_memory(launch))
        if tiers.disk and launch.model.control:
            self._desired.folders.add(Path(tiers.disk))
        if tiers.disk:
            self._disks.attach(self._replica, Path(tiers.disk), self._writer.update, self._sized)
        else:
            self._disks.detach(self._replica)

    def facts(self, launch: Launch) -> dict[str, Any]:
        """Return what is known of the tiers before the engine runs, as fields of its `Replica`."""
        tiers = self._tiers
        return {
            "host_tokens": None if tiers.host_bytes or has_own_tiers(launch.model) else 0,
            "disk": Path(tiers.disk).name if tiers.disk else None,
            "disk_tokens": self._replica.disk_tokens if tiers.disk else None,
        }

    def _sized(self, token_bytes: float) -> None:
        if self._replica.host_tokens is None and self._tiers.disk:  # Not all engines report it.
            each_bytes = self._tiers.host_bytes / self._replica.ranks
            self._writer.update(host_tokens=int(each_bytes / token_bytes))

    async def weights_changed(self, launch: Launch) -> bool:
        """Whether the weights changed while the engine loaded, so nobody knows which it has."""
        if not (self._tiers.disk and self._tiers.engine_version):
            return False
        folder = await in_thread(self._folder, launch, self._tiers.engine_version, False)
        return str(folder) != self._tiers.disk

    def mark_allocated(self) -> None:
        self._memory.mark_allocated(self)

    def release(self) -> None:
        """Give back the memory of a run that has ended. The folder stays in use until `leave`."""
        self._memory.release(self)
        self._disks.cleared(self._replica)

    def leave(self) -> None:
        self._disks.detach(self._replica)
