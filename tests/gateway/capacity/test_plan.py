"""Engines are fitted to a log, and `plan` answers from them."""

import json
from dataclasses import replace
from random import Random

import pytest
from click.testing import CliRunner

from prefixgate.config.routing import RoutingSettings
from prefixgate.gateway.capacity.traffic import read_traffic
from prefixgate.gateway.cli.main import main
from prefixgate.loadtest.simulator.engines import FleetSpec
from prefixgate.loadtest.simulator.fit import fit
from prefixgate.loadtest.simulator.recorded import recorded
from prefixgate.loadtest.simulator.run import IN_TIME, Run, Scenario, simulate
from prefixgate.routing.profile import LinearStepTime
from tests.support.simulated_log import agents, write_log

HIDDEN = FleetSpec(
    replicas=2, cache_tokens=16_000, step_time=LinearStepTime(0.02, 2e-6, 1e-3, 6e-4, 1e-8)
)
AGENTS = 10


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("plan") / "tokens.jsonl"
    return write_log(path, Scenario(agents(), AGENTS, HIDDEN), output_token_ids=[1, 2, 3] * 9)


def _run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def _really(agent_count, replicas):
    scenario = Scenario(agents(), agent_count, replace(HIDDEN, replicas=replicas), seed=5)
    return simulate(scenario, RoutingSettings())


@pytest.mark.parametrize("seed", range(2))
def test_engines_fitted_to_light_traffic_predict_heavy_traffic(tmp_path, seed):
    random = Random(seed)
    times = (usual * random.uniform(0.4, 2.5) for usual in (0.02, 2e-6, 1e-3, 3e-4, 1e-8))
    hidden = FleetSpec(replicas=1, step_time=LinearStepTime(*times))
    path = write_log(tmp_path / "log", Scenario(agents(duration_s=80), 6, hidden))
    found = fit(read_traffic(path, None, pytest.fail).requests, FleetSpec(replicas=1))
    ours, real = (
        simulate(Scenario(agents(1, duration_s=80), 18, fleet), RoutingSettings())
        for fleet in (found.fleet, hidden)
    )
    assert ours.mean_latency_s == pytest.approx(real.mean_latency_s, rel=0.1)
    assert found.reply_error < 0.03


def test_twice_the_users_have_twice_the_working_set_and_the_same_shared_prefix(tmp_path):
    def record(session, turn):
        ids = [*range(640), *[1000 + session] * 640 * turn, 7]
        return {
            "v": 1,
            "id": "i",
            "request_id": "r",
            "route": "/v1/completions",
            "model": "m",
            "status": 200,
            "time": f"2026-01-05T10:0{turn}:{10 * session:02}Z",
            "total_ms": 50,
            "prompt_token_ids": ids,
        }

    lines = (json.dumps(record(session, turn)) for turn in (1, 2, 3) for session in range(3))
    (path := tmp_path / "log").write_text("\n".join(lines) + "\n")
    workload, blocks = recorded("log", read_traffic(path, None, pytest.fail).requests), set()
    scenario = Scenario(workload, 2, FleetSpec(replicas=1))
    result = simulate(scenario, RoutingSettings(), lambda served: blocks.update(served.keys))
    assert (len(workload.sessions), result.requests) == (3, 18)
    assert len(blocks) == 10 + 2 * 3 * 30


def test_the_answer_holds_for_real_users_and_two_replicas_fewer_do_not(log):
    result = _run("plan", "--log", log, "--users", 4, "--json")
    answer = json.loads(result.stdout)
    assert _really(4 * AGENTS, answer["replicas"]).in_time >= 0.9
    assert _really(4 * AGENTS, answer["replicas"] - 2).in_time < 0.9
    assert answer["simulated"]
    assert answer["fit"]["reply_error"] < 0.03
    assert [saving["replicas"] <= answer["replicas"] for saving in answer["savings"]] == [True] * 4
    assert any("Other hours may be busier" in doubt for doubt in answer["extrapolations"])


def test_a_run_that_stops_early_has_the_verdict_of_a_whole_run(log):
    workload = recorded("log", read_traffic(log, None, pytest.fail).requests, 20)
    verdicts = []
    for replicas in (1, 2, 3, 6):
        scenario = Scenario(workload, 1.5, replace(HIDDEN, replicas=replicas))
        verdicts.append(simulate(scenario, RoutingSettings()).in_time >= IN_TIME)
        assert Run(scenario, RoutingSettings(), None).passes() == verdicts[-1]
    assert set(verdicts) == {True, False}


def test_targets_come_from_the_settings_and_hopeless_ones_are_said_to_be(log, tmp_path):
    settings = tmp_path / "settings.yaml"
    settings.write_text("models: [{name: a}, {name: m, targets: {per_token_s: 0.001}}]")
    quick = "--speed", 0.1, "--host-tokens", 1, "--disk-tokens", 1, "--tokens-per-step", 2
    result = _run("plan", settings, "--log", log, "--users", 0.2, *quick)
    assert result.exit_code == 1
    assert "No number of replicas" in result.stdout
    assert "within 0.001 s" in result.stdout
    assert "not fitted to the log. --speed or --engine has set the speeds." in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--users 0", "--users"),
        ("--users nan", "give a number"),
        ("--model other", "no request for other. Choose a model with --model: m"),
        ("--speed 1 --cache-tokens 100", "raise --cache-tokens"),
        ("--speed 1 --tokens-per-step 4 --drafts 2", "must be from 1 to 3"),
        ("--log missing.jsonl", "cannot be read"),
    ],
)
def test_bad_input_is_refused_with_its_cause(log, arguments, message):
    result = _run("plan", "--log", log, *arguments.split())
    assert result.exit_code == 2
    assert message in result.stderr


QUICK = "--speed", 1, "--host-tokens", 1, "--disk-tokens", 1, "--tokens-per-step", 1.1, "--json"


def _small_log(tmp_path, count=4, changes=lambda number: {}):
    records = (
        {"v": 1, "id": f"{n}", "request_id": "r", "route": "/v1/completions", "model": "m"}
        | {"time": f"2026-01-05T10:00:{n % 60:02}Z", "status": 200, "total_ms": 50, "stream": True}
        | {"prompt_token_ids": [n] * 70, "output_tokens": 30, "replica": "m-0"}
        | changes(n)
        for n in range(count)
    )
    (path := tmp_path / "log").write_text("".join(f"{json.dumps(it)}\n" for it in records))
    return path


@pytest.mark.parametrize(("status", "tokens"), [(503, None), (429, None), (499, 3), (502, 9)])
def test_a_request_without_a_whole_reply_is_replayed_with_one(tmp_path, status, tokens):
    failure = {"status": status, "output_tokens": tokens}
    path, warnings = _small_log(tmp_path, changes=lambda n: failure if n else {}), []
    requests = read_traffic(path, None, warnings.append).requests
    assert [each.output_tokens for each in requests] == [30] * 4
    assert "3 requests got no whole reply" in warnings[0]
    result = _run("plan", "--log", _small_log(tmp_path, changes=lambda n: failure))
    assert "has no whole reply" in result.stderr


def test_a_tiny_share_of_the_users_needs_one_replica(tmp_path):
    result = _run("plan", "--log", _small_log(tmp_path), "--users", 0.001, *QUICK)
    assert json.loads(result.stdout)["replicas"] == 1


def test_idle_replicas_in_the_log_do_not_multiply_the_answer(tmp_path):
    path = _small_log(tmp_path, 32, lambda n: {"replica": f"m-{n}"})
    assert json.loads(_run("plan", "--log", path, "--users", 5, *QUICK).stdout)["replicas"] == 1


def test_the_settings_give_aliases_and_the_limits_of_a_step(tmp_path):
    path = _small_log(tmp_path, changes=lambda n: {"time": "2026-01-05T10:00:00Z"})
    settings, answers = tmp_path / "settings.yaml", []
    for slots in (1, 4):
        settings.write_text(f"models: [{{name: m, aliases: [a], args: --max-num-seqs {slots}}}]")
        result = _run(
            "plan", settings, "--log", path, "--model", "a", "--first-token-s", 0.05, *QUICK
        )
        answers.append(json.loads(result.stdout)["replicas"])
    assert answers == [4, 1]


@pytest.mark.parametrize(("load", "message"), [(0.001, "less than one"), (1e5, "plan --users")])
def test_simulate_refuses_a_load_with_no_session_or_far_too_many(tmp_path, load, message):
    result = _run("simulate", "--log", _small_log(tmp_path, 60), "--load", load, "--speed", 1)
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_a_users_next_task_waits_for_the_last_one_however_slow_the_fleet_is(tmp_path):
    path = write_log(tmp_path / "log", Scenario(agents(turns=3, duration_s=60), 4, FleetSpec(1)))
    traffic, spans = read_traffic(path, None, pytest.fail), []
    assert len({request.session for request in traffic.requests}) > 12
    scenario = Scenario(recorded("log", traffic.requests), 2, FleetSpec(1, speed=0.05))
    simulate(scenario, RoutingSettings(), lambda it: spans.append((it.arrived_at, it.finished_at)))
    at_once = (sum(began <= at < ended for began, ended in spans) for at, _ in spans)
    assert max(at_once) <= 2 * (4 + 3)  # The log's end cuts a few sessions to one turn.
