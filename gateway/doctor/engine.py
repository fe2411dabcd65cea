"""One replica under examination. Its replies are read by the code that relays them to clients."""

import secrets
from dataclasses import dataclass
from typing import Any

import msgspec

from prefixgate.config.models import ModelSettings
from prefixgate.config.settings import Settings
from prefixgate.gateway.body import Body, dumps
from prefixgate.gateway.doctor.watcher import Watcher
from prefixgate.gateway.errors import message_in
from prefixgate.gateway.link.messages import Row
from prefixgate.gateway.relay.editors.additions import plan_additions
from prefixgate.gateway.relay.editors.completion import CompletionEditor
from prefixgate.gateway.relay.endpoint import Endpoint
from prefixgate.gateway.relay.exchange import fetch
from prefixgate.gateway.relay.failures import (
    Broken,
    Declined,
    Failed,
    Reply,
    Unsupported,
    UpstreamError,
)
from prefixgate.gateway.routes import COMPLETIONS, Route
from prefixgate.replicas.replica import Replica

_QUICK_S = 5
_OUTPUT_TOKENS = 3
_PLAIN_IDS = range(100, 256)  # Every vocabulary has these.
_QUESTION = "Count to ten."


@dataclass(slots=True, frozen=True)
class Answer:
    request: dict[str, Any]
    editor: CompletionEditor
    prompt_ids: list[int]  # These two are empty if the reply had none.
    output_ids: list[int]


class Engine:
    def __init__(
        self, replica: Replica, model: ModelSettings, settings: Settings, watcher: Watcher
    ) -> None:
        self.replica, self.model, self.settings, self.watcher = replica, model, settings, watcher
        self.routing = settings.routing_for(model)
        self.endpoint = Endpoint(Row.of(replica))
        self.answers: dict[tuple[Route, bool], Answer] = {}  # By route, and whether streamed.

    @property
    def latest(self) -> dict[Route, Answer]:
        """One for each route that works, with the prompt's ids if either answer has them."""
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
            return (await fetch(self.endpoint.origin, "/health", None, _QUICK_S)).status >= 500
        except UpstreamError:
            return True
        except TimeoutError:
            return False

    async def post(self, path: str, fields: dict[str, Any]) -> Reply:
        reply = await self._fetch(path, self.body(fields).raw, self.settings.health.stall_s)
        if reply.status in (404, 405, 501):
            raise Unsupported(f"answered {path} with {_refusal(reply)}")
        if reply.status != 200:
            raise Declined(f"answered {path} with {_refusal(reply)}")
        return reply

    async def generate(self, route: Route, fields: dict[str, Any]) -> Answer:
        """With the fields that the gateway adds to a request. Raises UpstreamError."""
        request = {"max_tokens": _OUTPUT_TOKENS, "temperature": 0, **fields}
        additions = plan_additions(request, chat=route.chat, choices=1)
        editor = CompletionEditor(additions, chat=route.chat, prompts=1, n=1)
        reply = await self.post(route.path, request | additions.fields)
        if request.get("stream"):
            editor.feed(reply.body)
            editor.flush()
        else:
            editor.whole(reply.body)
        if isinstance(editor.failure, Failed):
            raise Declined(f"ended a stream of {route.path} with {_refusal(editor.failure.reply)}")
        notes = editor.notes
        if editor.failure or not notes.finish_reasons:
            raise Declined(f"answered {route.path} with something that is no finished completion")
        return Answer(request, editor, _ids(notes.prompt_ids.get(0)), _ids(notes.output_ids(0)))

    async def prefill(self, ids: list[int]) -> Answer:
        return await self.generate(COMPLETIONS, {"prompt": ids, "max_tokens": 1})

    async def _fetch(self, path: str, body: bytes | None, timeout_s: float) -> Reply:
        # vLLM would spread a repeated prompt over its ranks, and none would have it cached.
        rank = b"X-data-parallel-rank: 0\r\n" * (self.replica.ranks > 1)
        try:
            return await fetch(self.endpoint.origin, path, body, timeout_s, rank)
        except TimeoutError:
            raise Broken(f"did not answer {path} within {timeout_s:g} s") from None


def unseen_prompt(tokens: int) -> list[int]:
    """No cache holds it, so none has to be reset."""
    return [secrets.choice(_PLAIN_IDS) for _ in range(tokens)]


def json_of(reply: Reply) -> Any:
    try:
        return msgspec.json.decode(reply.body)
    except (ValueError, RecursionError):
        return None


def _refusal(reply: Reply) -> str:
    """Uncut, because half a key would not be recognised and hidden."""
    return f"{reply.status}: {message_in(reply.body).strip() or 'no reason'}"


def _ids(array: bytes | None) -> list[int]:
    try:
        return msgspec.json.decode(array or b"[]", type=list[int])
    except ValueError:
        return []
