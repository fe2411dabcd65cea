"""Fallbacks and canaries, on all three APIs and with two relays."""

import asyncio
import json
import os
import signal
from contextlib import ExitStack, asynccontextmanager
from itertools import cycle
from time import monotonic

import pytest
import yaml
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from prefixgate.config.errors import SettingsError
from prefixgate.config.loader import build_settings
from prefixgate.config.models import CanarySettings
from prefixgate.gateway.cli.main import main
from prefixgate.gateway.doctor.examination import examine
from prefixgate.gateway.relay.models.stand_ins import in_canary
from prefixgate.gateway.relay.request import Request
from prefixgate.gateway.routes import ROUTES
from tests.support.agent import APIS, MESSAGES, RESPONSES
from tests.support.gateway import CHAT, COMPLETIONS, events_of, gateway_with, served, user
from tests.support.gateways import connections_to, has_relays, pids, successor
from tests.support.openai_server import KEY, strict_server
from tests.support.sim import sim_engine
from tests.support.texts import prose
from tests.support.waiting import until

ONE_SLOT = ["--max-num-seqs", "1"]
ENDLESS = {"messages": [user("Go on.")], "max_tokens": 30_000, "ignore_eos": True}


@asynccontextmanager
async def two_models(folder, start=gateway_with, own=None, flags=(), **sections):
    async with (
        sim_engine(*flags, model="main") as first,
        sim_engine(*flags[2:], model="other") as second,
    ):
        models = [
            {"name": "main", "urls": [first.url], "args": list(flags[:2]), **(own or {})},
            {"name": "other", "urls": [second.url]},
        ]
        async with start(folder, models, **sections) as gateway:
            gateway.main, gateway.other, gateway.models = first, second, models
            yield gateway


def busy_main(folder, start=gateway_with, after_s=0.2, **sections):
    own = {"fallback": {"model": "other", "after_s": after_s}}
    return two_models(folder, start, own, (*ONE_SLOT, "--sim-speed", "1"), **sections)


async def ask(client, path, messages, session=None, key=None, **fields):
    """Returns the model that served, on which the header, the body and the record must agree."""
    messages = [user(messages)] if isinstance(messages, str) else messages
    body = {"messages": messages, "max_tokens": 2}
    if path == RESPONSES:
        body = {"input": messages, "max_output_tokens": 2}
    headers = {"x-session-id": session, "x-api-key": key}
    reply = await client.post(path, body | fields, headers={k: v for k, v in headers.items() if v})
    assert reply.status_code == 200, reply.text
    first = events_of(reply.text)[0] if fields.get("stream") else reply.json()
    model = (first.get("message") or first.get("response") or first)["model"]
    record = await client.record_of(reply)
    assert model == reply.headers["x-prefixgate-model"] == record["model"]
    assert record["asked_model"] == (None if model == "main" else "main")
    client.last_record = record
    return model


def conversation(topic, turns):
    said = [user(prose(topic, 150))]
    for turn in range(1, turns):
        said += [{"role": "assistant", "content": "Yes."}, user(prose(f"{topic} {turn}", 150))]
    return said


async def replace_core(gateway):
    (old,) = await pids(gateway, "core")
    os.kill(old, signal.SIGKILL)

    async def replaced():
        return await pids(gateway, "core") not in ([], [old])

    await until(replaced)
    await has_relays(gateway, 2)


@pytest.mark.slow
async def test_a_fallback_serves_while_the_model_is_full_or_gone_and_sessions_stay(tmp_path):
    async with busy_main(tmp_path, served, server={"workers": 2}) as gateway:
        await has_relays(gateway, 2)
        async with connections_to(gateway, 2) as clients:
            turn, cases = cycle(clients), [(it, s) for it in APIS for s in (False, True)]
            async with gateway.stream(CHAT, **ENDLESS):
                for path, stream in cases:
                    topic, client = f"{path} {stream}", next(turn)
                    session = topic if stream else None
                    said = conversation(topic, 1)
                    assert await ask(client, path, said, session, stream=stream) == "other"
                    assert "waited" in client.last_record["details"]["fell_back"]["reason"]
            await until(lambda: gateway.main.in_flight == 0)
            next(turn)  # Each session's next turn goes through the other relay.
            for path, stream in cases:
                topic, client = f"{path} {stream}", next(turn)
                session = topic if stream else None
                assert await ask(client, path, conversation(topic, 2), session) == "other"
                assert await ask(client, path, conversation(f"new {topic}", 1)) == "main"
            gateway.main.stop()
            for path, stream in cases:
                assert await ask(next(turn), path, "Hello", stream=stream) == "other"
            await replace_core(gateway)
            assert await ask(next(turn), CHAT, "Hello") == "other"
        usage = (await gateway.admin("GET", "/admin/usage?by=model")).json()
        assert {row["model"]: row["requests"] for row in usage} == {"main": 7, "other": 19}


@pytest.mark.slow
async def test_a_session_stays_on_its_fallback_through_a_take_over(tmp_path):
    async with busy_main(tmp_path, served) as gateway:
        async with gateway.stream(CHAT, **ENDLESS):
            assert await ask(gateway, CHAT, conversation("moved", 1)) == "other"
        with ExitStack() as stack:
            new = successor(tmp_path, gateway.config, "--take-over")
            await asyncio.to_thread(stack.enter_context, new)
            await until(lambda: gateway.running.process.poll() == 0)
            assert await ask(gateway, CHAT, conversation("moved", 2)) == "other"
            assert await ask(gateway, CHAT, conversation("new", 1)) == "main"


async def test_a_short_chat_with_no_name_stays_with_one_model(tmp_path):
    async with two_models(tmp_path, own={"canary": {"model": "other", "share": 0.5}}) as gateway:
        for n in range(12):
            said = [user(f"Hi {n}"), {"role": "assistant", "content": "Yes?"}, user(prose(n, 99))]
            assert await ask(gateway, CHAT, said[:1]) == await ask(gateway, CHAT, said)


async def test_new_sessions_go_first(tmp_path):
    async with busy_main(tmp_path, after_s=2) as gateway:
        pool = gateway.gateway.core.models["main"]
        assert await ask(gateway, CHAT, "Hello", "running") == "main"
        async with gateway.stream(CHAT, **ENDLESS):
            running = asyncio.create_task(ask(gateway, CHAT, "Hello again", "running"))
            await until(lambda: pool.scheduler.longest_wait_s(monotonic()) > 1.05)
            assert await ask(gateway, CHAT, "Hello", "new") == "other"
            assert "new session" in gateway.last_record["details"]["fell_back"]["reason"]
        assert await running == "main"


@asynccontextmanager
async def with_hosted(folder, own, *flags):
    async with sim_engine(*flags, model="main") as engine, strict_server("other") as server:
        models = [
            {"name": "main", "urls": [engine.url], "args": list(flags[:2]), **own},
            {"name": "other", "engine": "openai", "urls": [server.url], "api_key": KEY},
        ]
        async with gateway_with(folder, models) as gateway:
            yield gateway, server


@pytest.mark.parametrize(("path", "status"), [(CHAT, 400), (CHAT, 429), (MESSAGES, 404)])
async def test_a_request_that_its_fallback_refuses_waits_for_its_own_model(tmp_path, path, status):
    own = {"fallback": {"model": "other", "after_s": 0.05}}
    async with with_hosted(tmp_path, own, *ONE_SLOT, "--sim-speed", "1") as (gateway, server):
        server.refusal, pool = status, gateway.gateway.core.models["main"]
        async with gateway.stream(CHAT, **ENDLESS):
            asking = asyncio.create_task(ask(gateway, path, "Hello"))
            await until(lambda: path in server.paths and (pool.waiting or asking.done()))
        assert await asking == "main"
        assert gateway.last_record["warnings"] == ["retried"]
        assert f"answered {status}" in str(gateway.last_record["details"]["retried"])
        assert server.paths.count(path) == 1


async def test_a_canary_keeps_its_refusals_but_not_a_route_that_it_lacks(tmp_path):
    own = {"canary": {"model": "other", "share": 1}, "fallback": {"model": "other", "after_s": 9}}
    async with with_hosted(tmp_path, own) as (gateway, _):
        for path, stream in ((it, s) for it in (MESSAGES, RESPONSES) for s in (False, True)):
            assert await ask(gateway, path, "Hello", stream=stream) == "main"
            assert gateway.last_record["canary"] is None
        assert await ask(gateway, CHAT, "Hello") == "other"
        refused = await gateway.chat("Hello", top_k=3)
        assert (refused.status_code, refused.headers["x-prefixgate-model"]) == (400, "other")


async def test_the_doctor_examines_a_model_that_has_stand_ins():
    async with strict_server("main", "other") as server:
        hosted = {"engine": "openai", "urls": [server.url], "api_key": KEY}
        own = {"canary": {"model": "other", "share": 0.5}, "fallback": {"model": "other"}}
        models = [{"name": "main", **hosted, **own}, {"name": "other", **hosted}]
        reports = await examine(build_settings({"models": models}, "the test"))
    chats = [it.level for report in reports for it in report.findings if it.check == "chat"]
    assert chats == ["ok", "ok"]


async def test_what_belongs_to_one_model_or_is_not_the_keys_never_crosses(tmp_path):
    keys = [{"key": "all"}, {"key": "narrow", "models": ["main"]}]
    own = {"canary": {"model": "other", "share": 1}, "fallback": {"model": "other", "after_s": 0}}
    sections = {"server": {"api_keys": keys}, "routing": {"queue_timeout_s": 0.2}}
    chat = {"messages": [user("Hello")], "max_tokens": 2}
    requests = [
        ("narrow", CHAT, chat),
        ("all", CHAT, chat | {"return_token_ids": True}),
        ("all", CHAT, chat | {"logit_bias": {"5": 1}}),
        ("all", CHAT, chat | {"service_tier": "flex"}),
        ("all", CHAT, chat | {"model": "poet"}),
        ("all", COMPLETIONS, {"prompt": [5, 6]}),
        ("all", COMPLETIONS, {"prompt": [[5], [6]]}),
        ("all", "/generate", {"text": "Hello"}),
        ("all", "/v1/embeddings", {"input": "Hello"}),
        ("all", f"{MESSAGES}/count_tokens", chat),
        ("all", RESPONSES, {"input": "Hello", "previous_response_id": "resp_1"}),
    ]
    own["adapters"] = {"poet": str(tmp_path)}
    async with two_models(tmp_path, own=own, **sections) as gateway:
        for _ in ("with a replica", "with none"):
            await asyncio.gather(
                *(gateway.post(path, it, headers={"x-api-key": key}) for key, path, it in requests)
            )
            gateway.main.stop()
        sent = [it for it in gateway.other.received if b"Hello" in it.body or b"[5" in it.body]
        assert sent == []
        assert await ask(gateway, CHAT, "Hello", key="all") == "other"


async def test_a_stored_response_goes_on_where_it_was_made(tmp_path):
    async with busy_main(tmp_path) as gateway:
        async with gateway.stream(CHAT, **ENDLESS):
            first = (await gateway.post(RESPONSES, {"input": "a", "max_output_tokens": 2})).json()
        assert first["model"] == "other"
        reply = await gateway.post(RESPONSES, {"input": "b", "previous_response_id": first["id"]})
        assert gateway.other.requests[-1].json["previous_response_id"] == first["id"]
        assert reply.headers["x-prefixgate-model"] == "other"
        assert [it.path for it in gateway.main.requests] == [CHAT]


@pytest.mark.slow
async def test_a_canary_gets_whole_sessions_and_a_reload_moves_the_fewest(tmp_path):
    own = {"canary": {"model": "other", "share": 0.3}}
    async with two_models(tmp_path, served, own, server={"workers": 2}) as gateway:
        await has_relays(gateway, 2)
        async with connections_to(gateway, 2) as clients:

            async def on_canary(turns):
                async def one(n):
                    client, session = clients[(n + turns) % 2], f"s{n}" if n % 2 else None
                    said, path = conversation(n, turns), APIS[n % 3]
                    return await ask(client, path, said, session, stream=n % 4 < 2)

                models = await asyncio.gather(*map(one, range(72)))
                return {n for n, model in enumerate(models) if model == "other"}

            first = await on_canary(1)
            assert 8 <= len(first) <= 38
            assert await on_canary(2) == first
            data = yaml.safe_load(gateway.config.read_text())
            data["models"][0]["canary"]["share"] = 0.7
            gateway.config.write_text(yaml.safe_dump(data))
            assert (await gateway.admin("POST", "/admin/reload")).is_success
            more = await on_canary(3)
            assert more > first
            assert {n % 3 for n in more} == {0, 1, 2}
            report = CliRunner().invoke(main, ["report", "--log", str(gateway.log), "--json"])
            (compared,) = json.loads(report.stdout)["canaries"]
            drawn = 2 * len(first) + len(more)
            assert (compared["canary"]["model"], compared["canary"]["requests"]) == ("other", drawn)
            assert compared["canary"]["sessions"] == len(more)
            assert compared["baseline"]["requests"] == 3 * 72 - drawn
            assert (
                "Baseline" in CliRunner().invoke(main, ["report", "--log", str(gateway.log)]).stdout
            )
            gateway.other.stop()
            assert await on_canary(4) == set()


@given(st.floats(0, 1), st.floats(0, 1), st.text())
def test_a_larger_share_keeps_every_session_of_a_smaller_one(first, second, session):
    request = Request(route=ROUTES[CHAT], path=CHAT, request_id="1")
    shares = 0, *sorted((first, second)), 1
    drawn = [in_canary(CanarySettings(model="m", share=it), request, session) for it in shares]
    assert drawn == sorted(drawn)
    assert (drawn[0], drawn[-1]) == (False, True)


@pytest.mark.parametrize("own", [{"fallback": {"model": "a"}}, {"canary": {"model": "nope"}}])
def test_a_stand_in_must_be_another_model(own):
    with pytest.raises(SettingsError, match="another model: b"):
        build_settings({"models": [{"name": "a", **own}, {"name": "b"}]}, "the test")
