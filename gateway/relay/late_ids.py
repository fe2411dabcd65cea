"""Asks a replica for the ids that a reply did not carry, off the request's path."""

import asyncio
from collections.abc import Callable

from prefixgate.gateway.body import Body, dumps
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.relay.models.model import Model
from prefixgate.gateway.relay.request import Call
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import Declined, UpstreamError
from prefixgate.gateway.routes import CHAT, Kind
from prefixgate.replicas.tasks import Tasks
from prefixgate.routing.prompt.reading import UNREADABLE, split_prompts

_REFUSED = "the gateway refused the request"
_AT_ONCE = 4
_MAX_WAITING = 1000
_MAX_WAITING_BYTES = 128 << 20
_TOKENIZE_FIELDS = (
    "add_generation_prompt",
    "add_special_tokens",
    "chat_template",
    "chat_template_kwargs",
    "continue_final_message",
    "messages",
)

Deliver = Callable[[dict[int, bytes]], None]


class LateIds:
    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._tasks = Tasks()
        self._bytes = 0

    def look_up(self, call: Call, model: Model | None, deliver: Deliver) -> None:
        """Calls `deliver` exactly once, with each prompt's ids or, and a warning, with none."""
        size = len(call.body.raw)
        if (reason := _why_not(call)) or model is None:
            deliver(_unavailable(call, reason or _REFUSED))
            return
        if len(self._tasks) >= _MAX_WAITING or self._bytes + size > _MAX_WAITING_BYTES:
            deliver(_unavailable(call, "too many look-ups were waiting"))
            return

        def finish(task: asyncio.Task[dict[int, bytes]]) -> None:
            self._bytes -= size
            stopped = task.cancelled()
            deliver(_unavailable(call, "the gateway stopped") if stopped else task.result())

        self._bytes += size
        self._tasks.start(self._render(call, model)).add_done_callback(finish)

    async def close(self, grace_s: float) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=grace_s)
        self._tasks.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def _render(self, call: Call, model: Model) -> dict[int, bytes]:
        async with self._turns:
            endpoint = model.endpoints.get(call.grant.replica) if call.grant else None
            # Rendering does not run the model, so a pause does not stop it.
            if not (endpoint and (endpoint.replica.routable or endpoint.replica.state.resting)):
                endpoint = model.least_busy(call.only)
            if endpoint is None:
                return _unavailable(call, "no replica was ready to render the prompt")
            try:
                if call.route.pooling:
                    return await _tokenize_inputs(call, endpoint)
                media = any(prompt.media for prompt in call.prompts)
                if call.route.kind is Kind.BATCH:
                    return await _render_chats(call, endpoint, media=media)
                return dict(enumerate(await endpoint.render(call.route, call.body, media=media)))
            except UpstreamError as error:
                if isinstance(error, Declined) and "engine_error" in call.warnings:
                    return _unavailable(call, "the engine refused the request")
                return _unavailable(call, f"replica {endpoint.replica.id} {error}")
            except (ApiError, RecursionError):
                return _unavailable(call, "the body is nested too deeply to send on")


def _why_not(call: Call) -> str | None:
    if call.prefix is None or "crashes_replicas" in call.warnings:
        return _REFUSED
    if call.previous_response:
        return "the engine does not render a request that builds on a stored response"
    if call.route.kind is Kind.SCORE:
        return "the engine does not show how it joins a query and a document"
    if call.route.kind in (Kind.AUDIO, Kind.TOKENS) or call.route.path == "/v2/embed":
        return "the engine does not show what it makes of this route's input"
    if call.route.kind is Kind.BATCH and call.prompts[0] is UNREADABLE:
        return "the request holds no chats"
    if (
        call.route.kind is Kind.BATCH
        and len(call.prompts) * len(call.body.raw) > _MAX_WAITING_BYTES
    ):
        return "the request holds too many chats to render one by one"
    if call.route.pooling and call.body.fields.get("truncate_prompt_tokens") is not None:
        return "the engine does not show how it truncates an input"
    return None


async def _render_chats(call: Call, endpoint: Endpoint, *, media: bool) -> dict[int, bytes]:
    body = call.body
    bodies = (
        Body(body.write({**body.fields, "messages": chat})) for chat in body.fields["messages"]
    )
    return {i: (await endpoint.render(CHAT, one, media=media))[0] for i, one in enumerate(bodies)}


async def _tokenize_inputs(call: Call, endpoint: Endpoint) -> dict[int, bytes]:
    """Pooling routes have no /render."""
    fields = call.body.fields
    shared = {name: fields[name] for name in _TOKENIZE_FIELDS if name in fields}
    if "messages" in fields:
        requests = [{"add_generation_prompt": False, **shared}]
    else:
        requests = [{**shared, "prompt": text} for text in split_prompts(fields.get("input"))]
    return {i: dumps((await endpoint.tokenize(one)).tokens) for i, one in enumerate(requests)}


def _unavailable(call: Call, reason: str) -> dict[int, bytes]:
    call.warnings["ids_unavailable"] = {"reason": reason}
    return {}
