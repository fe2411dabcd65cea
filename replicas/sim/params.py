"""A request's fields, refused where vLLM refuses them. The renderer reads the prompt's own."""

import json
import re
from itertools import chain
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from prefixgate.replicas.sim.errors import EngineError, schema_error
from prefixgate.replicas.sim.http import JSON, HttpExchange
from prefixgate.routing.prompt.reading import BILLING_HEADER

Body = dict[str, Any]
_T = TypeVar("_T")
_MAX_LOGPROBS = 20
_MAX_CHOICES = 16_384
_SALT = re.compile(r"[^@/\\\x00\ud800-\udfff]{1,128}")
_FIELD = re.compile(r"at `\$\.(\w+)|required field `(\w+)`$")

_SHARED = (
    *("model", "stream", "temperature", "top_p", "cache_salt", "session_id"),
    *("kv_transfer_params", "vllm_xargs", "chat_template_kwargs"),
)
_RESPONSES_ONLY = (
    *("stop", "stop_token_ids", "ignore_eos", "priority", "request_id"),
    *("include_reasoning", "enable_response_messages"),
)


class StreamOptions(Struct):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class Params(Struct, kw_only=True):
    model: str | None = None
    request_id: str | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    n: int | None = 1
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    echo: bool | None = False
    prompt_logprobs: int | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    return_weight_versions: bool | None = None
    truncate_prompt_tokens: int | None = None
    cache_salt: str | None = None
    priority: int = 0
    kv_transfer_params: dict[str, Any] | None = None

    @property
    def choices(self) -> int:
        return 1 if self.n is None else self.n

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def output_limit(self) -> int | None:
        return self.max_tokens

    @property
    def top(self) -> int | None:
        """How many alternatives go with each output token; None for no logprobs."""
        return None

    @property
    def prompt_top(self) -> int | None:
        """How many logprobs each prompt token needs. Such a prompt is not read from the cache."""
        return self.prompt_logprobs

    def check(self, context_tokens: int) -> None:
        self._check_sampling()
        self._check_lengths(context_tokens)
        if self.stream_options and not self.stream:
            raise EngineError("`stream_options` needs `stream` to be true.", "stream_options")
        if self.cache_salt is not None and not _SALT.fullmatch(self.cache_salt):
            message = "cache_salt must be 1 to 128 characters, without @, /, a backslash or NUL."
            raise EngineError(message, "cache_salt")
        if "" in self.stops:
            raise EngineError("A stop string cannot be empty.")

    def check_late(self) -> None:
        """What vLLM refuses only once a stream has begun."""
        for name, count in (("logprobs", self.top), ("prompt_logprobs", self.prompt_top)):
            if not 0 <= (count or 0) <= _MAX_LOGPROBS:
                raise EngineError(f"{name} must be from 0 to {_MAX_LOGPROBS}, got {count}.", name)

    def _check_sampling(self) -> None:
        if not 0 <= (self.temperature or 0) <= 2:
            raise EngineError(
                f"temperature must be in [0, 2], got {self.temperature}.", "temperature"
            )
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise EngineError(f"top_p must be in (0, 1], got {self.top_p}.", "top_p")
        if not 1 <= self.choices <= _MAX_CHOICES:
            raise EngineError(f"n must be from 1 to {_MAX_CHOICES}, got {self.n}.")
        if self.choices > 1 and self.temperature == 0:
            raise EngineError(f"n must be 1 at temperature 0, got {self.n}.")

    def _check_lengths(self, context_tokens: int) -> None:
        limit, most = self.output_limit, f"max_model_len={context_tokens}"
        if limit is not None and not 1 <= limit <= context_tokens:
            raise EngineError(f"max_tokens must be from 1 to {most}, got {limit}.", "max_tokens")
        if not 0 <= self.min_tokens <= (limit or context_tokens):
            raise EngineError(f"min_tokens must be from 0 to max_tokens, got {self.min_tokens}.")
        if (self.truncate_prompt_tokens or 0) > context_tokens:
            raise EngineError(f"truncate_prompt_tokens is above {most}.", "truncate_prompt_tokens")


class ChatParams(Params, kw_only=True):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool | None = False
    top_logprobs: int | None = 0
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    return_prompt_text: bool | None = None
    include_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    vllm_xargs: dict[str, Any] | None = None
    enable_response_messages: bool = False  # Of /v1/responses.

    @property
    def thinks(self) -> bool:
        default = self.reasoning_effort != "none"
        return bool((self.chat_template_kwargs or {}).get("enable_thinking", default))

    @property
    def output_limit(self) -> int | None:
        newer = self.max_completion_tokens
        return self.max_tokens if newer is None else newer

    @property
    def top(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None

    @property
    def prompt_top(self) -> int | None:
        implied = self.echo and self.prompt_logprobs is None
        return self.top_logprobs if implied else self.prompt_logprobs

    def check(self, context_tokens: int) -> None:
        if self.top_logprobs and not self.logprobs:
            raise EngineError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        if self.tools == []:
            raise EngineError("`tools` cannot be empty. Leave it out instead.", "tools")
        if self.tool_choice not in (None, "none") and not self.tools:
            raise EngineError("`tool_choice` needs `tools`.", "tool_choice")
        if self.continue_final_message and self.add_generation_prompt:
            raise EngineError("`continue_final_message` needs `add_generation_prompt` to be false.")
        super().check(context_tokens)


class CompletionParams(Params, kw_only=True):
    prompt: str | list[Any] | None = None
    suffix: str | None = None
    logprobs: int | None = None

    @property
    def only_echoes(self) -> bool:
        return bool(self.echo) and self.max_tokens == 0

    @property
    def output_limit(self) -> int | None:
        if self.max_tokens is None:
            return 16
        return 1 if self.only_echoes else self.max_tokens

    @property
    def top(self) -> int | None:
        return self.logprobs

    @property
    def prompt_top(self) -> int | None:
        implied = self.echo and self.prompt_logprobs is None
        return self.logprobs if implied else self.prompt_logprobs

    def check(self, context_tokens: int) -> None:
        if self.prompt in (None, ""):
            raise EngineError("`prompt` must be given, and not be empty.", "prompt")
        if self.suffix is not None:
            raise EngineError("This model does not support `suffix`.", "suffix")
        super().check(context_tokens)


class TokenizeParams(Struct):
    model: str | None = None
    return_token_strs: bool | None = False


class DetokenizeParams(Struct):
    tokens: list[Annotated[int, Meta(ge=0)]]
    model: str | None = None


def read_body(exchange: HttpExchange) -> Body:
    if exchange.headers.get("content-type", "").partition(";")[0].strip().lower() != JSON:
        raise schema_error(f"Unsupported Media Type: the body must be {JSON}", None)
    try:
        body = _decode(exchange.body)
    except (ValueError, RecursionError) as error:
        position = getattr(error, "pos", 0)
        raise schema_error(f"JSON decode error: {error}", f"body.{position}") from error
    if not isinstance(body, dict):
        raise schema_error("The body must be a JSON object", "body")
    return body


def read_params(body: Body, kind: type[_T]) -> _T:
    try:
        return msgspec.convert(body, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        field = _FIELD.search(str(error))
        param = f"body.{field[1] or field[2]}" if field else "body"
        raise schema_error(str(error), param) from error


def _decode(data: bytes) -> object:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        return json.loads(data)  # Like vLLM, it takes NaN and half of a surrogate pair.


# vLLM turns a request to /v1/messages or /v1/responses into a chat, and so does what follows.


class _Part(Struct):
    """A block of either API's content, or an item of a response's input."""

    type: str = "message"
    role: str = "user"
    text: str = ""
    content: "str | list[_Part] | None" = None
    output: "str | list[_Part] | None" = None
    name: str = ""
    id: str | None = None
    call_id: str = ""
    tool_use_id: str = ""
    arguments: str = "{}"
    input: dict[str, Any] | str = {}
    source: dict[str, str] = {}
    image_url: str = ""


class _Tool(Struct):
    name: str = ""
    type: str | None = None
    tools: "list[_Tool]" = []  # Those of a namespace.
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    parameters: dict[str, Any] | None = None


class _Choice(Struct):
    type: str
    name: str | None = None


class _Messages(Struct):
    model: str
    messages: list[_Part]
    max_tokens: int
    system: str | list[_Part] | None = None
    stop_sequences: list[str] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _Choice | None = None
    thinking: dict[str, Any] | None = None


class _Responses(Struct):
    input: str | list[_Part]
    instructions: str | None = None
    max_output_tokens: int | None = None
    previous_response_id: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | _Choice | None = None
    reasoning: dict[str, Any] | None = None


def from_messages(body: Body, *, system_first: bool = False) -> Body:
    """With `system_first`, the template takes a system message only at the start."""
    asked = read_params(body, _Messages)
    messages: list[Body] = []
    system = [
        asked.system,
        *(m.content for m in asked.messages if system_first and m.role == "system"),
    ]
    if text := "".join(map(_instructions, system)):
        messages.append({"role": "system", "content": text})
    for message in asked.messages:
        if message.role == "system":
            if not system_first and (text := _instructions(message.content)):
                messages.append({"role": "system", "content": text})
            continue
        blocks = message.content if isinstance(message.content, list) else []
        results = [_result(b.tool_use_id, b.content) for b in blocks if b.type == "tool_result"]
        calls = [_call(b.id, b.name, json.dumps(b.input)) for b in blocks if b.type == "tool_use"]
        messages += chain.from_iterable(results)
        if (content := _content(message.content)) or not results:
            turn = {"role": message.role, "content": content}
            messages.append(turn | ({"tool_calls": calls} if calls else {}))
    chat = _chat(body, _SHARED, messages, asked.tools, asked.tool_choice)
    effort = "none" if (asked.thinking or {}).get("type") == "disabled" else None
    limits = {"max_tokens": asked.max_tokens, "stop": asked.stop_sequences}
    return {**chat, **limits, "reasoning_effort": effort}


def from_responses(body: Body) -> Body:
    asked = read_params(body, _Responses)
    if body.get("background") and body.get("store") is not False:
        raise EngineError(
            "This engine stores no responses, so it has no background mode.", "background"
        )
    if asked.previous_response_id:
        message = f"Response with id '{asked.previous_response_id}' not found."
        raise EngineError(message, "response_id", 404, "invalid_request_error")
    messages: list[Body] = []
    if asked.instructions:
        messages.append({"role": "system", "content": asked.instructions})
    for item in [_Part(content=asked.input)] if isinstance(asked.input, str) else asked.input:
        if item.type == "message":
            messages.append({"role": item.role, "content": _content(item.content)})
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            messages += _result(item.call_id, item.output)
        elif item.type in ("function_call", "custom_tool_call"):
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            arguments = json.dumps({"input": item.input}) if item.input else item.arguments
            call = _call(item.call_id, item.name, arguments)
            messages[-1].setdefault("tool_calls", []).append(call)
    # The model is shown no tool that the server would have to run, such as `web_search`.
    tools = [each for tool in asked.tools or () for each in tool.tools or [tool] if each.name]
    chat = _chat(body, _SHARED + _RESPONSES_ONLY, messages, tools, asked.tool_choice)
    effort = (asked.reasoning or {}).get("effort")
    return {**chat, "max_tokens": asked.max_output_tokens, "reasoning_effort": effort}


def _chat(
    body: Body,
    shared: tuple[str, ...],
    messages: list[Body],
    tools: list[_Tool] | None,
    choice: str | _Choice | None,
) -> Body:
    chat = {name: body[name] for name in shared if name in body} | {"messages": messages}
    if tools:
        chat["tools"] = [{"type": "function", "function": _function(tool)} for tool in tools]
        if isinstance(choice, _Choice) and choice.name:
            chat["tool_choice"] = {"type": "function", "function": {"name": choice.name}}
        else:
            kind = choice.type if isinstance(choice, _Choice) else choice
            chat["tool_choice"] = "required" if kind == "any" else kind
    return chat


def _function(tool: _Tool) -> Body:
    parameters = tool.input_schema or tool.parameters
    return {"name": tool.name, "description": tool.description, "parameters": parameters}


def _call(id_: str | None, name: str, arguments: str) -> Body:
    return {"id": id_ or "", "type": "function", "function": {"name": name, "arguments": arguments}}


def _result(id_: str, content: str | list[_Part] | None) -> list[Body]:
    """A tool's text, and a user's turn with any images that it returned."""
    parts = _content(content)
    if isinstance(parts, str):
        return [{"role": "tool", "tool_call_id": id_, "content": parts}]
    text = "\n".join(part["text"] for part in parts if "text" in part)
    images = [part for part in parts if "text" not in part]
    return _result(id_, text) + ([{"role": "user", "content": images}] if images else [])


def _instructions(content: str | list[_Part] | None) -> str:
    texts = [content] if isinstance(content, str) else [part.text for part in content or ()]
    return "".join(text for text in texts if not text.startswith(BILLING_HEADER))


def _content(content: str | list[_Part] | None) -> str | list[Body]:
    if isinstance(content, str):
        return content
    parts: list[Body] = []
    for part in content or ():
        if part.type in ("image", "input_image"):
            inline = f"data:{part.source.get('media_type')};base64,{part.source.get('data')}"
            url = part.image_url or part.source.get("url") or inline
            parts.append({"type": "image_url", "image_url": {"url": url}})
        elif part.text:
            parts.append({"type": "text", "text": part.text})
    return parts or ""
