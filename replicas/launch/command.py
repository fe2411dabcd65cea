"""How a model's engines are started: the program, its flags and its environment."""

import json
import os
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from prefixgate.config.engine_args import config_file_flags, flag_values
from prefixgate.config.errors import SettingsError
from prefixgate.config.models import DEFAULT_COMMAND, ModelSettings, Speculation
from prefixgate.replicas.kv_events.subscriber import EventSource
from prefixgate.replicas.launch.gpus import Need
from prefixgate.replicas.launch.guard import (
    DEV_MODE,
    GUARD,
    NAME_UPDATES,
    PLUGINS,
    RUST_FRONTEND,
    can_be_guarded,
)
from prefixgate.replicas.launch.runtime_dir import LOOPBACK, RunDir
from prefixgate.replicas.launch.versions import flags_for
from prefixgate.replicas.replica import Pool
from prefixgate.replicas.tiers.flags import Tiers, args_with_tiers, uses_nixl
from prefixgate.routing.speculation import NGRAM, draft_schedule

_NOT_INHERITED = (
    "VLLM_DP_SIZE",
    "VLLM_KEEP_ALIVE_ON_ENGINE_DEATH",
    "VLLM_PORT",  # It is the base of the internal ports, which replicas would then share.
    DEV_MODE,
    RUST_FRONTEND,
)
# How many adapters fit in host memory and in one batch. vLLM's default of 1 makes them take turns.
ADAPTER_LIMITS = {"--max-cpu-loras": 16, "--max-loras": 4}
# A replica lies within one node, so its processes need not talk to each other over the network.
_PRIVATE_PORTS = {"VLLM_HOST_IP": LOOPBACK, "GLOO_SOCKET_IFNAME": "lo"}
_STORES = "VLLM_ENABLE_RESPONSES_API_STORE"
_KEEP_ALIVE_S = 120  # Far above the gateway's idle limit, so that the gateway always closes first.
# The part of its share that an engine may use on a GPU that it does not have to itself. The rest
# is for what vLLM does not measure: other engines' CUDA contexts, and buffers for new weights.
_USABLE_MEMORY = 0.9
_MEMORY_LIMITS = ("--gpu-memory-utilization", "--device-memory-utilization")


@dataclass(slots=True, frozen=True)
class Transfer:
    """The NIXL settings with which a prefill engine hands a prompt's blocks to a decoder."""

    prefills: bool  # Whether this engine computes prompts. Otherwise it decodes.
    lease_s: int
    local: bool  # Whether all its partners are launched on this machine too.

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

    def env(self, host: str, *, on_cpu: bool) -> dict[str, str]:
        """Keep the side channel and UCX on loopback if possible, as neither asks who connects."""
        env = {"VLLM_NIXL_SIDE_CHANNEL_HOST": host}
        if self.local:
            env["UCX_NET_DEVICES"] = "lo"
        return env | ({"UCX_TLS": "tcp,self"} if on_cpu and self.local else {})


class NotThisMachine(SettingsError):
    """This machine has no vLLM, GPU or cluster, so the settings may be right for another."""


@dataclass(slots=True, frozen=True)
class Launch:
    """Everything that the settings decide about how a replica's engine is started.

    Two launches are equal exactly when a running engine can stay as it is. A launch is stored in
    its replica's state file, so a new field needs a default that describes the engines of earlier
    releases.
    """

    model: ModelSettings
    command: tuple[str, ...]
    need: Need
    kv_events: bool  # Whether the gateway gives the engine the endpoints for its cache events.
    transfer: Transfer | None = None  # Its part, if the model has a prefill pool.
    lora: bool = False  # Whether it loads adapters while it runs.
    # Whether it has control routes behind the guard. Other engines get the guard too, but one that
    # is running without it is not restarted for that.
    guards_control: bool = False
    # Whether it yields its GPUs to other models when idle. This takes effect at the next start.
    idles: bool = field(default=False, compare=False)
    # Whether it may follow a media URL's redirect, which would get round `server.media_domains`.
    follows_redirects: bool = True
    # Whether it runs on a node of a Ray cluster. That node then finds `command` and the GPUs.
    on_ray: bool = False
    # What the `--config` file in `args` held. Left out, it is what that file holds now.
    file_flags: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if self.file_flags is None:
            object.__setattr__(self, "file_flags", config_file_flags(self.model.args))

    @property
    def pool(self) -> Pool:
        return Pool(self.model.name, bool(self.transfer and self.transfer.prefills))

    @property
    def side_ports(self) -> int:
        """The number of consecutive ports that NIXL needs."""
        return self.model.ranks if self.transfer or uses_nixl(self.model) else 0

    def argv(self, port: int, run: RunDir, tiers: Tiers, host: str = LOOPBACK) -> list[str]:
        """Return the command line for one run. The model's `args` come last, and so win."""
        model = self.model
        flags = ["--host", host, "--port", str(port), *self._added_flags()]
        flags += flags_for(tiers.engine_version)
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
        """Return the command line without what each start decides, such as its port and tiers."""
        return [*self.command, self.model.weights, *self._added_flags(), *self.model.args]

    def _added_flags(self) -> Iterator[str]:
        """Yield the gateway's own flags, except for those that `args` already give."""
        if can_be_guarded(self.model):
            yield from ("--middleware", GUARD)  # vLLM adds those in `args` to this one.
            # Loaded twice, it would count each update twice.
            if self.model.control and not any(NAME_UPDATES in it for it in self.model.engine_args):
                yield from ("--middleware", NAME_UPDATES)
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
            ("--enable-tokenizer-info-endpoint",),
        ]
        if flag_values(model.engine_args, "--disable-log-stats") is None:
            flags.append(("--enable-per-request-metrics",))
        if model.tokenizer and model.tokenizer.lower() != "none":
            flags.append(("--tokenizer", model.tokenizer))
        flags += _speculation_flags(model)
        if model.tokens_only:
            flags.append(("--tokens-only",))
        if model.tensor_parallel > 1 and flag_values(model.engine_args, "-tp") is None:
            flags.append(("--tensor-parallel-size", str(model.tensor_parallel)))
        leaves_room = gpus < 1 or model.control or self.idles
        if gpus and leaves_room and flag_values(model.engine_args, *_MEMORY_LIMITS) is None:
            flags.append(("--gpu-memory-utilization", f"{min(gpus, 1) * _USABLE_MEMORY:.4g}"))
        if gpus and model.control:
            flags.append(("--enable-sleep-mode",))
        if self.lora:
            flags.append(("--enable-lora",))
        if model.ranks > 1 and (self.lora or model.control or _STORES in environment(model)):
            flags.append(("--api-server-count", "1"))  # Several would not share this state.
        if self.lora and flag_values(model.engine_args, *ADAPTER_LIMITS) is None:
            flags += [(flag, str(most)) for flag, most in ADAPTER_LIMITS.items()]
        return flags

    def env(
        self, gpus: Sequence[str], key: str, start_timeout_s: float, host: str = LOOPBACK
    ) -> dict[str, str]:
        """Return the environment for one run, on these GPUs and with this API key."""
        env = {
            "PYTHONUNBUFFERED": "1",
            RUST_FRONTEND: "0",
            "VLLM_ENGINE_READY_TIMEOUT_S": f"{start_timeout_s + 1:.0f}",
            **(self.transfer.env(host, on_cpu=not self.need.amount) if self.transfer else {}),
            **(_PRIVATE_PORTS if self.on_ray else {}),
            **({DEV_MODE: "1"} if self.model.control else {}),
            **({"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} if self.lora else {}),
            **({} if self.follows_redirects else {"VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0"}),
            **environment(self.model),
            "VLLM_API_KEY": key,
            "CUDA_VISIBLE_DEVICES": ",".join(gpus) or visible_gpus(self.model.env) or "",
        }
        # vLLM compiles kernels with tools such as ninja, which are installed beside it.
        folders = [env.get("PATH", os.defpath), str(Path(self.command[0]).parent)]
        modules = filter(None, (env.get("PYTHONPATH"), str(PLUGINS)))
        return env | {"PATH": os.pathsep.join(folders), "PYTHONPATH": os.pathsep.join(modules)}


def _speculation_flags(model: ModelSettings) -> Iterator[tuple[str, ...]]:
    if drafting := model.drafting:
        yield "--speculative-config", json.dumps(_speculative_config(drafting))
        if flag_values(model.engine_args, "--disable-log-stats") is None:
            yield "--per-request-spec-decode-metrics", "summary"


def _speculative_config(speculation: Speculation) -> dict[str, Any]:
    config = {
        "method": speculation.method,
        "num_speculative_tokens": speculation.drafts,
        "num_speculative_tokens_per_batch_size": draft_schedule(speculation.drafts),
    }
    if speculation.method == "ngram":
        return config | {"prompt_lookup_min": NGRAM.shortest, "prompt_lookup_max": NGRAM.longest}
    # Drafts from other requests' replies would show in timing, across tenants and cache salts.
    return config | ({"suffix_decoding_corpus_tokens": 0} if speculation.method == "suffix" else {})


def event_source(run: RunDir, model: ModelSettings) -> EventSource:
    """Name the sockets for a run's cache events.

    They lie in the run's own private folder, since events carry prompts, and since none may come
    from an earlier process.
    """
    if model.ranks > 1:  # vLLM gives each rank a file of its own only under such a name.
        return EventSource(f"ipc://{run.folder}/e.inproc", f"ipc://{run.folder}/r.inproc")
    return EventSource(f"ipc://{run.folder}/events", f"ipc://{run.folder}/replay")


def environment(model: ModelSettings) -> dict[str, str]:
    """Return what the model's engines inherit from the gateway, with its `env` on top."""
    inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    env = {**inherited, "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": str(_KEEP_ALIVE_S), **model.env}
    # vLLM on AMD takes either variable, but refuses to start if the two differ, as they would once
    # each replica has its own CUDA_VISIBLE_DEVICES.
    env.pop("HIP_VISIBLE_DEVICES", None)
    for source in (inherited, model.env):
        if (visible := visible_gpus(source)) is not None:
            env["CUDA_VISIBLE_DEVICES"] = visible
    return env


def visible_gpus(env: Mapping[str, str]) -> str | None:
    """Return the list of GPUs to which `env` limits an engine, or None if it sets no limit."""
    return env.get("CUDA_VISIBLE_DEVICES", env.get("HIP_VISIBLE_DEVICES") or None)


def find_command(model: ModelSettings) -> tuple[str, ...]:
    """Return the model's `command` with the program's full path. Raises SettingsError."""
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
