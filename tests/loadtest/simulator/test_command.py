import gzip
import json

import pytest
from click.testing import CliRunner

from prefixgate.gateway.cli.main import main

REQUESTS = [
    {"timestamp": 2000 * n, "input_length": 1100, "output_length": 5, "hash_ids": [0, 1, n + 2]}
    for n in range(4)
]
SESSION = {
    "block_size": 64,
    "requests": [
        {"type": "n", "in": 130, "out": 0, "hash_ids": [1, 2], "think_time": 9999},
        {"type": "subagent", "requests": [{"in": 200, "out": 3, "hash_ids": [1, 2, 3]}]},
    ],
}


def _lines(objects):
    return "".join(json.dumps(one) + "\n" for one in objects)


def _record(number, **fields):
    return {
        "v": 1,
        "id": str(number),
        "time": f"2026-01-05T10:00:0{number}.000Z",
        "request_id": "r",
        "route": "/v1/completions",
        "model": "m",
        "status": 200,
        "prompt_token_ids": [*range(128), number],
        "output_tokens": 5,
        **fields,
    }


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.jsonl").write_text(_lines(REQUESTS))
    return tmp_path


def _run(arguments):
    return CliRunner().invoke(main, ["simulate", *arguments.split()], catch_exceptions=False)


def _runs(arguments):
    result = _run(f"{arguments} --json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["runs"]


def test_it_compares_settings_baselines_and_fleet_sizes_in_a_table_and_a_plot(folder):
    (folder / "a.yaml").write_text("models: [{name: m}]\nrouting: {policy: least_busy}\n")
    result = _run("a.yaml --trace t.jsonl --baseline smg --replicas 1 --replicas 4 --plot p.svg")
    rows = [line.split() for line in result.stdout.splitlines() if "%" in line]
    assert "simulated" in result.stdout
    assert [(row[-16], row[-15], row[-10]) for row in rows] == [
        ("least_busy", "1", "69.8%"),
        ("smg", "1", "69.8%"),
        ("least_busy", "4", "0.0%"),
        ("smg", "4", "69.8%"),
    ]
    assert "smg, 4 replicas" in (folder / "p.svg").read_text()


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: "\n".join(reversed(text.splitlines())).encode(),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(folder, encode):
    (folder / "other").write_bytes(encode(_lines(REQUESTS)))
    assert _runs("--trace other") == _runs("--trace t.jsonl")


def test_agents_replay_sessions_with_capped_pauses_and_share_nothing(folder):
    (folder / "s.jsonl").write_text(_lines([SESSION]))
    (run,) = _runs("--trace s.jsonl --load 2 --policy prefix")
    assert run["requests"] == 2 * 24 * 2  # Two agents, each starting a session a minute.
    assert run["hit_rate"] == pytest.approx(128 / 330)


def test_a_token_log_is_replayed_and_what_is_left_out_is_said(folder):
    records = [
        _record(0),
        _record(1),
        _record(2, salt_digest="ab"),
        _record(3, prompt_token_ids=None, prompt_tokens=129),
        _record(4, status=400),
        _record(5, model="other"),
    ]
    (folder / "log.jsonl").write_text(_lines(records) + "{torn")
    assert "--model: m, other" in _run("--log log.jsonl").output
    (run,) = _runs("--log log.jsonl --model m --policy prefix")
    assert (run["requests"], run["hit_rate"]) == (4, 128 / (4 * 129))
    assert _run("--log log.jsonl --model m").stderr.count("warning: 1 ") == 3


def test_the_settings_replicas_are_used_and_the_real_hit_rate_is_shown(folder):
    facts = {"replica": "m-0", "prompt_tokens": 128}
    (folder / "log.jsonl").write_text(
        _lines([_record(n, cached_tokens=32 * n, **facts) for n in range(3)])
    )
    (folder / "gw.yaml").write_text("models: [{name: m, replicas: 3}]")
    assert [run["replicas"] for run in _runs("gw.yaml --log log.jsonl --baseline smg")] == [3, 3]
    assert _runs("gw.yaml --log log.jsonl --replicas 5")[0]["replicas"] == 5
    assert "real hit rate: 25.0%" in _run("gw.yaml --log log.jsonl").stdout


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        ("", "--trace bad", "bad is empty"),
        ("", "--log bad", "has no request"),
        ("", "--trace missing", "missing cannot be read"),
        ("", "--log missing", "missing cannot be read"),
        (_lines([REQUESTS[0], {"timestamp": 1}]), "--trace bad", "bad, line 2"),
        (_lines([REQUESTS[0] | {"input_length": 9000}]), "--trace bad", "3 hash_ids for 9000"),
        (_lines([{"requests": [{"out": 1}]}]), "--trace bad", "needs `in` and `hash_ids`"),
        (_lines([_record(0)]), "--trace bad", "give it with --log"),
        ("", "--trace t.jsonl --cache-tokens 1000", "raise --cache-tokens"),
        ("", "--trace t.jsonl --workload rag", "only one of"),
        ("", "--policy cots", "Did you mean `cost`"),
        ("", "--load nan", "give a number"),
        ("", "--plot nowhere/p.png", "a folder that exists"),
    ],
)
def test_bad_input_exits_2_and_says_what_to_do(folder, content, arguments, message):
    (folder / "bad").write_text(content)
    result = _run(arguments)
    assert result.exit_code == 2
    assert message in result.stderr


def test_a_models_own_routing_is_what_is_simulated(folder):
    (folder / "c.yaml").write_text("models: [{name: m, routing: {policy: prefix}}]")
    (run,) = json.loads(_run("c.yaml --trace t.jsonl --json").stdout)["runs"]
    assert run["router"] == "c.yaml: prefix"
    (folder / "c.yaml").write_text("models: [{name: m, routing: {policy: prefix}}, {name: n}]")
    assert "differ in `routing`" in _run("c.yaml --trace t.jsonl").output
