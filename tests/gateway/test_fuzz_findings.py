"""Inputs of the kinds with which fuzzing has broken a parser."""

import asyncio
import json
from bisect import bisect

import pytest

from prefixgate.gateway import routes
from prefixgate.gateway.body import Body
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.relay.resume.stream import Diverged
from tests.fuzz import stream
from tests.support.gateway import CHAT, COMPLETIONS, events_of, gateway_before, user
from tests.support.scripted import DONE, delta, open_stream, role, scripted


@pytest.mark.parametrize("number", ["-Infinity", "NaN", "1e999"])
async def test_a_number_that_is_not_finite_reaches_the_engine_as_it_is(tmp_path, number):
    bias = f'"logit_bias": {{"5": {number}}}'
    bodies = {
        COMPLETIONS: f'{{"prompt": "a", {bias}}}',
        "/generate": f'{{"text": "a", "sampling_params": {{{bias}}}}}',
    }
    async with scripted() as replica, gateway_before(tmp_path, replica) as gateway:
        for path, body in bodies.items():
            await gateway.http.post(path, content=body)
    biases = [repr(json.loads(body)["logit_bias"]["5"]) for body in replica.bodies]
    assert biases == [repr(json.loads(number))] * 2


def _too_deep(depth):
    try:
        return not Body(b'{"a":%b%b}' % (b"[" * depth, b"]" * depth))
    except ApiError:
        return True


@pytest.mark.parametrize(
    ("path", "template"),
    [
        (CHAT, '{"messages": [], "stream": true, "stream_options": {"a": DEEP}}'),
        (CHAT, '{"messages": [], "seed": NaN, "a": DEEP}'),
        ("/v1/embeddings", '{"messages": DEEP}'),
        ("/generate", '{"text": "a", "sampling_params": {"stop": DEEP}}'),
    ],
)
async def test_json_that_can_only_just_be_read_is_served_or_refused(tmp_path, path, template):
    """Writing it out again, further down the stack, can be too deep."""
    limit = bisect(range(100_000), False, key=_too_deep)
    depths, statuses = [10, *range(limit - 20, limit + 10), 2 * limit], set()
    async with scripted() as replica, gateway_before(tmp_path, replica) as gateway:
        for depth in depths:
            body = template.replace("DEEP", "[" * depth + "]" * depth)
            statuses.add((await gateway.http.post(path, content=body)).status_code)
        await gateway.records(len(depths))
    assert statuses in ({200, 400}, {404, 400})  # This replica has no embeddings.


_OPENING = {
    "choices": [{"delta": {"content": "a"}, "token_ids": [9, 4]}],
    "prompt_token_ids": [1, 2, 3],
}


@pytest.mark.parametrize(
    "chunk",
    [
        {"choices": 1},
        {"choices": ["a"]},
        {"choices": [{"delta": "a"}], "prompt_token_ids": [1, 2, 3]},
        {"choices": [{"token_ids": 2, "prompt_token_ids": [1, 2, 3]}]},
        {"choices": [{"token_ids": [9], "logprobs": "a", "prompt_token_ids": [1, 2, 3]}]},
        {**_OPENING, "usage": 1},
        {**_OPENING, "usage": {"prompt_tokens": 3, "completion_tokens": [[]]}},
        {"choices": [{"text": "unchecked", "logprobs": float("nan")}]},
    ],
)
async def test_a_continuation_in_an_unknown_form_is_not_joined_to_the_stream(chunk):
    editor = stream.broken_off(stream.WITH_IDS, chat=True)
    with pytest.raises(Diverged):
        await stream.continued(editor, routes.CHAT, stream.WITH_IDS, stream.stream_of([chunk]))


async def test_an_event_whose_type_is_half_a_character_is_not_joined_to_the_stream():
    editor = stream.ResponsesEditor(stream.PLAIN)
    head = b'data: {"type":"response.created","sequence_number":0,"response":{"id":"r"}}\n\n'
    head += b'data: {"type":"response.output_item.added","item":{"type":"message","id":"m"}}\n\n'
    editor.feed(head)
    with pytest.raises(Diverged, match="unknown form"):
        await stream.continued(
            editor, routes.RESPONSES, stream.PLAIN, head + b'data: {"type":"\\ud83e"}\n\n', -1
        )


async def test_a_continuation_may_leave_out_a_null_finish_reason():
    editor = stream.broken_off(stream.PLAIN, chat=True)
    data = stream.stream_of([{**_OPENING, "choices": [{"delta": {"role": "assistant"}}]}])
    assert await stream.continued(editor, routes.CHAT, stream.PLAIN, data) == b""


@pytest.mark.parametrize(("prompt", "output"), [([1, float("nan")], [3]), ([1, 2], [3, "a"])])
async def test_a_broken_stream_whose_ids_are_not_ids_ends_with_an_error(tmp_path, prompt, output):
    async def script(request):
        response = await open_stream(request)
        await response.write(role(prompt) + delta("a", output))
        await seen.wait()
        return response

    seen = asyncio.Event()
    async with (
        scripted(script) as replica,
        gateway_before(tmp_path, replica) as gateway,
        gateway.stream(CHAT, messages=[user("Hi")]) as reply,
    ):
        seen.set()
        await reply.aread()
    assert "not whole numbers" in events_of(reply.text)[-1]["error"]["message"]
    assert reply.content.endswith(DONE)
