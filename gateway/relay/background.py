"""The relay's part in background work: stopping a request, and letting it go on later.

A stream can go on from its ids, by the same means as after a failover. A request for a whole reply
is therefore sent as a stream where that gives the same reply, and its chunks are joined here.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from prefixgate.gateway.body import dumps
from prefixgate.gateway.relay.attempt import Attempt
from prefixgate.gateway.relay.models.model import Model
from prefixgate.gateway.relay.progress import Progress
from prefixgate.gateway.relay.resume.strategy import (
    Need,
    NotResumable,
    Strategy,
    meets,
    needs_to_move,
    strategies,
)
from prefixgate.gateway.relay.resume.stream import stateful_field
from prefixgate.gateway.relay.upstream.editor import status_of
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import (
    JSON_TYPE,
    Drained,
    Headers,
    Reply,
    UpstreamError,
)
from prefixgate.gateway.relay.upstream.exchange import Sink
from prefixgate.gateway.relay.upstream.sse import chunks_in, header_in
from prefixgate.replicas.tasks import Tasks

AS_STREAM = {"stream": True, "stream_options": {"include_usage": True}}

# With these, a stream's chunks may not add up to the reply that the engine would have sent whole.
_NOT_JOINED = (
    *("stream", "stream_options", "tools", "functions"),
    *("logprobs", "top_logprobs", "return_token_ids"),
)
_TEXT = "text"


class Preempted(Drained):
    """The scheduler needs the attempt's room for an online request."""


def can_be_joined(progress: Progress, model: Model) -> bool:
    """Say whether a request for a whole reply can be sent as a stream, and go on from its ids."""
    route, fields = progress.request.route, progress.request.body.fields
    return (
        route.returns_ids
        and not (model.openai or model.settings.tokens_only)
        and not (progress.turn and progress.turn.possible)
        and all(fields.get(name) is None or fields[name] is False for name in _NOT_JOINED)
        and not any(prompt.media for prompt in progress.prompts)
        and not stateful_field(fields, called=False)
    )


def can_stay_on_gpu(progress: Progress, model: Model) -> bool:
    """Say whether the engine can be told to keep the request out of its lower tiers."""
    return progress.request.route.renders and not model.openai


def staying_on_gpu(fields: Mapping[str, Any]) -> dict[str, Any]:
    others = fields.get("kv_transfer_params") or {}
    return {"kv_transfer_params": {**others, "max_offload_tokens": 0}}


class JoiningSink:
    """Turns a stream of a chat or a completion into the whole reply that its client asked for."""

    def __init__(self, client: Sink, *, chat: bool, service_tier: object) -> None:
        self.committed = False  # While this is true, a further attempt continues the stream.
        self._client, self._chat, self._service_tier = client, chat, service_tier
        self._continues = True
        self._headers: dict[str, str] = {}
        self._whole: dict[str, Any] = {}
        self._choices: dict[int, dict[str, Any]] = {}
        self._texts = defaultdict[int, defaultdict[str, list[str]]](lambda: defaultdict(list))

    def start_afresh(self, *, always: bool = False) -> None:
        """Drop the output so far, of which the client has seen nothing.

        With `always`, no later attempt tries to continue the output of an earlier one either.
        """
        self.committed = False
        self._continues &= not always

    def start_afresh_unless_exact(self, progress: Progress, endpoint: Endpoint | None) -> None:
        """Keep the output only if it can go on from its ids, and with the weights that made it."""
        versions = progress.report.weights if progress.report else ()
        if endpoint and versions and versions[-1] != endpoint.replica.weights:
            self.start_afresh()
        with suppress(NotResumable):
            if self.committed and strategies(progress)[0] is Strategy.FROM_IDS:
                return
        self.start_afresh()

    async def send(self, reply: Reply) -> None:
        await self._client.send(reply)

    async def open(self, headers: Headers) -> None:
        self.committed, self._headers = self._continues, dict(headers)
        self._whole, self._choices = {}, {}
        self._texts.clear()

    def write(self, data: bytes) -> None:
        if header := header_in(data):
            self._headers[header[0]] = header[1]
        for chunk in chunks_in(data):
            choices = chunk.pop("choices", None) or ()
            if not (choices and self._whole):  # Only the first and the usage chunk add to it.
                self._whole |= chunk
            for choice in choices:
                self._add(choice)

    async def drain(self) -> None:
        pass

    async def close(self) -> None:
        whole, status = self._whole, 200
        if error := whole.get("error"):
            whole, status = {"error": error}, status_of(error)
        else:
            whole["choices"] = list(map(self._joined, sorted(self._choices)))
            whole["object"] = "chat.completion" if self._chat else "text_completion"
            whole["service_tier"] = self._service_tier
        headers = self._headers | dict([JSON_TYPE])
        await self._client.send(Reply(status, list(headers.items()), dumps(whole)))

    def _add(self, choice: dict[str, Any]) -> None:
        index = choice["index"]
        parts = choice.pop("delta", None) or {_TEXT: choice.pop(_TEXT, None)}
        for name, text in parts.items():
            if text and isinstance(text, str):
                self._texts[index][name].append(text)
        if choice.get("finish_reason") or index not in self._choices:
            self._choices[index] = choice

    def _joined(self, index: int) -> dict[str, Any]:
        texts = {name: "".join(parts) for name, parts in self._texts[index].items()}
        if not self._chat:
            return {**self._choices[index], _TEXT: texts.get(_TEXT, "")}
        # A reply that ended within its reasoning has no content, not an empty one.
        content = None if texts.keys() - {"role"} else ""
        message = {"role": "assistant", "content": content, "refusal": None, "reasoning": None}
        return {**self._choices[index], "message": message | texts}


class Preemptor:
    """Stops the attempts that the scheduler names, unless a client's stream could not go on."""

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks

    def stop(self, attempts: Iterable[Attempt]) -> None:
        for attempt in attempts:
            editor = attempt.progress.editor
            if attempt.background_id or (editor and editor.complete):
                continue
            if attempt.progress.streamed and attempt.committed:
                self._tasks.start(self._stop_stream(attempt))
            else:
                attempt.cancel(Preempted())

    async def _stop_stream(self, attempt: Attempt) -> None:
        progress, model = attempt.progress, attempt.model
        needs_now = partial(needs_to_move, progress, tokens_only=model.settings.tokens_only)
        if (needs := needs_now()) is None or attempt.adapter_is_outdated:
            return
        with suppress(UpstreamError):
            for need in needs:
                if not await _meets(attempt.endpoint, need):
                    return
            # The stream has grown meanwhile, and may have come to a place where it cannot stop.
            if attempt.flowing and (still := needs_now()) is not None and still <= needs:
                attempt.cancel(Preempted())


async def _meets(endpoint: Endpoint, need: Need) -> bool:
    traits = endpoint.traits
    if need not in traits:
        traits[need] = await meets(endpoint, need)
    return bool(traits[need])
