"""Which of vLLM's parsers a model needs, going by its chat template.

vLLM chooses no tool parser by itself, and without one it refuses a request that has tools. A
template shows the form in which its model writes a call, which often settles the choice.
"""

import logging
import re
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from msgspec import structs

from prefixgate.config.engine_args import flag_value, flag_values
from prefixgate.config.models import ModelSettings
from prefixgate.replicas.launch.command import Launch, environment
from prefixgate.replicas.tasks import in_thread
from prefixgate.replicas.tokenizer_files import chat_templates

_log = logging.getLogger(__name__)

TOOL_FLAGS = "--enable-auto-tool-choice --tool-call-parser NAME"


class _Form(NamedTuple):
    """A template has this form if it holds all of `marks` and none of `unless`."""

    parser: str
    marks: tuple[str, ...]
    unless: tuple[str, ...] = ()


# Templates are compared without their white space and their escapes. Every name here is one that
# vLLM 0.32 to 0.36 all have.
_TOOL_FORMS = (
    _Form("hermes", ('<tool_call>{"name"',), unless=("<response>",)),
    _Form("qwen3_coder", ("<tool_call>", "<function=", "<parameter=")),
    _Form("glm45", ("[gMASK]", "<tool_call>", "<arg_key>")),
    _Form("llama3_json", ("<|start_header_id|>ipython", '"parameters"')),
    _Form("mistral", ("[TOOL_CALLS]", "[AVAILABLE_TOOLS]")),
    _Form("openai", ("<|channel|>commentary", "<|call|>")),
    _Form("kimi_k2", ("<|tool_calls_section_begin|>",)),
    _Form("minimax_m2", ("<minimax:tool_call>",)),
    _Form("seed_oss", ("<seed:tool_call>",)),
    _Form("deepseek_v31", ("<\uff5ctool\u2581sep\uff5c>",), unless=("```json",)),
    _Form("gemma4", ("<|tool_call>",)),
    _Form("olmo3", ("<function_calls>", "<functions>")),
)
# Here the first form that fits wins, since the result is only advice.
_REASONING_FORMS = (
    _Form("glm45", ("[gMASK]", "<think>")),
    _Form("minimax_m2", ("<minimax:tool_call>",)),
    _Form("kimi_k2", ("<|tool_calls_section_begin|>", "<think>")),
    _Form("seed_oss", ("<seed:think>",)),
    _Form("mistral", ("[THINK]",)),
    _Form("gemma4", ("<|channel>thought",)),
    _Form("qwen3", ("<|im_start|>", "</think>")),
    _Form("deepseek_r1", ("</think>",)),
)
_IGNORED = re.compile(r"\\n|[\s\\]")


def tool_parser_for(templates: list[str]) -> str | None:
    """Return the parser if exactly one fits. A wrong one would garble calls with no error."""
    fitting = _fitting(_TOOL_FORMS, templates)
    return fitting[0] if len(fitting) == 1 else None


def reasoning_parser_for(templates: list[str]) -> str | None:
    return next(iter(_fitting(_REASONING_FORMS, templates)), None)


def _fitting(forms: tuple[_Form, ...], templates: list[str]) -> list[str]:
    text = _IGNORED.sub("", "".join(templates))
    return [
        form.parser
        for form in forms
        if all(mark in text for mark in form.marks) and not any(it in text for it in form.unless)
    ]


class ToolParser(NamedTuple):
    """What `tool_parser` comes to for one model."""

    name: str | None = None  # The gateway adds the flags for this parser.
    problem: str | None = None  # If it is set, requests with tools will be refused.

    @property
    def flags(self) -> list[str]:
        return TOOL_FLAGS.replace("NAME", self.name).split() if self.name else []


def choose_tool_parser(model: ModelSettings, *, ask_hub: bool) -> ToolParser:
    """Apply the model's `tool_parser`. This blocks."""
    args = model.engine_args
    if model.tool_parser == "off" or model.tokens_only:
        return ToolParser()
    if flag_values(args, "--tool-call-parser") is not None:
        if flag_values(args, "--enable-auto-tool-choice") is not None:
            return ToolParser()
        return ToolParser(problem="Add --enable-auto-tool-choice to its `args`.")
    if model.tool_parser != "auto":
        return ToolParser(model.tool_parser)
    advice = (
        f"Set its `tool_parser` to vLLM's name for the model's parser, which adds {TOOL_FLAGS}."
    )
    if flag_value(args, "--reasoning-parser") == "hf":  # The engine would not start with another.
        return ToolParser(problem="Its `args` name the `hf` parser, so set `tool_parser: hf`.")
    if flag_values(args, "--chat-template") is not None:
        return ToolParser(problem=f"Its `args` name a chat template of your own. {advice}")
    find = partial(chat_templates, model, environment(model))
    # The cache comes first, because a hub that is out of reach takes long to fail.
    if not (templates := find(ask_hub=False) or (find(ask_hub=True) if ask_hub else [])):
        return ToolParser(problem=f"No chat template was found for it. {advice}")
    if name := tool_parser_for(templates):
        return ToolParser(name)
    return ToolParser(problem=f"Its chat template does not show which parser it needs. {advice}")


class ParserChoice:
    """Adds the tool parser to one replica's launches, and tries without it if a start fails."""

    def __init__(self) -> None:
        self._guessed: str | None = None  # The last run had this parser, which nobody had named.
        self._skip_once = False

    async def added_to(self, launch: Launch, replica: str) -> Launch:
        """Return the launch to make the command line from. The stored one stays as it is."""
        model, skipped = launch.model, self._skip_once
        self._guessed, self._skip_once = None, False
        if skipped:
            return launch
        parser = await in_thread(lambda: choose_tool_parser(model, ask_hub=True))
        if parser.problem:
            _log.info("Replica %s will refuse requests with tools. %s", replica, parser.problem)
        self._guessed = parser.name if model.tool_parser == "auto" else None
        return replace(launch, model=structs.replace(model, args=(*parser.flags, *model.args)))

    def drop(self) -> str | None:
        """Call after a failed start. Return any guessed parser, which only the next start omits."""
        self._skip_once = self._guessed is not None
        return self._guessed
