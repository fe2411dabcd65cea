"""`prefixgate tune`: its search, and whole runs on engines that it launches."""

import json
import signal
import subprocess
import sys

import psutil
import pytest
from click.testing import CliRunner

from prefixgate.config.loader import build_settings, load_settings
from prefixgate.gateway.capacity.changes import Change
from prefixgate.gateway.capacity.tuning import Notes, Outcome, Search, Subject
from prefixgate.gateway.cli.main import main
from prefixgate.loadtest.simulator.engines import FleetSpec
from prefixgate.loadtest.simulator.run import Scenario
from prefixgate.loadtest.simulator.workload import Recorded, RecordedSession, TraceCall, chained
from tests.support import vllm
from tests.support.simulated_log import agents, write_log

TUNE = [sys.executable, "-m", "prefixgate", "tune"]


async def search_on(capacity, *, lossy=False, **model):
    """Search with `capacity` in the place of a measurement. None stands for a crash."""

    class Known(Search):
        async def _measure(self, change):
            if (found := capacity(change)) is None:
                return Outcome(change=change, failure="It crashed.")
            halves = found if isinstance(found, list) else [found, found]
            return Outcome(change=change, capacities=halves, engine=FleetSpec(host_tokens=1))

        async def _forecast(self, base, change):
            found = capacity(change)
            return 0.9 * found / (1.1 * self.best.capacity) if isinstance(found, float) else 0

    settings = build_settings({"models": [{"name": "m", **model}]}, "test")
    subject = Subject(settings=settings, model=settings.models[0], replicas=4, workload=agents())
    search = Known(subject, Notes(), lambda: None, lambda text: None)
    await search.run(60, lossy=lossy)
    return search


async def test_it_climbs_to_the_best_of_each_setting_and_tries_fp8_only_if_allowed():
    def capacity(change):
        drafts = {None: 1, "suffix": 1.3 if change.drafts == 8 else 1.2}[change.speculation]
        step = {None: 1, 2048: 1.1, 512: 1.2}.get(change.step_tokens, 0.9)
        gpus = {None: 1, 2: 1.1, 4: 1}[change.gpus]
        return drafts * step * gpus * (1.1 if change.replies else 1) * (2 if change.fp8 else 1)

    best = {"speculation": "suffix", "drafts": 8, "step_tokens": 512, "replies": True, "gpus": 2}
    assert (await search_on(capacity)).best.change == Change(**best)
    assert (await search_on(capacity, lossy=True)).best.change == Change(**best, fp8=True)


async def test_it_finds_a_size_of_step_that_pays_only_with_more_gpus():
    search = await search_on(lambda it: 2.0 if (it.gpus, it.step_tokens) == (4, 512) else 1.0)
    assert search.best.change == Change(gpus=4, step_tokens=512)


@pytest.mark.parametrize("others", [102, [96, 120], 0, None])
async def test_a_small_or_noisy_gain_changes_nothing(others):
    search = await search_on(lambda change: 100 if change == Change() else others)
    assert (search.best.change, search.finished) == (Change(), True)
    assert len(search.tried) >= 5


async def test_it_undoes_settings_that_do_harm():
    def capacity(change):
        return (2 if change.speculation == "off" else 1) * {None: 1, 2: 2, 1: 1}.get(change.gpus, 0)

    search = await search_on(capacity, speculation="mtp", args=["-tp", "4"])
    assert search.best.change == Change(speculation="off", gpus=2)


@pytest.mark.parametrize(
    ("models", "arguments", "message"),
    [
        ("[{name: m, urls: ['http://127.0.0.1:9']}]", "", "Someone else runs"),
        ("[{name: a, engine: sim}, {name: b, engine: sim}]", "", "name one of them: a, b"),
        ("[{name: m, engine: sim}]", "--model n", "no model n"),
        ("[{name: m, engine: sim}]", "--log none.jsonl", "cannot be read"),
        ("[{name: m, engine: sim}]", "--log a --workload chat", "only one of"),
        ("[{name: m, engine: sim}]", "--minutes 0", "--minutes"),
    ],
)
def test_bad_input_is_refused_with_its_cause(tmp_path, monkeypatch, models, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s.yaml").write_text(f"models: {models}")
    result = CliRunner().invoke(main, ["tune", "s.yaml", *arguments.split()])
    assert result.exit_code == 2
    assert message in result.stderr


def test_an_engine_that_does_not_start_is_shown_with_its_words(tmp_path):
    arguments = "--model", "m", "--engine", "sim", "--", "--sim-nonsense"
    done = subprocess.run([*TUNE, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "there is no flag --sim-nonsense" in done.stderr


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.timeout(900)
def test_it_outlasts_a_crash_and_a_stop_and_writes_what_it_found(tmp_path):
    log = write_log(tmp_path / "log", Scenario(agents(pause_s=1, output=40), 4, FleetSpec(1)))
    (engine := tmp_path / "engine.py").write_text(
        "import runpy, sys\n"
        "if 'suffix' in ' '.join(sys.argv): sys.exit('No such method.')\n"
        "runpy.run_module('prefixgate.replicas.sim', run_name='__main__')\n"
    )
    (path := tmp_path / "settings.yaml").write_text(
        f"""\
models:
  - name: m  # It has a comment.
    replicas: 1
    gpus_per_replica: 0
    tokenizer: none
    command: [{sys.executable}, {engine}, serve]
    args: --sim-acceptance 0.9 --sim-decode-speed 0.1 --sim-prefill-speed 0.3
    targets: {{per_token_s: 0.1}}
"""
    )
    command = [*TUNE, path, "--log", log, "--minutes", "4", "--json", "--lossy"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=-1, stderr=-1, text=True) as first:
        next(line for line in first.stderr if "for setting 3" in line)
        children = psutil.Process(first.pid).children(recursive=True)
        first.send_signal(signal.SIGINT)
        assert not json.loads(first.stdout.read())["finished"]
    assert first.returncode == 130
    assert psutil.wait_procs(children, 10)[1] == []
    with log.open("a") as file:  # The log goes on growing.
        file.write(log.read_text().replace("2027-", "2028-"))

    result = {"finished": False}
    while not result["finished"]:
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        assert "for setting 1 " not in done.stderr
        result = json.loads(done.stdout)
    _, crashed, *_, lossy = result["settings"]
    assert "No such method." in crashed["failure"]
    assert 0 < lossy["logprob_shift"]["mean"] <= lossy["logprob_shift"]["max"] < 0.1
    done = subprocess.run([*command, "--write"], cwd=tmp_path, capture_output=True, text=True)
    assert "Launching" not in done.stderr
    assert load_settings(path).models[0].drafting.method == "ngram"
    assert "# It has a comment." in path.read_text()


@pytest.mark.real
@pytest.mark.long
@pytest.mark.timeout(1800)
def test_it_runs_to_its_end_on_real_vllm(tmp_path):
    traffic = agents(pause_s=1, output=12, turns=4, growth=1)
    log = write_log(tmp_path / "log", Scenario(traffic, 2, FleetSpec(1)))
    args = "--dtype float32 --enforce-eager --max-model-len 2048 --kv-cache-memory-bytes 100000000"
    small = ["--load-format", "dummy", "--hf-overrides", '{"num_hidden_layers": 2}']
    model = {
        "name": "m",
        "source": vllm.MODEL,
        "command": [str(vllm.program()), "serve"],
        "gpus_per_replica": 0,
        "args": [*args.split(), *small, "--max-num-batched-tokens", "2048"],
        "env": vllm.ENV,
        "targets": {"per_token_s": 0.5},
    }
    (path := tmp_path / "settings.yaml").write_text(json.dumps({"models": [model]}))
    command, result = [*TUNE, path, "--log", log, "--minutes", "9", "--json"], {"finished": False}
    while not result["finished"]:
        result = json.loads(subprocess.check_output(command, cwd=tmp_path))
    print(json.dumps(result, indent=1))
    present, *others = result["settings"]
    assert present["capacity"] > 0
    assert any("ngram" in each["setting"] and each["capacity"] for each in others)


def test_a_model_with_no_traffic_yet_is_tuned_on_built_in_agents(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/tokens.jsonl").touch()
    (tmp_path / "s.yaml").write_text("server: {state_dir: state}\nmodels: [{name: m, engine: sim}]")
    command = [*TUNE, "s.yaml", "--minutes", "0.001"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "nothing to replay for m, so built-in agents are used" in done.stderr
    assert "Give more --minutes" in done.stderr


@pytest.mark.parametrize("most", [100, 200, 400])
async def test_a_quiet_log_still_tells_a_fast_engine_from_a_slow_one(monkeypatch, most):
    monkeypatch.setattr("prefixgate.gateway.capacity.tuning._MOST_RUN_REQUESTS", most)
    call = TraceCall(time=0, keys=chained([]), prompt_tokens=2000, output_tokens=50)
    hours = [RecordedSession(900.0 * number, [[call]]) for number in range(50)]
    workload = Recorded("log", 64, hours, duration_s=hours[-1].start)
    settings = build_settings({"models": [{"name": "m"}]}, "test")
    [model] = settings.models
    subject = Subject(settings=settings, model=model, replicas=1, workload=workload)
    search = Search(subject, Notes(), lambda: None, lambda text: None)

    async def outcome(speed):
        capacity = await search._capacity(model, FleetSpec(speed=speed), 4096, half=0)
        return Outcome(change=Change(), capacities=[capacity])

    search.best = await outcome(0.18)
    assert (await outcome(0.36)).beats(search.best)


@pytest.mark.parametrize("present", [[0.45, 0], [0.45, 0.05]])
def test_a_large_gain_over_a_capacity_near_zero_is_no_tie(present):
    poor, good = (Outcome(change=Change(), capacities=it) for it in (present, [5.8, 6.2]))
    assert (good.beats(poor), poor.beats(good)) == (True, False)
    assert not Outcome(change=Change(), capacities=[0.5, 0.1]).beats(poor)
