import json
import os
import subprocess
import sys

import pytest

from prefixgate.config.models import ModelSettings
from prefixgate.replicas.tokenizer_files import (
    engine_options,
    load_renderer,
    tokenizer_folder,
    tokenizer_revision,
    tokenizer_source,
    tokenizing_inputs,
)
from prefixgate.routing.prompt.options import EngineOptions, TokenizerUnavailable
from tests.support.small_tokenizers import write_tokenizer
from tests.support.vllm import MODEL, TOKENIZER_FILES, download
from tests.support.waiting import free_port

COMMIT = "a" * 40
HI = {"messages": [{"role": "user", "content": "Hi"}]}


def run(code, **env):
    """In a fresh process, since huggingface_hub reads its environment on import."""
    imports = "from prefixgate.replicas.tokenizer_files import *\n"
    imports += "from prefixgate.config.models import ModelSettings\n"
    env = os.environ | {name: str(value) for name, value in env.items()}
    return subprocess.run(
        [sys.executable, "-c", imports + code], env=env, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("settings", "source"),
    [
        ({}, "org/name"),
        ({"source": "org/weights"}, "org/weights"),
        ({"source": "org/weights", "tokenizer": "org/other"}, "org/other"),
        ({"tokenizer": "org/other", "args": ("--tokenizer=org/flag",)}, "org/flag"),
        ({"args": ("--tokenizer-mode", "hf")}, "org/name"),
        ({"tokenizer": "none"}, None),
        ({"engine": "sim"}, "sim"),
        ({"engine": "sim", "tokenizer": "org/other"}, "org/other"),
    ],
)
def test_the_source_is_the_one_that_the_engine_uses(settings, source):
    assert tokenizer_source(ModelSettings(name="org/name", **settings)) == source


def test_the_simulated_engines_tokenizer_needs_no_download():
    model = ModelSettings(name="any", engine="sim")
    assert "Hi" in load_renderer(model).chat(HI).text
    assert tokenizer_revision(model) is None


def test_a_change_in_a_file_that_args_name_changes_the_tokenizing_inputs(tmp_path):
    config, template = tmp_path / "engine.yaml", tmp_path / "template.jinja"
    model, seen = ModelSettings(name="m", args=("--config", str(config))), []
    config.write_text(f"chat-template: {template}")
    for file, text in (template, "{{ a }}"), (template, "{{ b }}"), (config, "seed: 1"):
        file.write_text(text)
        assert tokenizing_inputs(model) not in seen
        seen.append(tokenizing_inputs(model))
    assert tokenizing_inputs(model) == seen[-1]


def test_a_folder_is_rendered_with_the_flags_in_args(tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ tone }} {{ messages[0].content }}")
    args = ("--chat_template", str(template), "--default-chat-template-kwargs", '{"tone": "dry"}')
    model = ModelSettings(name=str(write_tokenizer(tmp_path)), args=args)
    assert load_renderer(model).chat(HI).text == "dry Hi"


@pytest.mark.parametrize(
    ("args", "options"),
    [
        (["--dtype", "auto", "--enforce-eager"], {}),
        (["--max-model-len", "100", "--max_model_len=32K"], {"max_model_len": 32768}),
        (["--max-model-len", "1.5k"], {"max_model_len": 1500}),
        (["--max-model-len", "-1"], {}),
        (["--chat-template", "{{ a }}" * 100], {"chat_template": "{{ a }}" * 100}),
        (["--chat-template-content-format=openai"], {"content_format": "openai"}),
        (["--default-chat-template-kwargs.a_b", "false"], {"template_kwargs": {"a_b": False}}),
        (["--default-chat-template-kwargs.a.b", "1"], {"template_kwargs": {"a": {"b": 1}}}),
        (["--default-chat-template-kwargs.a+", "x,y"], {"template_kwargs": {"a": ["x", "y"]}}),
        (["--default-chat-template-kwargs.a=2k"], {"template_kwargs": {"a": 2000}}),
        (["--chat-template", "- {{ a }}"], {"chat_template": "- {{ a }}"}),
        (["--reasoning-effort-map", '{"a": "b"}'], {"reasoning_effort_map": {"a": "b"}}),
        (["--exclude-tools-when-tool-choice-none"], {"exclude_tools_when_tool_choice_none": True}),
        (["--no-exclude-tools-when-tool-choice-none"], {}),
    ],
)
def test_flags_are_read_in_each_spelling(args, options):
    assert engine_options(args) == EngineOptions(**options)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"tokenizer": "none"}, "Send token ids"),
        ({"tokenizer": "/no/such/folder"}, "neither a folder nor a hub id"),
        ({"tokenizer": "~nobody-at-all/x"}, "neither a folder nor a hub id"),
        ({"tokenizer": "org/a--b"}, "neither a folder nor a hub id"),
        ({"args": ("--chat-template", "/no/such.jinja")}, "--chat-template file"),
        ({"args": ("--default-chat-template-kwargs", "[")}, "must be a JSON object"),
        ({"args": ("--chat-template-content-format", "xml")}, "auto, string or openai"),
    ],
)
def test_an_unusable_setting_says_what_to_do(settings, advice):
    with pytest.raises(TokenizerUnavailable, match=advice):
        load_renderer(ModelSettings(name="any", engine="sim", **settings))


@pytest.mark.parametrize("offline", ["0", "1"])
def test_without_the_hub_the_cache_serves_and_a_miss_says_what_to_do(tmp_path, offline):
    repo = tmp_path / "models--org--name"
    write_tokenizer(repo / "snapshots" / COMMIT, chat_template="cached")
    (repo / "refs").mkdir()
    (repo / "refs" / "v2").write_text(COMMIT)
    code = f"""
model = ModelSettings(name="org/name", args=("--revision", "v2"))
print(load_renderer(model).chat({json.dumps(HI)}).text, tokenizer_revision(model))
print(tokenizer_revision(ModelSettings(name="org/name", args=("--tokenizer-revision", "v3"))))
print(tokenizer_revision(ModelSettings(name="org/absent")))
tokenizer_folder("org/absent")
"""
    nobody = f"http://127.0.0.1:{free_port()}"
    done = run(code, HF_HUB_CACHE=tmp_path, HF_HUB_OFFLINE=offline, HF_ENDPOINT=nobody)
    assert done.stdout.split() == ["cached", COMMIT, "v3", "None"], done.stderr
    assert "TokenizerUnavailable: cannot get the tokenizer org/absent" in done.stderr
    assert "set HF_TOKEN" in done.stderr


def test_naming_a_tokenizer_loads_no_tokenizer_library():
    code = """
import sys
model = ModelSettings(name="org/name")
tokenizer_source(model), tokenizer_revision(model)
print(sorted({"tokenizers", "jinja2"} & sys.modules.keys()))
"""
    assert run(code).stdout == "[]\n"


@pytest.mark.real
def test_a_hub_id_downloads_the_tokenizer_and_no_weights(tmp_path):
    download(MODEL, TOKENIZER_FILES)
    done = run(f"print(tokenizer_folder({MODEL!r}))", HF_HUB_CACHE=tmp_path)
    names = {path.name for path in tokenizer_folder(done.stdout.strip()).iterdir()}
    assert names == {
        "config.json",
        "special_tokens_map.json",
        "tokenizer.json",
        "tokenizer_config.json",
    }
