"""A gateway on real sockets: in the test's own event loop, or as `prefixgate serve`."""

import asyncio
import json
import os
import re
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

from prefixgate.config.loader import build_settings
from prefixgate.gateway.admin_key import CHALLENGE_HEADER, follow_directions, page_link
from prefixgate.gateway.runtime.service import serving
from tests.support.sim import MODEL, sim_engine
from tests.support.waiting import until, wait_until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
PROGRAM = [sys.executable, "-m", "prefixgate"]


def user(content):
    return {"role": "user", "content": content}


def events_of(stream):
    """The JSON of each event in the text of a stream."""
    lines = (line.removeprefix("data: ") for line in stream.split("\n") if line.startswith("data:"))
    return [json.loads(line) for line in lines if line != "[DONE]"]


def text_of(reply):
    """The first choice's text, from a chat or a completion, streamed or not."""
    streamed = reply.headers["content-type"].startswith("text/event-stream")
    chunks = events_of(reply.text) if streamed else [reply.json()]
    choices = [c for chunk in chunks for c in chunk["choices"] if c["index"] == 0]
    parts = (
        c.get("text") or (c.get("delta") or c.get("message") or {}).get("content") for c in choices
    )
    return "".join(filter(None, parts))


def read_log(path):
    lines = Path(path).read_bytes().split(b"\n")[:-1] if Path(path).exists() else []
    return [json.loads(line) for line in lines]


def settings_data(folder, models, **sections):
    """Settings with free ports, and with every file inside `folder`."""
    base = {
        "server": {"port": 0, "admin_port": 0, "workers": 1, "state_dir": str(folder / "state")},
        "token_log": {"path": str(folder / "tokens.jsonl")},
        "usage": {"path": str(folder / "usage.db")},
        "health": {"interval_s": 0.2, "log_dir": str(folder / "replicas")},
    }
    merged = {name: {**base.get(name, {}), **sections.get(name, {})} for name in base | sections}
    return {"models": models, **merged}


class Client:
    """Talks to a gateway, whichever way it was started."""

    def __init__(self, url, admin_url, log, model=MODEL, admin_key=None):
        self._admin_key = admin_key
        self.url, self.admin_url, self.log, self.model = url, admin_url, log, model
        self.http = httpx.AsyncClient(
            base_url=url,
            timeout=300,
            verify=False,
            trust_env=False,
            limits=httpx.Limits(max_connections=None),
        )

    async def post(self, path, body, **options):
        content = json.dumps({"model": self.model, **body})
        headers = {"content-type": "application/json", **options.pop("headers", {})}
        return await self.http.post(path, content=content, headers=headers, **options)

    async def chat(self, messages, headers=None, **fields):
        messages = [user(messages)] if isinstance(messages, str) else messages
        body = {"messages": messages, "max_tokens": 4, **fields}
        return await self.post(CHAT, body, headers=headers or {})

    async def complete(self, prompt, headers=None, **fields):
        body = {"prompt": prompt, "max_tokens": 4, **fields}
        return await self.post(COMPLETIONS, body, headers=headers or {})

    def stream(self, path, **body):
        return self.http.stream("POST", path, json={"model": self.model, "stream": True, **body})

    async def admin_key(self):
        """The one that the client was given, or else the gateway's own, found as commands do."""
        self._admin_key = self._admin_key or await self._find_admin_key()
        return self._admin_key

    async def _find_admin_key(self):
        headers = {CHALLENGE_HEADER: "test", "connection": "close"}
        reply = await self.http.head(self.admin_url + "/admin/", headers=headers)
        return follow_directions(reply.headers, "test", (reply.url.host, reply.url.port))

    async def page_link(self):
        return page_link(self.admin_url, await self.admin_key())

    async def admin(self, method, path, headers=None, **options):
        """Sends the admin key, unless `headers` hold a key. `http` sends none."""
        headers = httpx.Headers(headers)
        if "authorization" not in headers:
            headers.setdefault("x-api-key", await self.admin_key() or "")
        return await self.http.request(method, self.admin_url + path, headers=headers, **options)

    async def replicas(self):
        return (await self.admin("GET", "/admin/replicas")).json()

    async def in_flight(self):
        return sum(replica["in_flight"] for replica in await self.replicas())

    async def all_ready(self):
        return all(replica["state"] == "ready" for replica in await self.replicas())

    async def records(self, count):
        """The token log, once it holds `count` records."""
        return await until(lambda: len(found := read_log(self.log)) >= count and found)

    async def record_of(self, reply):
        wanted = reply.headers["x-request-id"]
        found = await until(lambda: [r for r in read_log(self.log) if r["request_id"] == wanted])
        return found[0]

    async def metric(self, name, **labels):
        """The sum over the series that have these labels."""
        families = text_string_to_metric_families((await self.admin("GET", "/metrics")).text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


class Inside:
    """The objects of a gateway that runs in this event loop."""

    def __init__(self, service):
        self.supervisor = service.supervisor
        self.locator, self.relay = (
            self.supervisor.core.part.locator,
            self.supervisor.relays[0].part.relay,
        )
        self.apply, self.reloader = self.locator.apply, self.locator.reloader

    fleet = property(lambda self: self.locator.running.fleet)
    core = property(lambda self: self.locator.running.core)

    def __getattr__(self, name):
        return getattr(self.relay, name)


@asynccontextmanager
async def gateway_with(folder, models, wait=True, **sections):
    """In this event loop. The client's `gateway` has its objects."""
    settings = build_settings(settings_data(folder, models, **sections), "the test")
    async with serving(settings) as service:
        client = Client(
            service.url,
            service.admin_url,
            settings.token_log.path,
            models[0]["name"],
            settings.server.admin_key,
        )
        client.gateway = Inside(service)
        async with client.http:
            endpoints = client.gateway.models.endpoints
            await until(lambda: not wait or all(e.replica.state == "ready" for e in endpoints()))
            yield client


@asynccontextmanager
async def gateway_before(folder, *engines, model=None, **sections):
    """In front of engines that are running. `engine_of(reply)` is the one that served a reply."""
    entry = {"name": MODEL, "tokenizer": "sim", "urls": [engine.url for engine in engines]}
    async with gateway_with(folder, [entry | (model or {})], **sections) as client:
        by_url = {engine.url: engine for engine in engines}

        def engine_of(reply):
            urls = {e.replica.id: e.replica.url for e in client.gateway.models.endpoints()}
            return by_url[urls[reply.headers["x-prefixgate-replica"]]]

        client.engine_of = engine_of
        client.engines = engines

        async def use(*others):
            models = [entry | (model or {}) | {"urls": [other.url for other in others]}]
            data = settings_data(
                folder, models, **{k: v for k, v in sections.items() if k != "wait"}
            )
            await client.gateway.apply(build_settings(data, "the test"))

        client.use = use
        yield client


@asynccontextmanager
async def gateway_on_sims(folder, count=1, flags=(), **options):
    async with AsyncExitStack() as stack:
        sims = [await stack.enter_async_context(sim_engine(*flags)) for _ in range(count)]
        yield await stack.enter_async_context(gateway_before(folder, *sims, **options))


class Process:
    """`prefixgate serve`, or something that becomes it."""

    def __init__(self, process, output_file):
        self.process, self._output_file = process, output_file
        self.url = self.admin_url = None

    @property
    def output(self):
        return self._output_file.read_text()

    def wait_for(self, pattern, within=60):
        def found():
            exited = self.process.poll() is not None
            match = re.search(pattern, self.output, re.MULTILINE)
            assert match or not exited, f"it exited:\n{self.output}"
            return match

        return wait_until(found, within)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)


@contextmanager
def gateway_process(folder, command, env=None, within=60):
    """Runs `command` in `folder`, and yields once it listens."""
    output = folder / "gateway.out"
    with output.open("wb") as file:
        process = subprocess.Popen(
            command, cwd=folder, stdout=file, stderr=file, env={**os.environ, **(env or {})}
        )
    running = Process(process, output)
    try:
        found = running.wait_for(r"Listening on (\S+), and for admin on (\S+)\.$", within)
        running.url, running.admin_url = found.groups()
        yield running
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(60)
        process.kill()
        process.wait()


@asynccontextmanager
async def served(folder, models, within=60, **sections):
    """`prefixgate serve` on a settings file, once all its replicas are ready."""
    config = folder / "prefixgate.yaml"
    data = settings_data(folder, models, **sections)
    config.write_text(yaml.safe_dump(data))
    with gateway_process(folder, [*PROGRAM, "serve", str(config)]) as running:
        client = Client(
            running.url,
            running.admin_url,
            data["token_log"]["path"],
            models[0]["name"],
            data["server"].get("admin_key"),
        )
        client.running, client.config = running, config
        async with client.http:
            await asyncio.to_thread(running.wait_for, "^curl ", within)
            await until(client.all_ready, within)
            yield client


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
