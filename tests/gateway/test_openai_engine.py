"""`engine: openai`, before a server that refuses unknown fields and has no /health or /metrics."""

import json
import ssl
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from prefixgate.config.errors import SettingsError
from prefixgate.config.loader import build_settings
from prefixgate.replicas.health.probe import client_tls
from tests.gateway.doctor.support import findings_on, troubles
from tests.support.gateway import CHAT, events_of, gateway_with, text_of, user
from tests.support.openai_server import KEY, OWN_HEADERS, WORDS, strict_server
from tests.support.texts import prose

TEXT = "".join(WORDS)


def entry(*servers, **more):
    urls = [f"{server.url}{server.base}" for server in servers]
    return {"name": "hosted", "engine": "openai", "urls": urls, "api_key": KEY, **more}


@asynccontextmanager
async def hosted(folder, model=None, **sections):
    async with (
        strict_server("other", "hosted", "dear") as server,
        gateway_with(folder, [entry(server, **model or {})], **sections) as gateway,
    ):
        yield gateway, server


@pytest.mark.parametrize("hashing", ["string", "token"])
@pytest.mark.parametrize("stream", [False, True])
async def test_the_server_gets_the_clients_bytes_and_no_other_call(tmp_path, hashing, stream):
    async with hosted(tmp_path, routing={"hashing": hashing}) as (gateway, server):
        sent = json.dumps({"model": "hosted", "messages": [user("Hello")], "stream": stream})
        reply = await gateway.http.post(CHAT, content=sent)
        record = await gateway.record_of(reply)
        assert (text_of(reply), server.bodies) == (TEXT, [sent.encode()])
        assert set(server.paths) == {"/v1/models", CHAT}
        assert (record["ids_from"], record["prompt_token_ids"]) == (None, None)
        assert "no `tokenizer`" in record["details"]["ids_unavailable"]["reason"]
        assert ("usage_estimated" in record["warnings"]) == stream
        (usage,) = (await gateway.admin("GET", "/admin/usage")).json()
        assert (usage["requests"], usage["output_tokens"]) == (1, len(WORDS))
        assert usage["prompt_tokens"] > 0


@pytest.mark.parametrize("hashing", ["string", "token"])
async def test_with_a_tokenizer_the_record_has_the_gateways_ids(tmp_path, hashing):
    async with hosted(tmp_path, {"tokenizer": "sim"}, routing={"hashing": hashing}) as (gateway, _):
        record = await gateway.record_of(await gateway.chat("Hello"))
        assert (record["ids_from"], record["warnings"]) == ("gateway", [])
        assert len(record["prompt_token_ids"]) > 3


async def test_clients_reach_only_the_model_that_source_names(tmp_path):
    async with hosted(tmp_path, {"name": "mine", "source": "hosted"}) as (gateway, server):
        assert (await gateway.chat("Hello")).json()["model"] == "hosted"
        assert (await gateway.chat("Hello", model="dear")).status_code == 404
        listed = (await gateway.http.get("/v1/models")).json()["data"]
        assert ([each["id"] for each in listed], len(server.bodies)) == (["mine"], 1)


@pytest.mark.parametrize("base", ["/openai/v1", "/v1beta/openai", "/api/v4", "/v4/me/ai/v1"])
async def test_a_url_is_the_one_that_an_openai_client_would_be_given(tmp_path, base):
    async with (
        strict_server("hosted", base=base) as server,
        gateway_with(tmp_path, [entry(server)]) as gateway,
    ):
        assert text_of(await gateway.chat("Hello")) == TEXT
        assert set(server.paths) == {f"{base}/models", f"{base}/chat/completions"}
        model = {"name": "hosted", "api_key": KEY, "engine": "openai"}
        assert (await findings_on(server.url + base, model=model))["chat"].level == "ok"


async def test_headers_about_an_account_cross_in_neither_direction(tmp_path):
    async with hosted(tmp_path) as (gateway, server):
        theirs = {"openai-organization": "org", "openai-project": "project", "api-key": "secret"}
        reply = await gateway.chat("Hello", theirs)
        assert text_of(reply) == TEXT
        assert [name for name in theirs if name in server.asked_with] == []
        assert [name for name in OWN_HEADERS if name in reply.headers] == []


async def test_a_refusal_of_the_gateways_key_is_not_blamed_on_the_client(tmp_path):
    async with hosted(tmp_path) as (gateway, server):
        server.refusal = 401
        reply = await gateway.chat("Hello")
        assert (reply.status_code, len(server.bodies)) == (502, 1)
        assert "`api_key` of hosted" in reply.json()["error"]["message"]
        assert KEY[:10] not in reply.text + json.dumps(await gateway.record_of(reply))


async def test_an_unused_model_wants_a_number_of_replicas(tmp_path):
    async with hosted(tmp_path) as (gateway, _):
        (model,) = (await gateway.admin("GET", "/admin/status")).json()["models"]
        assert str(model["replicas_wanted"]) == "1"


async def test_a_tenants_salt_is_not_sent(tmp_path):
    keys = [{"key": "k", "tenant": "shop"}]
    async with hosted(tmp_path, server={"api_keys": keys}) as (gateway, _):
        assert text_of(await gateway.chat("Hello", {"x-api-key": "k"})) == TEXT


async def test_a_conversation_stays_on_its_server_and_a_broken_stream_is_repeated(tmp_path):
    async with (
        strict_server("hosted") as first,
        strict_server("hosted") as second,
        gateway_with(tmp_path, [entry(first, second)]) as gateway,
    ):
        places = {}
        for turn in range(1, 4):
            for topic in "ab":
                reply = await gateway.chat([user(prose(topic, 400))] * turn)
                places.setdefault(topic, set()).add(reply.headers["x-prefixgate-replica"])
        assert sorted(map(len, places.values())) == [1, 1]
        first.break_after = second.break_after = 2
        async with gateway.stream(CHAT, messages=[user("Hello")]) as reply:
            received = await anext(chunks := reply.aiter_text())
            for server in (first, second):
                server.break_after = None
                server.may_break.set()
            received += "".join([chunk async for chunk in chunks])
        assert [it["choices"][0]["delta"]["content"] for it in events_of(received)] == WORDS
        assert "resumed" in (await gateway.record_of(reply))["warnings"]
        assert set(first.paths + second.paths) == {"/v1/models", CHAT}


def certificate(path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, host = datetime.now(UTC), x509.IPAddress(ip_address("127.0.0.1"))
    signed = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + timedelta(days=1))
        .add_extension(x509.SubjectAlternativeName([host]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    path.write_bytes(signed.public_bytes(pem) + secret)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


async def test_a_hosted_api_is_reached_over_tls(tmp_path, monkeypatch, request):
    tls = certificate(tmp_path / "server.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "server.pem"))
    client_tls.cache_clear()
    request.addfinalizer(client_tls.cache_clear)
    async with (
        strict_server("hosted", tls=tls) as server,
        gateway_with(tmp_path, [entry(server)]) as gateway,
    ):
        assert text_of(await gateway.chat("Hello", stream=True)) == TEXT


async def test_the_doctor_suggests_it_and_then_finds_nothing_wrong():
    async with strict_server("hosted") as server:
        model = {"name": "hosted", "api_key": KEY}
        assert "engine: openai" in (await findings_on(server.url, model=model))["engine"].change
        findings = await findings_on(server.url, model=model | {"engine": "openai"})
        assert (troubles(findings), findings["chat"].level) == ({}, "ok")


@pytest.mark.parametrize("more", [{"urls": []}, {"replicas": 1}, {"control": True}])
def test_what_needs_vllm_is_refused(more):
    model = {"name": "m", "engine": "openai", "urls": ["http://127.0.0.1:1"], **more}
    with pytest.raises(SettingsError, match="openai"):
        build_settings({"models": [model]}, "the test")
