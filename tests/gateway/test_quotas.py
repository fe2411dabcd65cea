"""Quotas through a frozen core, a stopped relay, a take-over and a restart."""

import asyncio
import os
import signal
from collections import Counter
from datetime import UTC, datetime

from tests.support.gateway import gateway_on_sims, gateway_with, served, user
from tests.support.gateways import connections_to, has_relays, pids, successor
from tests.support.sim import MODEL, sim_engine
from tests.support.waiting import free_port, until

A, B, C = ({"x-api-key": key} for key in "abc")


async def statuses(clients, headers):
    replies = await asyncio.gather(*(client.chat("hi", headers) for client in clients))
    return Counter(reply.status_code for reply in replies)


async def test_two_keys_of_one_name_have_one_quota(tmp_path):
    keys = [{"key": "a", "name": "shop", "requests_per_minute": 2}, {"key": "b", "name": "shop"}]
    async with gateway_on_sims(tmp_path, server={"api_keys": keys}) as gateway:
        replies = [await gateway.chat("hi", key) for key in (A, B, B, A)]
        assert [reply.status_code for reply in replies] == [200, 200, 429, 429]


async def test_anthropics_routes_have_its_rate_limit_headers(tmp_path):
    keys = [{"key": "a", "requests_per_minute": 2, "tokens_per_minute": 1000}]
    async with gateway_on_sims(tmp_path, server={"api_keys": keys}) as gateway:
        began, body = datetime.now(UTC), {"messages": [user("hi")], "max_tokens": 2}
        headers = (await gateway.post("/v1/messages", body, headers=A)).headers
        assert headers["anthropic-ratelimit-requests-remaining"] == "1"
        assert headers["anthropic-ratelimit-tokens-limit"] == "1000"
        assert datetime.fromisoformat(headers["anthropic-ratelimit-requests-reset"]) > began
        assert "anthropic-ratelimit-tokens-limit" not in (await gateway.chat("hi", A)).headers


async def test_a_debt_outlasts_a_restart(tmp_path):
    server = {"api_keys": [{"key": "a", "tokens_per_minute": 10}]}
    for status in (200, 429):
        async with gateway_on_sims(tmp_path, server=server) as gateway:
            assert (await gateway.complete([7] * 500, A)).status_code == status


async def test_limits_hold_while_the_core_is_frozen_and_after_it_is_lost(tmp_path):
    keys = [{"key": "a", "requests_per_minute": 1}, {"key": "b", "requests_per_minute": 2}, "c"]
    server = {"api_keys": keys, "workers": 2}
    async with (
        sim_engine() as sim,
        served(tmp_path, [{"name": MODEL, "urls": [sim.url]}], server=server) as gateway,
        connections_to(gateway, 8) as clients,
    ):
        await has_relays(gateway, 2)
        (core,) = await pids(gateway, "core")
        assert await statuses(clients, A) == {200: 1, 429: 7}
        os.kill(core, signal.SIGSTOP)  # The gateway itself kills it after a few seconds.
        spent, fresh, free = await asyncio.gather(*(statuses(clients, key) for key in (A, B, C)))
        assert (spent, free) == ({429: 8}, {200: 8})
        assert 1 <= fresh[200] <= 2

        async def replaced():
            return await pids(gateway, "core") not in ([], [core])

        await until(replaced)
        await has_relays(gateway, 2)
        assert await statuses(clients, A) == {429: 8}
        assert fresh[200] + (await statuses(clients, B))[200] <= 2


async def test_a_queued_request_pays_once_though_its_relay_loses_the_link(tmp_path):
    server = {"api_keys": [{"key": "a", "tokens_per_minute": 6000}]}
    models = [{"name": MODEL, "engine": "sim", "replicas": 1, "control": True}]
    async with gateway_with(tmp_path, models, server=server) as gateway:
        assert (await gateway.admin("POST", "/admin/pause")).is_success
        call = asyncio.create_task(gateway.complete([7] * 2500, A))
        (model,) = gateway.gateway.core.models.values()
        await until(lambda: model.waiting)
        (peer,) = gateway.gateway.core.peers
        peer.link.close()  # This is what the core does to a relay that is stopped.
        await until(lambda: model.waiting)
        assert (await gateway.admin("POST", "/admin/resume")).is_success
        assert (await call).status_code == 200
        left = (await gateway.chat("hi", A)).headers["x-ratelimit-remaining-tokens"]
        assert int(left) > 3400


async def test_a_successor_in_another_folder_has_the_debts_and_the_admin_key(tmp_path):
    server = {"port": free_port(), "admin_port": free_port(), "state_dir": "relative"}
    server["api_keys"] = [{"key": "a", "tokens_per_minute": 10}]
    async with (
        sim_engine() as sim,
        served(tmp_path, [{"name": MODEL, "urls": [sim.url]}], server=server) as gateway,
    ):
        assert (await gateway.complete([7] * 500, A)).status_code == 200
        taking_over = successor(tmp_path, gateway.config, "--take-over")
        await asyncio.to_thread(taking_over.__enter__)
        try:
            await until(lambda: gateway.running.process.poll() is not None)
            assert (await gateway.chat("hi", A)).status_code == 429
            assert (await gateway.admin("GET", "/admin/status")).status_code == 200
        finally:
            await asyncio.to_thread(taking_over.__exit__, None, None, None)
