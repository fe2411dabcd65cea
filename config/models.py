"""The `models` section: what is served, and by which replicas."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, field
from msgspec.structs import asdict, force_setattr

from prefixgate.config.elsewhere import PoolSection, base_urls, split_dns
from prefixgate.config.elsewhere import names_version as names_version
from prefixgate.config.engine_args import flag_of, flag_values, with_config_file
from prefixgate.config.routing import ModelRouting
from prefixgate.config.section import Section

_OFF = ("off", "no", "false", "none")

DEFAULT_COMMAND = ("vllm", "serve")
_RESERVED_FLAGS = ("--host", "--port", "--uds", "--api-key")
SPECULATIVE_FLAGS = ("--speculative-config", "-sc", "--spec-method")
TENSOR_PARALLEL = ("--tensor-parallel-size", "-tp")
_OTHER_PARALLEL = (("--pipeline-parallel-size", "-pp"), ("--prefill-context-parallel-size", "-pcp"))
_DATA_PARALLEL = ("--data-parallel-size", "-dp")
_LOCAL_DATA_PARALLEL = ("--data-parallel-size-local", "-dpl")
_ONE_RANK_A_PORT = ("--data-parallel-external-lb", "-dpe", "--data-parallel-rank", "-dpn")
_NEED_VLLM = ("tokens_only", "prefill", "control", "exact_turns", "adapters")
_RANKS_IN_ARGS = "put --data-parallel-size in `args`, where the gateway counts its GPUs"


class CacheSettings(Section, frozen=True, kw_only=True):
    host_mb: Annotated[
        Annotated[int, Meta(ge=0)] | Literal["auto", "off"],
        Meta(
            description="The MiB of host memory for each launched replica's cache tier. 0 "
            "turns the tier off. `auto` sizes it from the free memory, for replicas on GPUs."
        ),
    ] = "auto"
    disk: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        Meta(description="A folder for a cache tier on disk, which the launched replicas share."),
    ] = None
    disk_mb: Annotated[
        Annotated[int, Meta(gt=0)] | Literal["auto"],
        Meta(
            description="The most MiB that the folder in `disk` may hold. `auto` takes what the "
            "disk can spare."
        ),
    ] = "auto"
    replies: Annotated[
        bool,
        Meta(
            description="Keeps replies in the tiers in host memory and on disk too. By default "
            "those tiers keep only prompts."
        ),
    ] = False

    def __post_init__(self) -> None:
        if self.host_mb == "off":
            force_setattr(self, "host_mb", 0)
        if str(self.disk).lower() in _OFF:
            force_setattr(self, "disk", None)
        if str(self.disk).lower() in ("on", "yes", "true", "auto"):
            raise ValueError("disk: name a folder, such as /mnt/nvme/kv")
        if self.disk and self.host_mb == 0:
            raise ValueError("host_mb: cannot be 0 with `disk`, whose blocks pass through it")


class IdleSettings(Section, frozen=True, kw_only=True):
    after_s: Annotated[
        Annotated[float, Meta(gt=0)] | None,
        Meta(
            description="A model that is unused for this long gives up its GPUs, so several such "
            "models can take turns on the same GPUs. By default a model keeps them."
        ),
    ] = None
    action: Annotated[
        Literal["sleep", "stop"],
        Meta(
            description="How the model gives up its GPUs. `sleep` keeps the weights in host "
            "memory, and implies `control`. `stop` ends the replicas."
        ),
    ] = "sleep"


USUAL_DRAFTS, MOST_DRAFTS = 4, 32  # A step verifies this many for each sequence.

SpeculationMethod = Literal["suffix", "ngram", "mtp"]


class Speculation(Section, frozen=True, kw_only=True):
    method: Annotated[
        SpeculationMethod,
        Meta(
            description="Where drafts come from. A draft is a guessed token, which the model then "
            "verifies. `suffix` and `ngram` copy drafts from the context, and `mtp` uses the "
            "model's own extra heads."
        ),
    ]
    tokens: Annotated[
        Annotated[int, Meta(ge=1, le=MOST_DRAFTS)] | None,
        Meta(
            description="The number of tokens that are guessed in each step of the engine, while "
            "it runs few requests. The default is 4, or 1 for `mtp`."
        ),
    ] = None

    @property
    def drafts(self) -> int:
        return self.tokens or (1 if self.method == "mtp" else USUAL_DRAFTS)


class ReplicaRange(Section, frozen=True, kw_only=True):
    min: Annotated[
        int,
        Meta(
            ge=0,
            le=4096,
            description="The fewest replicas. With 0, a model that is unused has none.",
        ),
    ] = 1
    max: Annotated[int, Meta(ge=1, le=4096, description="The most replicas.")]
    shrink_after_s: Annotated[
        Annotated[float, Meta(gt=0)] | None,
        Meta(
            description="How long a replica is kept after the load last needed it. The default is "
            "twice the time that a replica takes to start, and at least 20 s."
        ),
    ] = None

    def __post_init__(self) -> None:
        if self.min > self.max:
            raise ValueError(f"min: it must not be above `max`, which is {self.max}")


class Targets(Section, frozen=True):
    """The limits within which a request counts as in time."""

    first_token_s: Annotated[
        float,
        Meta(gt=0, description="The longest time from a request's arrival to its first token."),
    ] = 5.0
    per_token_s: Annotated[
        float, Meta(gt=0, description="The longest time for each later token, on average.")
    ] = 0.05

    def allowed_s(self, output_tokens: float) -> float:
        """The time that a whole reply of this length may take."""
        return self.first_token_s + self.per_token_s * max(output_tokens - 1, 0)

    def met(self, first_token_s: float | None, total_s: float, output_tokens: float) -> bool:
        """A reply that did not show its first token gets both allowances at once."""
        if first_token_s is None:
            return total_s <= self.allowed_s(output_tokens)
        fluent = output_tokens <= 1 or (
            total_s - first_token_s <= self.per_token_s * (output_tokens - 1)
        )
        return fluent and first_token_s <= self.first_token_s


class PrefillSettings(PoolSection, frozen=True, kw_only=True):
    replicas: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        Meta(
            description="The number of prefill replicas to launch. The default is 1, or 0 if "
            "the pool has `urls`, `dns` or `kubernetes`."
        ),
    ] = None
    gpus_per_replica: Annotated[
        Annotated[float, Meta(ge=0)] | None,
        Meta(
            description="The number of GPUs for each prefill replica. By default it follows the "
            "parallel sizes in this pool's `args`. If those give none, it is the model's number."
        ),
    ] = None
    args: Annotated[
        tuple[str, ...],
        Meta(
            description="More arguments for the prefill replicas. They come after the model's "
            "`args`, and so overrule those."
        ),
    ] = ()
    env: Annotated[
        dict[str, str],
        Meta(
            description="More environment variables for the prefill replicas, on top of the "
            "model's `env`."
        ),
    ] = {}
    split: Annotated[
        Literal["auto", "always"],
        Meta(
            description="Which prompts go to a prefill replica. With `always`, all that can be "
            "split do. With `auto`, a prompt does only if that is expected to cause less delay."
        ),
    ] = "auto"
    lease_s: Annotated[
        int,
        Meta(
            ge=6,
            description="How long a prefill replica keeps a computed prompt for the replica that "
            "generates the reply. This is vLLM's `kv_lease_duration`, which the gateway sets on "
            "launched replicas.",
        ),
    ] = 30


class FallbackSettings(Section, frozen=True, kw_only=True):
    model: Annotated[
        str, Meta(min_length=1, description="The `name` of the model that serves instead.")
    ]
    after_s: Annotated[
        float,
        Meta(
            ge=0,
            le=86400,
            description="How long a request waits for its own model before it goes to the "
            "fallback.",
        ),
    ] = 5


class CanarySettings(Section, frozen=True, kw_only=True):
    model: Annotated[
        str, Meta(min_length=1, description="The `name` of the model that is being tried.")
    ]
    share: Annotated[
        float,
        Meta(ge=0, le=1, description="The share of sessions that the canary gets, from 0 to 1."),
    ] = 0.05


class ModelSettings(PoolSection, frozen=True, kw_only=True):
    name: Annotated[str, Meta(min_length=1, description="The name that clients send as `model`.")]
    source: Annotated[
        str | None,
        Meta(
            description="The Hugging Face id or the folder of the weights. With `engine: openai`, "
            "it is that server's name for the model. The default is `name`."
        ),
    ] = None
    tokenizer: Annotated[
        str | None,
        Meta(
            description="The Hugging Face id or the folder of the tokenizer, or `none` to load no "
            "tokenizer. The default is `source`, or `none` with `engine: openai`."
        ),
    ] = None
    engine: Annotated[
        Literal["vllm", "sim", "openai"],
        Meta(
            description="The kind of server: vLLM, the simulated engine, or any OpenAI server "
            "that someone else runs."
        ),
    ] = "vllm"
    replicas: Annotated[
        Annotated[int, Meta(ge=0)] | ReplicaRange | None,
        Meta(
            description="The number of replicas to launch, or a mapping with `min` and `max`, "
            "between which their number follows the load. By default there are as many as the "
            "GPUs allow, or 1 on the CPU, or 2 if simulated. With `urls`, `dns` or `kubernetes`, "
            "the default is 0."
        ),
    ] = None
    gpus_per_replica: Annotated[
        float,
        Meta(
            ge=0,
            description="The number of GPUs for each replica. With a fraction, replicas share a "
            "GPU. With 0, they run on the CPU. Left at 1, it follows the parallel sizes in "
            "`args`.",
        ),
    ] = 1
    command: Annotated[
        tuple[str, ...],
        Meta(
            min_length=1,
            description="The command that launches an engine. The gateway appends `source`, its "
            "own flags, and then `args`.",
        ),
    ] = DEFAULT_COMMAND
    args: Annotated[tuple[str, ...], Meta(description="More arguments for the engine.")] = ()
    env: Annotated[
        dict[str, str], Meta(description="More environment variables for the engine.")
    ] = {}
    tokens_only: Annotated[
        bool,
        Meta(
            description="Runs the replicas without a tokenizer. The gateway then tokenises "
            "for them."
        ),
    ] = False
    tool_parser: Annotated[
        str,
        Meta(
            pattern=r"^[\w.-]+$",
            description="vLLM's name for the parser of tool calls, or `off`. With `auto`, the "
            "gateway chooses one if the chat template shows which is needed.",
        ),
    ] = "auto"
    aliases: Annotated[
        tuple[Annotated[str, Meta(min_length=1)], ...],
        Meta(description="Other names that clients may send as `model`."),
    ] = ()
    speculation: Annotated[
        Literal["off"] | SpeculationMethod | Speculation,
        Meta(
            description="Turns on speculative decoding. Give a method, or a mapping with "
            "`method` and `tokens`."
        ),
    ] = "off"
    targets: Annotated[
        Targets, Meta(description="The limits on latency within which a request counts as in time.")
    ] = field(default_factory=Targets)
    cache: Annotated[CacheSettings, Meta(description="Cache tiers in host memory and on disk.")] = (
        field(default_factory=CacheSettings)
    )
    routing: Annotated[ModelRouting, Meta(description="Routing settings for this model alone.")] = (
        field(default_factory=ModelRouting)
    )
    prefill: Annotated[
        PrefillSettings | None,
        Meta(
            description="A second pool of replicas, which computes long prompts and hands them to "
            "the model's own replicas to generate the reply."
        ),
    ] = None
    control: Annotated[
        bool,
        Meta(
            description="Lets you pause the model, put it to sleep and give it new weights, "
            "through the admin port."
        ),
    ] = False
    exact_turns: Annotated[
        bool,
        Meta(
            description="Builds each turn of a chat from the token ids that the model sampled in "
            "earlier turns, and does not tokenise their text again. It also logs those ids for "
            "reinforcement learning."
        ),
    ] = False
    idle: Annotated[
        IdleSettings, Meta(description="When and how an unused model gives up its GPUs.")
    ] = field(default_factory=IdleSettings)
    adapters: Annotated[
        dict[str, str],
        Meta(
            description="LoRA adapters, each written as `name: path`. An adapter is loaded on "
            "a replica when it is first needed there."
        ),
    ] = {}
    fallback: Annotated[
        FallbackSettings | None,
        Meta(
            description="Another model, which takes the requests that this one cannot start "
            "in time."
        ),
    ] = None
    canary: Annotated[
        CanarySettings | None,
        Meta(description="Another model, which takes a share of this one's sessions as a trial."),
    ] = None

    def __post_init__(self) -> None:
        force_setattr(self, "urls", base_urls(self.urls, openai=self.engine == "openai"))
        if self.tool_parser.lower() in _OFF:
            force_setattr(self, "tool_parser", "off")
        if self.dns is not None:
            split_dns(self.dns)
        if self.replicas == 0 and not self.run_elsewhere:
            raise ValueError(
                "replicas: with 0 and no `urls`, `dns` or `kubernetes`, nothing would serve "
                "this model"
            )
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise ValueError("api_key: must be printable ASCII on one line, as it goes in a header")
        if (_size("command", self.command, _DATA_PARALLEL) or 1) > 1:
            raise ValueError(f"command: {_RANKS_IN_ARGS}")
        if self.env.get("VLLM_DP_SIZE", "1") != "1":
            raise ValueError(f"env: VLLM_DP_SIZE: {_RANKS_IN_ARGS}")
        self._check_idle()
        for name, path in self.adapters.items():
            if not (name.strip() and path.strip()):
                raise ValueError(f"adapters: {name!r} needs both a name and a path")
        if self.engine == "openai":
            self._check_openai()
        self._check_args()
        self._settle_gpus()
        self._check_prefill()

    def _check_idle(self) -> None:
        if self.range and self.range.min and self.idles:
            raise ValueError(
                "replicas.min: with `idle.after_s` an unused model has no replica, so set it to 0"
            )
        if self.idle_action == "stop" and self.run_elsewhere:
            if self.idle.after_s is None:
                raise ValueError(
                    "replicas.min: beside replicas that someone else runs, it must be 1 or more"
                )
            raise ValueError("idle: replicas that someone else runs can sleep, but not `stop`")

    def _check_openai(self) -> None:
        if not self.run_elsewhere or self.replicas:
            raise ValueError(
                "engine: the gateway cannot launch an `openai` server. Give its `urls`, `dns` or "
                "`kubernetes`, and no `replicas`"
            )
        given = {key: getattr(self, key) for key in _NEED_VLLM} | {"idle": self.idles}
        if key := next(filter(given.get, given), None):
            raise ValueError(f"{key}: it needs vLLM's own routes, which `engine: openai` lacks")

    def _check_prefill(self) -> None:
        try:
            pool = self.prefill_pool
        except ValueError as error:
            raise ValueError(f"prefill.{error}") from None
        if pool and (both := {*pool.urls} & {*self.urls}):
            raise ValueError(f"prefill.urls: {min(both)} is also one of the model's own `urls`")
        same = (key for key in ("dns", "kubernetes") if getattr(self, key))
        if pool and (key := next((k for k in same if getattr(pool, k) == getattr(self, k)), None)):
            raise ValueError(f"prefill.{key}: it names the same replicas as the model's own")
        if pool and flag_values(pool.engine_args, "--kv-offloading-size") is not None:
            raise ValueError(
                "args: --kv-offloading-size would replace the connector that `prefill` needs. "
                "Set `cache.host_mb` instead"
            )

    def _check_args(self) -> None:
        for word in self.args:
            flag = flag_of(word)
            for reserved in _RESERVED_FLAGS:
                if len(flag) > len("--h") and reserved.startswith(flag):  # vLLM takes prefixes.
                    raise ValueError(
                        f"args: the gateway sets {reserved} for each replica; remove it. "
                        "The gateway's own address and keys are under `server`"
                    )
        if self.drafting and flag_values(self.engine_args, *SPECULATIVE_FLAGS) is not None:
            raise ValueError(
                "speculation: `args` also set up speculative decoding. Remove one of the two"
            )
        names = flag_values(self.args, "--served-model-name")
        if names is not None and self.name not in names:
            raise ValueError(f"args: --served-model-name must include the name {self.name!r}")

    def _settle_gpus(self) -> None:
        """Left at 1, `gpus_per_replica` follows the parallel sizes in `args`."""
        gpus, tensor = self.gpus_per_replica, _size("args", self.engine_args, TENSOR_PARALLEL)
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
    def stand_ins(self) -> dict[str, str]:
        """The models that may serve its requests, by the setting that names each."""
        sections = {"canary": self.canary, "fallback": self.fallback}
        return {key: section.model for key, section in sections.items() if section}

    @property
    def drafting(self) -> Speculation | None:
        """Its `speculation` in the long form, or None if that is off."""
        if isinstance(given := self.speculation, Speculation):
            return given
        return None if given == "off" else Speculation(method=given)

    @property
    def idles(self) -> bool:
        return self.idle_action is not None

    @property
    def idle_action(self) -> Literal["sleep", "stop"] | None:
        """What its replicas do once it is unused, or None if they stay."""
        if self.idle.after_s is not None:
            return self.idle.action
        return "stop" if self.range and not self.range.min else None

    @property
    def range(self) -> ReplicaRange | None:
        return self.replicas if isinstance(self.replicas, ReplicaRange) else None

    @property
    def most_replicas(self) -> int | None:
        """The most that are launched, or None if the settings do not say."""
        return self.replicas.max if isinstance(self.replicas, ReplicaRange) else self.replicas

    @property
    def controlled(self) -> bool:
        return self.control or self.idle_action == "sleep"

    @property
    def engine_args(self) -> tuple[str, ...]:
        """The model's `args`, after the flags that their `--config` file holds at this moment."""
        return with_config_file(self.args)

    @property
    def prefill_pool(self) -> "ModelSettings | None":
        """Its prefill replicas, described as a model of their own with the same name."""
        if (own := self.prefill) is None:
            return None
        if own.replicas == 0 and not own.run_elsewhere:
            return None
        gpus, sizes = self.gpus_per_replica, (TENSOR_PARALLEL, _DATA_PARALLEL, *_OTHER_PARALLEL)
        if own.gpus_per_replica is not None:
            gpus = own.gpus_per_replica
        elif gpus and any(flag_values(with_config_file(own.args), *names) for names in sizes):
            gpus = 1  # At 1, it follows the parallel sizes in the pool's own `args`.
        count = own.replicas or (0 if own.run_elsewhere else 1)
        # Its size is fixed, but it goes idle with a model whose minimum is 0.
        follows = count and self.range and not self.range.min
        changes: dict[str, Any] = {
            **{key: getattr(own, key) for key in PoolSection.__struct_fields__},
            "prefill": None,
            "replicas": ReplicaRange(min=0, max=count) if follows else count,
            "gpus_per_replica": gpus,
            "args": (*self.args, *own.args),
            "env": self.env | own.env,
            "api_key": own.api_key or self.api_key,
        }
        return ModelSettings(**asdict(self) | changes)

    @property
    def ranks(self) -> int:
        """The data-parallel ranks that each launched replica runs on this machine."""
        args = self.engine_args
        if flag_values(args, *_ONE_RANK_A_PORT) is not None:
            return 1
        return _size("args", args, _LOCAL_DATA_PARALLEL) or _size("args", args, _DATA_PARALLEL) or 1

    @property
    def _stages(self) -> int:
        """The number of tensor-parallel groups in one replica."""
        sizes = (_size("args", self.engine_args, names) or 1 for names in _OTHER_PARALLEL)
        return self.ranks * math.prod(sizes)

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
