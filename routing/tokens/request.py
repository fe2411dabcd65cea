"""The fields of a request that decide its ids, checked for type. Others are the engine's affair."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from prefixgate.routing.tokens.errors import RenderError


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
        """As vLLM writes it out again: in this order, with nulls, and without unknown keys."""
        function = msgspec.structs.asdict(self.function)
        if function["defer_loading"] is None:
            function["defer_loading"] = self.defer_loading
        for optional in ("strict", "defer_loading"):
            if function[optional] is None:
                del function[optional]
        deferred = {} if self.defer_loading is None else {"defer_loading": self.defer_loading}
        return {"type": self.type, "function": function, **deferred}


class Request(Struct, kw_only=True):
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None


class ChatRequest(Request, kw_only=True):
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


class CompletionRequest(Request, kw_only=True):
    prompt: str | list[Any]
    add_special_tokens: bool = True
    max_tokens: int | None = 16
    suffix: str | None = None
    prompt_embeds: Any = None


_R = TypeVar("_R", bound=Request)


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
