"""Streams with reasoning and two tool calls on real vLLM, broken in each phase.

With EVERY_BREAK=1 they are broken after each of their events in turn, which takes minutes longer.
"""

import asyncio
import os
import signal

import pytest

from tests.support.agent import (
    APIS,
    CALLING,
    CALLS,
    RESPONSES,
    THINKING,
    THOUGHT,
    WORDS,
    Agent,
    at_every_break,
    body_of,
)
from tests.support.breaker import breaker_before
from tests.support.gateway import CHAT, events_of, gateway_before
from tests.support.vllm import scripted_vllm
from tests.support.waiting import until

pytestmark = pytest.mark.real

THOROUGH = bool(os.environ.get("EVERY_BREAK"))
PLACES = slice(None) if THOROUGH else slice(3, None, 6)
MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
XML_CALLS = "".join(
    f"<tool_call>\n<function={name}>\n<parameter=city>\n{arguments['city']}\n</parameter>\n"
    "</function>\n</tool_call>"
    for name, arguments in CALLS
)
TEXT = WORDS + " "  # To this tokenizer, the space and the `<` that follows are one token.
SAID = [("reasoning", THOUGHT), ("text", TEXT), *CALLS]


@pytest.fixture(scope="module")
def xml_agent(tmp_path_factory):
    """Its parsers know their markers as single tokens, and turn XML into JSON."""
    with scripted_vllm(tmp_path_factory.mktemp("xml"), "qwen3_coder", "qwen3", MARKERS) as engine:
        yield engine


@pytest.fixture(params=[("real_agent", CALLING), ("xml_agent", XML_CALLS)], ids=["hermes", "qwen3"])
def parsing(request):
    """An engine, and the form in which its model calls tools."""
    name, calling = request.param
    return request.getfixturevalue(name), calling


def before(folder, engine, *replicas):
    model = {"name": engine.model, "tokenizer": str(engine.tokenizer)}
    return gateway_before(folder, *replicas, model=model)


@pytest.mark.parametrize("path", APIS)
async def test_the_official_client_gets_the_same_message_after_any_break(parsing, tmp_path, path):
    engine, calling = parsing
    async with (
        breaker_before(engine.url) as breaker,
        before(tmp_path, engine, *breaker.replicas) as gateway,
    ):
        body = body_of(path, THINKING + TEXT + calling)
        unbroken, broken = await at_every_break(gateway, breaker, path, body, PLACES)
        failovers = await gateway.metric("prefixgate_failovers_total")
    print(f"{len(broken)} breaks and {failovers:g} failovers")
    assert unbroken[0] == SAID
    assert broken == [unbroken] * len(broken)
    assert failovers > len(broken) / 2


@pytest.mark.parametrize("path", APIS)
async def test_a_sampled_text_goes_on_into_its_calls(xml_agent, tmp_path, path):
    engine, calling = xml_agent, XML_CALLS
    thoughtless = {"temperature": 1, "chat_template_kwargs": {"enable_thinking": False}}
    async with (
        breaker_before(engine.url) as breaker,
        before(tmp_path, engine, *breaker.replicas) as gateway,
    ):
        body = body_of(path, WORDS + calling, **thoughtless)
        unbroken, broken = await at_every_break(gateway, breaker, path, body, slice(12))
    assert unbroken[0] == [("text", WORDS), *CALLS]
    exact = 4 if path == CHAT else 3  # A text that is tokenised again may have another length.
    assert [answer[:exact] for answer in broken] == [unbroken[:exact]] * len(broken)
    assert sum("kv_transfer_params" in request for request in breaker.sent) > 3


@pytest.mark.parametrize(
    ("fields", "text"), [({"stop": ["I lo"]}, "If 1 < 2, "), ({"n": 2}, WORDS)], ids=["stop", "n"]
)
async def test_stop_strings_and_several_choices_go_on_from_ids(xml_agent, tmp_path, fields, text):
    body = body_of(CHAT, WORDS, temperature=1, stream=True, tools=None, **fields)
    body["chat_template_kwargs"] = {"enable_thinking": False}
    async with (
        breaker_before(xml_agent.url) as breaker,
        before(tmp_path, xml_agent, *breaker.replicas) as gateway,
    ):
        continued = 0
        for after in range(1, 8):
            chunks = events_of((await breaker.broken(gateway, CHAT, body, after)).text)
            for index in range(fields.get("n", 1)):
                own = [c for chunk in chunks for c in chunk["choices"] if c["index"] == index]
                assert "".join(c["delta"].get("content") or "" for c in own) == text, after
                assert [c["finish_reason"] for c in own if c["finish_reason"]] == ["stop"]
            continued += "kv_transfer_params" in breaker.sent[-1]
    assert continued > 3


@pytest.mark.skipif(not THOROUGH, reason="it starts a third engine: set EVERY_BREAK=1")
async def test_streams_of_all_three_apis_outlive_a_replica_that_is_killed(real_agent, tmp_path):
    thought = "Hm, well. " * 60 + "So"
    script = f"<think>{thought}</think>{TEXT}{CALLING}"
    with scripted_vllm(tmp_path, "hermes", "olmo3") as victim:
        async with (
            breaker_before(real_agent.url) as survivor,
            before(tmp_path, victim, victim) as gateway,
            Agent(gateway.url, gateway.model) as agent,
        ):
            begun = []
            bodies = {path: body_of(path, script) for path in APIS}
            bodies["/v1/messages"]["max_tokens"] = 1000
            asking = [agent.ask(*each, each[0], lambda: begun.append(1)) for each in bodies.items()]
            answers = asyncio.gather(*asking)
            await until(lambda: len(begun) == len(APIS), 300)
            await gateway.use(victim, survivor.replicas[0])
            os.killpg(victim.pid, signal.SIGKILL)
            said = [answer[0] for answer in await answers]
            records = await gateway.records(len(APIS))
    assert said == [[("reasoning", thought), *SAID[1:]]] * len(APIS)
    assert all("resumed" in record["warnings"] for record in records)


async def test_a_response_that_the_engine_aborts_is_finished_elsewhere(real_agent, tmp_path):
    """vLLM calls it complete."""
    thought = "Hm, well. " * 60 + "So"
    async with (
        breaker_before(real_agent.url) as breaker,
        before(tmp_path, real_agent, *breaker.replicas) as gateway,
        Agent(gateway.url, gateway.model) as agent,
    ):
        begun = asyncio.Event()
        body = body_of(RESPONSES, f"<think>{thought}</think>{WORDS}")
        asking = asyncio.create_task(agent.ask(RESPONSES, body, on_begin=begun.set))
        await begun.wait()
        for step in ("pause?mode=abort", "resume"):
            assert (await gateway.http.post(f"{real_agent.url}/{step}")).is_success
        assert (await asking)[0] == [("reasoning", thought), ("text", WORDS)]
        (record,) = await gateway.records(1)
    assert "resumed" in record["warnings"]
