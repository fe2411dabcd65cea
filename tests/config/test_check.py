import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from prefixgate.config.reference import generated_files
from prefixgate.gateway.cli.main import main

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "settings.md").read_text(encoding="utf-8")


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
    assert not stale, "run `python -m prefixgate.config.reference`"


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
