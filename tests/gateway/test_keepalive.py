"""Comments on a silent stream, and what can still happen to the request after them."""

import asyncio

import anthropic
import openai
import pytest

from tests.support.agent import APIS, WORDS, Agent, body_of
from tests.support.gateway import CHAT, gateway_before, gateway_on_sims, user
from tests.support.scripted import scripted
from tests.support.sim import TOOLS

COMMENT = b": keep-alive\n\n"
QUICK = {"server": {"keepalive_s": 0.05}}


@pytest.mark.parametrize("path", APIS)
async def test_a_stream_in_its_prefill_gets_comments_and_can_still_be_retried(tmp_path, path):
    async with (
        gateway_on_sims(tmp_path, 2, TOOLS, **QUICK) as gateway,
        Agent(gateway.url, gateway.model) as agent,
    ):
        for sim in gateway.engines:
            sim.fault(hang=True)

        def kill():
            waiting, other = sorted(gateway.engines, key=lambda sim: -sim.in_flight)
            waiting.stop()
            other.fault()

        said, *_ = await agent.ask(path, body_of(path, WORDS), on_begin=kill)
        (record,) = await gateway.records(1)
    assert said == [("text", WORDS)]
    assert (record["status"], record["warnings"]) == (200, ["retried"])


@pytest.mark.parametrize("path", APIS)
async def test_a_late_failure_is_an_error_that_the_official_client_raises(tmp_path, path):
    async with (
        gateway_on_sims(tmp_path, 1, TOOLS, **QUICK, retry={"max_attempts": 1}) as gateway,
        Agent(gateway.url, gateway.model) as agent,
    ):
        [sim] = gateway.engines
        sim.fault(hang=True)
        with pytest.raises((openai.APIError, anthropic.APIError), match="Try again"):
            await agent.ask(path, body_of(path), on_begin=sim.stop)
        assert (await gateway.records(1))[0]["status"] == 502


async def test_comments_repeat_and_bring_the_headers_but_a_whole_reply_gets_none(tmp_path):
    async with gateway_on_sims(tmp_path, **QUICK) as gateway:
        [sim] = gateway.engines
        sim.fault(hang=True)
        whole = asyncio.create_task(gateway.chat("Hi"))
        async with gateway.stream(CHAT, messages=[user("Hi")], max_tokens=2) as reply:
            seen = b""
            async for data in reply.aiter_bytes():
                if (seen := seen + data).startswith(COMMENT * 3):
                    sim.fault()
        assert seen.endswith(b"data: [DONE]\n\n")
        assert reply.headers["x-accel-buffering"] == "no"
        assert gateway.engine_of(reply) is sim
        assert (await whole).json()["choices"]


@pytest.mark.parametrize("in_queue", [False, True])
async def test_in_the_queue_comments_come_only_if_asked_for(tmp_path, in_queue):
    async with scripted() as replica:
        await replica.stop()
        server = {"keepalive_s": 0.05, "keepalive_in_queue": in_queue}
        options = {"server": server, "routing": {"queue_timeout_s": 0.5}, "wait": False}
        async with gateway_before(tmp_path, replica, **options) as gateway:
            reply = await gateway.chat("Hi", stream=True)
    assert reply.status_code == (200 if in_queue else 503)
    assert reply.content.startswith(COMMENT) == in_queue
    assert '"code":503' in reply.text
