"""Behind a real nginx that buffers, as it does by default, and gives up after 20 s of silence."""

import asyncio
import subprocess
from contextlib import contextmanager, suppress
from time import monotonic

import httpx
import pytest

from tests.support.gateway import CHAT, events_of, gateway_with, user
from tests.support.programs import program
from tests.support.sim import sim_engine
from tests.support.waiting import free_port, until

pytestmark = pytest.mark.real

WAIT_S = 60
CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
http {
  access_log off; client_body_temp_path .; proxy_temp_path .;
  fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  server { listen 127.0.0.1:%d; location / { proxy_pass %s; proxy_read_timeout 20s; } }
}
"""


@contextmanager
def nginx_before(folder, url):
    port = free_port()
    (folder / "nginx.conf").write_text(CONFIG % (port, url))
    command = [program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    with subprocess.Popen(command) as process:
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


async def test_a_long_wait_in_a_prefill_or_in_the_queue_completes(tmp_path):
    port, speed = free_port(), ("--sim-speed", 0.1)

    async def ask(model, engines):
        body = {"model": model, "messages": [user("Hi")], "max_tokens": 30, "stream": True}
        began, text, live = monotonic(), "", None
        async with gateway.http.stream("POST", url + CHAT, json=body) as reply:
            async for piece in reply.aiter_text():
                text += piece
                if live is None and '"delta"' in text:
                    live = engines[0].in_flight
        return (
            monotonic() - began >= WAIT_S,
            live,
            events_of(text)[-1]["choices"][0]["finish_reason"],
        )

    async def listens():
        with suppress(httpx.TransportError):
            return (await gateway.http.get(f"{url}/health")).is_success

    async with sim_engine(*speed, model="slow") as slow:
        models = [
            {"name": "slow", "urls": [slow.url]},
            {"name": "late", "urls": [f"http://127.0.0.1:{port}"]},
        ]
        async with gateway_with(
            tmp_path, models, False, server={"keepalive_in_queue": True}
        ) as gateway:
            with nginx_before(tmp_path, gateway.url) as url:
                await until(listens)
                slow.fault(hang=True)
                later = []
                asking = asyncio.gather(ask("slow", [slow]), ask("late", later))
                await asyncio.sleep(WAIT_S + 1)
                slow.fault()
                async with sim_engine(*speed, "--port", port, model="late") as late:
                    later.append(late)
                    assert await asking == [(True, 1, "length")] * 2
