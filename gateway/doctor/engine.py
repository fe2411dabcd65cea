"""One replica under examination. Its replies are read by the code that relays them to clients."""

import asyncio
import secrets
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from prefixgate.config.models import ModelSettings
from prefixgate.config.settings import Settings
from prefixgate.gateway.body import Body, dumps
from prefixgate.gateway.errors import message_in
from prefixgate.gateway.link.messages import ReplicaView
from prefixgate.gateway.relay.editors.completion import CompletionEditor, plan_additions
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import (
    Broken,
    Declined,
    ErrorReply,
    Reply,
    Unsupported,
    UpstreamError,
)
from prefixgate.gateway.relay.upstream.exchange import fetch
from prefixgate.gateway.routes import COMPLETIONS, Route
from prefixgate.replicas.replica import AbandonCause, Engine, Replica
from prefixgate.replicas.tasks import Changes
from prefixgate.routing.messages import BlocksStored, CacheEvent, EngineLoad

_QUICK_S = 5
_OUTPUT_TOKENS = 3
_PLAIN_IDS = range(100, 256)  # Every vocabulary has these.
_QUESTION = "Count to ten."


class FleetWatcher:
    """Observes the fleet in a gateway's place. It keeps no event, since those hold prompts."""

    def __init__(self) -> None:
        self.changes = Changes()
        self.reports_load: set[str] = set()
        self._expected: dict[str, list[int]] = {}  # By replica, a prompt not yet announced.

    def expect(self, replica: Replica, prompt: list[int]) -> None:
        self._expected[replica.id] = prompt

    async def announced(self, replica: Replica, within_s: float) -> bool:
        """Whether a KV event has told of the first blocks of the expected prompt."""
        with suppress(TimeoutError):
            async with asyncio.timeout(within_s):
                await self.changes.until(lambda: replica.id not in self._expected)
        return replica.id not in self._expected

    def cache_events(self, engine: Engine, events: list[CacheEvent]) -> None:
        replica = engine.replica
        prompt = self._expected.get(replica.id)
        if prompt and any(_starts(prompt, event) for event in events):
            del self._expected[replica.id]
            self.changes.notify()

    def replica_changed(self, replica: Replica) -> None:
        self.changes.notify()

    def replica_removed(self, replica: Replica) -> None:
        self.changes.notify()

    def engine_load(self, engine: Engine, load: EngineLoad) -> None:
        self.reports_load.add(engine.replica.id)

    def in_flight(self, replica: Replica) -> int:
        return 0

    def progress(self, replica: Replica) -> int:
        return 0

    def abandon(self, replica: Replica, cause: AbandonCause) -> None:
        """Each of the doctor's calls has a time limit of its own."""


def _starts(prompt: list[int], event: CacheEvent) -> bool:
    return (
        isinstance(event, BlocksStored)
        and event.parent is None
        and (event.ids() or [])[: event.block_size] == prompt[: event.block_size]
    )


@dataclass(slots=True, frozen=True)
class EngineAnswer:
    request: dict[str, Any]
    editor: CompletionEditor
    prompt_ids: list[int]  # These two are empty if the reply had none.
    output_ids: list[int]


class ExaminedEngine:
    def __init__(
        self, replica: Replica, model: ModelSettings, settings: Settings, watcher: FleetWatcher
    ) -> None:
        self.replica, self.model, self.settings, self.watcher = replica, model, settings, watcher
        self.routing = settings.routing_for(model)
        self.endpoint = Endpoint(ReplicaView.of(replica), adapters={}, openai=replica.openai)
        self.answers: dict[tuple[Route, bool], EngineAnswer] = {}  # By route, and whether streamed.

    @property
    def latest(self) -> dict[Route, EngineAnswer]:
        """An answer for each route that works, with the prompt's ids if either answer has them."""
        answers = sorted(self.answers.items(), key=lambda item: bool(item[1].prompt_ids))
        return {route: answer for (route, _), answer in answers}

    def question(self, route: Route) -> dict[str, Any]:
        if route.chat:
            return {"messages": [{"role": "user", "content": _QUESTION}]}
        return {"prompt": list(_PLAIN_IDS[:4]) if self.model.tokens_only else _QUESTION}

    def body(self, fields: dict[str, Any]) -> Body:
        return Body(dumps({"model": self.endpoint.served_name, **fields}))

    async def get(self, path: str) -> Reply:
        return await self._fetch(path, None, _QUICK_S)

    async def is_dead(self) -> bool:
        """Slow is not dead."""
        try:
            return (await fetch(self.endpoint.connections, "/health", None, _QUICK_S)).status >= 500
        except UpstreamError:
            return True
        except TimeoutError:
            return False

    async def post(self, path: str, fields: dict[str, Any]) -> Reply:
        reply = await self._fetch(path, self.body(fields).raw, self.settings.health.stall_s)
        if reply.status in (404, 405, 501):
            raise Unsupported(f"The engine answered {path} with {_refusal(reply)}.")
        if reply.status != 200:
            raise Declined(f"The engine answered {path} with {_refusal(reply)}.")
        return reply

    async def generate(self, route: Route, fields: dict[str, Any]) -> EngineAnswer:
        """Ask for output, with the fields that the gateway would add. Raises UpstreamError."""
        request = {"max_tokens": _OUTPUT_TOKENS, "temperature": 0, **fields}
        additions = plan_additions(request, chat=route.chat, choices=1)
        editor = CompletionEditor(additions, chat=route.chat, prompts=1, n=1)
        reply = await self.post(route.path, request | additions.fields)
        if request.get("stream"):
            editor.feed(reply.body)
            editor.flush()
        else:
            editor.whole(reply.body)
        if isinstance(editor.failure, ErrorReply):
            raise Declined(
                f"The engine ended a stream of {route.path} with {_refusal(editor.failure.reply)}."
            )
        reply_state = editor.reply_state
        if editor.failure or not reply_state.finish_reasons:
            raise Declined(
                f"The engine answered {route.path} with something that is no finished completion."
            )
        return EngineAnswer(
            request, editor, _ids(reply_state.prompt_ids.get(0)), _ids(reply_state.output_ids(0))
        )

    async def prefill(self, ids: list[int]) -> EngineAnswer:
        return await self.generate(COMPLETIONS, {"prompt": ids, "max_tokens": 1})

    async def _fetch(self, path: str, body: bytes | None, timeout_s: float) -> Reply:
        # vLLM would spread a repeated prompt over its ranks, and none would have it cached.
        rank = b"X-data-parallel-rank: 0\r\n" * (self.replica.ranks > 1)
        try:
            return await fetch(self.endpoint.connections, path, body, timeout_s, rank)
        except TimeoutError:
            raise Broken(f"The engine did not answer {path} within {timeout_s:g} s.") from None


def unseen_prompt(tokens: int) -> list[int]:
    """No cache holds it, so none has to be reset."""
    return [secrets.choice(_PLAIN_IDS) for _ in range(tokens)]


def json_of(reply: Reply) -> Any:
    try:
        return msgspec.json.decode(reply.body)
    except (ValueError, RecursionError):
        return None


def _refusal(reply: Reply) -> str:
    """Quote an error in full, because half a key would not be recognised and hidden."""
    return f"{reply.status}: {message_in(reply.body).strip().removesuffix('.') or 'no reason'}"


def _ids(array: bytes | None) -> list[int]:
    try:
        return msgspec.json.decode(array or b"[]", type=list[int])
    except ValueError:
        return []
