import json
import re

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixgate.gateway.relay.editors.blocks import MessagesEditor
from prefixgate.gateway.relay.editors.completion import CompletionEditor, plan_additions
from prefixgate.gateway.relay.upstream.errors import Broken, ErrorReply
from prefixgate.gateway.relay.upstream.sse import Framer
from tests.support.gateway import CHAT, COMPLETIONS, user
from tests.support.scripted import DONE, delta, event, role
from tests.support.sim import sim_engine

USAGE = {"prompt_tokens": 3, "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": 2}}
TRICKY = '"token_ids":[9], "finish_reason":null,"token_ids":[8]}]}\n\ndata: [DONE]'


def new_editor(**fields):
    additions = plan_additions({"stream": True, **fields}, chat=True, choices=1)
    return CompletionEditor(additions, chat=True, prompts=1, n=1)


def streams(texts):
    """What the engine sends with our additions, and what it would have sent without them."""
    sent = [role([1, 2, 3]), *(delta(text, [i]) for i, text in enumerate(texts))]
    sent += [delta(None, [70]), delta("", [71], "stop")]
    sent += [event([], usage=USAGE, system_fingerprint="fp"), DONE]
    direct = [role(None), *(delta(text, None) for text in texts)]
    direct += [delta("", None, "stop", system_fingerprint="fp"), DONE]
    return b"".join(sent), b"".join(direct)


def run(pieces, **fields):
    editor = new_editor(**fields)
    return b"".join(map(editor.feed, pieces)), editor


def test_the_result_is_the_same_at_every_split():
    sent, direct = streams(["né 雪 🦊", "", TRICKY])
    for cut in range(len(sent) + 1):
        edited, editor = run([sent[:cut], sent[cut:]])
        assert edited == direct, cut
        assert editor.reply_state.prompt_ids == {0: b"[1,2,3]"}
        assert editor.reply_state.output_ids(0) == b"[0,1,2,70,71]"
        assert (editor.reply_state.cached_tokens, editor.complete) == (2, True)


@given(st.lists(st.text() | st.just(TRICKY), max_size=6), st.data())
def test_any_text_in_any_pieces_comes_out_as_the_direct_stream(texts, data):
    sent, direct = streams(texts)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(sent)), max_size=12)))
    pieces = [sent[a:b] for a, b in zip([0, *cuts], [*cuts, len(sent)], strict=True)]
    assert run(pieces)[0] == direct
    assert run(pieces, return_token_ids=True, stream_options={"include_usage": True})[0] == sent


def test_other_spellings_of_json_and_of_line_ends_are_read():
    sent, direct = streams(["a", "b"])

    def chunks(stream):
        lines = [line[6:] for line in stream.splitlines() if line.startswith(b"data: {")]
        return [json.loads(line) for line in lines]

    loose = b"".join(b"data: %b\r\n\r\n" % json.dumps(chunk).encode() for chunk in chunks(sent))
    edited, editor = run([bytes([byte]) for byte in loose + DONE])
    assert chunks(edited) == chunks(direct)
    assert json.loads(editor.reply_state.output_ids(0)) == [0, 1, 70, 71]


def test_a_keep_alive_comment_passes_only_once_the_stream_has_begun():
    comment = b": keep-alive\n\n"
    assert run([comment, role([1]), comment])[0] == role(None) + comment


@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        (DONE, Broken),
        (delta("lost", [5], "abort") + DONE, Broken),
        (b'data: {"error":{"message":"dead","code":500}}\n\n' + DONE, ErrorReply),
    ],
)
def test_a_stream_that_did_not_finish_is_a_failure_and_its_ending_is_withheld(ending, kind):
    edited, editor = run([role([1]) + delta("a", [4]) + ending])
    assert edited == role(None) + delta("a", None)
    assert isinstance(editor.failure, kind)
    assert editor.reply_state.output_ids(0) == b"[4]"


def test_a_clients_error_inside_a_stream_is_passed_on():
    sent = b'data: {"error":{"message":"too long","code":400}}\n\n' + DONE
    edited, editor = run([sent])
    assert (edited, editor.failure, editor.reply_state.error_status) == (sent, None, 400)


def test_a_stream_cut_after_its_finish_is_closed_with_the_usage_that_was_asked_for():
    _, editor = run(
        [role([1, 2]), delta("a", [4, 5], "stop")], stream_options={"include_usage": True}
    )
    usage, done = editor.close().split(b"\n\n", 1)
    counts = {"prompt_tokens": 2, "completion_tokens": 2, "total_tokens": 4}
    assert (json.loads(usage[6:])["usage"], done) == (counts, DONE)


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize("older", [False, True], ids=["0.35", "0.32"])
async def test_the_engines_ordinary_chunks_take_the_short_way(chat, older):
    fields = {"prompt": "Hi", "messages": [user("Hi")], "stream": True, "max_tokens": 12}
    additions = plan_additions(fields, chat=chat, choices=1)
    async with sim_engine() as sim, httpx.AsyncClient(base_url=sim.url) as http:
        reply = await http.post(CHAT if chat else COMPLETIONS, json=fields | additions.fields)
    stream = reply.content
    assert b'}],"kv_transfer_params":null}' in stream
    if older:
        stream = re.sub(rb',"(weight_versions|kv_transfer_params)":null', b"", stream)
    editor = CompletionEditor(additions, chat=chat, prompts=1, n=1)
    events = Framer().feed(stream)
    editor.feed(b"".join(events[:2]))
    for each in events[2:-3]:
        assert editor.quickly(each) == re.sub(rb'(?<="token_ids":)\[\d+\]', b"null", each)


@pytest.mark.parametrize(
    ("kind", "status"), [("overloaded_error", 503), ("api_error", 500), ("rate_limit_error", 429)]
)
def test_an_error_inside_a_message_has_the_status_that_the_engine_meant(kind, status):
    editor = MessagesEditor()
    editor.feed(b'event: error\ndata: {"type":"error","error":{"type":"%b"}}\n\n' % kind.encode())
    assert (editor.reply_state.error_status or editor.failure.reply.status) == status


@given(
    st.lists(
        st.tuples(st.sampled_from(["content", "reasoning", 0, 1]), st.text() | st.just(TRICKY))
    )
)
def test_a_checkpoint_holds_all_that_was_said_whichever_way_it_went(said):
    editor, texts = new_editor(), {}
    editor.feed(role([1]))
    for number, (field, text) in enumerate(piece for piece in said for _ in range(3)):
        call = {"index": field, "function": {"arguments": text}}
        change = {"tool_calls": [call]} if isinstance(field, int) else {field: text}
        choice = {"index": 0, "delta": change, "logprobs": None, "finish_reason": None}
        editor.feed(event([{**choice, "token_ids": [number]}]))
        texts[field] = texts.get(field, "") + text
    [point] = editor.checkpoint()
    assert {f: t for f, t in point.texts.items() if t} == {f: t for f, t in texts.items() if t}
    assert point.ids == list(range(3 * len(said)))
