"""The metrics, the dashboard and the alerts, under a real Prometheus and promtool."""

import json
import math
import re
import subprocess
from contextlib import asynccontextmanager

import httpx
import pytest
import yaml

from tests.support.gateway import gateway_with
from tests.support.programs import ROOT, program
from tests.support.waiting import free_port, until

pytestmark = pytest.mark.real

FOLDER = ROOT / "deploy" / "prometheus"
RULES = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((ROOT / "deploy" / "grafana" / "dashboard.json").read_text())


def promtool(*args, stdin=None):
    command = [program("promtool"), *args]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def dashboard_queries():
    for panel in DASHBOARD["panels"]:
        for target in panel.get("targets", ()):
            yield target["expr"].replace("$model", ".*").replace("$__rate_interval", "5m")


def names_in(query):
    """Every word that is not in a selector, a range or a grouping, and not a function."""
    bare = re.sub(r"\{.*?\}|\[.*?\]|\w+ by \(.*?\)|\w+\(", " ", query)
    return set(re.findall(r"[a-zA-Z_][\w:]*", bare))


@asynccontextmanager
async def prometheus(folder, gateway):
    """On the settings that deploy/ has, but for the gateway's ports and key, and the intervals."""
    config = yaml.safe_load((FOLDER / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(FOLDER / name) for name in config["rule_files"]]
    for job in config["scrape_configs"]:
        url = gateway.url
        if "authorization" in job:
            url, job["authorization"] = (
                gateway.admin_url,
                {"credentials": await gateway.admin_key()},
            )
        job["static_configs"] = [{"targets": [url.removeprefix("http://")]}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    command = [program("prometheus"), f"--web.listen-address={address}", "--log.level=warn"]
    command += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            async with httpx.AsyncClient(trust_env=False, timeout=30) as client:

                async def ask(path, **query):
                    try:
                        reply = await client.get(f"http://{address}/api/v1/{path}", params=query)
                    except httpx.ConnectError:
                        assert process.poll() is None, "Prometheus exited"
                        return None
                    assert reply.status_code in (200, 503), (query, reply.text)
                    return reply.json()["data"] if reply.is_success else None

                yield ask
        finally:
            process.kill()


def test_the_rules_pass_their_tests_and_each_has_one():
    promtool("check", "config", FOLDER / "prometheus.yml")
    promtool("test", "rules", FOLDER / "alerts_test.yml")
    tests = yaml.safe_load((FOLDER / "alerts_test.yml").read_text())["tests"]
    assert [test["name"] for test in tests] == [rule["alert"] for rule in RULES]


async def test_prometheus_scrapes_the_gateway_and_answers_every_query(tmp_path):
    model = {"name": "m", "engine": "sim", "replicas": 1, "args": ["--data-parallel-size", "2"]}
    model["prefill"] = {"split": "always"}
    async with gateway_with(tmp_path, [model], server={"api_keys": ["k"]}) as gateway:

        async def traffic():
            await gateway.chat("Hello " * 100, {"x-api-key": "k"}, stream=True)
            await gateway.chat("Hello", {"x-api-key": "k"}, model="unknown")

        await traffic()
        promtool("check", "metrics", stdin=(await gateway.admin("GET", "/metrics")).text)

        async with prometheus(tmp_path, gateway) as ask:

            async def scraped_twice():
                await traffic()
                found = await ask("query", query="sum_over_time(up[5m]) >= 2")
                return found and len(found["result"]) == 2

            await until(scraped_twice, 90)
            up = await ask("query", query="sum(prefixgate_replica_metrics_up)")
            assert up["result"][0]["value"][1] == "2"
            known = set(await ask("label/__name__/values"))
            for query in [*dashboard_queries(), *(rule["expr"] for rule in RULES)]:
                assert names_in(query), query
                assert names_in(query) <= known, query
            for query in dashboard_queries():
                values = [row["value"][1] for row in (await ask("query", query=query))["result"]]
                assert any(math.isfinite(float(value)) for value in values), query
            [group] = (await ask("rules"))["groups"]
            assert [rule["health"] for rule in group["rules"]] == ["ok"] * len(RULES)
