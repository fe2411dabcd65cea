"""Replicas on a real Ray cluster, through every kind of loss."""

import asyncio
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from itertools import count

import psutil
import pytest
import yaml
from yarl import URL

from prefixgate.replicas.launch.guard import PLUGINS
from prefixgate.replicas.launch.runtime_dir import SHARED_MEMORY
from tests.deploy.programs import run, unit_command
from tests.gateway.control.support import order, until_another_core
from tests.gateway.control.test_scaling import elastic, until_ready, users
from tests.replicas.ray.cluster import HEAD, RAY_PROGRAM, host, ray_cluster
from tests.support import vllm
from tests.support.gateway import (
    PROGRAM,
    Client,
    events_of,
    gateway_process,
    served,
    settings_data,
    text_of,
)
from tests.support.gateways import pids
from tests.support.texts import prose
from tests.support.waiting import until

pytestmark = [pytest.mark.real, pytest.mark.xdist_group("ray")]

RAY = {"address": f"{HEAD}:6379"}


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    with ray_cluster(tmp_path, monkeypatch) as made:
        yield made


@asynccontextmanager
async def agents(gateway, users=6):
    """Each asks about a text of its own, with a short pause. No request may fail."""
    replies, stopping = [], False

    async def ask(user):
        for turn in count():
            if stopping:
                return
            options = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 30}
            replies.append(await gateway.chat(f"{prose(user, 600)} Question {turn}?", **options))
            await asyncio.sleep(0.3)

    async def hit_rate_returns():
        start = len(replies)

        def high():
            usages = [events_of(reply.text)[-1]["usage"] for reply in replies[start:][-3 * users :]]
            cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
            return len(usages) == 3 * users and cached > 0.9 * sum(
                u["prompt_tokens"] for u in usages
            )

        await until(high, 90)

    asking = asyncio.gather(*map(ask, range(users)))
    try:
        yield hit_rate_returns
    finally:
        stopping = True
        await asking
    assert [r.text for r in replies if r.status_code != 200 or '"error"' in r.text] == []
    print(f"{len(replies)} requests, none lost")


async def until_serving(gateway, *numbers, within=120):
    """Waits for exactly one ready replica on each of these machines, with its KV events."""

    async def reached():
        reply = await gateway.admin("GET", "/admin/replicas")
        replicas = reply.json() if reply.is_success else []
        good = [each for each in replicas if each["state"] == "ready" and each["kv_events"]]
        hosts = Counter(URL(each["url"]).host for each in good)
        await asyncio.sleep(0.2)
        return hosts == Counter(map(host, numbers)) and len(good) == len(replicas) and good

    return {URL(each["url"]).host: each for each in await until(reached, within)}


async def kill_engine(gateway, pid):
    """Returns once the gateway has noticed."""

    async def noticed():
        await asyncio.sleep(0.2)
        return pid not in [each["pid"] for each in await gateway.replicas()]

    os.kill(pid, signal.SIGKILL)
    await until(noticed, 60)


async def until_problems(gateway, condition):
    async def reached():
        await asyncio.sleep(0.2)
        return condition(
            " ".join((await gateway.admin("GET", "/admin/status")).json()["ray_problems"])
        )

    await until(reached, 120)


def pids_of(replicas):
    return {each["pid"] for each in replicas.values()}


def listening(cluster, number):
    """The ports of that machine on which our processes listen beyond loopback, and their pids."""
    ours = {each.pid for each in cluster.ours(number)} - {it.pid for it in cluster.actors(number)}
    table = run(*cluster.machine(number), "ss", "-Hltnp")
    rows = [(row.split()[3], int(re.search(r"pid=(\d+)", row)[1])) for row in table.splitlines()]
    return {
        int(address.rpartition(":")[2]): pid
        for address, pid in rows
        if pid in ours and "127.0.0.1" not in address
    }


def check_closed_to_others(cluster, replica):
    """Only the engine and the agent listen, and from another machine both ask for their keys."""
    url = URL(replica["url"])
    ports = listening(cluster, int(url.host.rpartition(".")[2]))
    [agent_port] = ports.keys() - {url.port}
    outside = cluster.machine(9)
    curl = [*outside, "curl", "-s", "--noproxy", "*", "-o", "/dev/null", "-w", "%{http_code}"]
    assert run(*curl, f"{url}/health") == "200"
    for path in ("metrics", "kv_event_sources", "v1/models"):
        assert run(*curl, f"{url}/{path}") == "401"
    for path in ("invocations", "tokenize", "pause", "collective_rpc", "v1/completions"):
        assert run(*curl, "-d", "{}", f"{url}/{path}") == "401"
    ask = (
        "import socket; from prefixgate.replicas.ray import node, wire; "
        f"s = socket.create_connection(('{url.host}', {agent_port})); "
        "s.sendall(b'0' * wire.KEY_BYTES + wire.framed(node.Watch())); print(s.recv(99))"
    )
    assert run(*outside, sys.executable, "-c", ask).strip() == "b''"


@pytest.mark.timeout(600)
async def test_no_request_is_lost_whatever_happens_to_the_cluster(cluster, tmp_path):
    for number in (1, 2, 3):
        cluster.start(number)
    cache = {"host_mb": 64, "disk": str(tmp_path / "kv")}
    model = {"name": "m", "engine": "sim", "control": True, "cache": cache}
    async with served(tmp_path, [model], within=120, ray=RAY, server={"workers": 2}) as gateway:
        first = await until_serving(gateway, 1, 2, 3)
        nodes = (await gateway.admin("GET", "/admin/status")).json()["ray_nodes"]
        assert {it["host"]: it["replicas"] for it in nodes if it["replicas"]} == {
            name: [replica["id"]] for name, replica in first.items()
        }
        async with agents(gateway) as hit_rate_returns:
            await hit_rate_returns()
            await asyncio.to_thread(check_closed_to_others, cluster, first[host(2)])

            await kill_engine(gateway, first[host(2)]["pid"])
            again = (await until_serving(gateway, 1, 2, 3))[host(2)]
            assert "signal 9" in again["last_failure"]["cause"]
            assert "Its last lines" in again["last_failure"]["output"]
            await hit_rate_returns()

            cluster.kill_machine(3)
            await until_serving(gateway, 1, 2)
            await hit_rate_returns()

            await asyncio.to_thread(cluster.start, 4)
            engines = pids_of(await until_serving(gateway, 1, 2, 4))
            await hit_rate_returns()

            await asyncio.to_thread(cluster.stop_ray, 1)
            await until(lambda: not (cluster.actors() or any(map(cluster.has_raylet, (2, 4)))), 120)
            await until_problems(gateway, lambda text: "Running replicas keep serving" in text)
            await kill_engine(gateway, again["pid"])  # A restart needs no head.
            before, engines = engines, pids_of(await until_serving(gateway, 1, 2, 4))
            assert before - engines == {again["pid"]}
            await hit_rate_returns()

            for number in (1, 2, 4):
                await asyncio.to_thread(cluster.stop_ray, number)
                await asyncio.to_thread(cluster.start, number)
            await until_problems(gateway, lambda text: not text)
            assert len(cluster.actors()) == 3
            assert pids_of(await until_serving(gateway, 1, 2, 4)) == engines

            (folder := tmp_path / "successor").mkdir()
            command = [*PROGRAM, "serve", "--take-over", str(gateway.config)]
            with ExitStack() as stack:
                successor = gateway_process(folder, command)
                running = await asyncio.to_thread(stack.enter_context, successor)
                await asyncio.to_thread(gateway.running.process.wait, 120)
                assert pids_of(await until_serving(gateway, 1, 2, 4)) == engines
                await until_problems(gateway, lambda text: not text)
                await hit_rate_returns()

                await asyncio.to_thread(cluster.stop_ray, 4)
                await until_serving(gateway, 1, 2)
                await until(lambda: not cluster.leftovers(4), 60)
                await hit_rate_returns()
                last_step = stack.pop_all()
        last_step.close()
        assert "Traceback" not in gateway.running.output + running.output
    await until(lambda: not cluster.leftovers(1) + cluster.leftovers(2), 30)


def refusal(folder, **env):
    """What `serve` says before it exits, as it does for settings that cannot be met."""
    config = folder / "refused.yaml"
    config.write_text(
        yaml.safe_dump(settings_data(folder, [{"name": "m", "engine": "sim"}], ray=RAY))
    )
    done = subprocess.run(
        [*PROGRAM, "serve", config], env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == 2, done.stderr
    assert "Traceback" not in done.stderr
    print(done.stderr)
    return done.stderr


@pytest.mark.long
@pytest.mark.timeout(400)
async def test_a_cluster_that_cannot_be_used_is_refused_with_the_reason(cluster, tmp_path):
    assert "Check that it runs" in refusal(tmp_path)

    cluster.start(1, RAY_AUTH_MODE="disabled")
    assert "RAY_AUTH_MODE=token" in refusal(tmp_path)
    assert "runs without a token" in refusal(tmp_path, RAY_AUTH_MODE="disabled")
    cluster.stop_ray(1)

    (other := tmp_path / "other/prefixgate-9.9.dist-info").mkdir(parents=True)
    (other / "METADATA").write_text("Name: prefixgate\nVersion: 9.9\n")
    cluster.start(1, PYTHONPATH=str(other.parent))
    assert f"The node {HEAD} has prefixgate 9.9" in refusal(tmp_path)
    assert "token" in refusal(tmp_path, RAY_AUTH_TOKEN="another").lower()

    cluster.start(2)
    async with served(tmp_path, [{"name": "m", "engine": "sim"}], ray=RAY) as gateway:
        await until_serving(gateway, 2)
        await until_problems(gateway, lambda text: "has prefixgate 9.9" in text)
        cluster.set_cable(2, "down")  # A node that is cut off ends its engines by itself.
        await until(lambda: not cluster.leftovers(2), 90)


_OTHER_JOB = """
import sys, ray
ray.init(sys.argv[1])
class Job:
    def gpus(self):
        return ray.get_gpu_ids()
actor = ray.remote(num_gpus=1, num_cpus=0)(Job).remote()
print("has", *ray.get(actor.gpus.remote()), flush=True)
sys.stdin.read()
"""


@contextmanager
def another_job():
    """It holds one GPU of the cluster, whose number this gives."""
    command = [sys.executable, "-c", _OTHER_JOB, RAY["address"]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        yield next(line for line in job.stdout if line.startswith("has ")).split()[1]


def devices(replica):
    return psutil.Process(replica["pid"]).environ()["CUDA_VISIBLE_DEVICES"]


@pytest.mark.long
@pytest.mark.timeout(400)
async def test_gpus_are_shared_with_other_jobs_and_the_same_ones_are_held_again(cluster, tmp_path):
    cluster.start(1, gpus=0)
    cluster.start(2, gpus=4)
    models = [
        {"name": "wide", "engine": "sim", "replicas": 1, "gpus_per_replica": 2},
        {"name": "half", "engine": "sim", "replicas": 2, "gpus_per_replica": 0.5},
        {"name": "cpu", "engine": "sim", "replicas": 1, "gpus_per_replica": 0},
    ]
    with ExitStack() as job:
        taken = job.enter_context(another_job())
        async with served(tmp_path, models, ray=RAY, health={"orphan_s": 300}) as gateway:
            before = await gateway.replicas()
            wide, half, other_half, cpu = map(devices, before)
            assert (half, cpu) == (other_half, "")
            assert sorted([taken, half, *wide.split(",")]) == ["0", "1", "2", "3"]
            job.close()

            cluster.stop_ray(1)
            cluster.stop_ray(2)
            for process in [
                *gateway.running.descendants(),
                psutil.Process(gateway.running.process.pid),
            ]:
                with suppress(psutil.Error):
                    if not any(
                        "replicas.launch" in it or "tunnel" in it for it in process.cmdline()
                    ):
                        process.kill()
            (folder := tmp_path / "next").mkdir()
            command = [*PROGRAM, "serve", str(gateway.config)]
            with gateway_process(folder, command) as running:  # The head is still down.
                gateway.admin_url, gateway.http.base_url = running.admin_url, running.url
                await until(gateway.all_ready)
                assert {it["pid"] for it in await gateway.replicas()} == {
                    it["pid"] for it in before
                }
                cluster.start(1, gpus=0)
                cluster.start(2, gpus=4)
                await until_problems(gateway, lambda text: not text)
                await until(lambda: len(cluster.actors()) == 3)
                with another_job() as free:
                    assert free == taken
    await until(lambda: not cluster.leftovers())


@pytest.mark.timeout(400)
async def test_models_scale_roll_sleep_and_take_weights_and_a_killed_gateway_leaves_nothing(
    cluster, tmp_path
):
    cluster.start(1, gpus=0)
    cluster.start(2, gpus=2)
    cache = {"host_mb": 64, "disk": str(tmp_path / "kv")}
    models = [
        {"name": "a", "engine": "sim", "control": True, "cache": cache, **elastic(1, 2, 600)},
        {"name": "b", "engine": "sim", "replicas": 1, "idle": {"after_s": 1}},
    ]
    async with served_unready(tmp_path, models) as gateway:
        await until_ready(gateway, a=1, b=0)
        async with users(gateway, 12):
            await until_ready(gateway, a=2, b=0)
            assert (await gateway.complete("Once", model="b")).status_code == 200
            await until_ready(gateway, a=2, b=0)

            [core] = await pids(gateway, "core")
            os.kill(core, signal.SIGKILL)
            await until_another_core(gateway, core)
            await until_ready(gateway, a=2)

            models[0]["args"] = [*models[0]["args"], "--seed", "7"]
            data = yaml.safe_load(gateway.config.read_text()) | {"models": models}
            gateway.config.write_text(yaml.safe_dump(data))

            async def rolled():
                replicas = [it for it in await gateway.replicas() if it["model"] == "a"]
                with suppress(psutil.Error):
                    lines = [it["pid"] and psutil.Process(it["pid"]).cmdline() for it in replicas]
                    return all("--seed" in (line or ()) for line in lines)

            await until(rolled, 90)
            await until_ready(gateway, a=2)

        def blocks():
            return list((tmp_path / "kv").rglob("*.bin"))

        await gateway.complete(prose(1, 900))
        await until(blocks)
        await order(gateway, "weights/reload", model="a", path=str(tmp_path), version="v1")
        assert blocks() == []
        assert len(cluster.actors()) == 2
        gateway.running.process.kill()
        await until(lambda: not cluster.leftovers(), 60)
        assert "Traceback" not in gateway.running.output


@asynccontextmanager
async def served_unready(folder, models):
    """`served`, for models of which some go idle at once."""
    config = folder / "prefixgate.yaml"
    data = settings_data(folder, models, ray=RAY, server={"workers": 2})
    config.write_text(yaml.safe_dump(data))
    with gateway_process(folder, [*PROGRAM, "serve", str(config)]) as running:
        client = Client(
            running.url, running.admin_url, data["token_log"]["path"], models[0]["name"]
        )
        client.running, client.config = running, config
        async with client.http:
            yield client


@pytest.fixture
def weights():
    """It must come before `cluster`, whose machines reach nothing else."""
    return str(vllm.download(vllm.MODEL))


@pytest.mark.timeout(vllm.START_S)
async def test_real_vllm_serves_through_ray_with_a_host_tier(weights, cluster, tmp_path):
    cluster.start(1, cpus=0)
    cluster.start(2)
    model = {
        "name": "m",
        "source": weights,
        "gpus_per_replica": 0,
        "command": [vllm.program(), "serve"],
        "args": [*vllm.ARGS, "--num-gpu-blocks-override", 16, "--max-model-len", 448],
        "env": {
            k: v for k, v in vllm.ENV.items() if k not in ("VLLM_HOST_IP", "GLOO_SOCKET_IFNAME")
        },
        "cache": {"host_mb": 56},
    }
    shared_memory = set(SHARED_MEMORY.glob("vllm_*"))
    async with served(tmp_path, [model], vllm.START_S, ray=RAY) as gateway:
        [replica] = (await until_serving(gateway, 2)).values()
        greedy = {"max_tokens": 4, "temperature": 0}
        first, *_, again = [await gateway.chat(prose(n, 270), **greedy) for n in (1, 2, 3, 1)]
        assert text_of(again) == text_of(first)
        record = await gateway.record_of(again)
        assert record["expected_tiers"]["host"] > 0
        assert record["cached_tokens"] >= record["prompt_tokens"] - vllm.BLOCK_SIZE

        async def counted():
            return await gateway.metric("prefixgate_tier_cached_tokens_total", tier="host")

        await until(counted)
        await asyncio.to_thread(check_closed_to_others, cluster, replica)
    await until(lambda: not cluster.leftovers())
    await until(lambda: set(SHARED_MEMORY.glob("vllm_*")) <= shared_memory)


@pytest.mark.long
@pytest.mark.timeout(300)
async def test_the_recipe_for_systemd_forms_a_cluster_that_doctor_passes(cluster, tmp_path):
    for number, role in ((1, "--head"), (2, f"--address={HEAD}:6379")):
        own = f"{role} --node-ip-address={host(number)} --num-gpus=1"
        command, _ = unit_command("prefixgate-ray.service", RAY_ARGS=own)
        cluster.run_on(number, [RAY_PROGRAM, *command[1:]], tmp_path / f"unit-{number}.out")
        await until(lambda n=number: cluster.has_raylet(n), 60)
    models = [{"name": "m", "engine": "sim", "gpus_per_replica": 1}]
    async with served(tmp_path, models, ray={"address": "auto"}) as gateway:
        await until_serving(gateway, 1, 2)
    await until(lambda: not cluster.leftovers())
    run(*PROGRAM, "doctor", gateway.config)  # It exits with 0 only if nothing is broken.
    await until(lambda: not cluster.leftovers())


@pytest.mark.timeout(120)
@pytest.mark.parametrize("events", ["false", "true"])
async def test_the_unit_for_a_replica_on_another_machine_serves(cluster, tmp_path, events):
    stated = {"MODEL": "m", "LISTEN": host(2), "VLLM_API_KEY": "secret", "KV_EVENTS": events}
    command, env = unit_command("prefixgate-remote-replica@.service", "3", **stated)
    env |= {"PYTHONPATH": str(PLUGINS), "HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    simulated = [sys.executable, "-m", "prefixgate.replicas.sim", *command[1:]]
    cluster.run_on(2, simulated, tmp_path / "unit.out", **env)
    url = f"http://{host(2)}:8103"
    model = {"name": "m", "urls": [url], "api_key": "secret", "tokenizer": "sim"}
    async with served(tmp_path, [model]) as gateway:
        *_, again = [await gateway.chat(prose(1, 300)) for _ in range(2)]
        assert (await gateway.record_of(again))["expected_cached_tokens"] > 0
        assert (await gateway.http.post(f"{url}/tokenize", json={})).status_code == 401
        assert {*listening(cluster, 2)} == {8103, *((15300, 15350) if events == "true" else ())}
        if events == "true":
            await until_serving(gateway, 2)


@pytest.mark.timeout(180)
async def test_check_and_status_say_what_the_cluster_lacks(cluster, tmp_path):
    def check():
        done = subprocess.run([*PROGRAM, "check", config], capture_output=True, check=True)
        return done.stdout.decode()

    config, too_large = tmp_path / "check.yaml", "needs 4 GPUs on one node, and the largest has 2"
    models = [{"name": "m", "engine": "sim", "gpus_per_replica": 4}]
    config.write_text(yaml.safe_dump(settings_data(tmp_path, models, ray={})))
    assert re.search("This machine cannot serve it.* with `ray start`", check())
    config.write_text(yaml.safe_dump(settings_data(tmp_path, models, ray=RAY)))
    cluster.start(1, gpus=2)
    for said in "2 GPUs on 1 node, with 2 free", too_large, "at least 4 GPUs,":
        assert said in check()
    async with served_unready(tmp_path, models) as gateway:

        async def explained():
            return any(too_large in each["problem"] for each in await gateway.replicas())

        await until(explained, 60)
        status = (await gateway.admin("GET", "/admin/status")).json()
        node = {"host": host(1), "gpus": 2, "free": 2, "problem": None, "replicas": []}
        assert node in status["ray_nodes"]
        assert any(too_large in it["text"] for it in status["verdict"]["findings"])
