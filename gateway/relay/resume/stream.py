"""A broken stream on its new replica: what every way of resuming is given, and gives back."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from msgspec import Struct, to_builtins

from prefixgate.gateway.body import Body
from prefixgate.gateway.records.record import WeightSpan
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import UpstreamError
from prefixgate.gateway.routes import Route
from prefixgate.replicas.control.desired import INITIAL

TAIL_IDS = 8  # Enough to hold the whole of the last character.
UNFINISHED = "\ufffd"
IDS_IGNORED = (
    "The engine did not take the ids to continue from. "
    "vLLM 0.36 ignores the ids without --enable-prompt-token-ids."
)

HELP_S = 30

_STATEFUL = (
    "structured_outputs",
    "presence_penalty",
    "frequency_penalty",
    "bad_words",
    "repetition_detection",
    "use_beam_search",
    "echo",
    "return_prompt_text",
    "prompt_embeds",
    "include",
    "enable_response_messages",
)
_EVEN_AT_ZERO = ("seed", "thinking_token_budget", "prompt_logprobs")
_FREE = ("auto", "none", "text", None)


class Diverged(UpstreamError):
    """The new replica's stream cannot be joined to the old one."""


class Splice(Protocol):
    """One request to the new replica, whose events it turns into those of the old stream."""

    changes: dict[str, Any]  # To the client's request.

    @property
    def finished(self) -> bool: ...

    async def take(self, payloads: list[bytes]) -> None:
        """Join the events that have come since the last call to the old stream."""


class _Sampling(Struct):
    max_tokens: int | None = None


class RenderedRequest(Struct):
    token_ids: list[int] = []
    sampling_params: _Sampling | None = None

    @property
    def limit(self) -> int | None:
        """The limit on the output.

        It may come from the generation config, which only this shows.
        """
        return self.sampling_params.max_tokens if self.sampling_params else None


@dataclass(slots=True, frozen=True)
class Stream:
    route: Route
    body: Body
    media: bool
    tokens_only: bool
    endpoint: Endpoint
    emit: Callable[[bytes], Awaitable[None]]  # Takes whole events, for the editor and the client.
    # For a choice and a length, the weights that made so much of it, where the model has `control`.
    weight_spans: Callable[[int, int], list[WeightSpan] | None] | None = None

    @property
    def fields(self) -> Mapping[str, Any]:
        return self.body.fields

    def encode(self, changes: Mapping[str, Any]) -> bytes:
        return self.body.encode({**changes, **self.endpoint.naming(self.body)})

    async def ask(self, suffix: str, body: bytes, shape: Any) -> Any:
        """Call a helper of this stream's route, such as /render. Raises UpstreamError."""
        return await self.endpoint.post(self.route.path + suffix, body, shape, HELP_S)

    async def render(self, changes: Mapping[str, Any]) -> RenderedRequest:
        reply = await self.ask(
            "/render", self.encode(changes), RenderedRequest | list[RenderedRequest]
        )
        rendered: RenderedRequest = (
            (reply or [RenderedRequest()])[0] if isinstance(reply, list) else reply
        )
        return rendered

    def extend_weight_spans(self, choice: dict[str, Any], kept: int) -> None:
        """Make the spans that a new request reports cover the `kept` tokens before it too."""
        if not (kept and (later := choice.get("weight_versions"))):
            return
        if self.weight_spans:
            spans = to_builtins(self.weight_spans(choice["index"], kept))
        else:  # Only weights that nobody has named can be taken for those of the old replica.
            unnamed = later[0]["version"] == INITIAL
            spans = [{"version": INITIAL, "start": 0, "end": kept}] if unnamed else None
        for span in later if spans else ():
            if span["version"] == spans[-1]["version"]:
                spans[-1]["end"] = span["end"] + kept
            else:
                spans.append(span | {"start": span["start"] + kept, "end": span["end"] + kept})
        choice["weight_versions"] = spans

    async def text_of(self, ids: list[int], after: list[int]) -> str:
        """A decoder treats the start of a text specially, so it is given some of what is before."""
        context, detokenize = after[-TAIL_IDS:], self.endpoint.detokenize
        before = (await detokenize(context)).rstrip(UNFINISHED)
        return (await detokenize(context + ids)).removeprefix(before)


def with_ids(fields: Mapping[str, Any], ids: list[int]) -> dict[str, Any]:
    """The change that puts `ids` in place of a conversation's own."""
    others = fields.get("kv_transfer_params")
    others = others if isinstance(others, dict) else {}
    return {"kv_transfer_params": {**others, "prompt_token_ids": ids}}


def may_begin_stop(text: str, stops: list[str]) -> bool:
    """A new request would miss a stop string that began in its prompt."""
    starts = (stop[:end] for stop in stops for end in range(1, min(len(stop), len(text) + 1)))
    return any(map(text.endswith, starts))


def less(limit: Any, generated: int) -> int:
    return int(float(limit)) - generated  # The engine has accepted it, perhaps as text.


def stateful_field(fields: Mapping[str, Any], *, called: bool) -> str | None:
    """Return a field that makes the engine keep a state which a new request would lack.

    `called` means that a tool call has begun. Until then a strict tool's grammar is at its start.
    """
    used = [name for name in _STATEFUL if _uses(name, fields.get(name))]
    used += [name for name in _EVEN_AT_ZERO if fields.get(name) is not None]
    used += [name for name in ("response_format", "tool_choice") if _binds(fields.get(name))]
    used += [
        name for name in ("text", "output_config") if _binds(_member(fields.get(name), "format"))
    ]
    if called and any(map(_is_strict, fields.get("tools") or ())):
        used.append("strict")
    if called and fields.get("parallel_tool_calls") is False:  # A grammar counts the calls.
        used.append("parallel_tool_calls")
    return used[0] if used else None


def offers_tools(fields: Mapping[str, Any]) -> bool:
    return bool(fields.get("tools")) and fields.get("tool_choice") != "none"


def _uses(name: str, value: Any) -> bool:
    return "logprobs" in str(value) if name == "include" else bool(value)


def _binds(choice: Any) -> bool:
    return (choice.get("type") if isinstance(choice, dict) else choice) not in _FREE


def _is_strict(tool: Any) -> bool:
    return bool(_member(tool, "strict") or _member(_member(tool, "function"), "strict"))


def _member(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, dict) else None
