import asyncio
import gzip
import json
from itertools import takewhile
from operator import eq

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from prefixgate.loadtest.client.replayer import ReplayTarget, prompt_text, replaying, shrunk
from prefixgate.loadtest.replay import main
from prefixgate.loadtest.simulator.traces import read_trace
from prefixgate.loadtest.simulator.workload import Timeline, TraceCall, chained
from tests.support.sim import sim_engine
from tests.support.waiting import free_port, until

TEMPLATE_TOKENS = 9


def write_trace(path, lines):
    path.write_bytes(gzip.compress("".join(json.dumps(line) + "\n" for line in lines).encode()))
    return path


@pytest.fixture
def trace(tmp_path):
    """Three prompts of two blocks, the first of which they share."""
    request = {"input_length": 1024, "output_length": 5}
    lines = [{**request, "timestamp": 50 * n, "hash_ids": [0, n + 1]} for n in range(3)]
    return write_trace(tmp_path / "requests.jsonl.gz", lines)


async def replay(*args):
    return await asyncio.to_thread(CliRunner().invoke, main, list(map(str, args)))


async def test_a_trace_arrives_with_its_lengths_and_its_shared_prefixes(trace):
    async with sim_engine("--api-key", "key") as engine:
        result = await replay(trace, "--url", f"{engine.url}/v1", "--api-key", "key", "--json")

    assert result.exit_code == 0, result.output
    summary = json.loads(result.stdout)
    assert (summary["requests"], summary["failed"]) == (3, 0)
    assert summary["hit_rate"] == pytest.approx(2 * 512 / (3 * (1024 + TEMPLATE_TOKENS)))
    assert [request.json["max_tokens"] for request in engine.requests] == [5, 5, 5]


async def test_agents_reuse_their_own_session_and_no_other(tmp_path):
    turns = [
        {"in": 128, "out": 2, "hash_ids": [1, 2], "type": "s"},
        {"in": 256, "out": 2, "hash_ids": [1, 2, 3, 4], "type": "n", "think_time": 0.01},
    ]
    sessions = read_trace(write_trace(tmp_path / "agents.gz", [{"requests": turns}]))
    async with sim_engine() as engine, replaying(ReplayTarget(engine.url), sessions, 1) as replayer:
        await replayer.stage(load=3, seconds=0.01)
        await until(lambda: len(replayer.samples) >= 30)
        await replayer.finish(within_s=60)

    seen = set()
    for sample in replayer.samples:
        assert sample.served
        assert sample.reply.cached_tokens == (128 if sample.salt in seen else 0)
        assert sample.reply.streamed == (sample.call.prompt_tokens == 128)
        seen.add(sample.salt)
    assert len({salt.split()[0] for salt in seen}) == 3


async def test_each_stage_of_a_built_in_workload_has_its_row():
    async with sim_engine() as engine:
        stages = ("--load", 1, "--load", 4, "--seconds", 0.3)
        result = await replay("hot", "--url", engine.url, "--shrink", 64, "--seed", 1, *stages)

    assert result.exit_code == 0, result.output
    slow, fast = (int(row.split("|")[2]) for row in result.stdout.splitlines()[2:])
    assert slow + fast == len(engine.requests)
    assert 0 < 2 * slow < fast


@pytest.mark.parametrize(
    ("fault", "drain_s", "complaint"),
    [
        ({"status": 429}, 60, "3 x HTTP 429"),
        ({"cut": "error", "after_chunks": 2}, 60, "3 x error inside the reply"),
        ({"cut": "stall"}, 0.1, "3 x unfinished"),
    ],
)
async def test_failures_are_counted_and_explained(trace, fault, drain_s, complaint):
    async with sim_engine() as engine:
        engine.fault(count=None, **fault)
        result = await replay(trace, "--url", engine.url, "--drain-s", drain_s, "--json")

    assert (result.exit_code, json.loads(result.stdout)["goodput"]) == (1, 0)
    assert complaint in result.stderr


@pytest.mark.parametrize(
    ("args", "code", "complaint"),
    [
        (["rga"], 2, "neither a file nor one of chat, rag"),
        ([__file__], 2, "line 1"),
        (["hot", "--load", "nan"], 2, "above 0"),
        (["unique", "--shrink", 4096], 1, "Check --url"),
    ],
)
async def test_bad_input_gets_a_clear_error(args, code, complaint):
    result = await replay(*args, "--url", f"http://127.0.0.1:{free_port()}")
    assert result.exit_code == code
    assert complaint in result.stderr


@given(st.integers(1, 40), st.integers(0, 60), st.integers(1, 3000))
def test_shrinking_keeps_what_prompts_share(factor, shared, extra):
    tokens = 64 * shared + extra
    ids = [[0] * shared + [own] * (extra // 64) for own in (1, 2)]
    small = shrunk(Timeline("two", 64, [TraceCall(0, chained(i), tokens, 9) for i in ids]), factor)

    texts = [prompt_text(call, small.block, "", n).split() for n, call in enumerate(small.calls)]

    assert len(texts[0]) == max(1, tokens // factor)
    common = sum(takewhile(bool, map(eq, *texts)))
    assert abs(common - 64 * shared / factor) <= small.block
