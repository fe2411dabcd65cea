"""Running the doctor, and a simulated engine whose replies a test can alter."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web

from prefixgate.config.loader import build_settings
from prefixgate.gateway.doctor.examination import examine
from tests.support.sim import MODEL, sim_engine

COMMAND = [sys.executable, "-m", "prefixgate", "doctor"]


async def reports_on(*urls, model=None, **sections):
    models = [{"name": MODEL, "urls": list(urls), **(model or {})}]
    reports = await examine(build_settings({"models": models, **sections}, "the test"))
    return [{finding.check: finding for finding in report.findings} for report in reports]


async def findings_on(url, **settings):
    (findings,) = await reports_on(url, **settings)
    return findings


async def findings_with(*flags, **settings):
    async with sim_engine(*flags) as sim:
        return await findings_on(sim.url, **settings)


def troubles(findings):
    return {name: f.level for name, f in findings.items() if f.level in ("warning", "broken")}


def events_flag(folder, replay=True):
    config = {"enable_kv_cache_events": True, "endpoint": f"ipc://{folder}/e"}
    if replay:
        config["replay_endpoint"] = f"ipc://{folder}/r"
    return "--kv-events-config", json.dumps(config)


async def run_doctor(*args, **options):
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(*COMMAND, *map(str, args), **pipes, **options)
    out, err = await process.communicate()
    return process.returncode, out.decode(), err.decode()


@asynccontextmanager
async def altered(*flags, replies=None, edit=lambda body: None):
    """`replies` maps a path to its (status, body), and `edit` changes requests in place."""
    replies = {} if replies is None else replies

    async def handle(request):
        if request.path in replies:
            status, body = replies[request.path]
            return web.Response(status=status, body=body)
        body = await request.json() if request.can_read_body else None
        if body:
            edit(body)
        async with session.request(request.method, sim.url + request.path, json=body) as reply:
            return web.Response(status=reply.status, body=await reply.read())

    async with sim_engine(*flags) as sim, aiohttp.ClientSession() as session:
        runner = web.ServerRunner(web.Server(handle), shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        try:
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()
