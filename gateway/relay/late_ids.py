"""Asks a replica for what a record lacks, off the request's path: ids, or the cause of a drift."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from msgspec import Struct, field

from prefixgate.gateway.body import Body, dumps
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.records.record import DriftCause
from prefixgate.gateway.relay.models.model import Model
from prefixgate.gateway.relay.models.tokenizing import render_here
from prefixgate.gateway.relay.progress import Progress
from prefixgate.gateway.relay.request import Request
from prefixgate.gateway.relay.turns.drift import Drift, cause_of
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import Declined, UpstreamError
from prefixgate.gateway.routes import CHAT, Kind
from prefixgate.replicas.tasks import Tasks
from prefixgate.routing.prompt.options import RenderError
from prefixgate.routing.prompt.reading import split_prompts

_T = TypeVar("_T")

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


class Lookup(Struct, frozen=True):
    ids: dict[int, bytes] = field(default_factory=dict)  # A JSON array for each prompt.
    problem: str | None = None  # Why there are none.
    rendered_here: bool = False  # They come from the gateway's tokenizer, not from the engine.


class LateIds:
    """Runs a bounded number of look-ups in the background."""

    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._tasks = Tasks()
        self._bytes = 0

    def obstacle(self, progress: Progress) -> str | None:
        """Return the reason why this request's ids cannot be looked up now, if there is one."""
        full = not self.has_room(progress)
        return _why_not(progress) or ("too many look-ups were waiting" if full else None)

    def has_room(self, progress: Progress) -> bool:
        size = len(progress.request.body.raw)
        return len(self._tasks) < _MAX_WAITING and self._bytes + size <= _MAX_WAITING_BYTES

    def look_up(self, progress: Progress, deliver: Callable[[Lookup], None]) -> None:
        """Call `deliver` exactly once, later. The request must have no `obstacle`."""
        assert progress.target is not None
        work = self._render(progress, progress.target.model)
        self._start(progress, work, deliver, Lookup(problem="the gateway stopped"))

    def find_cause(
        self, progress: Progress, drift: Drift, deliver: Callable[[DriftCause], None]
    ) -> None:
        """Call `deliver` exactly once, later. There must be room for the request."""

        async def work() -> DriftCause:
            assert progress.target is not None
            async with self._turns:
                return await cause_of(drift, progress.request, progress.target.model.answering())

        self._start(progress, work(), deliver, DriftCause.UNKNOWN)

    def _start(
        self,
        progress: Progress,
        work: Coroutine[Any, Any, _T],
        deliver: Callable[[_T], None],
        if_stopped: _T,
    ) -> None:
        size = len(progress.request.body.raw)

        def finish(task: asyncio.Task[_T]) -> None:
            self._bytes -= size
            deliver(if_stopped if task.cancelled() else task.result())

        self._bytes += size
        self._tasks.start(work).add_done_callback(finish)

    async def close(self, grace_s: float) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=grace_s)
        self._tasks.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def _render(self, progress: Progress, model: Model) -> Lookup:
        request, grant = progress.request, progress.grant
        async with self._turns:
            if model.openai:
                return await asyncio.to_thread(_render_here, request, model)
            endpoint = model.endpoints.get(grant.replica) if grant else None
            # Rendering does not run the model, so a pause does not stop it.
            if not (endpoint and (endpoint.replica.routable or endpoint.replica.state.resting)):
                endpoint = model.least_busy(progress.only)
            if endpoint is None:
                return Lookup(problem="no replica was ready to render the prompt")
            try:
                if request.route.pooling:
                    return Lookup(await _tokenize_inputs(request, endpoint))
                media = any(prompt.media for prompt in progress.prompts)
                if request.route.kind is Kind.BATCH:
                    return Lookup(await _render_chats(request, endpoint, media=media))
                arrays = await endpoint.render(request.route, request.body, media=media)
                return Lookup(dict(enumerate(arrays)))
            except UpstreamError as error:
                if isinstance(error, Declined) and progress.result.engine_status:
                    return Lookup(problem="the engine refused the request")
                return Lookup(problem=error.at(endpoint.replica.id))
            except (ApiError, RecursionError):
                return Lookup(problem="the body is nested too deeply to send on")


def _why_not(progress: Progress) -> str | None:
    request, refusal = progress.request, progress.result.refusal
    route, body = request.route, request.body
    if progress.keys is None or (refusal and refusal.cause == "crashes_replicas"):
        return _REFUSED
    if progress.target and (model := progress.target.model).openai:
        lack = (
            "the gateway cannot render this route"
            if model.renderer
            else "the model has no `tokenizer`"
        )
        renders = model.renderer and route.returns_ids
        return None if renders else f"an `openai` engine tells no ids, and {lack}"
    if request.previous_response:
        return "the engine does not render a request that builds on a stored response"
    if route.kind is Kind.SCORE:
        return "the engine does not show how it joins a query and a document"
    if route.kind in (Kind.AUDIO, Kind.TOKENS) or route.path == "/v2/embed":
        return "the engine does not show what it makes of this route's input"
    if route.kind is Kind.BATCH and not isinstance(body.fields.get("messages"), list):
        return "the request holds no chats"
    if route.kind is Kind.BATCH and len(progress.prompts) * len(body.raw) > _MAX_WAITING_BYTES:
        return "the request holds too many chats to render one by one"
    if route.pooling and body.fields.get("truncate_prompt_tokens") is not None:
        return "the engine does not show how it truncates an input"
    return None


def _render_here(request: Request, model: Model) -> Lookup:
    if model.renderer is None:
        return Lookup(problem="the model no longer has a `tokenizer`")
    try:
        prompts = render_here(model.renderer, request.route, request.body)
    except RenderError as error:
        return Lookup(problem=str(error)[:300])
    if not all(prompt.exact for prompt in prompts):
        return Lookup(problem="only the engine knows the ids of media")
    ids = {index: dumps(list(prompt.ids)) for index, prompt in enumerate(prompts)}
    return Lookup(ids, rendered_here=True)


async def _render_chats(request: Request, endpoint: Endpoint, *, media: bool) -> dict[int, bytes]:
    body = request.body
    bodies = (
        Body(body.write({**body.fields, "messages": chat})) for chat in body.fields["messages"]
    )
    return {i: (await endpoint.render(CHAT, one, media=media))[0] for i, one in enumerate(bodies)}


async def _tokenize_inputs(request: Request, endpoint: Endpoint) -> dict[int, bytes]:
    """Pooling routes have no /render."""
    fields = request.body.fields
    shared = {name: fields[name] for name in _TOKENIZE_FIELDS if name in fields}
    if "messages" in fields:
        requests = [{"add_generation_prompt": False, **shared}]
    else:
        requests = [{**shared, "prompt": text} for text in split_prompts(fields.get("input"))]
    return {i: dumps((await endpoint.tokenize(one)).tokens) for i, one in enumerate(requests)}
