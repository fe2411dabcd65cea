"""A replica's stream, through the framer and each editor, and as a broken stream's continuation.

Nothing but UpstreamError is raised, and the result is the same wherever the bytes are split.
"""

import asyncio
import json
from contextlib import suppress

from prefixgate.gateway.body import Body, dumps
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.relay.editors.blocks import MessagesEditor
from prefixgate.gateway.relay.editors.completion import CompletionEditor, plan_additions
from prefixgate.gateway.relay.editors.responses import ResponsesEditor
from prefixgate.gateway.relay.progress import Progress
from prefixgate.gateway.relay.request import Request
from prefixgate.gateway.relay.resume.strategy import NotResumable, legs, strategies
from prefixgate.gateway.relay.resume.stream import Stream
from prefixgate.gateway.relay.upstream.editor import Editor
from prefixgate.gateway.relay.upstream.errors import Unsupported, UpstreamError
from prefixgate.gateway.relay.upstream.sse import Framer, data_of
from prefixgate.gateway.routes import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from tests.fuzz.mutation import mutated

PLAIN = {"stream": True}
WITH_IDS = {"stream": True, "return_token_ids": True, "stream_options": {"include_usage": True}}
UNFINISHED_ID = 9  # It is the first half of a character.

_USAGE = {"prompt_tokens": 2, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 2}}


def _chat(delta, ids, finish=None, **more):
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
    return {"id": "a", "created": 1, "choices": [{**choice, "token_ids": ids}], **more}


def _text(ids, prompt=None, finish=None):
    choice = {"index": 0, "text": "a", "finish_reason": finish, "stop_reason": None}
    return {"id": "a", "choices": [{**choice, "prompt_token_ids": prompt, "token_ids": ids}]}


def stream_of(events):
    lines = (e if e == "[DONE]" else json.dumps(e, separators=(",", ":")) for e in events)
    return "".join(f"data: {line}\n\n" for line in lines).encode()


_ROLE = _chat({"role": "assistant", "content": ""}, None, prompt_token_ids=[1, 2, 3])
_ENDING = [{"choices": [], "usage": _USAGE, "system_fingerprint": "f", "metrics": {}}, "[DONE]"]
_CALL = {"index": 0, "id": "c", "function": {"name": "f", "arguments": "{"}}
_ITEM = {"item": {"type": "message", "id": "m", "content": []}, "output_index": 0}
_STREAMS = [
    [_ROLE, _chat({"reasoning": "a"}, [4]), _chat({"tool_calls": [_CALL]}, [5]), *_ENDING],
    [_ROLE, _chat({"content": ""}, [9]), _chat({}, [4]), _chat({}, [5], "stop"), *_ENDING],
    [_text([9], [1, 2, 3]), _text([4]), _text([5], finish="length"), *_ENDING],
    [_ROLE, _chat({"content": "a", "tool_calls": []}, [4]), {"error": {"code": 400}}],
    [
        {"type": "message_start"},
        {"type": "content_block_start", "content_block": {"type": "text"}, "index": 0},
        {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "a"}, "index": 0},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end"}, "usage": {"input_tokens": 1}},
        {"type": "message_stop"},
        {"type": "error", "error": {"type": "BadRequestError"}},
    ],
    [
        {"type": "response.created", "sequence_number": 0, "response": {"id": "r"}},
        {"type": "response.output_item.added", **_ITEM},
        {"type": "response.content_part.added", "output_index": 0},
        {"type": "response.output_text.delta", "delta": "a", "output_index": 0},
        {"type": "response.output_item.done", **_ITEM},
        {"type": "response.completed", "response": {"usage": {"input_tokens": 1}, "output": []}},
    ],
]
SEEDS = [*map(stream_of, _STREAMS), b": ping\r\n\r\nevent: a\r\ndata: {\r\ndata: }\r\n\r\n"]
BROKEN_OFF = {
    True: stream_of(
        [{**_ROLE, "prompt_token_ids": [1, 2]}, _chat({"content": "a"}, [3, UNFINISHED_ID])]
    ),
    False: stream_of([_text([3, UNFINISHED_ID], [1, 2])]),
}


def mutate(data, rng):
    payloads = filter(None, map(data_of, Framer().feed(data)))
    events = ["[DONE]" if payload == b"[DONE]" else json.loads(payload) for payload in payloads]
    changed = mutated(events, rng.choice(_STREAMS), rng)
    return stream_of(changed if isinstance(changed, list) else [changed])


def completion_editor(fields, chat):
    return CompletionEditor(plan_additions(fields, chat=chat, choices=1), chat=chat, prompts=1, n=1)


class _Helper:
    """A replica that has /detokenize, and no other route that helps."""

    def naming(self, body):
        return {}

    async def detokenize(self, ids):
        return "\ufffd" if ids[-1:] == [UNFINISHED_ID] else "a"

    async def post(self, path, *_):
        raise Unsupported(f"has no {path} route")


_LOOP = asyncio.new_event_loop()


async def continued(editor, route, fields, data, strategy=0):
    """What the client gets, if `data` is the next replica's stream. Raises UpstreamError."""
    body = Body(dumps({"prompt": "a", **fields}))
    progress = Progress(
        Request(route=route, path=route.path, request_id="", body=body), editor=editor
    )
    sent = []

    async def emit(events):
        sent.append(editor.feed(events))

    stream = Stream(route, body, False, False, _Helper(), emit)
    chosen = strategies(progress)[strategy]
    editor.carry_on()
    for leg in legs(chosen, editor):
        if splice := await leg(stream):
            await splice.take(list(filter(None, map(data_of, Framer().feed(data)))))
    return b"".join(sent)


def broken_off(fields, chat):
    editor = completion_editor(fields, chat)
    editor.feed(BROKEN_OFF[chat])
    return editor


def check(data):
    """The input itself picks the editors and the splits, so that a saved one runs the same way."""
    cut = sum(data[-40:]) % (len(data) + 1)
    split = [data[:cut], data[cut : cut + 1], data[cut + 1 :]]
    framer = Framer()
    events = [event for piece in split for event in framer.feed(piece)]
    assert b"".join(events) + framer.pending == data
    # One event at a time is what lets an editor take its short way.
    one_by_one = [*events, bytes(framer.pending)]

    fields, chat = (PLAIN, WITH_IDS)[len(data) % 2], b'"delta"' in data
    if b'"choices"' in data:
        route = CHAT if chat else COMPLETIONS
        makers = {lambda: completion_editor(fields, chat): route}
        _go_on(broken_off(fields, chat), route, fields, data)
    else:
        makers = {Editor: CHAT, MessagesEditor: MESSAGES}
        makers[lambda: ResponsesEditor(fields)] = RESPONSES
    for make, route in makers.items():
        editor = make()
        editor.feed(data[: len(data) * 2 // 3])
        _go_on(editor, route, fields, data)
        assert _relay(make(), split) == _relay(make(), one_by_one)
        with suppress(UpstreamError):
            make().whole(data.removeprefix(b"data: ").partition(b"\n")[0])


def _relay(editor, pieces):
    sent = b"".join(map(editor.feed, pieces)) + editor.flush()
    sent += editor.close() if editor.complete else editor.fail(ApiError(502, "It broke."))
    return sent, repr(editor.reply_state), repr(editor.failure)


def _go_on(editor, route, fields, data):
    if not editor.complete:
        with suppress(UpstreamError, NotResumable):
            _LOOP.run_until_complete(continued(editor, route, fields, data, -(len(data) % 3 > 0)))
