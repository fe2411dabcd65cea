"""Works out from the settings which replicas should exist. Nothing is started here."""

import dataclasses
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

from msgspec.structs import replace

from prefixgate.config.engine_args import flag_values
from prefixgate.config.errors import SettingsError
from prefixgate.config.models import CacheSettings, ModelSettings
from prefixgate.config.server import is_loopback
from prefixgate.config.settings import RaySettings, Settings
from prefixgate.replicas.discovery.sources import check_access
from prefixgate.replicas.launch.command import (
    Launch,
    NotThisMachine,
    Transfer,
    environment,
    find_command,
    visible_gpus,
)
from prefixgate.replicas.launch.gpus import GpuLedger, Need, list_gpus
from prefixgate.replicas.launch.guard import can_be_guarded, has_control_routes
from prefixgate.replicas.replica import Pool
from prefixgate.replicas.tasks import in_thread
from prefixgate.replicas.tiers.choice import engines_of, shares_memory
from prefixgate.replicas.tiers.flags import NIXL_PORT, has_own_tiers, refuse_fixed_ports, uses_nixl
from prefixgate.replicas.tiers.memory import Demand

_log = logging.getLogger(__name__)
_DEFAULT_SIMULATED = 2
_ONLY_FOR_LAUNCHING = ("cache", "command", "env", "tool_parser", "speculation")
_NOT_OF_THE_ENGINE = {  # Settings whose change restarts no replica, and their defaults.
    name: getattr(ModelSettings(name="any"), name)
    for name in (
        *("replicas", "urls", "dns", "kubernetes", "api_key", "aliases", "routing"),
        *("prefill", "idle", "targets", "adapters", "fallback", "canary"),
    )
}


@dataclass(slots=True)
class Plan:
    """The replicas that the gateway should launch for one pool of a model."""

    model: ModelSettings
    launch: Launch | None = None
    count: int = 0  # How many replicas to launch.
    prefills: bool = False
    most: int = 0  # If it follows its load, it may have from `count` to this many.
    fair: int = 0  # It would have this many if every model took all that it may.
    among: tuple[str, ...] | None = None  # On Ray, these are the GPUs that the cluster offers now.

    @property
    def pool(self) -> Pool:
        return Pool(self.model.name, self.prefills)

    @property
    def need(self) -> Need:
        need = self.launch.need if self.launch else Need()
        return need if self.among is None else Need(need.amount, self.among)


class Planner:
    def __init__(self, gpus: int | None = None) -> None:
        """Given `gpus`, plan for another machine with that many, and check nothing on this one."""
        self._assumed = gpus
        self._gpus: dict[tuple[str, str | None], tuple[str, ...]] = {}  # Listing takes seconds.

    async def plan(self, settings: Settings) -> list[Plan]:
        """Return a plan for each pool, in the order in which the pools should take their GPUs."""
        plans = [
            await self._plan(pool, Transfer.of(model, prefills=pool is not model), settings)
            for model in settings.models
            for pool in filter(None, (model, model.prefill_pool))
        ]
        plans.sort(key=lambda plan: (plan.model.idles, len(plan.need.among), -plan.need.amount))
        if not settings.ray:  # Nodes come and go, so there a replica waits for its GPUs.
            _check_fit(plans)
        share_gpus(plans)
        for plan in plans:
            # A prefill pool inherits its model's `env`, a fixed port included.
            port = environment(plan.model).get(NIXL_PORT)
            alike = [
                max(each.count, each.most)
                for each in plans
                if each.model.name == plan.model.name
                and (each is plan or (port and environment(each.model).get(NIXL_PORT) == port))
            ]
            if plan.launch and sum(alike) > 1:
                nixl = bool(plan.launch.side_ports)
                refuse_fixed_ports(plan.model, environment(plan.model), nixl)
        return plans

    async def _plan(
        self, model: ModelSettings, transfer: Transfer | None, settings: Settings
    ) -> Plan:
        here, prefills = self._assumed is None, bool(transfer and transfer.prefills)
        if model.kubernetes and here:
            try:
                await check_access(model.name, model.kubernetes)
            except SettingsError as error:
                raise NotThisMachine(error) from None
        if model.run_elsewhere and not model.replicas:
            return Plan(model, prefills=prefills)
        if has_control_routes(model) and not can_be_guarded(model):
            raise SettingsError(
                f"Model {model.name}: vLLM's Rust front end cannot load the guard that makes its "
                "control routes ask for a key. Remove VLLM_USE_RUST_FRONTEND from `env`."
            )
        simulated = model.engine == "sim"
        command, need = model.command, Need()
        if settings.ray:  # Each node finds the program and the folders for itself.
            _refuse_open_ports(model, transfer, settings.ray)
            need, here = Need(model.gpus_per_replica), False
            transfer = transfer and dataclasses.replace(transfer, local=False)
        elif here or simulated:
            command = find_command(model)
        if model.gpus_per_replica and not (simulated or settings.ray):
            need = Need(model.gpus_per_replica, await self._list_gpus(model, command[0]))
        own_events = flag_values(model.engine_args, "--kv-events-config") is not None
        cache = await in_thread(_cache_of, model, here)
        launch = Launch(
            model=replace(model, cache=cache, control=model.controlled, **_NOT_OF_THE_ENGINE),
            command=command,
            need=need,
            kv_events=settings.routing.kv_events != "off" and not own_events,
            transfer=transfer,
            lora=bool(model.adapters),
            guards_control=has_control_routes(model),
            idles=model.idles,
            on_ray=settings.ray is not None,
            follows_redirects=is_loopback(settings.server.host)
            or not settings.server.media_domains,
        )
        count, most = model.most_replicas or (_DEFAULT_SIMULATED if simulated else 1), 0
        if model.range and not prefills:
            count, most = max(model.range.min, 1), model.range.max
        return Plan(model=model, launch=launch, count=count, prefills=prefills, most=most)

    async def _list_gpus(self, model: ModelSettings, program: str) -> tuple[str, ...]:
        env = environment(model)
        key = program, env.get("CUDA_VISIBLE_DEVICES")
        if self._assumed is not None:
            own = visible_gpus(model.env)
            names = (
                map(str, range(self._assumed)) if own is None else own.replace(" ", "").split(",")
            )
            self._gpus[key] = tuple(filter(None, names))[: self._assumed]
        elif not self._gpus.get(key):
            self._gpus[key] = await list_gpus(program, env)
        if not self._gpus[key]:
            within = "" if key[1] is None else f" within CUDA_VISIBLE_DEVICES={key[1]!r}"
            raise NotThisMachine(
                f"Model {model.name}: {program} finds no GPU{within}. Set `gpus_per_replica: 0` "
                "to run on the CPU, or `engine: sim` to try the gateway with simulated replicas."
            )
        return self._gpus[key]


def _refuse_open_ports(model: ModelSettings, transfer: Transfer | None, ray: RaySettings) -> None:
    """On a node, an engine listens on the network, so whatever it offers must ask for a key."""
    if not can_be_guarded(model):
        raise SettingsError(
            f"Model {model.name}: vLLM's Rust front end cannot load the guard that keeps its "
            "routes from being open to the network. Remove VLLM_USE_RUST_FRONTEND from `env`."
        )
    if visible_gpus(model.env) is not None:
        raise SettingsError(
            f"Model {model.name}: Ray chooses the GPUs, so remove CUDA_VISIBLE_DEVICES from `env`. "
            "Set it for `ray start` to keep GPUs out of the cluster."
        )
    if flag_values(model.engine_args, "--kv-events-config") is not None:
        opened = "--kv-events-config would let anyone on the network read prompts"
    elif transfer or uses_nixl(model):
        opened = "NIXL would let anyone on the network read its cache"
    else:
        return
    if not ray.trusted_network:
        raise SettingsError(
            f"Model {model.name}: on Ray, {opened}. If only the cluster's own machines can reach "
            "its nodes, set `ray.trusted_network: true`."
        )


def unused_settings(model: ModelSettings) -> str | None:
    """Say which of the model's settings have no effect, if the gateway launches none of it."""
    if any(it.replicas or not it.run_elsewhere for it in (model, model.prefill_pool) if it):
        return None
    default = ModelSettings(name="any")
    # `args` still tell the gateway how the replicas were started, and `gpus_per_replica` follows.
    keys = (*_ONLY_FOR_LAUNCHING, *(() if model.args else ("gpus_per_replica",)))
    unused = [f"`{key}`" for key in keys if getattr(model, key) != getattr(default, key)]
    if not unused:
        return None
    return (
        f"{', '.join(unused)} {'has' if len(unused) == 1 else 'have'} no effect, since the gateway "
        f"launches no replica of {model.name}. Give them their own flags, or set `replicas`."
    )


def _cache_of(model: ModelSettings, here: bool) -> CacheSettings:
    """Return the part of the model's `cache` whose change needs a restart."""
    cache = model.cache
    if has_own_tiers(model):
        if cache.disk or cache.host_mb not in ("auto", 0):
            _log.warning("Model %s: `cache` is not used, as its `args` set up tiers.", model.name)
        return CacheSettings()
    disk = cache.disk and os.path.abspath(os.path.expanduser(cache.disk))  # noqa: PTH100, PTH111
    if disk and here and (reason := why_not_writable(Path(disk))):
        raise SettingsError(f"Model {model.name}: cache.disk: {disk} cannot be written ({reason}).")
    return CacheSettings(host_mb=cache.host_mb, disk=disk, replies=cache.replies)


def memory_demand(plans: Iterable[Plan]) -> Demand:
    """Add up the claims of all launched replicas on the host's memory."""
    launches = [
        plan.launch
        for plan in plans
        if plan.launch
        for _ in range(max(plan.fair, plan.most * (plan.model.idle_action == "sleep")))
    ]
    sizes = [launch.model.cache.host_mb for launch in launches if engines_of(launch)]
    return Demand(
        engines=sum(map(engines_of, launches)),
        fixed_bytes=sum(size * 2**20 for size in sizes if isinstance(size, int)),
        weight=sum(launch.need.amount for launch in launches if shares_memory(launch)),
        sleepers=tuple(each.model for each in launches if each.model.control and each.need.amount),
    )


def disk_caps(plans: Iterable[Plan]) -> dict[Path, int | None]:
    """Of the models that name one folder, the lowest `disk_mb` holds."""
    stated: dict[Path, list[int]] = {}
    for plan in plans:
        if plan.launch and (disk := plan.launch.model.cache.disk):
            cap = plan.model.cache.disk_mb
            stated.setdefault(Path(disk), []).extend([] if cap == "auto" else [cap * 2**20])
    return {disk: min(caps, default=None) for disk, caps in stated.items()}


def why_not_writable(folder: Path) -> str | None:
    """Try to write in the folder, or in the nearest one above it that exists."""
    try:
        existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
        TemporaryFile(dir=existing).close()
    except (OSError, ValueError) as error:
        return getattr(error, "strerror", None) or str(error)
    return None


def _check_fit(plans: list[Plan]) -> None:
    if misfit := _misfit(plans):
        need = misfit.need
        others = [str(p.pool) for p in plans if p is not misfit and {*p.need.among} & {*need.among}]
        shared = f", shared with {', '.join(others)}" if others else ""
        raise SettingsError(
            f"Model {misfit.pool}: too few GPUs for {misfit.count} x {need.amount:g}. "
            f"There are {len(need.among)} ({', '.join(need.among)}){shared}. "
            "Lower `replicas` or `gpus_per_replica`; a fraction shares a GPU, "
            "and models with `idle.after_s` take turns."
        )


def share_gpus(plans: list[Plan]) -> None:
    """Have the models with no fixed number take turns at the GPUs that the others leave."""
    for plan in plans:
        if plan.need.amount and plan.model.replicas is None:
            plan.count = 1
    least = [plan.count for plan in plans]
    growing = [it for it in plans if it.most or (it.need.amount and it.model.replicas is None)]
    while growing:
        plan = growing.pop(0)
        plan.count += 1
        if 0 < plan.most < plan.count or (
            plan.need.amount and _misfit(plans, all_awake=plan.model.idles)
        ):
            plan.count -= 1
        else:
            growing.append(plan)
    for plan, count in zip(plans, least, strict=True):
        plan.fair, plan.count = plan.count, count if plan.most else plan.count


def _misfit(plans: list[Plan], *, all_awake: bool = False) -> Plan | None:
    """Return the first plan whose replicas find no GPUs, if there is one.

    Models that may idle come last. Unless `all_awake`, each of them only has to fit while the
    others are idle.
    """
    ledger = GpuLedger()
    for plan in plans:
        holders = [object() for _ in range(plan.count)]
        if any(ledger.take(holder, plan.need) is None for holder in holders):
            return plan
        for holder in holders if plan.model.idles and not all_awake else ():
            ledger.release(holder)
    return None
