"""Which tiers each run of a launched replica gets."""

import logging
import math
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from prefixgate.config.engine_args import flag_value, flag_values, parse_size
from prefixgate.config.models import ModelSettings
from prefixgate.replicas.launch.command import Launch, environment
from prefixgate.replicas.launch.gpus import engine_version, gpu_bytes
from prefixgate.replicas.tasks import in_thread
from prefixgate.replicas.tiers.durability import drop_unsynced_blocks
from prefixgate.replicas.tiers.flags import Tiers, has_own_tiers
from prefixgate.replicas.tiers.folder import make_private, own_name
from prefixgate.replicas.tiers.memory import GIB, MemoryLedger
from prefixgate.replicas.tiers.weights import settings_name, weights_bytes, weights_name

# A tier holds copies of what the GPU has, so it must be this much larger to be worth having.
_WORTH = 1.5
_MOST_PER_GPU_BYTE = 4  # Pinning more than this slows the start, for few hits.
# The smaller a model, the less a hit saves: one of 0.6B parameters computes a token about as fast
# as it would load it. This estimate gives an 8B model up to 240 GiB, and that one 22 GiB.
_MOST_PER_WEIGHT_BYTE = 16
_GPU_USED = 0.9
_PASSAGE_BYTES = 2 * GIB  # For a disk's blocks to pass through, if nothing else sets the size.
_HOW_TO_HAVE_ONE = "Set `cache.host_mb` to have one anyway"


def shares_memory(launch: Launch) -> bool:
    """Whether its host tier, if it gets one, is a share of the free memory."""
    model = launch.model
    on_gpus = bool(launch.need.amount) and model.engine != "sim"
    return on_gpus and model.cache.host_mb == "auto" and not has_own_tiers(model)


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


class TierRequest(Struct, frozen=True, kw_only=True):
    """What the gateway knows that bears on a run's tiers."""

    replica: str
    automatic: bool  # It may have a tier that nobody asked for.
    gateway: str  # This names the folder of weights that cannot be identified.
    mark: str  # These two are its model's: see `own_name`.
    folders: list[str]
    sleepers: tuple[ModelSettings, ...]  # This is the same as in `Demand`.


class TierChooser:
    """Chooses the tiers for one run, on the machine where that will be."""

    def __init__(self, launch: Launch, request: TierRequest, memory: MemoryLedger) -> None:
        self.notes: list[tuple[int, str]] = []  # These are for the log, each with its level.
        self._launch, self._request, self._memory = launch, request, memory

    async def choose(self) -> Tiers:
        """Raises OSError."""
        launch = self._launch
        model, cache = launch.model, launch.model.cache
        version, disk = "", None
        if model.engine == "vllm" or cache.disk:
            version = await engine_version(launch.command[0], environment(model))
        if has_own_tiers(model):
            return Tiers(engine_version=version)
        if cache.disk:
            disk = str(await in_thread(self._folder, launch, version, True))
            await in_thread(drop_unsynced_blocks, Path(cache.disk))
        automatic = shares_memory(launch) and (disk or self._request.automatic)
        host = await self._automatic(launch) if automatic else _stated_bytes(launch)
        return Tiers(
            host_bytes=host,
            disk=disk,
            automatic=bool(host and cache.host_mb == "auto" and not disk),
            on_cpu=bool(host and model.engine == "vllm" and not launch.need.amount),
            engine_version=version,
        )

    async def weights_changed(self, tiers: Tiers) -> bool:
        folder = await in_thread(self._folder, self._launch, tiers.engine_version, False)
        return str(folder) != tiers.disk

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
            return self._no_tier(f"a model this small gains little from one. {_HOW_TO_HAVE_ONE}")
        if share < _WORTH * cache:
            return self._no_tier(
                f"its share of the free memory and /dev/shm is {share / GIB:.0f} GiB, and its GPU "
                f"cache may hold {cache / GIB:.0f} GiB. {_HOW_TO_HAVE_ONE}"
            )
        return share

    def _no_tier(self, reason: str) -> int:
        note = f"Replica {self._request.replica} has no cache tier in host memory: {reason}."
        self.notes.append((logging.INFO, note))
        return 0

    def _folder(self, launch: Launch, version: str, ask_hub: bool) -> Path:
        """Make the disk tier's subfolder for the weights as they are now. This blocks."""
        model, env = launch.model, environment(launch.model)
        name = weights_name(model, env, version, ask_hub=ask_hub)
        if name is None and ask_hub:
            note = (
                f"The weights of {model.name} cannot be identified, so its disk tier starts empty."
            )
            self.notes.append((logging.WARNING, note))
        name = name or settings_name(model, env, self._request.gateway)
        if model.control:
            name = own_name(name, self._request.mark, [*map(Path, self._request.folders)])
        return make_private(Path(str(model.cache.disk)), name)
