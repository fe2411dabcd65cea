"""Finds a model's tokenizer files, downloading them if need be. Everything here blocks.

`tokenizers`, `jinja2` and `huggingface_hub` are imported late, so string mode never loads them.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, get_args

from prefixgate.config.models import ModelSettings
from prefixgate.routing.prompt.options import ContentFormat, EngineOptions, TokenizerUnavailable

if TYPE_CHECKING:
    from prefixgate.routing.prompt.renderer import Renderer

_EXCLUDE_TOOLS = "exclude-tools-when-tool-choice-none"
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kKmM]?)")
_MULTIPLIER = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}

_SIM = "sim"
_NEEDED = ["tokenizer.json", "tokenizer_config.json"]
_FILES = [
    "config.json",
    *_NEEDED,
    "config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]
_HUB_ID = re.compile(r"(?!.*(--|\.\.|\.git$))(\w[\w.-]*/)?\w([\w.-]{0,94}\w)?", re.ASCII)


# Reads, from a model's `args`, the vLLM flags that change how a request becomes ids.


def flag_value(args: Sequence[str], flag: str) -> str | None:
    """The last value given to `flag`, in any spelling that vLLM takes."""
    return dict(_flags(args)).get(flag)


def engine_options(args: Sequence[str]) -> EngineOptions:
    """Raises TokenizerUnavailable for a value that cannot be used."""
    form = flag_value(args, "--chat-template-content-format") or "auto"
    if form not in get_args(ContentFormat):
        raise TokenizerUnavailable(
            f"--chat-template-content-format must be auto, string or openai, not {form!r}"
        )
    switches = [name for name, _ in _flags(args) if name.endswith(_EXCLUDE_TOOLS)]
    return EngineOptions(
        chat_template=_template(flag_value(args, "--chat-template")),
        template_kwargs=_json_object(args, "--default-chat-template-kwargs"),
        reasoning_effort_map=_json_object(args, "--reasoning-effort-map"),
        content_format=cast(ContentFormat, form),
        exclude_tools_when_tool_choice_none=switches[-1:] == [f"--{_EXCLUDE_TOOLS}"],
        max_model_len=_length(flag_value(args, "--max-model-len")),
    )


def _flags(args: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each long flag, with dashes for underscores up to any dot, and what follows it."""
    for arg, following in zip(args, [*args[1:], ""], strict=False):
        if arg.startswith("--"):
            name, equals, value = arg.partition("=")
            flag, dot, key = name.partition(".")
            yield flag.replace("_", "-") + dot + key, value if equals else following


def _template(value: str | None) -> str | None:
    """The flag holds a file's path or the template itself."""
    if not value:
        return None
    try:
        return Path(value).read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        if any(char in value for char in "{}\n"):
            return value
        raise TokenizerUnavailable(
            f"cannot read the --chat-template file: {error}. The gateway needs it at that path too."
        ) from error


def _json_object(args: Sequence[str], flag: str) -> dict[str, Any]:
    """From one JSON object, or from flags of the form `--flag.key value`."""
    dotted = {
        name.partition(".")[2]: _json_or_text(value)
        for name, value in _flags(args)
        if name.startswith(f"{flag}.")
    }
    whole = _json_or_text(flag_value(args, flag) or "{}")
    if not isinstance(whole, dict):
        raise TokenizerUnavailable(f'{flag} must be a JSON object, such as {{"name": "value"}}')
    return dotted or whole


def _json_or_text(value: str) -> Any:
    try:
        return json.loads(value)
    except ValueError:
        return value


def _length(value: str | None) -> int | None:
    """None also for `auto` and -1, where the engine decides."""
    size = _SIZE.fullmatch(value or "")
    return int(float(size[1]) * _MULTIPLIER[size[2]]) if size else None


def tokenizer_source(model: ModelSettings) -> str | None:
    """A folder, a hub id or "sim"; None if the model has no tokenizer."""
    if model.tokenizer == "none":
        return None
    default = _SIM if model.engine == "sim" else model.weights
    # `args` come last on the engine's command line, so they win there too.
    return flag_value(model.engine_args, "--tokenizer") or model.tokenizer or default


def tokenizer_revision(model: ModelSettings) -> str | None:
    """The commit in the hub's cache, else the revision that `args` ask for. Uses no network."""
    source = tokenizer_source(model)
    if source is None or _local_folder(source) or not _HUB_ID.fullmatch(source):
        return None
    from huggingface_hub import constants

    asked = _asked_revision(model)
    cached = Path(constants.HF_HUB_CACHE, "--".join(["models", *source.split("/")]))
    try:
        return (cached / "refs" / (asked or "main")).read_text().strip()
    except OSError:
        return asked


def vocabulary_size(model: ModelSettings) -> int | None:
    """By the model's config.json, if that is on disk. It can exceed the tokenizer's."""
    from huggingface_hub import try_to_load_from_cache

    folder, revision = _local_folder(model.weights), flag_value(model.engine_args, "--revision")
    try:
        file = (
            folder / "config.json"
            if folder
            else try_to_load_from_cache(model.weights, "config.json", revision=revision)
        )
        if not isinstance(file, str | Path):
            return None
        config = json.loads(Path(file).read_bytes())
        return int((config.get("text_config") or config)["vocab_size"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def tokenizer_folder(source: str, revision: str | None = None, *, download: bool = True) -> Path:
    """The folder that holds the files of a folder, a hub id or "sim"."""
    if folder := _local_folder(source):
        return folder
    if not _HUB_ID.fullmatch(source):
        raise TokenizerUnavailable(
            f"the tokenizer {source!r} is neither a folder nor a hub id such as org/model. "
            "Set the model's `tokenizer` to one of those."
        )
    if download:
        return _download(source, revision)
    if folder := _cached(source, revision, _NEEDED[:1]):
        return folder
    raise TokenizerUnavailable(f"the tokenizer {source} is not on this machine")


def load_renderer(model: ModelSettings) -> "Renderer":
    """It renders as the model's replicas do, going by their `args`."""
    source = tokenizer_source(model)
    if source is None:
        raise TokenizerUnavailable(
            f"the model {model.name} has `tokenizer: none`. Send token ids, or set `tokenizer` "
            "to a hub id or a folder."
        )
    from prefixgate.routing.prompt.renderer import Renderer

    options = engine_options(model.engine_args)
    return Renderer.from_folder(tokenizer_folder(source, _asked_revision(model)), options)


def _asked_revision(model: ModelSettings) -> str | None:
    return flag_value(model.engine_args, "--tokenizer-revision") or flag_value(
        model.engine_args, "--revision"
    )


def _local_folder(source: str) -> Path | None:
    if source == _SIM:
        return Path(__file__).parent / "sim" / "tokenizer"
    folder = Path(os.path.expanduser(source))  # noqa: PTH111  # Path's raises for an unknown user.
    return folder if os.path.isdir(folder) else None  # noqa: PTH112


def _cached(repo: str, revision: str | None, names: list[str]) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    paths = [try_to_load_from_cache(repo, name, revision=revision) for name in names]
    return Path(str(paths[0])).parent if all(isinstance(it, str) for it in paths) else None


def _download(repo: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()  # They would be drawn over the gateway's own output, cached or not.
    try:
        return Path(snapshot_download(repo, revision=revision, allow_patterns=_FILES))
    except Exception as error:  # Its HTTP library's errors pass through, and that library varies.
        # It refuses a cache that lacks any of the files, but the engine fetches only some.
        if folder := _cached(repo, revision, _NEEDED):
            return folder
        reason = str(error).strip().partition("\n")[0]
        raise TokenizerUnavailable(
            f"cannot get the tokenizer {repo}: {reason}\nCheck the name, set HF_TOKEN if the model "
            "is gated, or set the model's `tokenizer` to a folder that holds tokenizer.json."
        ) from error
