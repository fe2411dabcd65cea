import json
import re
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from prefixgate.gateway.cli.main import main
from scripts.settings_reference import generated_files

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "reference" / "settings.md").read_text(encoding="utf-8")


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def check(text, *flags):
        Path("gateway.yaml").write_text(text)
        return CliRunner().invoke(main, ["check", "gateway.yaml", *flags])

    return check


@pytest.mark.parametrize("example", sorted(ROOT.glob("config/*.yaml")), ids=lambda path: path.name)
def test_each_example_is_valid_and_listed_in_the_docs(check, example, monkeypatch):
    monkeypatch.setenv("PREFIXGATE_API_KEY", "k")
    assert "is valid" in check(example.read_text()).stdout
    assert f"../config/{example.name}" in PAGE


@pytest.mark.parametrize("block", re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL))
def test_each_block_of_the_docs_is_valid(check, block):
    assert check(block).exit_code == 0


def test_the_schema_and_the_reference_are_current():
    stale = [path.name for path, text in generated_files(ROOT).items() if path.read_text() != text]
    assert not stale, "run `python -m scripts.settings_reference`"


def test_a_mistake_exits_with_2_and_reads_as_the_docs_show(check):
    result = check("models:\n  - name: m\n    replica: 2")
    assert result.exit_code == 2
    assert f"```text\n{result.stderr}```" in PAGE


def test_an_unknown_policy_is_reported_at_its_line(check):
    result = check("models: [{name: m}]\nrouting:\n  policy: least_bussy")
    assert result.exit_code == 2
    assert re.search(r"line 3: routing\.policy: .*`least_busy`\?", result.stderr)


def test_json_has_the_defaults_filled_in_and_nothing_is_created(check):
    result = check("models: [{name: a}, {name: b, source: c, tokenizer: none}]", "--json")
    shown = json.loads(result.stdout)
    assert [(m["source"], m["tokenizer"]) for m in shown["models"]] == [("a", "a"), ("c", "none")]
    assert shown["server"]["port"] == 8000
    assert [path.name for path in Path().iterdir()] == ["gateway.yaml"]


def test_json_masks_every_secret_and_no_more(check):
    result = check(
        """
        server: {api_keys: [hush1, {key: hush2, name: alice}], admin_key: hush3}
        models:
          - name: m
            api_key: hush4
            command: env HF_TOKEN=hush5 vllm serve
            args: --hf-token hush6 --hf_token=hush7 --max-num-batched-tokens 77
            env: {HF_TOKEN: hush8, HTTPS_PROXY: "http://me:hush9@proxy", TOKENIZERS_PARALLELISM: 88}
        """,
        "--json",
    )
    assert "hush" not in result.stdout
    assert all(word in result.stdout for word in ("alice", '"77"', '"88"', "@proxy", '"serve"'))


def test_the_plan_shows_each_replicas_gpus_and_command_but_no_secret(check):
    text = """
    models:
      - {name: org/big, replicas: 1, gpus_per_replica: 2, args: --hf-token hush}
      - {name: small, cache: {host_mb: 1GB, disk: /kv}}
      - {name: far, urls: ["http://10.0.0.5:8000"]}
    """
    shown = check(text, "--gpus", "4").stdout
    replicas = re.findall(r"(\S+): on GPU (.*)", shown)
    assert replicas == [("big-0", "0,1"), ("small-0", "2"), ("small-1", "3")]
    assert re.search(r"vllm serve org/big .* --tensor-parallel-size 2 --hf-token '\*\*\*'", shown)
    assert "1,024 MB of host memory, and /kv" in shown
    assert "Run elsewhere: http://10.0.0.5:8000" in shown


def test_an_idle_model_that_must_wait_for_gpus_is_not_shown_on_the_cpu(check):
    text = "models: [{name: a, idle: {after_s: 9}}, {name: b, idle: {after_s: 9}}]"
    assert "b-0: idle until a request gets it GPUs" in check(text, "--gpus", "1").stdout


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("models: [{name: m, replicas: 3}]", ["--gpus", "2"], "too few GPUs for 3 x 1"),
        ("models: [{name: m}]", ["--gpus", "0"], "finds no GPU"),
        ("models: [{name: m, command: [no-such-vllm]}]", [], "'no-such-vllm' was not found"),
        ("models: [{name: m}]\nserver: {tls_cert: a, tls_key: b}", [], "cannot use `server.tls"),
        ("models: [{name: m}]\ntoken_log: {path: gateway.yaml/log}", [], "token_log.path: cannot"),
    ],
)
def test_what_serve_would_refuse_is_refused(check, text, flags, message):
    result = check(text, *flags)
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_a_machine_without_vllm_says_so_and_accepts_a_file_for_another(check, monkeypatch):
    monkeypatch.setenv("PATH", "")
    result = check("models: [{name: m, replicas: 8}]")
    assert result.exit_code == 0
    assert "This machine cannot serve it. Model m: the program 'vllm'" in result.stdout


@pytest.mark.parametrize(("value", "on_ray"), [("", True), ("{}", True), ("null", False)])
def test_ray_alone_turns_it_on_and_check_says_that_it_is_missing(check, monkeypatch, value, on_ray):
    monkeypatch.setitem(sys.modules, "ray", None)
    text = f"ray: {value}\nmodels: [{{name: m, engine: sim}}]"
    result = check(text)
    assert (result.exit_code, "Ray is not installed" in result.stdout) == (0, on_ray)
    assert "not installed" not in check(text, "--gpus", "1").stdout
