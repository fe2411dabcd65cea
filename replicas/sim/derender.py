"""/v1/chat/completions/derender, for a stream: it parses the whole output again for each chunk."""

import time
from itertools import islice
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field, structs

from prefixgate.replicas.sim.errors import EngineError
from prefixgate.replicas.sim.flags import Flags
from prefixgate.replicas.sim.params import ChatParams
from prefixgate.replicas.sim.wire import Json
from prefixgate.replicas.sim.wire_openai import Parser, finish_reason
from prefixgate.routing.prompt.detokenizer import Detokenizer
from prefixgate.routing.prompt.tokenizer import Tokenizer

_Ids = list[Annotated[int, Meta(ge=0)]]


class _State(Struct):
    role_sent: bool = False
    output_token_ids: _Ids = []
    output_chunk_lens: list[Annotated[int, Meta(gt=0)]] = []
    tools_streamed: bool = False
    last_tool_call_ids: list[str] = []


class _Choice(Struct):
    index: int
    token_ids: _Ids | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None


class _Chunk(Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1, max_length=1)]
    request_id: str = ""


class DerenderParams(Struct):
    stream: Literal[True]
    generate_chunk: _Chunk
    chat_request: ChatParams
    prompt_token_ids: _Ids
    model: str | None = None
    stream_state: _State = field(default_factory=_State)


def derendered(asked: DerenderParams, flags: Flags, tokenizer: Tokenizer) -> Json:
    params, state = asked.chat_request, asked.stream_state
    if params.stops:
        raise EngineError("A stream with `stop` strings cannot be derendered.")
    if sum(state.output_chunk_lens) != len(state.output_token_ids):
        raise EngineError("`output_chunk_lens` must add up to the number of `output_token_ids`.")
    parser = Parser(params, flags, tokenizer, asked.prompt_token_ids)
    decoder = Detokenizer(tokenizer, asked.prompt_token_ids)
    earlier = iter(state.output_token_ids)
    for length in state.output_chunk_lens:
        parser.feed(decoder.push(islice(earlier, length)), length, last=False)

    [choice] = asked.generate_chunk.choices
    ids, ended = choice.token_ids or [], choice.finish_reason
    delta = parser.feed(decoder.push(ids), len(ids), last=ended is not None)
    _advance(state, ids, delta)
    entry = {
        "index": choice.index,
        "delta": {"role": None, "content": None, "reasoning": None, **delta},
        "logprobs": None,
        "finish_reason": finish_reason(params, ended, called=state.tools_streamed),
        "stop_reason": choice.stop_reason,
        "token_ids": ids if params.return_token_ids else None,
    }
    chunk = {
        "id": asked.generate_chunk.request_id,
        "object": "chat.completion.chunk",
        "created": int(time.time()),
        "model": asked.model or flags.served_model_name[0],
        "choices": [entry],
    }
    return {"chunk": chunk, "stream_state": structs.asdict(state)}


def _advance(state: _State, ids: list[int], delta: dict[str, Any]) -> None:
    state.output_token_ids += ids
    state.output_chunk_lens += [len(ids)] if ids else []
    for call in delta.get("tool_calls", ()):
        state.tools_streamed = True
        known = state.last_tool_call_ids
        if "id" in call and call["index"] < len(known):
            call["id"] = known[call["index"]]
        elif "id" in call:
            known.append(call["id"])
    if not state.role_sent:
        state.role_sent, delta["role"] = True, "assistant"
