"""How a model's engines are started: the program, its flags and its environment."""

import json
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from prefixgate.config.engine_args import flag_values
from prefixgate.config.errors import SettingsError
from prefixgate.config.models import DEFAULT_COMMAND, ModelSettings
from prefixgate.replicas.kv_events.subscriber import EventSource
from prefixgate.replicas.launch.gpus import Need
from prefixgate.replicas.launch.runtime_dir import RunDir
from prefixgate.replicas.replica import Pool
from prefixgate.replicas.tiers.flags import Tiers, args_with_tiers, uses_nixl

_NOT_INHERITED = (
    "VLLM_DP_SIZE",
    "VLLM_KEEP_ALIVE_ON_ENGINE_DEATH",
    "VLLM_PORT",  # The base of the internal ports, which replicas would then share.
    "VLLM_SERVER_DEV_MODE",  # Adds admin routes that ask for no key.
    "VLLM_USE_RUST_FRONTEND",
)
# In host memory, and in one batch. vLLM's own default of 1 would make adapters take turns.
ADAPTER_LIMITS = {"--max-cpu-loras": 16, "--max-loras": 4}
_STORES = "VLLM_ENABLE_RESPONSES_API_STORE"
_KEEP_ALIVE_S = 120  # Far above the gateway's idle limit, so that the gateway always closes first.
_USABLE_MEMORY = 0.9  # Of a shared GPU; each engine's CUDA context lies outside its own limit.


@dataclass(slots=True, frozen=True)
class Transfer:
    """What lets a launched engine hand a prompt's blocks to another, or pull them: NIXL."""

    prefills: bool  # Else it decodes.
    lease_s: int
    local: bool  # All its partners are launched on this machine too.

    @classmethod
    def of(cls, model: ModelSettings, *, prefills: bool) -> Self | None:
        if model.prefill is None:
            return None
        partners = model if prefills else model.prefill_pool
        return cls(prefills, model.prefill.lease_s, not (partners and partners.run_elsewhere))

    def config(self, *, on_cpu: bool) -> dict[str, Any]:
        return {
            "kv_connector": "NixlConnector",
            "kv_role": "kv_producer" if self.prefills else "kv_consumer",
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": {"kv_lease_duration": self.lease_s},
        } | ({"kv_buffer_device": "cpu"} if on_cpu else {})

    def env(self, *, on_cpu: bool) -> dict[str, str]:
        """Defaults. Neither the side channel nor UCX asks who connects, so both stay private."""
        env = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1"}
        if self.local:
            env["UCX_NET_DEVICES"] = "lo"
        return env | ({"UCX_TLS": "tcp,self"} if on_cpu and self.local else {})


class NotThisMachine(SettingsError):
    """It lacks vLLM, GPUs or a cluster altogether, so the settings may be right for another."""


@dataclass(slots=True, frozen=True)
class Launch:
    """Equal for two settings exactly when a running engine can stay as it is."""

    model: ModelSettings
    command: tuple[str, ...]
    need: Need
    kv_events: bool  # The gateway gives the engine its endpoints.
    transfer: Transfer | None = None  # Its part in its model's two pools.
    lora: bool = False  # It loads adapters while it runs.

    @property
    def pool(self) -> Pool:
        return Pool(self.model.name, bool(self.transfer and self.transfer.prefills))

    @property
    def side_ports(self) -> int:
        """How many NIXL needs, in a row."""
        return self.model.ranks if self.transfer or uses_nixl(self.model) else 0

    def argv(self, port: int, run: RunDir, tiers: Tiers) -> list[str]:
        model = self.model
        flags = ["--host", "127.0.0.1", "--port", str(port), *self._added_flags()]
        if self.kv_events:
            events = event_source(run, model)
            config = {
                "enable_kv_cache_events": True,
                "publisher": "zmq",
                "endpoint": events.endpoint,
                "replay_endpoint": events.replay,
            }
            flags += ["--kv-events-config", json.dumps(config)]
        nixl = self.transfer.config(on_cpu=not self.need.amount) if self.transfer else None
        args = args_with_tiers(model, tiers, run.mark, nixl)
        return [*self.command, model.weights, *flags, *args]

    def outline(self) -> list[str]:
        """The command line, without what differs from run to run: address, events and tiers."""
        return [*self.command, self.model.weights, *self._added_flags(), *self.model.args]

    def _added_flags(self) -> Iterator[str]:
        for flag, *values in self._default_flags():
            given = self.model.args if flag == "--served-model-name" else self.model.engine_args
            if flag_values(given, flag) is None:
                yield from (flag, *values)

    def _default_flags(self) -> list[tuple[str, ...]]:
        model, gpus = self.model, self.need.amount
        flags: list[tuple[str, ...]] = [
            ("--served-model-name", model.name),
            ("--enable-prompt-tokens-details",),
            ("--enable-scale-out",),
        ]
        if flag_values(model.engine_args, "--disable-log-stats") is None:
            flags.append(("--enable-per-request-metrics",))
        if model.tokenizer and model.tokenizer.lower() != "none":
            flags.append(("--tokenizer", model.tokenizer))
        if model.tokens_only:
            flags.append(("--tokens-only",))
        if gpus and model.tensor_parallel > 1 and flag_values(model.engine_args, "-tp") is None:
            flags.append(("--tensor-parallel-size", str(model.tensor_parallel)))
        if 0 < gpus < 1:
            flags.append(("--gpu-memory-utilization", f"{gpus * _USABLE_MEMORY:.4g}"))
        if gpus and model.control:
            flags.append(("--enable-sleep-mode",))
        if self.lora:
            flags.append(("--enable-lora",))
        if model.ranks > 1 and (self.lora or model.control or _STORES in environment(model)):
            flags.append(("--api-server-count", "1"))  # Several would not share this state.
        if self.lora and flag_values(model.engine_args, *ADAPTER_LIMITS) is None:
            flags += [(flag, str(most)) for flag, most in ADAPTER_LIMITS.items()]
        return flags

    def env(self, gpus: Sequence[str], key: str, start_timeout_s: float) -> dict[str, str]:
        env = {
            "PYTHONUNBUFFERED": "1",
            "VLLM_ENGINE_READY_TIMEOUT_S": f"{start_timeout_s + 1:.0f}",
            **(self.transfer.env(on_cpu=not self.need.amount) if self.transfer else {}),
            **({"VLLM_SERVER_DEV_MODE": "1"} if self.model.control else {}),
            **({"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} if self.lora else {}),
            **environment(self.model),
            "VLLM_API_KEY": key,
            "CUDA_VISIBLE_DEVICES": ",".join(gpus)
            or self.model.env.get("CUDA_VISIBLE_DEVICES", ""),
        }
        # vLLM compiles kernels with tools such as ninja, which are installed beside it.
        folders = [env.get("PATH", os.defpath), str(Path(self.command[0]).parent)]
        return env | {"PATH": os.pathsep.join(folders)}


def event_source(run: RunDir, model: ModelSettings) -> EventSource:
    """Private, as events carry prompts; and new, so that none comes from an earlier process."""
    if model.ranks > 1:  # vLLM gives each rank a file of its own only under such a name.
        return EventSource(f"ipc://{run.folder}/e.inproc", f"ipc://{run.folder}/r.inproc")
    return EventSource(f"ipc://{run.folder}/events", f"ipc://{run.folder}/replay")


def environment(model: ModelSettings) -> dict[str, str]:
    """What the model's engines inherit, with its `env` on top."""
    inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    return {**inherited, "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": str(_KEEP_ALIVE_S), **model.env}


def find_command(model: ModelSettings) -> tuple[str, ...]:
    """The model's `command`, with the program's full path."""
    if model.engine == "sim" and model.command == DEFAULT_COMMAND:
        # -P: nothing in the working directory may shadow a module.
        return (sys.executable, "-P", "-m", "prefixgate.replicas.sim", "serve")
    name, *rest = model.command
    folders = [environment(model).get("PATH", os.defpath), str(Path(sys.executable).parent)]
    if program := shutil.which(name, path=os.pathsep.join(folders)):
        return (str(Path(program).absolute()), *rest)
    advice = "Correct `command`: it is a list, with the program first and one item for each word."
    if name == "vllm":
        advice = (
            "Install it with `pip install 'prefixgate[vllm]'`, give its path in `command`, "
            "list running replicas in `urls`, or try the gateway with `engine: sim`."
        )
    error = NotThisMachine if name == "vllm" else SettingsError
    raise error(f"Model {model.name}: the program {name!r} was not found. {advice}")
