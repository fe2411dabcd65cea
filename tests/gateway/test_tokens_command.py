import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from prefixgate.gateway.cli.main import main
from prefixgate.routing.prompt.tokenizer import Tokenizer
from tests.support.small_tokenizers import BOS, wrapping, write_tokenizer

TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
CHAT = {"messages": [{"role": "user", "content": "Café 語"}]}


@pytest.fixture
def folder(tmp_path):
    return write_tokenizer(tmp_path / "tokenizer", chat_template=TEMPLATE)


def tokens(*args, stdin=None):
    return CliRunner().invoke(main, ["tokens", *map(str, args)], input=stdin)


def prompts(*args, body=None):
    result = tokens(*args, "--json", stdin=json.dumps(body))
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["prompts"]


def write_config(folder, policy="fix", names=("a",)):
    path = folder / "config.yaml"
    models = [
        {"name": name, "tokenizer": str(folder), "args": ["--chat-template", f"{{{{ '{name}' }}}}"]}
        for name in names
    ]
    path.write_text(json.dumps({"models": models, "tokens": {"double_bos": policy}}))
    return path


def test_it_shows_the_prompt_with_special_tokens_marked_and_the_ids(folder):
    result = tokens("--model", folder, "--message", "system: Red", "--message", "note: a")
    [prompt] = prompts("--model", folder, "--message", "system: Red", "--message", "note: a")
    assert result.stdout.splitlines() == [
        f"Prompt, {prompt['prompt_tokens']} tokens",
        "⟦<s>⟧system:Red⟦</s>⟧user:note: a⟦</s>⟧",
        "Ids",
        str(prompt["prompt_token_ids"]),
    ]
    assert "".join(prompt["pieces"]) == prompt["text"] == "<s>system:Red</s>user:note: a</s>"
    assert [prompt["prompt_token_ids"][i] for i in prompt["special_positions"]] == [1, 2, 2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_request_reads_the_same_however_it_was_saved(folder, encoding):
    data = json.dumps(CHAT, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)
    (folder / "request.json").write_bytes(data)
    assert "user:Café 語" in tokens(folder / "request.json", "--model", folder).stdout
    assert "user:Café 語" in tokens("--model", folder, stdin=data).stdout


@pytest.mark.parametrize(
    ("body", "texts"),
    [
        ({"prompt": ["a", "b"]}, ["a", "b"]),
        ({"text": "a"}, ["a"]),
        ({"input_ids": [[1, 2]]}, ["<s></s>"]),
        ({"custom_id": "1", "body": {"prompt": "a"}}, ["a"]),
    ],
)
def test_it_reads_completions_generate_requests_and_batch_lines(folder, body, texts):
    assert [prompt["text"] for prompt in prompts("--model", folder, body=body)] == texts


@pytest.mark.parametrize(
    ("policy", "body", "name", "words"),
    [
        ("fix", {"prompt": "<s>a"}, "double_bos", "sets `add_special_tokens: false`"),
        ("warn", {"prompt": "<s>a"}, "double_bos", "sends it unchanged"),
        ("reject", {"prompt": "<s>a"}, "double_bos", "answers 400"),
        ("fix", {"prompt": "<s>a", "add_special_tokens": True}, "double_bos", "the request sets"),
        ("fix", {"prompt": [BOS, BOS, 9]}, "double_bos", "ids are never changed"),
        ("fix", {"prompt": ["<s>a", "b"]}, "double_bos", "other prompts need"),
        ("reject", {"prompt": "<s><s>", "add_special_tokens": False}, "double_bos", "neither"),
        ("fix", {"prompt": "a", "add_special_tokens": False}, "missing_bos", "only records"),
        ("fix", {"prompt": [BOS, 10**6]}, "unknown_id", "1000000"),
    ],
)
def test_it_points_out_a_wrong_start_and_what_the_gateway_would_do(
    folder, policy, body, name, words
):
    config = write_config(folder, policy)
    [note] = prompts("--config", config, body=body)[0]["notes"]
    assert note["name"] == name
    assert words in note["message"]
    assert note["message"] in tokens("--config", config, stdin=json.dumps(body)).stdout


def test_a_tokenizer_that_adds_an_eos_too_cannot_be_fixed(tmp_path):
    write_tokenizer(tmp_path, definition={"post_processor": wrapping(after=["</s>"])})
    assert "adds more than a BOS" in tokens("--model", tmp_path, "--prompt", "<s>a").stdout


def test_no_bos_is_missed_where_the_tokenizer_adds_none(tmp_path):
    write_tokenizer(tmp_path, definition={"post_processor": None})
    assert prompts("--model", tmp_path, "--prompt", "a")[0]["notes"] == []


def test_among_several_models_the_option_or_else_the_request_chooses(folder):
    config = write_config(folder, names="ab")
    assert prompts("--config", config, body={**CHAT, "model": "b"})[0]["text"] == "b"
    assert (
        prompts("--config", config, "--model", "a", body={**CHAT, "model": "b"})[0]["text"] == "a"
    )
    result = tokens("--config", config, "--prompt", "x")
    assert (result.exit_code, result.stderr.endswith("--model: a, b\n")) == (2, True)


@pytest.mark.parametrize(
    ("args", "stdin", "words"),
    [
        ([], b"", "is empty"),
        ([], b'{\n"prompt": a}', "line 2, column 11"),
        ([], b'{"prompt": "a"}\n{"prompt": "b"}', "Give one request"),
        ([], '{"prompt": "é"}'.encode("cp1252"), "Save it as UTF-8"),
        ([], b"[]", "one JSON object"),
        ([], b"[" * 10**5, "cannot be read as JSON"),
        ([], b'{"input": "a"}', "exactly one of"),
        ([], b'{"system": "a", "messages": []}', "top-level `system`"),
        ([], b'{"prompt": "\\ud83e"}', "half of a surrogate pair"),
        (["--prompt", "a", "--message", "b"], b"", "only one of"),
        (["missing.json"], b"", "No such file"),
        (["--model", "/no/such/folder", "--prompt", "a"], b"", "neither a folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_exits_2_with_its_cause(folder, args, stdin, words):
    result = tokens("--model", folder, *args, stdin=stdin)
    assert result.exit_code == 2
    assert words in result.stderr


def test_a_templates_complaint_cannot_carry_controls_to_the_terminal(tmp_path):
    write_tokenizer(tmp_path, chat_template="{{ raise_exception(messages[0].content) }}")
    assert "\\x1b]0;x\\x07" in tokens("--model", tmp_path, "--message", "\x1b]0;x\x07").stderr


@pytest.mark.parametrize("more", [[], ["--json"]])
def test_the_real_program_prints_no_control_character_even_on_a_latin_1_terminal(more):
    done = subprocess.run(
        [sys.executable, "-m", "prefixgate", "tokens", "--model", "sim", *more],
        input=json.dumps({"prompt": "\x1b]0;x\x07\r\x9b\x7f 語"}).encode(),
        env=os.environ | {"PYTHONIOENCODING": "latin-1"},
        capture_output=True,
        check=True,
    )
    assert b"]0;x" in done.stdout
    assert done.stdout.replace(b"\n", b"").decode("latin-1").isprintable()


@pytest.mark.parametrize("options", [(), ("--json",)])
def test_a_longer_prompt_takes_no_more_calls_of_the_tokenizer(folder, monkeypatch, options):
    calls, decode = [], Tokenizer.decode
    monkeypatch.setattr(Tokenizer, "decode", lambda *given: calls.append(1) or decode(*given))

    def calls_for(repeats):
        calls.clear()
        body = {"messages": [{"role": "user", "content": "Café 語 " * repeats}]}
        assert tokens("--model", folder, *options, stdin=json.dumps(body)).exit_code == 0
        return len(calls)

    assert 0 < calls_for(5000) <= calls_for(10)
