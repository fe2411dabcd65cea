import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixgate.config.models import Targets
from prefixgate.loadtest.client.reply import MeasuredReply, ReplyError
from prefixgate.loadtest.client.summary import Sample, summarise
from prefixgate.loadtest.simulator.workload import TraceCall, chained

USAGE = {
    "prompt_tokens": 40,
    "completion_tokens": 3,
    "prompt_tokens_details": {"cached_tokens": 32},
}
DONE = b"data: [DONE]\n\n"


def event(data):
    return f"data: {json.dumps(data, ensure_ascii=False)}\r\n\r\n".encode()


def delta(finish_reason=None, **fields):
    return event({"choices": [{"delta": fields, "finish_reason": finish_reason}]})


CHUNKS = [
    delta(role="assistant", content=""),
    delta(content="a 🦊"),
    delta(content=" b"),
    delta("length", content=" c"),
    event({"choices": [], "usage": USAGE}) + DONE,
]


def read(chunks, times, streamed=True):
    reply = MeasuredReply(streamed, sent_at=0.0)
    for chunk, now in zip(chunks, times, strict=False):
        reply.feed(chunk, now)
    reply.end(now)
    return reply


def test_the_role_chunk_is_not_the_first_token():
    reply = read(CHUNKS, [1, 4, 5, 6, 6])
    assert (reply.first_token_s, reply.per_token_s, reply.total_s) == (4, 1, 6)


@given(st.sets(st.integers(0, len(b"".join(CHUNKS)))))
def test_a_stream_reads_the_same_however_it_is_cut(cuts):
    stream, edges = b"".join(CHUNKS), [0, *sorted(cuts), None]
    pieces = [stream[start:end] for start, end in pairwise(edges)]
    reply = read(pieces, range(len(pieces)))
    assert (reply.text, reply.prompt_tokens, reply.cached_tokens) == ("a 🦊 b c", 40, 32)


@pytest.mark.parametrize(
    ("chunks", "complaint"),
    [
        (CHUNKS[:4], r"without \[DONE\]"),
        ([*CHUNKS[:2], DONE], "not whole"),
        ([*CHUNKS[:2], delta("abort"), DONE], "abort"),
        ([*CHUNKS[:2], event({"error": {"message": "it died"}}), DONE], "it died"),
        ([b"data: <html>\n\n"], "not a chat reply"),
    ],
)
def test_a_broken_stream_is_a_failure(chunks, complaint):
    with pytest.raises(ReplyError, match=complaint):
        read(chunks, range(9))


def test_only_requests_served_within_both_limits_are_goodput():
    whole = json.dumps({"choices": [{"finish_reason": "length"}], "usage": USAGE}).encode()
    call = TraceCall(0, chained([]), 40, 3)
    verdicts = [
        (read(CHUNKS, [0, 5, 6, 7, 7]), True, True),
        (read(CHUNKS, [0, 5.1, 5.2, 5.3, 5.3]), True, False),
        (read(CHUNKS, [0, 1, 2, 3.5, 3.5]), True, False),
        (read([whole], [7], streamed=False), True, True),
        (read([whole], [7.1], streamed=False), True, False),
        (MeasuredReply(True, 0.0), False, False),
    ]
    samples = [Sample(call, "", reply, served) for reply, served, _ in verdicts]
    limits = Targets(first_token_s=5, per_token_s=1)

    assert [sample.in_time(limits) for sample in samples] == [good for _, _, good in verdicts]
    summary = summarise(samples, 1, 10, limits)
    assert (summary.requests, summary.goodput, summary.failed, summary.hit_rate) == (6, 2, 1, 0.8)
