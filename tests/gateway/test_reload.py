import asyncio
import signal
import subprocess
from contextlib import asynccontextmanager

import pytest
import yaml
from msgspec.structs import replace

from prefixgate.config.errors import SettingsError
from prefixgate.config.loader import load_settings
from prefixgate.gateway.runtime.reload import SettingsFile
from prefixgate.gateway.runtime.service import serving
from tests.support.gateway import PROGRAM, Client, Inside, served, settings_data
from tests.support.sim import MODEL, sim_engine
from tests.support.traffic import under_load
from tests.support.waiting import until


@asynccontextmanager
async def live(folder, models):
    """`write` saves the settings file, and `reload` then asks the gateway to apply it."""
    path = folder / "prefixgate.yaml"

    def text(models=models, **sections):
        return yaml.safe_dump(settings_data(folder, models, **sections))

    async def reload(content=None, **changes):
        path.write_text(text(**changes) if content is None else content)
        return await client.admin("POST", "/admin/reload")

    path.write_text(text())
    async with serving(
        load_settings(path),
        SettingsFile(path, lambda in_use: load_settings(path, key_files_in_use=in_use)),
    ) as service:
        client = Client(service.url, service.admin_url, folder / "tokens.jsonl")
        client.gateway, client.path, client.text, client.reload = (
            Inside(service),
            path,
            text,
            reload,
        )
        async with client.http:
            await until(client.all_ready)
            yield client


@pytest.fixture
async def gateway(tmp_path):
    async with sim_engine("--sim-speed", 5) as a, sim_engine("--sim-speed", 5) as b:
        model = {"name": MODEL, "urls": [a.url, b.url]}
        async with live(tmp_path, [model]) as gateway:
            gateway.entry, gateway.engines = model, [a, b]
            yield gateway


class Unwilling:
    def __init__(self, settings):
        raise RuntimeError("not today")

    def costs(self, request, candidate):
        return {}


class OnlyOnce:
    made = 0

    def __init__(self, settings):
        type(self).made += 1
        assert self.made == 1

    def costs(self, request, candidate):
        return {}


async def policy(gateway):
    reply = await gateway.admin("POST", "/admin/route", json={"prompt": "hi"})
    return reply.json()["decision"]["policy"]


@pytest.mark.slow
async def test_a_hundred_good_and_bad_reloads_fail_no_request_and_keep_the_index(gateway):
    good = [{"routing": {"policy": "prefix"}}, {"routing": {"reuse_weight": 9, "queue": "off"}}]
    bad = [{"content": gateway.text()[:37] + "["}, {"routing": {"hashing": "token"}}]
    async with under_load(gateway) as traffic:
        await traffic.more(8)
        start, before = len(traffic.replies), traffic.hit_rate(8)
        for turn in range(50):
            assert (await gateway.reload(**good[turn % 2])).status_code == 200
            assert (await gateway.reload(**bad[turn % 2])).status_code == 400
        await traffic.more(8)
    assert traffic.hit_rate(start) >= 0.98 * before > 0.9
    assert all(float(r.headers["x-prefixgate-match"]) > 0.8 for r in traffic.replies[start:])


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"routing": {"policy": "prefix", "chunk_bytes": 64}}, "cannot be compared"),
        ({"routing": {"policy": "prefx"}}, "prefix"),
        ({"routing": {"max_index_blocks": 10**20}}, "too large"),
        ({"routing": {"policy": f"{__name__}:Unwilling"}}, "not today"),
        ({"health": {"log_dir": "/dev/null/logs"}}, "/dev/null/logs"),
        ({"token_log": {"path": "/dev/null/log"}}, "/dev/null/log"),
        ({"extra": {"name": "b", "command": ["no-such-program"]}}, "no-such-program"),
    ],
)
async def test_refused_settings_change_nothing_and_say_why(gateway, wrong, cause):
    wrong = {"routing": {"policy": "prefix"}, "server": {"api_keys": ["k"]}, **wrong}
    fewer = {**gateway.entry, "urls": gateway.entry["urls"][:1]}
    wrong["models"] = [fewer, *filter(None, [wrong.pop("extra", None)])]
    reply = await gateway.reload(**wrong)
    assert (reply.status_code, cause in reply.text) == (400, True)
    assert cause in gateway.gateway.reloader.refusal
    assert (await policy(gateway), list(gateway.gateway.models.by_name)) == ("cost", [MODEL])
    assert (await gateway.record_of(await gateway.chat("hi")))["status"] == 200
    assert [replica["state"] for replica in await gateway.replicas()] == ["ready"] * 2


async def test_a_reload_constructs_a_policy_once_and_before_it_commits(gateway, monkeypatch):
    monkeypatch.setattr(OnlyOnce, "made", 0)
    routing = replace(gateway.gateway.settings.routing, policy=f"{__name__}:OnlyOnce")
    await gateway.gateway.apply(replace(gateway.gateway.settings, routing=routing))
    assert await policy(gateway) == routing.policy


async def test_settings_that_are_being_checked_are_not_given_to_a_next_core(gateway, monkeypatch):
    core, given = gateway.gateway.supervisor.core, []

    async def refuse(settings):
        given.extend([(await core.status()).settings, gateway.gateway.supervisor.boot.settings])
        raise SettingsError("not these")

    monkeypatch.setattr(gateway.gateway.fleet, "prepare", refuse)
    assert (await gateway.reload(routing={"policy": "prefix"})).status_code == 400
    assert {settings.routing.policy for settings in given if settings} == {"cost"}


async def test_keys_limits_and_the_log_change_at_once(gateway, tmp_path):
    server, log = {"api_keys": ["k"], "max_body_mb": 0.001}, tmp_path / "moved.jsonl"
    await gateway.reload(server=server, token_log={"path": str(log)})
    gateway.log = log
    assert (await gateway.chat("hi")).status_code == 401
    assert (await gateway.chat("x" * 2000, {"x-api-key": "k"})).status_code == 413
    assert (await gateway.record_of(await gateway.chat("hi", {"x-api-key": "k"})))["status"] == 200


async def test_models_come_and_go_and_an_open_request_finishes(gateway):
    async with sim_engine(model="new") as new:
        for sim in gateway.engines:
            sim.fault(hang=True)
        open_request = asyncio.create_task(gateway.chat("hi"))
        await until(gateway.in_flight)
        await gateway.reload(models=[{"name": "new", "urls": [new.url]}])
        assert (await gateway.chat("hi", model="new")).status_code == 200
        assert (await gateway.chat("hi")).status_code == 404
        for sim in gateway.engines:
            sim.fault()
        assert (await open_request).status_code == 200
        await until(lambda: list(gateway.gateway.models.by_name) == ["new"])
        await gateway.reload()
        assert (await gateway.chat("hi")).status_code == 200


async def test_a_save_is_noticed_in_place_by_rename_and_through_a_swapped_link(gateway, tmp_path):
    path, spare, folder = gateway.path, tmp_path / "spare", tmp_path / "data"

    def in_place(text):
        path.write_text(text)

    def by_rename(text):
        spare.write_text(text)
        spare.replace(path)

    def as_config_map(text):
        folder.mkdir()
        (folder / "file").write_text(text)
        spare.symlink_to(folder / "file")
        spare.replace(path)

    for save, name in ((in_place, "prefix"), (by_rename, "least_busy"), (as_config_map, "cost")):
        save(gateway.text(routing={"policy": name}))
        await until(lambda name=name: gateway.gateway.settings.routing.policy == name)
        assert await policy(gateway) == name


async def test_scaling_from_two_to_four_to_one_replica_fails_no_request(tmp_path):
    def models(replicas):
        return [{"name": MODEL, "engine": "sim", "replicas": replicas}]

    async def states():
        return [replica["state"] for replica in await gateway.replicas()]

    async with live(tmp_path, models(2)) as gateway, under_load(gateway) as traffic:
        for count in (4, 1):
            assert (await gateway.reload(models=models(count))).status_code == 200

            async def settled(count=count):
                return await states() == ["ready"] * count

            await until(settled, 60)
            await traffic.more(8)


async def test_sighup_and_the_command_reload_a_running_gateway(tmp_path):
    async with (
        sim_engine() as sim,
        served(tmp_path, [{"name": MODEL, "urls": [sim.url]}]) as gateway,
    ):
        gateway.running.process.send_signal(signal.SIGHUP)
        await until(lambda: "are in force" in gateway.running.output)

        gateway.config.write_text(gateway.config.read_text() + "routing:\n  polcy: prefix\n")
        command = [*PROGRAM, "reload", "--admin-url", gateway.admin_url]
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
        assert (done.returncode, "`policy`" in done.stderr) == (1, True)
        assert "The old settings stay in force" in gateway.running.output


async def test_scaling_down_with_arguments_that_fail_keeps_serving_and_shows_it(tmp_path):
    model = {"name": MODEL, "engine": "sim", "replicas": 2}
    async with live(tmp_path, [model]) as gateway:
        await gateway.reload(models=[{**model, "replicas": 1, "args": ["--sim-no-such-flag"]}])

        async def rolled_back():
            assert gateway.gateway.ready
            return [replica["state"] for replica in await gateway.replicas()] == ["ready"]

        await until(rolled_back, 60)
        status = (await gateway.admin("GET", "/admin/status")).json()
        assert "did not start" in status["settings"]["problem"]
        assert await gateway.metric("prefixgate_settings_in_force") == 0
        await gateway.reload(models=[{**model, "replicas": 1}])
        assert await gateway.metric("prefixgate_settings_in_force") == 1
