"""Finds a model's tokenizer files, downloading them if need be. Everything here blocks.

`tokenizers`, `jinja2` and `huggingface_hub` are imported late, so string mode never loads them.
"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, get_args

from prefixgate.config.engine_args import flag_is_on, flag_object, flag_value, parse_size
from prefixgate.config.models import ModelSettings
from prefixgate.replicas.tiers.weights import hub_file
from prefixgate.routing.prompt.model_files import read_processor_template, read_templates
from prefixgate.routing.prompt.options import ContentFormat, EngineOptions, TokenizerUnavailable

if TYPE_CHECKING:
    from prefixgate.routing.prompt.renderer import Renderer

_EXCLUDE_TOOLS = "--exclude-tools-when-tool-choice-none"
_SIM = "sim"
_NEEDED = ["tokenizer.json", "tokenizer_config.json"]
_FILES = [
    "config.json",
    *_NEEDED,
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]
_TEMPLATE_FILES = ("tokenizer_config.json", "chat_template.jinja", "chat_template.json")
_HUB_ID = re.compile(r"(?!.*(--|\.\.|\.git$))(\w[\w.-]*/)?\w([\w.-]{0,94}\w)?", re.ASCII)


def engine_options(args: Sequence[str]) -> EngineOptions:
    """Read the flags that change how a request becomes ids. Raises TokenizerUnavailable."""
    form = flag_value(args, "--chat-template-content-format") or "auto"
    if form not in get_args(ContentFormat):
        raise TokenizerUnavailable(
            f"--chat-template-content-format must be auto, string or openai, not {form!r}"
        )
    return EngineOptions(
        chat_template=_template(flag_value(args, "--chat-template")),
        template_kwargs=_json_object(args, "--default-chat-template-kwargs"),
        reasoning_effort_map=_json_object(args, "--reasoning-effort-map"),
        content_format=cast(ContentFormat, form),
        exclude_tools_when_tool_choice_none=flag_is_on(args, _EXCLUDE_TOOLS),
        max_model_len=parse_size(flag_value(args, "--max-model-len")),
    )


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
    value = flag_object(args, flag)
    if not isinstance(value, dict | None):
        raise TokenizerUnavailable(f'{flag} must be a JSON object, such as {{"name": "value"}}')
    return value or {}


def tokenizing_inputs(model: ModelSettings) -> object:
    """Return a value that changes whenever the model's prompts may become other ids.

    It includes what the `--config` and `--chat-template` files hold at this moment. To see a
    change in them, keep the value and compare it with a later one.
    """
    args = model.engine_args
    try:
        template = _template(flag_value(args, "--chat-template"))
    except TokenizerUnavailable:
        template = None  # Loading the renderer reports it.
    return tokenizer_source(model), args, template


def tokenizer_source(model: ModelSettings) -> str | None:
    """Return the tokenizer's folder, its hub id or "sim", or None if the model has none."""
    if model.tokenizer == "none" or (model.engine == "openai" and not model.tokenizer):
        return None
    default = _SIM if model.engine == "sim" else model.weights
    # `args` come last on the engine's command line, so they win there too.
    return flag_value(model.engine_args, "--tokenizer") or model.tokenizer or default


def tokenizer_revision(model: ModelSettings) -> str | None:
    """Return the cached commit, or else the revision that `args` ask for. It uses no network."""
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
    """Read the number of ids from config.json, if it is on disk. The tokenizer may have fewer."""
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
    """Return the local folder with the tokenizer's files. Raises TokenizerUnavailable."""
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
    """Build a renderer that turns requests into ids as the model's replicas do."""
    source = tokenizer_source(model)
    if source is None:
        raise TokenizerUnavailable(
            f"the model {model.name} has `tokenizer: none`. Send token ids, or set `tokenizer` "
            "to a hub id or a folder."
        )
    from prefixgate.routing.prompt.renderer import Renderer

    options = engine_options(model.engine_args)
    return Renderer.from_folder(tokenizer_folder(source, _asked_revision(model)), options)


def chat_templates(model: ModelSettings, env: Mapping[str, str], *, ask_hub: bool) -> list[str]:
    """Return the templates that come with the tokenizer, or none if they cannot be had.

    `env` is the engine's environment, which says where its cache of the hub lies.
    """
    source = tokenizer_source(model) or model.weights
    folder = _local_folder(source)
    for name in _TEMPLATE_FILES if folder is None and _HUB_ID.fullmatch(source) else ():
        if file := hub_file(source, name, _asked_revision(model), env, ask_hub=ask_hub):
            folder = file.parent
        elif folder is None:
            return []
    try:
        found = (
            [*read_templates(folder).values(), read_processor_template(folder)] if folder else []
        )
    except TokenizerUnavailable:
        return []
    return list(filter(None, found))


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
