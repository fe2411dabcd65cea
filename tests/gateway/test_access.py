import asyncio
import logging
import ssl
import subprocess

import httpx
import pytest

from prefixgate.replicas.health.probe import client_tls
from tests.support.gateway import CHAT, gateway_before, gateway_on_sims, text_of, user
from tests.support.manual import ROOT, blocks_of
from tests.support.scripted import scripted
from tests.support.sim import MODEL
from tests.support.texts import prose
from tests.support.waiting import until

OPEN_TO_ALL = {"host": "0.0.0.0", "api_keys": ["k"]}


def key(secret):
    return {"authorization": f"Bearer {secret}"}


def cached(reply):
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


async def test_a_key_is_needed_and_is_never_logged_or_sent_on(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "prefixgate")
    options = {"flags": ("--api-key", "engine-secret"), "model": {"api_key": "engine-secret"}}
    server = {"api_keys": ["client-secret", {"key": "other-secret", "name": "other"}]}
    async with gateway_on_sims(tmp_path, server=server, **options) as gateway:
        bad = [{}, key("wrong-secret"), key("engine-secret"), {"authorization": "client-secret"}]
        for headers in [*bad, {"x-api-key": "é".encode()}]:
            assert (await gateway.chat("hi", headers)).status_code == 401
            assert (await gateway.http.get("/v1/models", headers=headers)).status_code == 401
        for headers in (key("client-secret"), {"x-api-key": "other-secret"}):
            assert (await gateway.chat("hi", headers, echo=True)).status_code == 200
        pages = [await gateway.http.get(path) for path in ("/health", "/ready", "/metrics")]
        assert [page.status_code for page in pages] == [200] * 3
        await gateway.records(2)
        shown = caplog.text + pages[2].text + str(await gateway.replicas())
        received = gateway.engines[0].received
    assert {"/health", "/v1/models", "/metrics", "/tokenize"} <= {r.path for r in received}
    assert {r.headers["authorization"] for r in received} == {"Bearer engine-secret"}
    assert not any("x-api-key" in r.headers for r in received)
    assert "secret" not in shown + (tmp_path / "tokens.jsonl").read_text()


async def test_only_listed_routes_reach_an_engine(tmp_path):
    async with scripted() as replica, gateway_before(tmp_path, replica) as gateway:
        blocked = ["/pause", "/reset_prefix_cache", "/v1/load_lora_adapter", "/collective_rpc"]
        blocked += ["/abort_requests", "/v1/responses/%2e%2e/cancel", "/admin/replicas"]
        for path in blocked:
            assert (await gateway.post(path, {})).status_code == 404, path
        assert (await gateway.http.get(CHAT)).status_code == 405
    assert not [path for path in replica.paths if path in blocked or "responses" in path]


async def test_a_key_is_held_to_its_rate_and_its_concurrency(tmp_path):
    keys = [{"key": "r", "requests_per_minute": 2}, {"key": "c", "max_concurrent": 1}]
    async with gateway_on_sims(tmp_path, server={"api_keys": keys}) as gateway:
        replies = [await gateway.chat("hi", key("r")) for _ in range(3)]
        assert [reply.status_code for reply in replies] == [200, 200, 429]
        assert 1 <= int(replies[2].headers["retry-after"]) <= 30

        sim = gateway.engines[0]
        sim.fault(hang=True)
        held = asyncio.create_task(gateway.chat("hi", key("c")))
        await until(lambda: len(sim.requests) == 3)
        assert (await gateway.chat("hi", key("c"))).status_code == 429
        held.cancel()
        await until(lambda: sim.requests[-1].cancelled)
        sim.fault()
        assert (await gateway.chat("hi", key("c"))).status_code == 200


async def test_no_key_can_probe_another_tenants_prefixes(tmp_path):
    keys = [{"key": "a1", "tenant": "a"}, {"key": "a2", "tenant": "a"}, {"key": "b", "tenant": "b"}]
    async with gateway_on_sims(tmp_path, server={"api_keys": [*keys, "none"]}) as gateway:
        text = prose(1, 300)
        await gateway.chat(text, key("a1"))
        salt = gateway.engines[0].requests[0].json["cache_salt"]
        assert cached(await gateway.chat(text, key("a2"))) > 0
        for secret, fields in [(s, f) for s in ("b", "none") for f in ({}, {"cache_salt": salt})]:
            reply = await gateway.chat(text, key(secret), **fields)
            assert (cached(reply), reply.headers["x-prefixgate-match"]) == (0, "0.000")


async def test_priority_is_capped_by_the_key(tmp_path):
    keys = [{"key": "vip", "best_priority": -5}, "plain"]
    async with gateway_on_sims(tmp_path, server={"api_keys": keys}) as gateway:
        seen = []
        gateway.gateway.recorder.listeners.append(
            lambda sent, _: seen.append(sent.request.priority)
        )
        for secret in ("vip", "plain"):
            await gateway.chat("hi", {**key(secret), "x-prefixgate-priority": "-9"})
            await gateway.chat("hi", key(secret), priority=-9)
        await gateway.chat("hi", {**key("plain"), "x-prefixgate-priority": "3"})
        await until(lambda: len(seen) == 5)
        assert seen == [-5, -5, 0, 0, 3]
        sent = [request.json.get("priority") for request in gateway.engines[0].requests]
        assert sent == [None, -5, None, 0, None]
        reply = await gateway.chat("hi", {**key("vip"), "x-prefixgate-priority": "high"})
        assert reply.status_code == 400


@pytest.mark.parametrize(
    "fields",
    [
        {"kv_transfer_params": {"prompt_token_ids": [1]}},
        {"ec_transfer_params": {"a": 1}},
        {"vllm_xargs": {"kv_cache_report_mode": "full"}},
    ],
)
async def test_fields_that_steer_the_engines_internals_are_refused(tmp_path, fields):
    async with gateway_on_sims(tmp_path) as gateway:
        reply = await gateway.chat("hi", **fields)
        assert (reply.status_code, next(iter(fields)) in reply.text) == (400, True)
        await gateway.record_of(reply)
        assert not [r for r in gateway.engines[0].received if r.path.startswith(CHAT)]


async def test_beyond_loopback_media_must_be_inline_or_from_a_listed_host(tmp_path):
    def chat(url):
        return {"messages": [user([{"type": "image_url", "image_url": {"url": url}}])]}

    server = {**OPEN_TO_ALL, "media_domains": ["img.example"]}
    async with scripted() as replica, gateway_before(tmp_path, replica, server=server) as gateway:
        for url in ("data:image/png;base64,AAAA", "https://IMG.example:443/a.png"):
            assert (await gateway.post(CHAT, chat(url), headers=key("k"))).status_code == 200
        other = "http://other.example/a.png"
        tricks = ["http://img.example@other.example/", "http://img.example.other.example/"]
        refused = [(CHAT, chat(url)) for url in (other, "file:///a.png", *tricks)]
        image = {"type": "image", "source": {"type": "url", "url": other}}
        refused += [
            ("/v1/messages", {"messages": [user([{"type": "tool_result", "content": [image]}])]}),
            ("/v1/responses", {"input": [user([{"type": "input_image", "image_url": other}])]}),
            ("/v1/rerank", {"query": "q", "documents": chat(other)["messages"]}),
            ("/tokenize", chat(other)),
        ]
        for path, body in refused:
            reply = await gateway.post(path, body, headers=key("k"))
            assert (reply.status_code, "media_domains" in reply.text) == (400, True), body
        assert gateway.admin_url.startswith("http://127.0.0.1:")
    assert len(replica.bodies) == 2


async def test_the_admin_port_refuses_other_origins_and_host_names(tmp_path):
    async with gateway_on_sims(tmp_path) as gateway:
        for headers, status in [
            ({"origin": "http://other.example"}, 403),
            ({"origin": "null"}, 403),
            ({"host": "rebound.example"}, 403),
            ({"origin": gateway.admin_url}, 200),
            ({"host": "localhost:1"}, 200),
        ]:
            reply = await gateway.admin("GET", "/admin/replicas", headers=headers)
            assert reply.status_code == status, headers


async def test_the_admin_key_is_its_own(tmp_path):
    async with gateway_on_sims(tmp_path, server={"api_keys": ["k"], "admin_key": "a"}) as gateway:
        for secret, status in (("k", 401), ("a", 200)):
            reply = await gateway.admin("GET", "/admin/replicas", headers=key(secret))
            assert reply.status_code == status
        assert (await gateway.chat("hi", key("a"))).status_code == 401


async def test_cors_is_granted_only_to_listed_origins(tmp_path):
    server = {"cors_origins": ["https://app.example"], "api_keys": ["k"]}
    async with gateway_on_sims(tmp_path, server=server) as gateway:
        page = {"origin": "https://app.example"}
        asking = {**page, "access-control-request-headers": "authorization"}
        preflight = await gateway.http.options(CHAT, headers=asking)
        assert preflight.headers["access-control-allow-headers"] == "authorization"
        for headers in (page, page | key("k")):
            reply = await gateway.chat("hi", headers, stream=True)
            assert reply.headers["access-control-allow-origin"] == page["origin"]
        stranger = await gateway.chat("hi", {"origin": "https://other.example", **key("k")})
        assert "access-control-allow-origin" not in stranger.headers


async def test_both_the_main_port_and_a_replica_can_speak_tls(tmp_path, monkeypatch):
    cert, private = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", private]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(cert))
    client_tls.cache_clear()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(cert, private)
    server = {"tls_cert": str(cert), "tls_key": str(private)}
    async with (
        scripted(tls=context) as replica,
        gateway_before(tmp_path, replica, server=server) as gateway,
        httpx.AsyncClient(verify=ssl.create_default_context(cafile=cert)) as client,
    ):
        assert gateway.url.startswith("https://")
        assert text_of(await client.post(gateway.url + CHAT, json={"messages": []})) == "ok"


async def test_the_trial_certificate_of_the_guide_works(tmp_path):
    steps = [block.text for block in blocks_of(ROOT / "docs/guides/teams.md")]
    [make] = [step for step in steps if "openssl" in step]
    subprocess.run(make, shell=True, cwd=tmp_path, check=True, capture_output=True)
    server = {"tls_cert": f"{tmp_path}/tls/chain.pem", "tls_key": f"{tmp_path}/tls/key.pem"}
    async with gateway_on_sims(tmp_path, server=server) as gateway:
        ask = ["curl", "--cacert", "tls/chain.pem", f"{gateway.url}/v1/models"]
        listed = await asyncio.to_thread(subprocess.check_output, ask, cwd=tmp_path, text=True)
    assert MODEL in listed


async def test_a_wrong_key_for_the_replicas_is_reported_and_not_waited_out(tmp_path):
    options = {"model": {"api_key": "wrong-secret"}, "wait": False}
    async with gateway_on_sims(tmp_path, 2, ("--api-key", "right"), **options) as gateway:
        for _ in range(2):
            reply = await gateway.chat("hi")
            assert (reply.status_code, "authentication" in reply.text) == (502, True)
            assert "secret" not in reply.text
