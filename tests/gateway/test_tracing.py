"""Spans, as a collector on loopback receives them."""

import os
import sys

import msgspec
import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from prefixgate.config.errors import SettingsError
from prefixgate.config.settings import TracingSettings
from tests.support.gateway import COMPLETIONS, gateway_on_sims
from tests.support.sim import MODEL
from tests.support.waiting import until

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
CONTEXT = {"TraceParent": f"00-{TRACE}-{PARENT}-01", "tracestate": "vendor=1"}
SERVER, CLIENT, ERROR = 2, 3, 2


def attributes(holder):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}


class Collector:
    def __init__(self):
        self.spans, self.services, self.raw = [], set(), b""

    def of_kind(self, kind):
        return [span for span in self.spans if span.kind == kind]

    async def receive(self, request):
        self.raw += (body := await request.read())
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.services.add(attributes(group.resource)["service.name"])
            self.spans += [span for scope in group.scope_spans for span in scope.spans]
        return web.Response()


@pytest.fixture
async def collector(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    collector, app = Collector(), web.Application()
    app.router.add_post("/v1/traces", collector.receive)
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    collector.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    yield collector
    await runner.cleanup()


async def retrace(gateway, **tracing):
    settings = gateway.gateway.settings
    await gateway.gateway.apply(
        msgspec.structs.replace(settings, tracing=TracingSettings(**tracing))
    )


async def test_the_gateways_spans_stand_between_the_clients_and_the_engines(tmp_path, collector):
    async with gateway_on_sims(tmp_path, tracing={"endpoint": collector.url + "/"}) as gateway:
        reply = await gateway.chat("a private prompt", headers=CONTEXT)
        await until(lambda: len(collector.spans) == 2)
        sent = gateway.engines[0].requests[0].headers
    [server], [client] = collector.of_kind(SERVER), collector.of_kind(CLIENT)
    assert (server.trace_id.hex(), server.parent_span_id.hex()) == (TRACE, PARENT)
    assert (client.name, client.parent_span_id) == (f"chat {MODEL}", server.span_id)
    assert sent["traceparent"] == f"00-{TRACE}-{client.span_id.hex()}-01"
    assert sent["tracestate"] == "vendor=1"
    assert attributes(client)["prefixgate.replica"] == reply.headers["x-prefixgate-replica"]
    assert attributes(client)["gen_ai.usage.input_tokens"] == reply.json()["usage"]["prompt_tokens"]
    assert collector.services == {"prefixgate"}
    assert b"private" not in collector.raw


async def test_the_standard_variables_turn_it_on_and_only_5xx_is_an_error(
    tmp_path, collector, monkeypatch
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setenv("OTEL_SERVICE_NAME", "edge")
    async with gateway_on_sims(tmp_path) as gateway:
        await gateway.http.post(COMPLETIONS, content="{", headers={"traceparent": "nonsense"})
        gateway.engines[0].fault(status=500, count=None)
        await gateway.chat("Hello")
        await until(lambda: len(collector.of_kind(SERVER)) == 2)
    servers = collector.of_kind(SERVER)
    outcomes = {attributes(s)["http.response.status_code"]: s.status.code for s in servers}
    assert outcomes == {400: 0, 500: ERROR}
    assert collector.services == {"edge"}


@pytest.mark.parametrize(
    ("variables", "tracing"),
    [
        ({}, {"enabled": False}),
        ({"OTEL_SDK_DISABLED": "true"}, {}),
        ({"OTEL_TRACES_EXPORTER": "none"}, {}),
    ],
)
async def test_when_it_is_off_the_clients_context_goes_on_untouched(
    tmp_path, collector, monkeypatch, variables, tracing
):
    for name, value in {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, **variables}.items():
        monkeypatch.setenv(name, value)
    async with gateway_on_sims(tmp_path, tracing=tracing) as gateway:
        await gateway.chat("Hello", headers=CONTEXT)
        assert gateway.engines[0].requests[0].headers["traceparent"] == CONTEXT["TraceParent"]
    assert collector.spans == []


async def test_a_refusal_is_an_error_of_the_client_span_only(tmp_path, collector):
    async with gateway_on_sims(tmp_path, tracing={"endpoint": collector.url}) as gateway:
        await gateway.chat("Hello", max_tokens=-1)
        await until(lambda: len(collector.spans) == 2)
    [server], [client] = collector.of_kind(SERVER), collector.of_kind(CLIENT)
    assert (attributes(client)["error.type"], client.status.code) == ("400", ERROR)
    assert attributes(client)["gen_ai.provider.name"] == "vllm"
    assert "error.type" not in attributes(server)


async def test_sampling_leaves_out_new_traces_but_follows_the_client(tmp_path, collector):
    async with gateway_on_sims(tmp_path) as gateway:
        await retrace(gateway, endpoint=collector.url, sample=0)
        await gateway.chat("Hello")
        await gateway.chat("Hello", headers=CONTEXT)
        await until(lambda: collector.of_kind(SERVER))
    assert {span.trace_id.hex() for span in collector.spans} == {TRACE}


async def test_a_request_that_outlives_a_reload_and_its_client_is_still_traced(tmp_path, collector):
    async with gateway_on_sims(tmp_path, tracing={"endpoint": collector.url}) as gateway:
        gateway.engines[0].fault(cut="stall", after_chunks=1)
        async with gateway.stream(COMPLETIONS, prompt="Hello", max_tokens=9):
            await retrace(gateway)
        await until(lambda: len(collector.spans) == 2)
    assert attributes(collector.of_kind(CLIENT)[0])["http.response.status_code"] == 499


async def test_what_cannot_be_sent_is_refused_with_the_cure(tmp_path, collector, monkeypatch):
    async with gateway_on_sims(tmp_path) as gateway:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
        with pytest.raises(SettingsError, match=r"`grpc`.*tracing\.endpoint"):
            await retrace(gateway, enabled=True)
        monkeypatch.delitem(sys.modules, "prefixgate.gateway.relay.spans", raising=False)
        monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
        with pytest.raises(SettingsError, match=r"prefixgate\[otel\]"):
            await retrace(gateway, endpoint=collector.url)
        assert gateway.gateway.settings.tracing == TracingSettings()
        assert (await gateway.chat("Hello")).status_code == 200
