"""The admin key that a gateway makes for itself."""

import asyncio
import os
import stat
import subprocess

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from click.testing import CliRunner

from prefixgate.gateway.admin_key import CHALLENGE_HEADER
from prefixgate.gateway.cli.main import main
from tests.support.gateway import PROGRAM, gateway_on_sims, served
from tests.support.sim import MODEL, sim_engine


async def command(*words):
    return await asyncio.to_thread(CliRunner().invoke, main, words)


async def test_with_no_admin_key_the_port_asks_for_one_that_only_its_owner_can_read(tmp_path):
    file = tmp_path / "state" / "admin_key"
    async with gateway_on_sims(tmp_path, server={"api_keys": ["k"]}) as gateway:
        key, url = file.read_text().strip(), f"{gateway.admin_url}/admin/requests"
        for offered, status in (("", 401), ("k", 401), (key, 200)):
            reply = await gateway.http.get(url, headers={"x-api-key": offered})
            assert reply.status_code == status
        shown = await command("status", "--admin-url", gateway.admin_url)
        assert f"{gateway.admin_url}/#key={key}" in shown.output
    assert [stat.S_IMODE(each.stat().st_mode) for each in (file, file.parent)] == [0o600, 0o700]
    async with gateway_on_sims(tmp_path) as gateway:
        assert await gateway.admin_key() == key
        file.unlink()
        shown = await command("status", "--admin-url", gateway.admin_url)
        assert (shown.exit_code, str(file) in shown.output) == (1, True)
        assert "--admin-key" in shown.output


@pytest.mark.parametrize("admin_key", [None, "a"])
async def test_anonymous_admin_is_for_loopback_alone(tmp_path, admin_key):
    server = {"allow_anonymous_admin": True, "admin_key": admin_key}
    async with gateway_on_sims(tmp_path, server=server) as gateway:
        url = f"{gateway.admin_url}/admin/replicas"
        assert (await gateway.http.get(url)).status_code == 200
        reply = await gateway.http.get(url, headers={"host": "other.example"})
        assert reply.status_code == (401 if admin_key else 403)


async def test_a_command_gives_the_key_to_no_other_port(tmp_path):
    async with gateway_on_sims(tmp_path) as gateway:
        received = []

        async def pass_on(request):
            received.extend(request.headers.values())
            challenge = {CHALLENGE_HEADER: request.headers.get(CHALLENGE_HEADER, "")}
            real = await gateway.http.get(gateway.admin_url + request.path, headers=challenge)
            return web.Response(status=real.status_code, body=real.content, headers=real.headers)

        async with RawTestServer(pass_on) as other:
            shown = await command("status", "--admin-url", str(other.make_url("")))
        assert (shown.exit_code, "No admin key could be read" in shown.output) == (1, True)
        assert await gateway.admin_key() not in " ".join(received)


async def test_the_start_prints_the_key_only_where_others_cannot_read_it(tmp_path):
    tmp_path.chmod(0o700)
    async with sim_engine() as sim:
        async with served(tmp_path, [{"name": MODEL, "urls": [sim.url]}]) as gateway:
            assert await gateway.page_link() in gateway.running.output
            key = await gateway.admin_key()
        serve = [*PROGRAM, "serve", gateway.config]
        piped = await asyncio.create_subprocess_exec(*serve, stdout=subprocess.PIPE)
        try:
            line = (await piped.stdout.readline()).decode()
        finally:
            piped.terminate()
            await piped.wait()
    assert line.startswith("Status page: http")
    assert key not in line


async def test_check_reports_an_unusable_state_dir_and_creates_none(tmp_path):
    config = tmp_path / "prefixgate.yaml"
    for folder, exit_code in ((tmp_path / "new" / "state", 0), (f"{os.devnull}/state", 2)):
        config.write_text(f"models: [{{name: m, engine: sim}}]\nserver: {{state_dir: {folder}}}")
        shown = await command("check", str(config))
        assert (shown.exit_code, "state_dir" in shown.output) == (exit_code, bool(exit_code))
    assert not (tmp_path / "new").exists()
