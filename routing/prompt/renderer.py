"""From a request's body to the ids that vLLM will make of it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import msgspec
from msgspec import Meta, Struct

from prefixgate.routing.prompt.conversation import Conversation, media_marker
from prefixgate.routing.prompt.model_files import read_processor_template, read_templates
from prefixgate.routing.prompt.options import EngineOptions, RenderError
from prefixgate.routing.prompt.template import ChatTemplate
from prefixgate.routing.prompt.tokenizer import Tokenizer

_NO_FLAGS = EngineOptions()
_MARKER = re.compile(media_marker("([0-9a-f]{16})"))


# These structs check the fields that decide a request's ids. The engine checks the others.


class Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class Tool(Struct):
    function: Function
    type: Literal["function"] = "function"
    defer_loading: bool | None = None

    def for_template(self) -> dict[str, Any]:
        """Write it as vLLM does: in this order, with nulls, and without unknown keys."""
        function = msgspec.structs.asdict(self.function)
        if function["defer_loading"] is None:
            function["defer_loading"] = self.defer_loading
        for optional in ("strict", "defer_loading"):
            if function[optional] is None:
                del function[optional]
        deferred = {} if self.defer_loading is None else {"defer_loading": self.defer_loading}
        return {"type": self.type, "function": function, **deferred}


class RenderRequest(Struct, kw_only=True):
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None


class ChatRequest(RenderRequest, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    tools: list[Tool] | None = None
    tool_choice: Any = None
    documents: list[dict[str, str]] | None = None
    reasoning_effort: str | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    kv_transfer_params: dict[str, Any] | None = None
    echo: bool = False
    return_prompt_text: bool | None = None


class CompletionRequest(RenderRequest, kw_only=True):
    prompt: str | list[Any]
    add_special_tokens: bool = True
    max_tokens: int | None = 16
    suffix: str | None = None
    prompt_embeds: Any = None


_R = TypeVar("_R", bound=RenderRequest)


def read_request(body: Mapping[str, Any], kind: type[_R]) -> _R:
    try:
        # Not strict, since vLLM too takes "true" for true and 2.0 for 2.
        return msgspec.convert(body, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise RenderError(str(error)) from error


def token_ids(value: object, field: str) -> list[int]:
    """A copy of a prompt that was sent as ids."""
    if not (isinstance(value, list) and value and set(map(type, value)) == {int}):
        raise RenderError(f"`{field}` must be text or a list of token ids, and not be empty")
    if min(value) < 0 or max(value) >= 2**32:
        raise RenderError(f"`{field}` holds a number that is not a token id")
    return list(value)


@dataclass(slots=True, frozen=True)
class MediaSpan:
    """`ids[start:stop]` spell a marker, where the engine has a run of placeholder ids."""

    start: int
    stop: int
    digest: str


@dataclass(slots=True, frozen=True)
class Rendered:
    text: str  # Before special tokens are added and before truncation; empty if ids were sent.
    ids: list[int]
    exact: bool = True  # The engine will see these very ids.
    media: tuple[MediaSpan, ...] = ()


class Renderer:
    """Any number of threads may share one. A request that fails raises only RenderError."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        templates: Mapping[str, str],
        processor_template: str | None = None,
        options: EngineOptions = _NO_FLAGS,
        now: Callable[[], datetime] = datetime.now,
    ) -> None:
        self.tokenizer = tokenizer
        self._templates = templates
        self._processor_template = processor_template
        self._options = options
        # Bounded: only the model's templates and the engine's flag are ever compiled.
        self._compile = cache(lambda source: ChatTemplate(source, now))

    @classmethod
    def from_folder(
        cls,
        path: str | Path,
        options: EngineOptions = _NO_FLAGS,
        now: Callable[[], datetime] = datetime.now,
    ) -> Self:
        """Raises TokenizerUnavailable."""
        folder = Path(path)
        tokenizer = Tokenizer.from_folder(folder)
        return cls(tokenizer, read_templates(folder), read_processor_template(folder), options, now)

    def chat(self, body: Mapping[str, Any]) -> Rendered:
        request = read_request(body, ChatRequest)
        template, conversation, arguments = self._set_out(request)
        sent_ids = (request.kv_transfer_params or {}).get("prompt_token_ids")
        if sent_ids and not (request.echo or request.return_prompt_text or conversation.media):
            return Rendered("", token_ids(sent_ids, "kv_transfer_params.prompt_token_ids"))
        text = template.render(conversation.messages, arguments, self.tokenizer.named_tokens)
        if conversation.media:
            return self._with_media(text, set(conversation.media), request.add_special_tokens)
        output = request.max_completion_tokens
        generates = (request.max_tokens if output is None else output) != 0
        return self._from_text(text, request, request.add_special_tokens, generates)

    def completion(self, body: Mapping[str, Any]) -> list[Rendered]:
        """Render each prompt. The field `prompt` is a text, ids, or a list of either."""
        request = read_request(body, CompletionRequest)
        if request.suffix is not None or request.prompt_embeds is not None:
            raise RenderError("only the engine can render `suffix` and `prompt_embeds`")
        prompt, generates = request.prompt, bool(request.max_tokens)
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts = list(prompt) if several else [prompt]
        if all(isinstance(text, str) for text in prompts):
            special = request.add_special_tokens
            return [self._from_text(str(text), request, special, generates) for text in prompts]
        return [
            self._truncated("", token_ids(ids, "prompt"), request, generates) for ids in prompts
        ]

    def plain_text(self, body: Mapping[str, Any], *, chat: bool) -> tuple[str, bool] | None:
        """The arguments with which `encode` gives the request's ids; None if that takes more."""
        if body.get("truncate_prompt_tokens") is not None or body.get("kv_transfer_params"):
            return None
        if not chat:
            asked = read_request(body, CompletionRequest)
            whole = asked.suffix is None and asked.prompt_embeds is None
            text = asked.prompt
            return (text, asked.add_special_tokens) if whole and isinstance(text, str) else None
        request = read_request(body, ChatRequest)
        template, conversation, arguments = self._set_out(request)
        if conversation.media:
            return None
        text = template.render(conversation.messages, arguments, self.tokenizer.named_tokens)
        return text, request.add_special_tokens

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            return self.tokenizer.encode(text, add_special_tokens)
        except UnicodeEncodeError as error:
            half = f"\\u{ord(text[error.start]):04x}"
            raise RenderError(f"the prompt holds {half}, half of a surrogate pair") from error
        except Exception as error:  # tokenizers 0.x raises nothing narrower.
            raise RenderError(f"the tokenizer refused the prompt: {error}") from error

    def _set_out(self, request: ChatRequest) -> tuple[ChatTemplate, Conversation, dict[str, Any]]:
        arguments = self._template_arguments(request)
        template = self._template(request, with_tools=arguments.get("tools") is not None)
        form = self._options.content_format
        conversation = Conversation(
            request.messages,
            as_parts=template.takes_parts if form == "auto" else form == "openai",
            knows_developer=template.knows_developer,
        )
        return template, conversation, arguments

    def _template_arguments(self, request: ChatRequest) -> dict[str, Any]:
        """Weakest first. As in vLLM, null and "auto" override nothing."""
        given = request.chat_template_kwargs or {}
        if given.get("chat_template") is not None:
            raise RenderError("only the engine can render a request's own chat template")
        effort = request.reasoning_effort
        effort = effort and self._options.reasoning_effort_map.get(effort, effort)
        fields = {
            "add_generation_prompt": request.add_generation_prompt,
            "continue_final_message": request.continue_final_message,
            "documents": request.documents,
            "reasoning_effort": effort,
        }
        if effort is not None and "enable_thinking" not in given:
            fields["enable_thinking"] = effort != "none"
        arguments = dict(self._options.template_kwargs)
        hidden = self._options.exclude_tools_when_tool_choice_none and request.tool_choice == "none"
        if request.tools is not None and not hidden:
            arguments["tools"] = [tool.for_template() for tool in request.tools]
        for layer in (given, fields):
            arguments |= {key: value for key, value in layer.items() if value not in (None, "auto")}
        return arguments

    def _template(self, request: ChatRequest, with_tools: bool) -> ChatTemplate:
        # A client's template is a program that could run for ever, so it is never run here.
        if request.chat_template and request.chat_template not in self._templates:
            raise RenderError("only the engine can render a request's own chat template")
        if chosen := request.chat_template or self._options.chat_template:
            return self._compile(self._templates.get(chosen, chosen))
        preferred = self._templates.get("tool_use") if with_tools else self._processor_template
        source = preferred or self._templates.get("default")
        if source is None:
            raise RenderError(
                "the model has no Jinja chat template; give the engine one with --chat-template"
            )
        return self._compile(source)

    def _from_text(
        self, text: str, request: RenderRequest, special: bool, generates: bool
    ) -> Rendered:
        ids = self.encode(text, special)
        # Without a side the tokenizer does the cutting, and it spares the tokens that it adds.
        spared = special and request.truncation_side is None
        head = len(self.tokenizer.added_before) if spared else 0
        return self._truncated(text, ids, request, generates, head)

    def _truncated(
        self, text: str, ids: list[int], request: RenderRequest, generates: bool, head: int = 0
    ) -> Rendered:
        keep = request.truncate_prompt_tokens
        if keep == -1:
            if self._options.max_model_len is None:
                return Rendered(text, ids, exact=False)
            keep = self._options.max_model_len - (1 if generates else 0)
        if keep is None or len(ids) <= keep:
            return Rendered(text, ids)
        if request.truncation_side == "right":
            return Rendered(text, ids[:keep])
        head = min(head, keep)
        return Rendered(text, ids[:head] + ids[len(ids) - keep + head :])

    def _with_media(self, text: str, digests: set[str], special: bool) -> Rendered:
        """Text is encoded piece by piece, as it is around the engine's placeholder tokens."""
        ids = list(self.tokenizer.added_before if special else ())
        spans, done = [], 0
        for marker in _MARKER.finditer(text):
            if marker[1] in digests:
                ids += self.encode(text[done : marker.start()], False)
                start, done = len(ids), marker.end()
                ids += self.encode(marker[0], False)
                spans.append(MediaSpan(start, len(ids), marker[1]))
        ids += self.encode(text[done:], False)
        ids += self.tokenizer.added_after if special else ()
        return Rendered(text, ids, exact=False, media=tuple(spans))
