"""The flags that give an engine its tiers, and that keep a user's own apart between replicas."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prefixgate.config.engine_args import flag_groups, flag_object, flag_of, flag_value, flag_values
from prefixgate.config.errors import SettingsError
from prefixgate.config.models import ModelSettings

TRANSFER = "--kv-transfer-config"
NIXL_PORT = "VLLM_NIXL_SIDE_CHANNEL_PORT"
# These connectors keep nothing once the engine has reset its prefix cache.
_EMPTIED_BY_RESET = ("NixlConnector", "OffloadingConnector")


@dataclass(slots=True, frozen=True)
class Tiers:
    """The cache tiers that the gateway gives one run of an engine."""

    host_bytes: int = 0
    disk: str | None = None  # The subfolder of the disk tier for this run's weights.
    automatic: bool = False  # Nobody asked for them, so they are dropped if the engine fails.
    on_cpu: bool = False  # vLLM's CPU build needs our plug-in to copy blocks.
    engine_version: str = ""  # The version that was installed when they were chosen.

    def config(self, model: ModelSettings) -> dict[str, Any]:
        extra: dict[str, Any] = {"cpu_bytes_to_use": self.host_bytes // model.ranks}
        if model.cache.replies:
            extra["offload_prompt_only"] = False
        if self.disk:
            folder = {"type": "fs", "root_dir": self.disk, "enable_kv_events": True}
            extra |= {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [folder]}
        if self.on_cpu:
            extra |= {"spec_name": "CpuTiers", "spec_module_path": "prefixgate_cpu_tiers"}
        return {
            "kv_connector": "OffloadingConnector",
            "kv_role": "kv_both",
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": extra,
        }

    def in_words(self) -> str:
        host = f", with {self.host_bytes >> 20:,} MB of cache in host memory" * bool(
            self.host_bytes
        )
        return f"{host} and more in {self.disk}" if self.disk else host


def has_own_tiers(model: ModelSettings) -> bool:
    return flag_values(_all_args(model), TRANSFER, "--kv-offloading-size") is not None


def foreign_kv_store(model: ModelSettings) -> str | None:
    """Name a store of KV blocks that the model's `args` set up and the gateway cannot empty.

    After a weight update, such a store would go on serving blocks of the old weights.
    """
    for pool in filter(None, (model, model.prefill_pool)):
        args = _all_args(pool)
        backend = flag_value(args, "--kv-offloading-backend") or "native"
        if backend != "native" and flag_values(args, "--kv-offloading-size") is not None:
            return f"--kv-offloading-backend {backend}"
        if store := _foreign_connector(flag_object(args, TRANSFER)):
            return store
    return None


def _foreign_connector(config: object) -> str | None:
    if not isinstance(config, dict):
        return None
    name, extra = config.get("kv_connector"), config.get("kv_connector_extra_config")
    extra = extra if isinstance(extra, dict) else {}
    if name == "MultiConnector":
        return next(filter(None, map(_foreign_connector, extra.get("connectors") or ())), None)
    if name and (name not in _EMPTIED_BY_RESET or config.get("kv_connector_module_path")):
        return str(name)
    if extra.get("secondary_tiers"):
        return "OffloadingConnector with `secondary_tiers`"
    spec = extra.get("spec_name")
    return None if spec in (None, "CPUOffloadingSpec", "TieringOffloadingSpec") else str(spec)


def uses_nixl(model: ModelSettings) -> bool:
    return "Nixl" in str(flag_object(_all_args(model), TRANSFER))


def args_with_tiers(
    model: ModelSettings, tiers: Tiers, mark: str, nixl: dict[str, Any] | None = None
) -> list[str]:
    """Return the model's `args` with the connectors for this run, under an id that holds `mark`.

    Two engines with one id would share their host tier's file. The id is also how that file is
    found and deleted afterwards.
    """
    ours = [each for each in (nixl, tiers.host_bytes and tiers.config(model)) if each]
    if ours and not has_own_tiers(model):
        config = ours[0] if len(ours) == 1 else _together(ours)
        return [TRANSFER, json.dumps(config | {"engine_id": f"prefixgate-{mark}"}), *model.args]
    own = flag_object(_all_args(model), TRANSFER)
    if not (isinstance(own, dict) and any(key in str(own) for key in ("engine_id", "spec_name"))):
        return list(model.args)
    rest = [
        word for each in flag_groups(model.args) if flag_of(each[0]) != TRANSFER for word in each
    ]
    return [*rest, TRANSFER, json.dumps(_marked({"engine_id": None} | own, mark))]


def _together(connectors: list[dict[str, Any]]) -> dict[str, Any]:
    """Combine connectors. All of them store blocks, and the first that has a block loads it."""
    return {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"connectors": connectors},
    }


def _marked(value: Any, mark: str) -> Any:
    """Add `mark` to every engine id, including those of a MultiConnector's parts."""
    if isinstance(value, list):
        return [_marked(each, mark) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        key: f"{each or 'prefixgate'}-{mark}" if key == "engine_id" else _marked(each, mark)
        for key, each in value.items()
    }


def refuse_fixed_ports(model: ModelSettings, env: Mapping[str, str], nixl: bool) -> None:
    """Raise SettingsError if the model fixes an address that its several replicas would bind."""
    if nixl and NIXL_PORT in env:
        fixed = f"{NIXL_PORT} is set"
    elif address := _bound_for_events(_all_args(model)):
        fixed = f"--kv-events-config binds {address}"
    else:
        return
    raise SettingsError(
        f"Model {model.name}: {fixed}, and its replicas cannot share that. "
        "Remove it, and the gateway gives each replica its own."
    )


def _bound_for_events(args: Sequence[str]) -> str | None:
    """Return the fixed address that the engine binds for events. It connects to a named host."""
    events = flag_object(args, "--kv-events-config")
    if not (isinstance(events, dict) and events.get("enable_kv_cache_events")):
        return None
    endpoint = str(events.get("endpoint", "tcp://*:5557"))
    binds = any(sign in endpoint for sign in ("*", "::", "ipc://"))
    bound = (endpoint if binds else None, events.get("replay_endpoint"))
    return next((str(a) for a in bound if a and not str(a).endswith((":0", ":*"))), None)


def _all_args(model: ModelSettings) -> tuple[str, ...]:
    return (*model.command, *model.engine_args)
