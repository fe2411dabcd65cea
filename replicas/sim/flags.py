"""The command line: the flags of `vllm serve` that have a meaning here, and the `--sim-` ones."""

import argparse
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, TypeVar

import msgspec
import yaml
from msgspec import Meta, Struct

from prefixgate.config.engine_args import flag_of, with_config_file
from prefixgate.config.text import decode_text
from prefixgate.replicas.launch.guard import GUARD
from prefixgate.replicas.sim.engine import EngineConfig
from prefixgate.replicas.sim.errors import StartError
from prefixgate.replicas.sim.tiers import TransferConfig
from prefixgate.replicas.tokenizer_files import engine_options
from prefixgate.routing.profile import LinearStepTime
from prefixgate.routing.prompt.options import EngineOptions, TokenizerUnavailable
from prefixgate.routing.speculation import Drafting, Schedule

Cut = Literal["reset", "close", "error", "abort", "stall"]

_T = TypeVar("_T")
_DEFAULT = EngineConfig()
_MAX_MODEL_LEN = 131_072
_SWITCHES = (
    "--enable-prompt-tokens-details",
    "--enable-scale-out",
    "--enable-tokenizer-info-endpoint",
    "--enable-per-request-metrics",
    "--enable-auto-tool-choice",
    "--enable-force-include-usage",
    "--tokens-only",
    "--enable-lora",
    "--enable-sleep-mode",
    "--skip-tokenizer-init",
    "--exclude-tools-when-tool-choice-none",
)
# `engine_options` reads these from the command line, as it does for the gateway.
_RENDERING = ("--chat-template", "--chat-template-content-format", "--default-chat-template-kwargs")


class Faults(Struct, forbid_unknown_fields=True, kw_only=True):
    """The faults that the engine is told to have. Each order replaces the last, so `{}` heals."""

    # `status` and `cut` strike the next `count` generating requests, or all of them if it is null.
    count: Annotated[int, Meta(ge=0)] | None = 1
    status: Annotated[int, Meta(ge=400, le=599)] | None = None
    retry_after: Annotated[int, Meta(ge=0)] | None = None
    cut: Cut | None = None
    after_chunks: Annotated[int, Meta(ge=0)] = 0  # One for each token; a role chunk is not counted.

    routes: list[str] = []  # Each call of these fails with 500.
    hang: bool = False
    dead: bool = False
    exit: Annotated[int, Meta(ge=0, le=255)] | None = None
    exit_on: Annotated[str, Meta(min_length=1)] | None = None

    def strike(self) -> bool:
        """Whether `status` or `cut` applies to the next request, which uses up one of `count`."""
        if self.count == 0 or not (self.status or self.cut):
            return False
        if self.count is not None:
            self.count -= 1
        return True


class ScriptedReply(Struct, forbid_unknown_fields=True):
    """One entry of the `--sim-script` file. The first that fits a chat is the model's output."""

    reply: str
    when: str = ""  # It fits if the messages since the model's last reply hold this text.


class EventsConfig(msgspec.Struct, forbid_unknown_fields=True):
    enable_kv_cache_events: bool = False
    publisher: str = "zmq"
    endpoint: str = "tcp://*:5557"
    replay_endpoint: str | None = None
    buffer_steps: int = 10_000
    hwm: int = 100_000
    max_queue_size: int = 100_000
    topic: str = ""


class SpeculativeConfig(Struct):
    """Whichever the method, its drafts are accepted with the chance of `--sim-acceptance`."""

    num_speculative_tokens: Annotated[int, Meta(ge=1)]
    num_speculative_tokens_per_batch_size: Schedule = ()

    def schedule(self, max_sequences: int) -> Schedule:
        fixed = ((1, max_sequences, self.num_speculative_tokens),)
        return self.num_speculative_tokens_per_batch_size or fixed


class Flags(argparse.Namespace):
    source: str
    host: str
    port: int
    served_model_name: list[str]
    api_key: list[str]
    middleware: list[str]
    tokenizer: str
    lora_modules: list[tuple[str, str]]
    max_loras: int
    max_cpu_loras: int | None
    kv_events_config: EventsConfig
    kv_transfer_config: TransferConfig
    speculative_config: SpeculativeConfig | None
    per_request_spec_decode_metrics: str
    fingerprint_mode: str
    tool_call_parser: str | None
    enable_auto_tool_choice: bool
    reasoning_parser: str | None
    enable_force_include_usage: bool
    override_generation_config: dict[str, Any]
    enable_prompt_tokens_details: bool
    enable_scale_out: bool
    enable_tokenizer_info_endpoint: bool
    enable_per_request_metrics: bool
    skip_tokenizer_init: bool
    data_parallel_size: int
    tensor_parallel_size: int
    kv_cache_dtype: str
    sim_speed: float
    sim_parallel_speed: float
    sim_transfer_speed: float
    sim_reads_expired: bool
    sim_token_bytes: int
    sim_reply_tokens: int
    sim_start_delay: float
    sim_faults: Faults
    sim_script: list[ScriptedReply]
    # Worked out from the flags and the environment.
    engine: EngineConfig
    rendering: EngineOptions
    context_tokens: int
    keep_alive_s: float
    guarded: bool
    dev_mode: bool
    loads_adapters: bool
    ignored: list[str]

    @property
    def kv_packing(self) -> int:
        """This many tokens take the bytes that one takes in the model's own data type."""
        return 2 if self.kv_cache_dtype.startswith("fp8") else 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartError(message)


def parse_flags(argv: Sequence[str]) -> Flags:
    """Read `serve MODEL [flags]` and the environment. Raises StartError."""
    argv = [_with_dashes(arg) for arg in (*argv[:2], *with_config_file(argv[2:]))]
    flags, ignored = _parser().parse_known_args(argv, Flags())
    # Names only: a value may be a secret.
    flags.ignored = [arg.partition("=")[0] for arg in ignored if arg.startswith("-")]
    if own := [name for name in flags.ignored if name.startswith("--sim-")]:
        raise StartError(f"there is no flag {own[0]}; --help lists them")
    flags.served_model_name = flags.served_model_name or [flags.source]
    flags.api_key = flags.api_key or list(filter(None, [os.environ.get("VLLM_API_KEY")]))
    flags.guarded = GUARD in flags.middleware
    flags.enable_scale_out |= flags.tokens_only
    flags.skip_tokenizer_init |= flags.tokens_only
    try:
        flags.keep_alive_s = float(os.environ.get("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "5"))
    except ValueError as error:
        raise StartError(f"VLLM_HTTP_TIMEOUT_KEEP_ALIVE must be seconds: {error}") from error
    flags.dev_mode |= os.environ.get("VLLM_SERVER_DEV_MODE") == "1"
    flags.loads_adapters = flags.enable_lora and (
        flags.dev_mode or os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING") == "1"
    )
    flags.engine = _engine(flags)
    flags.sim_token_bytes = -(-flags.sim_token_bytes // flags.kv_packing)
    if flags.kv_offloading_size:
        flags.kv_transfer_config.kv_connector = "OffloadingConnector"
        flags.kv_transfer_config.extra.cpu_bytes_to_use = flags.kv_offloading_size * 2**30
    try:
        flags.context_tokens = _context_tokens(engine_options(argv).max_model_len, flags.engine)
        flags.rendering = engine_options([*argv, f"--max-model-len={flags.context_tokens}"])
    except TokenizerUnavailable as error:
        raise StartError(str(error)) from error
    return flags


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="python -m prefixgate.replicas.sim",
        description="A simulated `vllm serve`. It runs no model, and ignores vLLM's other flags.",
        allow_abbrev=False,
    )
    add, count, speed = parser.add_argument, _positive(int), _positive(float)
    add("command", choices=["serve"])
    add("source", help="the model's name; nothing is downloaded for it")
    add("--host", default="127.0.0.1")
    add("--port", type=int, default=8000)
    add("--served-model-name", nargs="+")
    add("--api-key", nargs="+")
    add("--middleware", action="append", default=[], help=f"only {GUARD} has an effect")
    add("--config", help="a YAML file with more flags")
    add("--tokenizer", default="sim", help="a folder or a hub id; default: the embedded one")
    add("--max-model-len")
    add("--block-size", type=count, default=_DEFAULT.block_size)
    add("--max-num-seqs", type=count, default=_DEFAULT.max_sequences)
    add("--max-num-batched-tokens", type=count, default=_DEFAULT.step_tokens)
    add("--data-parallel-size", "-dp", type=count, default=1)
    add("--tensor-parallel-size", "-tp", type=count, default=1)
    add("--kv-cache-dtype", default="auto")
    add("--num-gpu-blocks-override", type=count)
    add("--kv-events-config", type=_json(EventsConfig), default=EventsConfig(), metavar="JSON")
    add("--kv-transfer-config", type=_json(TransferConfig), default="{}", metavar="JSON")
    add("--kv-offloading-size", type=speed, metavar="GIB")
    add("--lora-modules", nargs="+", type=_adapter, default=[], metavar="NAME=PATH")
    add("--max-loras", type=count, default=1)
    add("--max-cpu-loras", type=count)
    add("--override-generation-config", type=_json(dict[str, Any]), default={}, metavar="JSON")
    add("--speculative-config", type=_json(SpeculativeConfig), metavar="JSON")
    add("--per-request-spec-decode-metrics", default="none")
    add("--fingerprint-mode", default="full")
    for flag in (*_RENDERING, "--tool-call-parser", "--reasoning-parser"):
        add(flag)
    for flag in _SWITCHES:
        add(flag, action=argparse.BooleanOptionalAction, default=False)
    add(
        "--sim-speed",
        type=speed,
        default=1.0,
        help="multiplies all speeds; inf removes every delay",
    )
    add("--sim-prefill-speed", type=speed, default=1.0, help="multiplies the speed of prefill")
    add("--sim-decode-speed", type=speed, default=1.0, help="multiplies the speed of decoding")
    add(
        "--sim-parallel-speed",
        type=speed,
        default=1.0,
        help="multiplies all speeds each time that --tensor-parallel-size doubles",
    )
    add(
        "--sim-transfer-speed",
        type=speed,
        default=1.0,
        help="multiplies the speed of transfers of cached blocks",
    )
    add("--sim-acceptance", type=_share, default=0.5, help="the chance that a draft is accepted")
    add(
        "--sim-reads-expired",
        action="store_true",
        help="read blocks whose lease has ended, which gives wrong text, as vLLM did before 0.35",
    )
    add(
        "--sim-cache-tokens",
        type=count,
        default=_DEFAULT.cache_tokens,
        help="the tokens that its cache holds",
    )
    add(
        "--sim-token-bytes",
        type=count,
        default=131_072,
        help="the bytes that one token takes in a cache tier",
    )
    add(
        "--sim-reply-tokens",
        type=count,
        default=200,
        help="the length in tokens at which a reply ends by itself, roughly",
    )
    add("--sim-start-delay", type=float, default=0.0, help="seconds before it listens")
    add(
        "--sim-control",
        action="store_true",
        dest="dev_mode",
        help="add the routes for pause, sleep and weights, as VLLM_SERVER_DEV_MODE=1 does",
    )
    add(
        "--sim-faults",
        type=_json(Faults),
        default=Faults(),
        metavar="JSON",
        help="the faults that it starts with",
    )
    add(
        "--sim-script",
        type=_script,
        default=[],
        metavar="FILE",
        help="a YAML file of scripted replies",
    )
    return parser


def _engine(flags: Flags) -> EngineConfig:
    gpus = flags.tensor_parallel_size
    blocks = flags.sim_cache_tokens * gpus * flags.kv_packing // flags.block_size
    if flags.num_gpu_blocks_override:
        blocks = flags.num_gpu_blocks_override - 1  # vLLM keeps one block back.
    speed = flags.sim_speed * flags.sim_parallel_speed ** math.log2(gpus)
    usual = LinearStepTime(per_context_token=LinearStepTime().per_context_token / flags.kv_packing)
    step_time = usual.faster(
        prefill=speed * flags.sim_prefill_speed, decode=speed * flags.sim_decode_speed
    )
    speculation, transfer = flags.speculative_config, flags.kv_transfer_config
    schedule = speculation.schedule(flags.max_num_seqs) if speculation else ()
    offloading = transfer.part("OffloadingConnector") or transfer
    return EngineConfig(
        cache_tokens=blocks * flags.block_size,
        block_size=flags.block_size,
        step_tokens=flags.max_num_batched_tokens,
        max_sequences=flags.max_num_seqs,
        step_time=step_time,
        max_run_steps=1,
        drafting=Drafting(schedule, flags.sim_acceptance),
        offloads_output=not offloading.extra.offload_prompt_only,
    )


def _context_tokens(asked: int | None, engine: EngineConfig) -> int:
    needed = asked or engine.block_size
    if needed > engine.cache_tokens:
        raise StartError(
            f"a cache of {engine.cache_tokens} tokens cannot hold one request of {needed}. "
            "Lower --max-model-len, or raise --sim-cache-tokens or --num-gpu-blocks-override."
        )
    return asked or min(_MAX_MODEL_LEN, engine.cache_tokens)


def _with_dashes(arg: str) -> str:
    flag = flag_of(arg)
    return flag + arg[len(flag) :]


def _positive(kind: type[int] | type[float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (value := kind(text)) > 0:
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return value

    return number


def _share(text: str) -> float:
    if not 0 <= (value := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"must be from 0 to 1, not {text}")
    return value


def _json(kind: type[_T]) -> Callable[[str], _T]:
    def decode(text: str) -> _T:
        try:
            return msgspec.json.decode(text, type=kind)
        except msgspec.DecodeError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return decode


def _script(path: str) -> list[ScriptedReply]:
    try:
        # This loader keeps every value as text, so that `when: 404` and `reply: no` are words.
        entries = yaml.load(decode_text(Path(path).read_bytes()), yaml.BaseLoader)
        return msgspec.convert(entries, list[ScriptedReply])
    except (OSError, ValueError, yaml.YAMLError) as error:
        message = f"{path} must be a list of entries with `reply` and `when`: {error}"
        raise argparse.ArgumentTypeError(message) from error


def _adapter(text: str) -> tuple[str, str]:
    name, equals, path = text.partition("=")
    if text.startswith("{"):
        entry = _json(dict[str, Any])(text)
        name, path = entry.get("name", ""), entry.get("path", "")
    elif not equals:
        name = ""
    if not name:
        raise argparse.ArgumentTypeError(f"expected NAME=PATH or JSON with a name, not {text!r}")
    return name, path
