"""SGLang's /generate route. Each prompt is served as a completion, and the replies are joined."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

from prefixgate.gateway.body import dumps, loads
from prefixgate.gateway.errors import ApiError, quoted
from prefixgate.gateway.relay.handler import RequestHandler
from prefixgate.gateway.relay.models.model import Model
from prefixgate.gateway.relay.progress import Progress
from prefixgate.gateway.relay.upstream.errors import JSON_TYPE, Headers, Reply
from prefixgate.gateway.relay.upstream.exchange import Flow, Sink
from prefixgate.gateway.relay.upstream.sse import (
    ABORTED_MARK,
    DONE,
    WEIGHTS,
    chunks_in,
    event_of,
    header_in,
)
from prefixgate.routing.prompt.reading import is_ids, split_prompts

_DEFAULT_NEW_TOKENS = 128  # SGLang's.
_SAME_NAME = (
    "frequency_penalty",
    "ignore_eos",
    "logit_bias",
    "min_p",
    "n",
    "presence_penalty",
    "repetition_penalty",
    "seed",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "stop",
    "stop_token_ids",
    "temperature",
    "top_k",
    "top_p",
)
_SAMPLING = {
    **{name: name for name in _SAME_NAME},
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "no_stop_trim": "include_stop_str_in_output",
    "sampling_seed": "seed",
}
_GRAMMARS = {
    "json_schema": "json",
    "regex": "regex",
    "ebnf": "grammar",
    "structural_tag": "structural_tag",
}
_PASSED_ON = ("model", "add_special_tokens", "cache_salt", "priority", "prompt_cache_key")
# In a batch, each of these may be a list with one value for each prompt.
_PER_PROMPT: dict[str, type] = {
    "sampling_params": dict,
    "rid": str,
    "lora_path": str,
    "return_logprob": bool,
    "logprob_start_len": int,
    "top_logprobs_num": int,
}
_SWITCHES = ("stream", "accumulate", "return_token_ids", "log_metrics")
_KNOWN = {"text", "input_ids", *_PASSED_ON, *_PER_PROMPT, *_SWITCHES}
_KINDS = {dict: "an object", str: "a string", bool: "true or false", int: "a whole number"}

Json = dict[str, Any]

_AT_ONCE_A_REPLICA, _MOST_AT_ONCE = 128, 1024  # Prompts, each of which holds a connection.


@dataclass(slots=True, frozen=True)
class Item:
    """One prompt of a /generate request, with the completion request that serves it."""

    completion: dict[str, Any]
    rid: str | None
    logprobs: bool
    top_logprobs: int
    logprobs_from: int | None  # The first position of the prompt whose logprob is wanted.

    @property
    def scores_only(self) -> bool:
        return bool(self.completion["max_tokens"] == 0)

    def for_engine(self, context_tokens: object) -> dict[str, Any]:
        """vLLM generates at least one token, and reads a null limit as 16."""
        limit = 1 if self.scores_only else self.completion["max_tokens"] or context_tokens
        if not isinstance(limit, int):
            path = "sampling_params.max_new_tokens"
            raise ApiError(400, f"`{path}` cannot be null: no context size is known.", param=path)
        return {**self.completion, "max_tokens": limit}

    @property
    def n(self) -> int:
        n: int = self.completion.get("n", 1)
        return n


@dataclass(slots=True, frozen=True)
class GenerateRequest:
    items: list[Item]
    as_list: bool
    stream: bool
    accumulate: bool
    input_ids_wanted: bool


def read_request(fields: Mapping[str, Any]) -> GenerateRequest:
    """Turn a /generate request into a completion for each prompt. Raises ApiError."""
    for name in fields.keys() - _KNOWN:
        _refuse_if_set(name, fields[name])
    switches = {name: _typed(name, fields.get(name), bool) for name in _SWITCHES}
    prompts, batched = _prompts(fields)
    columns = {name: _column(name, fields.get(name), len(prompts)) for name in _PER_PROMPT}
    shared = {name: fields[name] for name in _PASSED_ON if fields.get(name) is not None}
    shared["return_token_ids"] = True
    if switches["stream"]:
        shared |= {"stream": True, "stream_options": {"include_usage": True}}
    items = [
        _item({**shared, "prompt": prompt}, {name: column[i] for name, column in columns.items()})
        for i, prompt in enumerate(prompts)
    ]
    return GenerateRequest(
        items,
        as_list=batched or items[0].n > 1,
        stream=bool(switches["stream"]),
        accumulate=switches["accumulate"] is not False,
        input_ids_wanted=bool(switches["return_token_ids"]),
    )


def _prompts(fields: Mapping[str, Any]) -> tuple[list[Any], bool]:
    text, ids = fields.get("text"), fields.get("input_ids")
    if (text is None) == (ids is None):
        message = "Send exactly one of `text` and `input_ids`."
        raise ApiError(400, message, param="text" if text is None else "input_ids")
    given = ids if text is None else text
    prompts = split_prompts(given)
    if ids is None and not all(isinstance(prompt, str) for prompt in prompts):
        raise ApiError(400, "`text` must be a string, or a list of strings.", param="text")
    if text is None:
        if not all(map(is_ids, prompts)):
            message = "`input_ids` must be a list of whole numbers, or a list of such lists."
            raise ApiError(400, message, param="input_ids")
        for id_ in (min(map(min, prompts)), max(map(max, prompts))):
            if not 0 <= id_ < 1 << 31:
                message = f"`input_ids` holds {id_}, which is out of the vocabulary."
                raise ApiError(400, message, param="input_ids")
    return prompts, prompts is given


def _column(name: str, value: Any, count: int) -> list[Any]:
    if isinstance(value, list) and len(value) != count:
        message = (
            f"`{name}` has {len(value)} values for {count} prompts. Send one value for all, or "
            "one for each."
        )
        raise ApiError(400, message, param=name)
    values = value if isinstance(value, list) else [value] * count
    return [_typed(name, each, _PER_PROMPT[name]) for each in values]


def _item(completion: dict[str, Any], own: Mapping[str, Any]) -> Item:
    completion |= _sampling(own["sampling_params"] or {})
    if own["lora_path"]:
        completion["model"] = own["lora_path"]
    if not own["return_logprob"]:
        return Item(completion, own["rid"], False, 0, None)
    top, start = own["top_logprobs_num"] or 0, own["logprob_start_len"]
    completion |= {"logprobs": top, "return_tokens_as_token_ids": True}
    if start is None or start < 0:
        return Item(completion, own["rid"], True, top, None)
    if completion.get("stream"):
        message = (
            "`logprob_start_len` cannot be used in a stream. Leave out that field or `stream`."
        )
        raise ApiError(400, message, param="logprob_start_len")
    return Item({**completion, "prompt_logprobs": top}, own["rid"], True, top, start)


def _sampling(params: Mapping[str, Any]) -> dict[str, Any]:
    fields = {"max_tokens": params.get("max_new_tokens", _DEFAULT_NEW_TOKENS)}
    for name, value in params.items():
        if name in _SAMPLING:
            fields |= {} if value is None else {_SAMPLING[name]: value}
        elif name in _GRAMMARS and value:
            fields.setdefault("structured_outputs", {})[_GRAMMARS[name]] = value
        else:
            _refuse_if_set(f"sampling_params.{name}", value)
    for name, least in (("max_new_tokens", 0), ("n", 1)):
        path = f"sampling_params.{name}"
        if (value := _typed(path, params.get(name), int)) is not None and value < least:
            raise ApiError(400, f"`{path}` must be at least {least}.", param=path)
    return fields


def _typed(name: str, value: Any, kind: type) -> Any:
    if value is not None and type(value) is not kind:
        raise ApiError(400, f"`{name}` must be {_KINDS[kind]}.", param=name)
    return value


def _refuse_if_set(name: str, value: Any) -> None:
    """Clients send their defaults for features that they do not use."""
    if any(value) if isinstance(value, list) else value:
        message = f"The field {quoted(name)} cannot be honoured by these engines. Leave it out."
        raise ApiError(400, message, param=name[:120])


class GenerateResult:
    """Collects one sequence's completion chunks, and shows them in SGLang's shape."""

    def __init__(self, request: GenerateRequest, item: Item, id_: str, arrived: float) -> None:
        self.finish_reason: Json | None = None
        self._request = request
        self._item = item
        self._id = id_
        self._arrived = arrived
        self._prompt: list[int] = []
        self._generated = 0
        self._last_id: int | None = None
        # What the next `show` gives: all so far, or with deltas what is new.
        self._text = ""
        self._ids: list[int] = []
        self._logprobs: dict[str, list[Any]] = {}

    def add(self, choice: Json) -> None:
        if self._item.scores_only:
            ended = choice.get("finish_reason")
            ended = "length" if ended and ended != "abort" else ended
            choice = choice | {"text": "", "token_ids": [], "logprobs": {}, "finish_reason": ended}
        ids = choice.get("token_ids") or []
        self._prompt = choice.get("prompt_token_ids") or self._prompt
        self._text += choice.get("text") or ""
        self._ids += ids
        self._generated += len(ids)
        self._last_id = ids[-1] if ids else self._last_id
        if self._item.logprobs:
            self._add_logprobs(choice, ids)
        if (reason := choice.get("finish_reason")) == "length":
            self.finish_reason = {"type": reason, "length": self._generated}
        elif reason == "abort":
            self.finish_reason = {"type": reason}
        elif reason:
            matched = choice.get("stop_reason")
            matched = self._last_id if matched is None else matched
            self.finish_reason = {"type": "stop", "matched": matched}

    def show(self, cached_tokens: int | None, weights: str | None) -> Json:
        """Return the result so far. It must be encoded before the next `add`."""
        meta: Json = {
            "id": self._id,
            "finish_reason": self.finish_reason,
            "prompt_tokens": len(self._prompt),
            "completion_tokens": self._generated,
            "cached_tokens": cached_tokens,
            **self._logprobs,
        }
        if weights:
            meta["weight_version"] = weights
        if self.finish_reason:
            meta["e2e_latency"] = round(monotonic() - self._arrived, 6)
        shown = {"text": self._text, "output_ids": self._ids, "meta_info": meta}
        first = len(self._ids) == self._generated
        if self._request.input_ids_wanted and first:
            shown["input_ids"] = self._prompt
        if not self._request.accumulate:
            self._text, self._ids, self._logprobs = "", [], {}
        return shown

    def _add_logprobs(self, choice: Json, ids: list[int]) -> None:
        """Each entry is [logprob, id, null]; SGLang has the token's text last, if asked."""
        logprobs, top = choice.get("logprobs") or {}, self._item.top_logprobs
        chosen = zip(logprobs.get("token_logprobs") or (), ids, strict=False)
        self._extend("output_token_logprobs", [[value, id_, None] for value, id_ in chosen])
        if top:
            steps = logprobs.get("top_logprobs") or ()
            self._extend("output_top_logprobs", [_best(step, top) for step in steps])
        if (start := self._item.logprobs_from) is not None:
            steps = [_plain(step) for step in (choice.get("prompt_logprobs") or [])[start:]]
            given = zip(steps, self._prompt[start:], strict=False)
            self._extend("input_token_logprobs", [[s.get(str(i)), i, None] for s, i in given])
            if top:
                self._extend("input_top_logprobs", [_best(step, top) for step in steps])

    def _extend(self, name: str, entries: list[Any]) -> None:
        self._logprobs.setdefault(name, []).extend(entries)


def _plain(step: Json | None) -> dict[str, float]:
    return {id_: entry["logprob"] for id_, entry in (step or {}).items()}


def _best(step: dict[str, float] | None, count: int) -> list[list[Any]] | None:
    ranked = sorted((step or {}).items(), key=lambda entry: -entry[1])[:count]
    return [[value, int(key.removeprefix("token_id:")), None] for key, value in ranked] or None


class _PartFailed(Exception):
    def __init__(self, reply: Reply) -> None:
        super().__init__(reply.status)
        self.reply = reply


async def generate(
    handler: RequestHandler,
    request: GenerateRequest,
    prompts: Sequence[Progress],
    client: Sink,
    model: Model,
) -> None:
    """Serve each prompt as a request of its own, and join the replies.

    So each is routed by its own prefix, and has its own cached tokens, BOS check and failover.
    The first prompt to fail ends the others, and its error is the reply.
    """
    parts, position = [], 0
    for progress, item in zip(prompts, request.items, strict=True):
        parts.append(_Part(request, item, progress, position, client))
        position += item.n
    unsent, aborted = iter(parts), False

    async def send_some() -> None:
        nonlocal aborted
        for part in unsent:  # An abort of the request holds for the prompts not sent yet, too.
            if await part.run(handler, aborted=aborted):
                aborted = True

    tasks = [asyncio.create_task(send_some()) for _ in range(min(len(parts), _at_once(model)))]
    try:
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
    except _PartFailed as failed:
        if not client.committed:
            await client.send(failed.reply)
            return
        client.write(event_of(b" ".join(failed.reply.body.splitlines())))
    if request.stream:
        client.write(DONE)
        await client.close()
    else:
        results = [shown for part in parts for shown in part.whole]
        body = dumps(results if request.as_list else results[0])
        await client.send(Reply(200, _joined_headers(parts), body))


def _joined_headers(parts: list["_Part"]) -> Headers:
    """Return the first prompt's headers, with marks that cover all of the prompts."""
    if len(parts) == 1:
        return parts[0].headers
    headers = [each for each in parts[0].headers if each[0] not in (WEIGHTS, ABORTED_MARK[0])]
    versions = [name for part in parts if part.weights for name in part.weights.split(",")]
    if versions:
        headers.append((WEIGHTS, ",".join(dict.fromkeys(versions))))
    if any(ABORTED_MARK in part.headers for part in parts):
        headers.append(ABORTED_MARK)
    return headers


def _at_once(model: Model) -> int:
    """Return how many prompts to send at once. Over half of the queue could overflow it."""
    wanted = min(_AT_ONCE_A_REPLICA * max(len(model.endpoints), 1), _MOST_AT_ONCE)
    if model.routing.queue == "off":
        return wanted
    return min(wanted, max(model.routing.max_queue // 2, 1))


class _Part:
    """The sink of one prompt's completion."""

    def __init__(
        self, request: GenerateRequest, item: Item, progress: Progress, position: int, client: Sink
    ) -> None:
        self.committed = False
        self.headers: Headers = []
        self.weights: str | None = None  # The versions that have made its output so far.
        self.whole: list[Json] = []
        self._request = request
        self._item = item
        self._progress = progress
        self._position = position  # Of its first choice, among all the request's.
        self._client = client
        self._results: dict[int, GenerateResult] = {}
        self._last: int | None = None  # The last choice to finish waits for the usage.
        self._error: Reply | None = None

    async def run(self, handler: RequestHandler, *, aborted: bool) -> bool:
        """Return whether someone has asked for its abort."""
        await handler.serve(self._progress, self, aborted=aborted)
        if self._error:
            raise _PartFailed(self._error)
        return self._progress.abort_asked

    async def send(self, reply: Reply) -> None:
        if reply.status != 200:
            self._fail(reply)
            return
        chunk, self.headers = loads(reply.body), reply.headers
        self.weights = dict(reply.headers).get(WEIGHTS)
        for choice in chunk["choices"]:
            self.whole.append(self._add(choice).show(_cached(chunk), self.weights))

    async def open(self, headers: Headers) -> None:
        reply_state, self.weights = self._progress.reply_state, dict(headers).get(WEIGHTS)
        # vLLM refuses some prompts only inside a stream. The client should get that as a status.
        if reply_state.error_status is None or reply_state.output:
            self.committed = True
            if not self._client.committed:
                await self._client.open(headers)

    def write(self, data: bytes) -> Flow | None:
        if mark := header_in(data):
            self.weights = mark[1] if mark[0] == WEIGHTS else self.weights
            return self._client.write(data)
        events = b"".join(map(self._reframe, chunks_in(data)))
        return self._client.write(events) if events else None

    async def drain(self) -> None:
        await self._client.drain()

    async def close(self) -> None:
        if self._last is not None:
            self._client.write(self._event(self._last, self._progress.reply_state.cached_tokens))

    def _reframe(self, chunk: Json) -> bytes:
        if "error" in chunk:
            self._fail(
                Reply(self._progress.reply_state.error_status or 502, [JSON_TYPE], dumps(chunk))
            )
        events = b""
        for choice in chunk.get("choices") or ():
            self._add(choice)
            if sum(1 for r in self._results.values() if r.finish_reason) == self._item.n:
                self._last = choice["index"]
            else:
                events += self._event(choice["index"], None)
        return events

    def _add(self, choice: Json) -> GenerateResult:
        if choice["index"] not in self._results:
            id_ = self._item.rid or self._progress.request.request_id
            self._results[choice["index"]] = GenerateResult(
                self._request, self._item, id_, self._progress.request.arrived
            )
        self._results[choice["index"]].add(choice)
        return self._results[choice["index"]]

    def _event(self, choice: int, cached_tokens: int | None) -> bytes:
        shown = self._results[choice].show(cached_tokens, self.weights)
        if self._request.as_list:
            shown["index"] = self._position + choice
        return event_of(dumps(shown))

    def _fail(self, reply: Reply) -> None:
        """The engine's word for an id outside the vocabulary does not name the field."""
        if self._progress.prompts[0].ids and b'"message":"Token id' in reply.body:
            named = reply.body.replace(b'"message":"', b'"message":"`input_ids`: ', 1)
            reply = reply._replace(body=named)
        self._error = reply


def _cached(chunk: Json) -> int | None:
    details = (chunk.get("usage") or {}).get("prompt_tokens_details") or {}
    return details.get("cached_tokens")
