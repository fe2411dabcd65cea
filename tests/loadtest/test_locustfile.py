import asyncio
import json
import re
import sys
from pathlib import Path

from tests.support.gateway import gateway_on_sims
from tests.support.sim import sim_engine

LOCUSTFILE = Path(__file__).parents[2] / "loadtest" / "locustfile.py"
# Ends the run by the number of requests, so that a slow machine sends as many as a fast one.
STOPPER = """
import gevent
from locust import events, stats

@events.quitting.add_listener
def save(environment, **_):
    stats.save_stats_json(environment.stats, "stats")

@events.init.add_listener
def stop_when_every_user_has_run(environment, **_):
    def watch():
        rows = lambda: [r for (_, kind), r in environment.stats.entries.items() if kind == "POST"]
        enough = lambda: len(rows()) == 4 and min(row.num_requests for row in rows()) >= 12
        while not enough():
            gevent.sleep(0.02)
        environment.runner.quit()
    gevent.spawn(watch)
"""


async def locust(folder, url, *options):
    """The exit code, the output, and the statistics by kind of row and user."""
    (folder / "stopper.py").write_text(STOPPER)
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "locust", "-f", f"{LOCUSTFILE},stopper.py", "--headless"),
        *("-H", url, "-u", "8", "-r", "100", "-t", "90s"),
        *("--think-time", "0.02", "--context-tokens", "600", "--output-tokens", "6", *options),
        cwd=folder,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    output = (await process.communicate())[0].decode()
    rows = json.loads((folder / "stats.json").read_text())
    return process.returncode, output, {(row["method"], row["name"]): row for row in rows}


async def test_every_user_reports_its_times_and_hit_rate_within_a_small_context(tmp_path):
    flags, server = ("--max-model-len", "640"), {"api_keys": ["a-key-for-locust"]}
    async with gateway_on_sims(tmp_path, 2, flags, server=server) as gateway:
        options = ("--api-key", "a-key-for-locust", "--documents", "2")
        code, output, rows = await locust(tmp_path, gateway.url, *options)

    assert code == 0, output
    users = ("Chat", "Rag", "Agent", "Unique")
    assert set(rows) == {(kind, user) for kind in ("POST", "TTFT", "TPOT", "HIT") for user in users}
    hit = {u: rows["HIT", u]["total_response_time"] / rows["HIT", u]["num_requests"] for u in users}
    assert hit["Unique"] < 5
    assert min(hit["Chat"], hit["Rag"], hit["Agent"]) > 40
    assert rows["TTFT", "Agent"]["num_requests"] < rows["POST", "Agent"]["num_requests"]
    assert 30 < float(re.search(r"Hit rate: ([\d.]+)%", output)[1]) < 100


async def test_an_error_inside_a_stream_is_a_failure(tmp_path):
    async with sim_engine() as engine:
        engine.fault(cut="error", after_chunks=2, count=None)
        code, output, rows = await locust(tmp_path, engine.url)

    assert code == 1
    assert "error inside the reply" in output
    assert all(row["num_failures"] == row["num_requests"] for row in rows.values())


async def test_a_wrong_key_ends_the_run_with_advice(tmp_path):
    async with sim_engine("--api-key", "right") as engine:
        code, output, _ = await locust(tmp_path, engine.url, "--api-key", "wrong")

    assert code == 1
    assert "check -H and --api-key" in output
    assert "HTTP 401" in output
    assert "Traceback" not in output
