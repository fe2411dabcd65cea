"""Streams on a replica that is drained, and replicas that must be kept from requests."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from aiohttp import web

from tests.support.agent import APIS, MESSAGES, Agent, body_of
from tests.support.gateway import (
    CHAT,
    events_of,
    gateway_before,
    gateway_on_sims,
    text_of,
    user,
)
from tests.support.scripted import open_stream, scripted
from tests.support.sim import MODEL, TOOLS, sim_engine
from tests.support.waiting import until

SLOW = ("--sim-speed", 0.5)
LONG = "river " * 150 + "end"


def busy(gateway):
    return max(gateway.engines, key=lambda sim: sim.in_flight)


async def drain(gateway, sim):
    [name] = [each["id"] for each in await gateway.replicas() if each["url"] == sim.url]
    reply = await gateway.admin("POST", f"/admin/replicas/{name}/drain?wait=true")
    assert reply.status_code == 200


@pytest.mark.parametrize("path", APIS)
async def test_a_drain_moves_a_stream_and_does_not_wait_for_it(tmp_path, path):
    async with (
        sim_engine("--sim-speed", 0.1, *TOOLS) as slow,
        sim_engine(*TOOLS) as quick,
        gateway_before(
            tmp_path, slow, quick, retry={"move_after_s": 0, "max_attempts": 1}
        ) as gateway,
        Agent(gateway.url, gateway.model) as agent,
    ):
        begun = asyncio.Event()
        asking = asyncio.create_task(agent.ask(path, body_of(path, LONG), on_begin=begun.set))
        await begun.wait()
        assert slow.in_flight
        await drain(gateway, slow)
        assert (await asking)[0] == [("text", LONG)]
        (record,) = await gateway.records(1)
    assert (record["attempts"], record["details"]["resumed"][0][-12:]) == (2, "was drained.")


@pytest.mark.parametrize(
    ("path", "script", "fields", "flags"),
    [
        (CHAT, "", {"seed": 1}, ()),
        (CHAT, "", {}, ("--no-enable-scale-out",)),
        (MESSAGES, "<think>", {}, ("--reasoning-parser", "olmo3")),
    ],
)
async def test_a_stream_that_might_not_resume_is_waited_for(tmp_path, path, script, fields, flags):
    options = {"flags": (*SLOW, *flags), "retry": {"move_after_s": 0}}
    async with gateway_on_sims(tmp_path, 2, **options) as gateway:
        async with gateway.stream(path, **body_of(path, script + LONG[:120], **fields)) as reply:
            await drain(gateway, busy(gateway))
            await reply.aread()
        assert (await gateway.record_of(reply))["attempts"] == 1


async def test_drains_that_run_out_of_time_blame_no_request(tmp_path):
    options = {"flags": SLOW, "health": {"drain_timeout_s": 0}, "retry": {"max_attempts": 2}}
    body = {"messages": [user("Hi")], "max_tokens": 60, "ignore_eos": True}
    async with gateway_on_sims(tmp_path, 4, **options) as gateway:
        async with gateway.stream(CHAT, **body) as reply:
            for _ in range(3):
                sim = await until(lambda: busy(gateway).in_flight and busy(gateway))
                sim.fault(hang=True)
                await drain(gateway, sim)
                sim.stop()
            await reply.aread()
        assert events_of(reply.text)[-1]["choices"][0]["finish_reason"] == "length"
        assert text_of(reply) == text_of(await gateway.post(CHAT, body))


async def test_replicas_that_all_hang_blame_no_request(tmp_path):
    async with gateway_on_sims(tmp_path, 3, health={"stall_s": 0.4}) as gateway:
        for sim in gateway.engines:
            sim.fault(hang=True)
        asking = asyncio.create_task(gateway.chat("Hi"))
        await until(lambda: sum(len(sim.requests) for sim in gateway.engines) == 3 or asking.done())
        for sim in gateway.engines:
            sim.fault()
        assert (await asking).status_code == 200


async def test_a_replica_that_fails_what_others_serve_is_passed_over_until_it_heals(tmp_path):
    async with gateway_on_sims(tmp_path, 3) as gateway:
        bad = gateway.engines[0]
        bad.fault(status=500, count=None)

        async def shown():
            return (await gateway.replicas())[0]

        replies = [await gateway.chat(f"Hi {n}") for n in range(30)]
        assert {reply.status_code for reply in replies} == {200}
        assert 3 <= len(bad.requests) <= 7
        assert ((await shown())["state"], (await shown())["problem"][:8]) == ("failing", "It fails")

        bad.fault()
        for sim in gateway.engines[1:]:  # It is still used when nothing else is left.
            sim.stop()
        assert gateway.engine_of(await gateway.chat("Hello")) is bad
        assert (await shown())["state"] == "ready"


@pytest.mark.parametrize(
    ("names", "used"), [(["other", MODEL], [1]), (["a", "b", "b"], [1, 2]), (["a", "a"], [0, 1])]
)
async def test_a_replica_that_serves_another_model_is_kept_out(tmp_path, names, used):
    async with AsyncExitStack() as stack:
        sims = [await stack.enter_async_context(sim_engine(model=name)) for name in names]
        gateway = await stack.enter_async_context(gateway_before(tmp_path, *sims, wait=False))
        wanted = ["ready" if index in used else "failed" for index in range(len(names))]

        async def settled():
            return [each["state"] for each in await gateway.replicas()] == wanted

        await until(settled)
        await asyncio.gather(*(gateway.chat(f"Hi {n}") for n in range(8)))
        assert {index for index, sim in enumerate(sims) if sim.requests} <= set(used)
        assert await settled()
        for each in await gateway.replicas():
            assert each["state"] == "ready" or f"serves {names[0]!r}" in each["problem"]


@pytest.mark.parametrize("path", ["/detokenize", "/v1/responses/resp_1", MESSAGES])
async def test_every_wait_on_a_silent_replica_has_an_end(tmp_path, path):
    async def answer(request):
        if request.path == MESSAGES:
            response = await open_stream(request)
            await response.write(b'event: message_start\ndata: {"type":"message_start"}\n\n')
        if request.path == path:
            await asyncio.Event().wait()
        return web.Response(status=200 if request.path in ("/health", "/health_generate") else 404)

    options = {"health": {"stall_s": 0.2}, "retry": {"max_attempts": 1}}
    async with (
        scripted(handler=answer) as replica,
        gateway_before(tmp_path, replica, **options) as gateway,
    ):
        stored = "resp_" in path
        reply = await (gateway.http.get(path) if stored else gateway.post(path, {"stream": True}))
    assert "sent nothing" in reply.text
