"""The `models` section: what is served, and by which replicas."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal
from urllib.parse import urlsplit

from msgspec import Meta, field
from msgspec.structs import force_setattr

from prefixgate.config.cache import CacheSettings
from prefixgate.config.discovery import KubernetesSettings, split_dns
from prefixgate.config.engine_args import flag_of, flag_values, with_config_file
from prefixgate.config.model_routing import ModelRouting
from prefixgate.config.section import Section

DEFAULT_COMMAND = ("vllm", "serve")
_RESERVED_FLAGS = ("--host", "--port", "--uds", "--api-key")
_TENSOR_PARALLEL = ("--tensor-parallel-size", "-tp")
_OTHER_PARALLEL = (("--pipeline-parallel-size", "-pp"), ("--prefill-context-parallel-size", "-pcp"))
_DATA_PARALLEL = (("--data-parallel-size", "-dp"), ("--data-parallel-size-local", "-dpl"))
_NO_DATA_PARALLEL = (
    "data parallelism hides several caches behind one port, where no request can be routed to "
    "its prefix. Set `replicas` instead"
)


class ModelSettings(Section, frozen=True, kw_only=True):
    name: Annotated[str, Meta(min_length=1, description="What clients send as `model`.")]
    source: Annotated[str | None, Meta(description="Hub id or folder. Default: `name`.")] = None
    tokenizer: Annotated[
        str | None,
        Meta(description="Hub id or folder of the tokenizer, or `none`. Default: `source`."),
    ] = None
    engine: Annotated[
        Literal["vllm", "sim"], Meta(description="What to launch: vLLM or the simulated engine.")
    ] = "vllm"
    replicas: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        Meta(
            description="How many to launch. Default: all that the GPUs allow; 1 on the CPU, "
            "2 if simulated, 0 beside `urls`, `dns` or `kubernetes`."
        ),
    ] = None
    gpus_per_replica: Annotated[
        float, Meta(ge=0, description="0 runs on the CPU; a fraction shares a GPU.")
    ] = 1
    command: Annotated[
        tuple[str, ...],
        Meta(
            min_length=1,
            description="Followed by the source, the gateway's own flags, then `args`.",
        ),
    ] = DEFAULT_COMMAND
    args: Annotated[tuple[str, ...], Meta(description="More arguments for the engine.")] = ()
    env: Annotated[dict[str, str], Meta(description="More environment for the engine.")] = {}
    urls: Annotated[tuple[str, ...], Meta(description="Replicas that someone else runs.")] = ()
    dns: Annotated[
        str | None, Meta(description="`name:port`: each address of that name is a replica.")
    ] = None
    kubernetes: Annotated[
        KubernetesSettings | None, Meta(description="A Service: each ready pod is a replica.")
    ] = None
    api_key: Annotated[
        str | None, Meta(description="The key of the replicas that someone else runs.")
    ] = None
    tokens_only: Annotated[
        bool, Meta(description="The replicas have no tokenizer; the gateway does that work.")
    ] = False
    aliases: Annotated[
        tuple[Annotated[str, Meta(min_length=1)], ...],
        Meta(description="Other names that clients may send as `model`."),
    ] = ()
    cache: CacheSettings = field(default_factory=CacheSettings)
    routing: ModelRouting = field(default_factory=ModelRouting)

    def __post_init__(self) -> None:
        force_setattr(self, "urls", _base_urls(self.urls))
        if self.dns is not None:
            split_dns(self.dns)
        if self.replicas == 0 and not self.run_elsewhere:
            raise ValueError(
                "replicas: with 0 and no `urls`, `dns` or `kubernetes`, nothing would serve "
                "this model"
            )
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise ValueError("api_key: must be printable ASCII on one line, as it goes in a header")
        _refuse_data_parallel("command", self.command)
        _refuse_data_parallel("args", self.engine_args)
        if self.env.get("VLLM_DP_SIZE", "1") != "1":
            raise ValueError(f"env: VLLM_DP_SIZE: {_NO_DATA_PARALLEL}")
        self._check_args()
        self._settle_gpus()

    def _check_args(self) -> None:
        for word in self.args:
            flag = flag_of(word)
            for reserved in _RESERVED_FLAGS:
                if len(flag) > len("--h") and reserved.startswith(flag):  # vLLM takes prefixes.
                    raise ValueError(
                        f"args: the gateway sets {reserved} for each replica; remove it. "
                        "The gateway's own address and keys are under `server`"
                    )
        names = flag_values(self.args, "--served-model-name")
        if names is not None and self.name not in names:
            raise ValueError(f"args: --served-model-name must include the name {self.name!r}")

    def _settle_gpus(self) -> None:
        """Left at 1, `gpus_per_replica` follows the parallel sizes in `args`."""
        gpus, tensor = self.gpus_per_replica, _size("args", self.engine_args, _TENSOR_PARALLEL)
        if gpus > 1 and not float(gpus).is_integer():
            raise ValueError("gpus_per_replica: above 1, it must be a whole number")
        asked = (tensor or 1) * self._stages
        if gpus == 1:
            force_setattr(self, "gpus_per_replica", asked)
        elif gpus and (math.ceil(gpus) != asked if tensor else math.ceil(gpus) % asked):
            raise ValueError(
                f"gpus_per_replica: {gpus:g} does not fit the parallel sizes in `args`, "
                f"which come to {asked}. Leave it out, and it follows them"
            )

    @property
    def run_elsewhere(self) -> bool:
        """Someone else runs replicas of it, so none is launched unless `replicas` says so."""
        return bool(self.urls or self.dns or self.kubernetes)

    @property
    def engine_args(self) -> tuple[str, ...]:
        """All that the engine is told by `args`, the file that their `--config` names included."""
        return with_config_file(self.args)

    @property
    def _stages(self) -> int:
        return math.prod(_size("args", self.engine_args, names) or 1 for names in _OTHER_PARALLEL)

    @property
    def tensor_parallel(self) -> int:
        return max(1, int(self.gpus_per_replica) // self._stages)

    @property
    def weights(self) -> str:
        """The hub id or folder that the engine loads."""
        return self.source or self.name


def _size(field: str, args: Sequence[str], names: Sequence[str]) -> int | None:
    values = flag_values(args, *names)
    if values is None:
        return None
    if not (values and values[0].isdecimal() and int(values[0])):
        raise ValueError(f"{field}: {names[0]} needs a whole number above 0, as a separate item")
    return int(values[0])


def _refuse_data_parallel(field: str, args: Sequence[str]) -> None:
    for names in _DATA_PARALLEL:
        values = flag_values(args, *names)
        if values and values[0].isdecimal() and int(values[0]) > 1:
            raise ValueError(f"{field}: {names[0]} {values[0]}: {_NO_DATA_PARALLEL}")


def _base_urls(urls: Sequence[str]) -> tuple[str, ...]:
    bases = tuple(map(_base_url, urls))
    for base in bases:
        if bases.count(base) > 1:
            raise ValueError(f"urls: {base} is listed twice")
    return bases


def _base_url(url: str) -> str:
    if "@" in url:  # Not quoted back: it may hold a password.
        raise ValueError("urls: an address cannot hold credentials; set `api_key` instead")
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.query or parts.fragment or " " in parts.netloc:
        raise ValueError(f"urls: {url!r} is not an address like http://10.0.0.5:8000")
    path = parts.path.rstrip("/").removesuffix("/v1").rstrip("/")
    return f"{parts.scheme}://{parts.netloc.lower()}{path}"
