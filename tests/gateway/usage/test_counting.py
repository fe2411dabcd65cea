"""What is counted for each key, and that nothing stands in a request's way."""

import asyncio
from contextlib import aclosing

import pytest
from msgspec.structs import replace

from prefixgate.config.errors import SettingsError
from prefixgate.config.settings import DEFAULT_PATH, UsageSettings
from prefixgate.gateway.records import usage
from prefixgate.gateway.records.usage import hours_of
from tests.support.gateway import CHAT, events_of, gateway_on_sims, user
from tests.support.gateways import cluster_sections, engines_with_events, has_relays, member_before
from tests.support.sim import MODEL
from tests.support.texts import prose
from tests.support.waiting import until

KEYS = {"api_keys": [{"key": "s", "name": "shop", "tenant": "red"}, "unnamed-secret"]}
SHOP = {"x-api-key": "s"}


async def usage_of(gateway, query=""):
    return (await gateway.admin("GET", f"/admin/usage{query}")).json()


def stored(path):
    return [counts for _, counts in usage.read_usage(path, *hours_of(None, None))]


async def test_usage_is_what_the_clients_were_told_through_a_retry_and_a_failover(tmp_path):
    async with gateway_on_sims(tmp_path, 2, server=KEYS) as gateway:
        text, usages = prose(1, 300), []
        streamed = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 12}
        for fault, fields in [({}, {}), ({"status": 500}, {}), ({"cut": "reset"}, streamed)]:
            home = gateway.engine_of(await gateway.chat(text, {"x-api-key": "unnamed-secret"}))
            home.fault(**fault, after_chunks=4)
            reply = await gateway.chat(text, SHOP, **fields)
            usages.append((events_of(reply.text)[-1] if fields else reply.json())["usage"])
        assert (await gateway.chat("hi", SHOP, max_tokens=-1)).status_code == 400
        await gateway.post("/tokenize", {"prompt": text}, headers=SHOP)
        record = await gateway.record_of(reply)
        unnamed, shop = await usage_of(gateway)
        assert shop == {
            "key": "shop",
            "model": MODEL,
            "requests": 3,
            "prompt_tokens": sum(u["prompt_tokens"] for u in usages),
            "cached_tokens": sum(u["prompt_tokens_details"]["cached_tokens"] for u in usages),
            "output_tokens": sum(u["completion_tokens"] for u in usages),
        }
        counted = await gateway.metric("prefixgate_key_output_tokens_total", key="shop")
        assert counted == shop["output_tokens"]
        assert await usage_of(gateway, "?until=2020-01-01") == []
        assert (await gateway.admin("GET", "/admin/usage?since=soon")).status_code == 400
    assert (record["key"], record["tenant"], record["warnings"]) == ("shop", "red", ["resumed"])
    assert (unnamed["key"], unnamed["requests"]) == ("key-f58f3c1066", 3)
    assert (tmp_path / "usage.db").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": [user("Go on.")], "max_tokens": 10_000, "ignore_eos": True}),
        (CHAT, {"messages": [user("Go on.")], "max_tokens": 10_000, "ignore_eos": True, "n": 2}),
        ("/v1/messages", {"messages": [user("Go on.")], "max_tokens": 10_000}),
        ("/v1/responses", {"input": "Go on."}),
    ],
)
async def test_a_cancelled_stream_is_counted(tmp_path, path, body):
    async with gateway_on_sims(tmp_path) as gateway:
        gateway.engines[0].fault(cut="stall", after_chunks=8)
        async with gateway.stream(path, **body) as reply, aclosing(reply.aiter_lines()) as lines:
            for _ in range(10):
                await anext(lines)
        (record,) = await gateway.records(1)
        (row,) = await usage_of(gateway)
        assert (record["status"], row["key"], row["requests"]) == (499, None, 1)
        assert row["prompt_tokens"] == record["prompt_tokens"] > 0
        assert row["output_tokens"] == await gateway.metric("prefixgate_output_tokens_total") > 0
        assert row["output_tokens"] == (record["output_tokens"] or row["output_tokens"])


async def test_several_choices_and_prompts_are_one_request_with_all_their_tokens(tmp_path):
    async with gateway_on_sims(tmp_path) as gateway:
        await gateway.chat("hi", stream=True, n=2, ignore_eos=True)
        sampling = {"max_new_tokens": 3, "ignore_eos": True}
        await gateway.post("/generate", {"text": ["a", "b", "c"], "sampling_params": sampling})
        prompts = sum(record["prompt_tokens"] for record in await gateway.records(4))
        (row,) = await usage_of(gateway)
        assert (row["requests"], row["prompt_tokens"], row["output_tokens"]) == (2, prompts, 17)
        assert await gateway.metric("prefixgate_output_tokens_total") == 17


async def test_a_default_path_that_cannot_be_written_loses_no_request_or_count(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "logs").write_text("A file is in the way.")
    async with gateway_on_sims(tmp_path, usage={"path": DEFAULT_PATH}) as gateway:
        for count in (1, 2):
            assert (await gateway.chat("hi")).status_code == 200
            assert (await usage_of(gateway))[0]["requests"] == count
        assert caplog.text.count("Usage is kept in memory") == 1
        chosen = replace(gateway.gateway.settings, usage=UsageSettings(path="logs/mine.db"))
        with pytest.raises(SettingsError, match=r"usage\.path"):
            await gateway.gateway.apply(chosen)
        (tmp_path / "logs").unlink()
        await until((tmp_path / DEFAULT_PATH).exists)
    assert sum(counts.requests for counts in stored(tmp_path / DEFAULT_PATH)) == 2


async def test_any_gateway_of_a_cluster_gives_its_totals(tmp_path):
    first, second, third = cluster_sections(3)
    shared = {"path": str(tmp_path / "shared.db")}
    async with (
        engines_with_events(1) as engines,
        member_before(tmp_path, engines, first, usage=shared) as a,
        member_before(tmp_path, engines, second, usage=shared) as b,
        member_before(tmp_path, engines, third) as c,
    ):
        await asyncio.gather(*(gateway.chat("hi") for gateway in (a, b, b, c)))
        assert [(await usage_of(gateway))[0]["requests"] for gateway in (a, b, c)] == [4] * 3


async def test_usage_is_marked_as_partial_while_a_gateway_is_down(tmp_path):
    first, second = cluster_sections(2)
    async with engines_with_events(1) as engines, member_before(tmp_path, engines, first) as stayer:
        async with member_before(tmp_path, engines, second) as leaver:
            await asyncio.gather(stayer.chat("hi"), leaver.chat("hi"))
            whole = await stayer.admin("GET", "/admin/usage")
            assert "partial" not in f"{whole.headers}{whole.text}"
            await until(lambda: all(p.stats.usage_file for p in stayer.gateway.core.peers))
        await has_relays(stayer, 1)
        reply = await stayer.admin("GET", "/admin/usage")
        assert [(row["requests"], row["partial"]) for row in reply.json()] == [(1, True)]
        assert "usage file" in reply.headers["x-prefixgate-partial"]


async def test_counts_that_cannot_be_written_at_a_stop_go_to_the_log(tmp_path, caplog):
    async with gateway_on_sims(tmp_path, server=KEYS) as gateway:
        (tmp_path / "usage.db").write_text("This is not a database.")
        await gateway.chat("hi", SHOP)
    (line,) = (line for line in caplog.messages if "could not be written" in line)
    assert '"key": "shop"' in line
    assert '"requests": 1' in line


async def test_the_file_adds_up_a_long_period_itself(tmp_path, monkeypatch):
    """Only the groups cross the link, and too many of those are refused."""
    for module in ("records", "core"):
        monkeypatch.setattr(f"prefixgate.gateway.{module}.usage.MAX_ROWS", 20)
    hours = {usage.Slot(3600 * hour, "shop", "m"): usage.Counts(1) for hour in range(240)}
    usage.add_usage(tmp_path / "usage.db", hours, {}, 0)
    async with gateway_on_sims(tmp_path) as gateway:
        assert [row["requests"] for row in await usage_of(gateway)] == [240]
        assert [row["requests"] for row in await usage_of(gateway, "?by=day&by=key")] == [24] * 10
        assert (await gateway.admin("GET", "/admin/usage?by=hour")).status_code == 400
