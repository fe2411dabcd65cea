import gzip
import json
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from click.testing import CliRunner

from benchmarks.bench import aiperf
from benchmarks.bench.__main__ import main
from benchmarks.bench.plan import Trial
from benchmarks.bench.plot import plot
from benchmarks.bench.processes import BenchError
from benchmarks.bench.report import grouped, report
from benchmarks.bench.results import Sweep
from benchmarks.bench.routers import Backend, Contender, started_router
from benchmarks.bench.sweep import run_sweep
from prefixgate.loadtest.client.summary import Summary
from tests.support.waiting import free_port


def sweep(in_time, router="prefixgate", workload="rag", late_s=0.0, engine_late=0.0, blind=0.0):
    """`in_time` is the percentage served in time at loads 10, 20, 30 and so on."""
    stages = [
        Summary(10 * n, 5, 100, good, 0, 0.5, 1, 1, 0.1, late_s)
        for n, good in enumerate(in_time, 1)
    ]
    trial = Trial(workload, Contender(router, router), 1, (), 5)
    return Sweep(trial, stages, 0.5, None, None, engine_late, blind)


@pytest.mark.parametrize(
    ("in_time", "capacity", "bracketed"),
    [
        ([100, 95, 75], 22.5, True),
        ([100, 85, 90, 20], 30, True),
        ([100, 99], 20, False),
        ([50, 10], 2, False),
    ],
)
def test_capacity_is_where_the_share_in_time_last_falls_through_90(in_time, capacity, bracketed):
    assert sweep(in_time).capacity == pytest.approx(capacity)
    assert sweep(in_time).bracketed == bracketed


@pytest.mark.parametrize("flaw", [{"late_s": 0.2}, {"engine_late": 0.2}, {"blind": 0.05}])
def test_a_trial_that_held_a_peer_back_does_not_count(flaw):
    text = report([sweep([90, 0]), sweep([0, 0], "vllm-router", **flaw)])
    assert "vllm-router" not in text
    assert "1 of 2 trials count" in text


def test_the_ratio_is_against_the_best_peer_on_each_workload(tmp_path):
    at_10, at_20, at_40 = [90, 0], [99, 90, 0], [99, 99, 99, 90, 0]
    sweeps = [
        *(sweep(at_40), sweep(at_10, "smg"), sweep(at_20, "vllm-router")),
        *(sweep(at_10, workload="hot"), sweep(at_20, "smg", "hot")),
        sweep(at_40, "prefixgate queue=off", "hot"),
    ]
    rows = [[cell.strip() for cell in row.split("|")[1:-1]] for row in report(sweeps).splitlines()]

    assert ["rag", "vllm-router", "2.00"] in rows
    assert ["hot", "smg", "0.50"] in rows
    assert ["geometric mean", "", "1.00"] in rows
    plot(grouped(sweeps), tmp_path / "goodput.png")
    assert (tmp_path / "goodput.png").read_bytes().startswith(b"\x89PNG")


def test_several_gateways_are_compared_with_one_at_the_loads_that_it_serves():
    one, other = sweep([100, 90, 50], "prefixgate hashing=token"), sweep([10, 0])
    two = sweep([90, 81, 0], "prefixgate gateways=2 hashing=token")
    four = sweep([95], "prefixgate hashing=token gateways=4")
    text = report([one, other, two, four])
    rows = [[cell.strip() for cell in row.split("|")[2:-1]] for row in text.splitlines()]
    assert [two.trial.contender.label, "100.0%", "90.0%", "90.0%"] in rows
    assert [four.trial.contender.label, "100.0%", "50.0%", "0.0%"] in rows


@pytest.mark.parametrize(
    "router", ["prefixgate gateways=0", "prefixgate gateways=x", "smg gateways=2"]
)
def test_a_wrong_number_of_gateways_is_refused(router):
    result = CliRunner().invoke(main, ["--router", router])
    assert result.exit_code == 1
    assert "`gateways`" in result.stderr


@pytest.mark.slow
def test_a_trial_runs_the_gateway_on_simulated_engines_and_stops_them(
    tmp_path_factory, monkeypatch
):
    monkeypatch.setattr("benchmarks.bench.sweep._DRAIN_S", 60)
    children = psutil.Process().children()
    two, folder = Contender("two", "prefixgate gateways=2"), tmp_path_factory.mktemp("b")
    trial = Trial("hot", two, seed=1, loads=(0.5, 0.5), stage_s=1)

    result = run_sweep(trial, Path(), folder, threading.Lock())

    assert [stage.failed for stage in result.stages] == [0, 0]
    assert result.hit_rate > 0.3
    assert result.predicted_hit_rate == pytest.approx(result.hit_rate, abs=0.15)
    assert result.accuracy.requests > 5
    first, second = (len(log.read_text().splitlines()) for log in folder.rglob("tokens.jsonl"))
    assert abs(first - second) <= 1
    assert set(psutil.Process().children()) <= set(children)


def test_a_router_that_cannot_start_says_why(tmp_path):
    backend = Backend("model", [f"http://127.0.0.1:{free_port()}"], 16, "sim")
    contender = Contender("typo", "prefixgate polcy=prefix")
    with (
        pytest.raises(BenchError, match="polcy"),
        started_router(contender, backend, Path(), tmp_path),
    ):
        pass


def test_missing_peers_are_named_before_anything_starts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main)
    assert result.exit_code == 1
    assert "`make peers` installs it" in result.stderr


def test_aiperf_gets_each_session_with_shorter_lengths_and_the_same_blocks_and_times(tmp_path):
    def session(block, prompt, output):
        turn = {"t": 32.0, "in": prompt, "out": output, "hash_ids": [16, 32], "think_time": 16}
        return {"block_size": block, "requests": [turn, {"total_tokens": None, "requests": [turn]}]}

    (trace := tmp_path / "t.gz").write_bytes(
        gzip.compress(json.dumps(session(64, 160, 0)).encode())
    )
    [file] = Path(aiperf.write_sessions(trace, tmp_path / "sessions")).iterdir()
    assert json.loads(file.read_text()) == session(4, 10, 1)


def test_a_router_that_served_nothing_gets_a_row_and_spoils_no_other(tmp_path, monkeypatch):
    (tmp_path / "aiperf").mkdir()
    figures = {"error_request_count": {"avg": 7}}
    (tmp_path / "aiperf/profile_export_aiperf.json").write_text(json.dumps(figures))
    monkeypatch.setattr(aiperf, "metric", lambda *_: 0.0)
    monkeypatch.setattr(aiperf, "late_s", lambda _: [0.0])
    ended = SimpleNamespace(process=SimpleNamespace(wait=lambda _: 0))
    trial = Trial("agents", Contender("smg", "smg"), 1, (32,), 60)
    row = aiperf._row(aiperf._Replay(trial, ended, ["engine"], tmp_path))
    assert row == ["smg", "32", "7", "0.0%", "", "", "", "", "", "7", "0.0%"]
