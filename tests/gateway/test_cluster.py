"""Gateways under one core, joined by TLS."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager

import msgspec
import pytest
from msgspec.structs import replace

from prefixgate.config.loader import build_settings
from prefixgate.config.server import ApiKey
from prefixgate.config.settings import Settings
from prefixgate.gateway.runtime.election import contexts_for
from prefixgate.gateway.runtime.settings_history import SettingsHistory
from prefixgate.replicas.state_store import StateStore
from tests.chaos.outages import Wire
from tests.support.gateway import gateway_before, read_log, settings_data
from tests.support.gateways import (
    cluster_sections,
    engines_with_events,
    has_relays,
    hit_rate,
    match_of,
    member_before,
)
from tests.support.texts import prose
from tests.support.traffic import under_load
from tests.support.waiting import until

WARM = prose("warm", 600)


@asynccontextmanager
async def cluster_before(folder, engines, count, **sections):
    async with AsyncExitStack() as stack:
        joining = (member_before(folder, engines, c, **sections) for c in cluster_sections(count))
        gateways = [await stack.enter_async_context(each) for each in joining]
        await has_relays(gateways[-1], count)
        # A gateway offers its file a moment after it joins, which would undo a test's reload.
        states = [each.gateway.settings.server.state_path for each in gateways]
        await until(lambda: all(any(state.glob("last_settings_*")) for state in states))
        yield gateways


def is_core(gateway):
    return gateway.gateway.locator.running is not None


@pytest.mark.parametrize("hashing", ["string", "token"])
async def test_four_gateways_hit_as_one_does(tmp_path, hashing):
    routing = {"hashing": hashing}
    async with engines_with_events(4) as engines:
        async with member_before(tmp_path, engines, None, routing=routing) as alone:
            one = await hit_rate([alone], "one")
        async with cluster_before(tmp_path, engines, 4, routing=routing) as gateways:
            assert await hit_rate(gateways, "many") >= 0.98 * one > 0.5
            assert list(map(is_core, gateways)) == [True, False, False, False]
            # Each page has its own gateway's requests, so that scrapes of all add up.
            assert [await g.metric("prefixgate_requests_total") for g in gateways] == [24] * 4
            status = (await gateways[3].admin("GET", "/admin/status")).json()
            assert status["traffic"]["requests"] == 96


async def test_a_reload_at_any_gateway_applies_to_all_and_a_limit_holds_across_them(tmp_path):
    async with engines_with_events(1) as engines, cluster_before(tmp_path, engines, 3) as gateways:
        settings = gateways[1].gateway.settings

        server = replace(settings.server, api_keys=(ApiKey(key="k", requests_per_minute=4),))
        await gateways[1].gateway.apply(replace(settings, server=server))
        replies = [await each.chat("hi", {"x-api-key": "k"}) for each in gateways * 3]
        assert Counter(reply.status_code for reply in replies) == {200: 4, 429: 5}
        assert {(await each.chat("hi")).status_code for each in gateways} == {401}
    assert [len(read_log(each.log)) for each in gateways] == [3, 3, 3]


@pytest.mark.parametrize("at", [0, 1])
async def test_a_reload_returns_only_once_every_gateway_has_applied_it(tmp_path, at):
    async with engines_with_events(1) as engines, cluster_before(tmp_path, engines, 3) as gateways:
        settings = gateways[at].gateway.settings
        server = replace(settings.server, api_keys=("k",))
        await gateways[at].gateway.apply(replace(settings, server=server))
        assert [each.gateway.settings.server.api_keys for each in gateways] == [("k",)] * 3


@pytest.mark.parametrize(
    ("key", "routing", "cause"),
    [("other", {}, "another `cluster.key`"), (None, {"chunk_bytes": 64}, "chunk_bytes: 64")],
)
async def test_a_gateway_that_does_not_fit_is_told_why_and_serves_alone(
    tmp_path, caplog, key, routing, cause
):
    first, second = cluster_sections(2)
    second["key"] = key or second["key"]
    async with (
        engines_with_events(1) as engines,
        member_before(tmp_path, engines, first) as core,
        member_before(tmp_path, engines, second, routing=routing) as stranger,
    ):
        assert cause in caplog.text
        assert cause in (await stranger.admin("GET", "/admin/status")).json()["settings"]["problem"]
        assert (await stranger.chat("hi")).status_code == 200
        await has_relays(core, 1)


async def test_the_core_passes_on_and_back_with_its_index_and_no_request_lost(tmp_path):
    first, second = cluster_sections(2)
    async with (
        engines_with_events(3, "--sim-speed", 5) as engines,
        member_before(tmp_path, engines, second) as stayer,
        under_load(stayer, users=2) as traffic,
    ):
        await stayer.chat(WARM)
        async with member_before(tmp_path, engines, first) as comer:
            await has_relays(comer, 2)
            assert (is_core(comer), is_core(stayer)) == (True, False)
            assert await match_of(stayer, WARM) > 0.9
            await traffic.more(4)
            await until((stayer.gateway.supervisor.boot.runtime_dir / "index").exists)
        await has_relays(stayer, 1)
        assert await match_of(stayer, WARM) > 0.9
        await traffic.more(4)


async def test_a_core_that_stops_hangs_up_on_a_gateway_that_has_not_spoken_yet(tmp_path):
    (cluster,) = cluster_sections(1)
    address, tls = cluster["address"].split(":"), contexts_for(cluster["key"]).client
    async with engines_with_events(1) as engines, member_before(tmp_path, engines, cluster) as core:
        reader, writer = await asyncio.open_connection(*address, ssl=tls)
        await has_relays(core, 1)
    assert await asyncio.wait_for(reader.read(), 30) == b""
    writer.close()


class Tapped(Wire):
    carried = b""

    async def pump(self, reader, writer):
        read = reader.read

        async def noting(size):
            self.carried += (data := await read(size))
            return data

        reader.read = noting
        await super().pump(reader, writer)


@pytest.mark.slow
async def test_a_cut_link_costs_no_request_and_leaves_no_lease(tmp_path):
    first, second = cluster_sections(2)
    wire = Tapped(int(first["address"].rpartition(":")[2]))
    server = await asyncio.start_server(wire.carry, "127.0.0.1", 0)
    second["peers"] = [f"127.0.0.1:{server.sockets[0].getsockname()[1]}", second["address"]]
    model = {"api_key": "the-engines-secret"}
    async with (
        engines_with_events(2, "--sim-speed", 5) as engines,
        member_before(tmp_path, engines, first, model=model) as core,
        member_before(tmp_path, engines, second, model=model) as far,
    ):
        async with under_load(far, users=2) as traffic:
            wire.cut = True
            await until(lambda: is_core(far))
            await traffic.more(4)
            await has_relays(core, 1)
            assert await core.in_flight() == 0
            wire.cut = False
            await has_relays(core, 2)
            await traffic.more(4)
        assert await core.in_flight() == 0
    server.close()
    assert wire.carried
    assert b"the-engines-secret" not in wire.carried


async def accepted_keys(gateway):
    replies = {
        key: await gateway.http.get("/v1/models", headers={"x-api-key": key}) for key in "ab"
    }
    return {key for key, reply in replies.items() if reply.is_success}


async def test_a_revoked_key_stays_revoked_when_a_gateway_with_an_old_file_returns(tmp_path):
    first, second = cluster_sections(2)

    def member(engines, cluster, keys):
        (folder := tmp_path / cluster["address"]).mkdir(exist_ok=True)
        return gateway_before(folder, *engines, cluster=cluster, server={"api_keys": keys})

    async with engines_with_events(1) as engines:
        async with member(engines, second, ["a", "b"]) as stayer:
            async with member(engines, first, ["a", "b"]) as leaver:
                await has_relays(leaver, 2)
            await has_relays(stayer, 1)
            settings = stayer.gateway.settings
            await stayer.gateway.apply(
                replace(settings, server=replace(settings.server, api_keys=("b",)))
            )
            async with member(engines, first, ["a", "b"]) as outdated:
                await has_relays(outdated, 2)
                assert is_core(outdated)
                assert await accepted_keys(outdated) == await accepted_keys(stayer) == {"b"}
                for gateway, differs in ((outdated, True), (stayer, False)):
                    shown = (await gateway.admin("GET", "/admin/status")).json()["settings"]
                    assert shown["differing_files"] == [first["address"]]
                    assert bool(shown["problem"]) == differs
        async with member(engines, first, ["a", "b"]) as alone:
            assert await accepted_keys(alone) == {"b"}
        async with member(engines, first, ["a"]) as edited:
            assert await accepted_keys(edited) == {"a"}


async def test_a_file_that_was_edited_while_its_gateway_was_down_applies_to_all(tmp_path):
    first, second = cluster_sections(2)
    secret = "a secret that is stored nowhere"
    async with (
        engines_with_events(1) as engines,
        member_before(tmp_path, engines, first, server={"api_keys": ["a", secret]}) as core,
        member_before(tmp_path, engines, second, server={"api_keys": ["b", secret]}),
    ):

        async def applied():
            return await accepted_keys(core) == {"b"}

        await until(applied)
    stored = b"".join(file.read_bytes() for file in tmp_path.glob("*/state/*"))
    assert stored
    assert secret.encode() not in stored


async def test_gateways_with_the_same_file_all_have_it_in_force(tmp_path):
    first, second = cluster_sections(2)
    models = [{"name": "m", "urls": ["http://127.0.0.1:1"]}]
    files = [
        build_settings(settings_data(tmp_path, models, cluster=it), "") for it in (first, second)
    ]
    sent = msgspec.msgpack.decode(msgspec.msgpack.encode(files[1]), type=Settings)
    history = SettingsHistory(StateStore(), files[0], files[0].cluster)
    assert history.digest(files[0]) == history.digest(sent)
