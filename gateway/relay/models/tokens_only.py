"""Requests for replicas that have no tokenizer: the gateway tokenises once, and detokenises."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import TYPE_CHECKING, Any

import msgspec

from prefixgate.gateway.body import REMOVE, dumps
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.relay.models.model import Model
from prefixgate.gateway.relay.request import Request
from prefixgate.gateway.relay.upstream.chunks import ReplyState
from prefixgate.gateway.relay.upstream.errors import JSON_TYPE, Headers, Reply
from prefixgate.gateway.relay.upstream.exchange import Flow, Sink
from prefixgate.gateway.relay.upstream.sse import DONE, chunks_in, event_of, header_in
from prefixgate.gateway.routes import COMPLETIONS
from prefixgate.routing.prompt.detokenizer import Detokenizer
from prefixgate.routing.prompt.options import RenderError
from prefixgate.routing.prompt.reading import Prompt, split_prompts

if TYPE_CHECKING:
    from prefixgate.routing.prompt.tokenizer import Tokenizer

_Json = dict[str, Any]

_NEED_THE_ENGINES_TOKENIZER = ("bad_words", "structured_outputs", "suffix", "use_beam_search")


class _Sequence:
    """Turns the ids of one choice into text. `asked` is the request as the client sent it."""

    def __init__(self, tokenizer: "Tokenizer", asked: Mapping[str, Any], prompt: list[int]) -> None:
        self.prompt_tokens = len(prompt)
        self.finish_reason: str | None = None
        self.cut_short = False  # A stop string ended it, which the engine does not know.
        self.decoder = Detokenizer(
            tokenizer,
            prompt,
            stop=asked.get("stop") or (),
            include_stop=bool(asked.get("include_stop_str_in_output")),
            skip_special_tokens=asked.get("skip_special_tokens") is not False,
            min_tokens=int(float(asked.get("min_tokens") or 0)),
        )
        self._tokenizer = tokenizer
        self._asked = asked
        self._offset = 0

    def fill(self, choice: _Json) -> None:
        decoder, ids = self.decoder, choice.get("token_ids") or []
        taken, ended = decoder.token_count, choice.get("finish_reason")
        choice["text"] = decoder.push(ids, ends_with_stop_id=ended == "stop")
        if ended:
            choice["text"] += decoder.finish()
        if decoder.matched_stop is not None:
            self.cut_short = not ended
            choice |= {"finish_reason": "stop", "stop_reason": decoder.matched_stop}
            del ids[decoder.token_count - taken :]
        elif choice.get("stop_reason") not in (self._asked.get("stop_token_ids") or ()):
            choice["stop_reason"] = None  # With no tokenizer, the EOS is just another stop id.
        if logprobs := choice.get("logprobs"):
            for values in filter(None, logprobs.values()):
                del values[len(ids) :]
            if not self._asked.get("return_tokens_as_token_ids"):
                self._spell(logprobs)
        if not self._asked.get("return_token_ids"):
            choice["token_ids"] = choice["prompt_token_ids"] = None
        self.finish_reason = choice.get("finish_reason")

    def _spell(self, logprobs: _Json) -> None:
        logprobs["tokens"] = [self._text_of(token) for token in logprobs["tokens"]]
        logprobs["top_logprobs"] = [
            top and {self._text_of(token): value for token, value in top.items()}
            for top in logprobs["top_logprobs"]
        ]
        logprobs["text_offset"] = []
        for token in logprobs["tokens"]:
            logprobs["text_offset"].append(self._offset)
            self._offset += len(token)

    def _text_of(self, token: str) -> str:
        return self._tokenizer.decode([int(token.removeprefix("token_id:"))])


class DetokenizingSink:
    """Gives a completion its text, where the replica has no tokenizer and sends only ids.

    To end at a stop string the engine must stream, even for a client that wants one whole reply.
    """

    def __init__(
        self,
        client: Sink,
        tokenizer: "Tokenizer",
        asked: Mapping[str, Any],
        echoes: list[str],
        n: int,
        reply_state: Callable[[], ReplyState],
    ) -> None:
        self._client = client
        self._tokenizer = tokenizer
        self._asked = asked
        self._echoes = echoes  # What goes before each prompt's completions.
        self._n = n
        self._reply_state = reply_state
        self._streams = bool(asked.get("stream"))
        self._sequences: dict[int, _Sequence] = {}
        self._headers: Headers = []
        self._chunks: list[_Json] = []

    @property
    def committed(self) -> bool:
        return self._client.committed

    async def send(self, reply: Reply) -> None:
        if reply.status == 200:
            self._sequences = {}
            body = await asyncio.to_thread(self._edit, msgspec.json.decode(reply.body))
            reply = reply._replace(body=dumps(body))
        await self._client.send(reply)

    async def open(self, headers: Headers) -> None:
        self._sequences, self._chunks, self._headers = {}, [], headers
        if self._streams:
            await self._client.open(headers)

    def write(self, data: bytes) -> Flow | None:
        if header := header_in(data):
            self._headers = [*(each for each in self._headers if each[0] != header[0]), header]
            return self._client.write(data) if self._streams else None
        chunks, enough = [], False
        for chunk in chunks_in(data):
            if edited := self._edit(chunk):
                chunks.append(edited)
            if enough := self._has_enough():
                options = self._asked.get("stream_options") or {}
                if not self._streams or options.get("include_usage"):
                    chunks.append({**chunk, "choices": [], "usage": self._usage({})})
                break
        if not self._streams:
            self._chunks += chunks
            return Flow.ENOUGH if enough else None
        events = b"".join(event_of(dumps(chunk)) for chunk in chunks)
        flow = self._client.write(events + DONE if enough or data.endswith(DONE) else events)
        return Flow.ENOUGH if enough else flow

    async def drain(self) -> None:
        await self._client.drain()

    async def close(self) -> None:
        reply_state = self._reply_state()
        for index, sequence in self._sequences.items():
            if sequence.finish_reason:
                reply_state.finish_reasons[index] = sequence.finish_reason
        reply_state.output_tokens = self._usage({})["completion_tokens"]
        if self._streams:
            await self._client.close()
            return
        headers = [header for header in self._headers if header[0] != "content-type"]
        body = _joined(self._chunks)
        status = body["error"].get("code", 500) if "error" in body else 200
        await self._client.send(Reply(status, [*headers, JSON_TYPE], dumps(body)))

    def _edit(self, chunk: _Json) -> _Json | None:
        """Add the text to a chunk. Return None if it is only about choices that have ended."""
        choices = chunk.get("choices") or []
        kept = [choice for choice in choices if self._fill(choice)]
        if chunk.get("usage"):
            chunk["usage"] = self._usage(chunk["usage"])
        return None if choices and not kept else chunk

    def _fill(self, choice: _Json) -> bool:
        index, echo = choice["index"], ""
        if index not in self._sequences:
            prompt = choice.get("prompt_token_ids") or []
            self._sequences[index] = _Sequence(self._tokenizer, self._asked, prompt)
            echo = self._echoes[index // self._n]
        if self._sequences[index].finish_reason:
            return False
        self._sequences[index].fill(choice)
        choice["text"] = echo + choice["text"]
        return True

    def _has_enough(self) -> bool:
        sequences = self._sequences.values()
        ended = sum(1 for sequence in sequences if sequence.finish_reason)
        return ended == len(self._echoes) * self._n and any(s.cut_short for s in sequences)

    def _usage(self, reported: _Json) -> _Json:
        """The engine counts what it generated past a stop string too."""
        sequences = self._sequences
        own = sum(s.prompt_tokens for index, s in sequences.items() if index % self._n == 0)
        prompt = reported.get("prompt_tokens") or own
        output = sum(sequence.decoder.token_count for sequence in sequences.values())
        counts = {"prompt_tokens": prompt, "total_tokens": prompt + output}
        return {**reported, **counts, "completion_tokens": output}


def _joined(chunks: list[_Json]) -> _Json:
    """A stream's chunks as the reply that they would have been without streaming."""
    whole: _Json = {}
    choices: dict[int, _Json] = {}
    texts: dict[int, list[str]] = {}
    for chunk in chunks:
        if "error" in chunk:
            return chunk
        whole |= chunk
        for part in chunk["choices"]:
            texts.setdefault(part["index"], []).append(part["text"])
            choice = choices.setdefault(part["index"], part)
            if choice is not part:
                _extend(choice, part)
    ordered = [{**choices[index], "text": "".join(texts[index])} for index in sorted(choices)]
    return {**whole, "choices": ordered}


def _extend(choice: _Json, part: _Json) -> None:
    choice |= {name: part.get(name) for name in ("finish_reason", "stop_reason")}
    if part.get("token_ids"):
        choice["token_ids"] += part["token_ids"]
    for name, values in (part.get("logprobs") or {}).items():
        choice["logprobs"][name] += values


async def tokenise(
    request: Request, prompts: Sequence[Prompt], model: Model
) -> list[list[int]] | None:
    """Return the ids of text prompts. Raises ApiError for what needs the engine's tokenizer."""
    _refuse_the_impossible(request, model)
    if all(prompt.ids for prompt in prompts):
        _refuse_unknown_ids(prompts, model)
        return None
    if model.renderer is None:
        raise _no_tokenizer(model, "a prompt that is not token ids", "prompt")
    try:
        rendered = await asyncio.to_thread(model.renderer.completion, request.body.fields)
    except RenderError as error:
        raise ApiError(400, f"The prompt cannot be tokenised: {error}.", param="prompt") from None
    return [prompt.ids for prompt in rendered]


def ask_for_ids(
    request: Request,
    ids: Sequence[Sequence[int]] | None,
    model: Model,
    client: Sink,
    reply_state: Callable[[], ReplyState],
) -> tuple[_Json, Sink]:
    """Return the changes that the engine needs, and the sink that restores the reply."""
    asked = dict(request.body.fields)
    changes: _Json = {"return_token_ids": True}
    if asked.get("logprobs") is not None:
        changes["return_tokens_as_token_ids"] = True
    if model.renderer is None:
        return changes, client

    tokenizer, prompts = model.renderer.tokenizer, split_prompts(asked["prompt"])
    echoes = [""] * len(prompts)
    if asked.get("echo"):
        changes["echo"] = REMOVE
        echoes = [text if isinstance(text, str) else tokenizer.decode(text) for text in prompts]
    if ids:
        changes["prompt"] = ids if isinstance(asked["prompt"], list) else ids[0]
    if asked.get("stop"):
        changes["stop"] = REMOVE
        if not asked.get("stream"):
            changes |= {"stream": True, "stream_options": {"include_usage": True}}
    return changes, DetokenizingSink(client, tokenizer, asked, echoes, request.choices, reply_state)


def _refuse_the_impossible(request: Request, model: Model) -> None:
    fields = request.body.fields
    needing = [name for name in _NEED_THE_ENGINES_TOKENIZER if fields.get(name)]
    if fields.get("response_format") not in (None, {"type": "text"}):
        needing.append("response_format")
    if fields.get("echo") and (fields.get("logprobs") is not None or fields.get("max_tokens") == 0):
        needing.append("echo")
    if request.route is not COMPLETIONS or needing:
        what = f"`{needing[0]}`" if request.route is COMPLETIONS else request.path
        raise ApiError(
            400,
            f"{what} needs the engine's "
            f"tokenizer, and the replicas of {model.name} have none (`tokens_only`). Use "
            f"/v1/completions or /generate{', without it' if needing else ''}.",
            param=needing[0] if needing else None,
        )
    for name in ("stop", "echo"):
        if model.renderer is None and fields.get(name):
            raise _no_tokenizer(model, f"`{name}`", name)
    # The engine never sees these two as they were sent, so it cannot give its verdict on them.
    stop = fields.get("stop") or []
    if not all(isinstance(s, str) and s for s in (stop if isinstance(stop, list) else [stop])):
        raise ApiError(400, "`stop` must be a string or a list of them, none empty.", param="stop")
    if fields.get("n") not in (None, request.choices):
        raise ApiError(400, "`n` must be a whole number above 0.", param="n")


def _refuse_unknown_ids(prompts: Sequence[Prompt], model: Model) -> None:
    """With no tokenizer, vLLM 0.32 does not check them, and one such id kills its engine core."""
    for prompt in prompts:
        for id_ in (min(prompt.ids or ()), max(prompt.ids or ())):
            if id_ < 0 or id_ >= (model.vocabulary or inf):
                raise ApiError(400, f"Token id {id_} is out of vocabulary.", param="prompt")


def _no_tokenizer(model: Model, what: str, param: str) -> ApiError:
    message = (
        f"{model.name} has `tokenizer: none`, so only ids go in and out. It cannot take {what}."
    )
    return ApiError(400, message, param=param)
