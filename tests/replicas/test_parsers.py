"""The tool parser that a launched engine gets."""

import json
import logging

import pytest

from prefixgate.config.models import ModelSettings
from prefixgate.replicas.launch.parsers import (
    choose_tool_parser,
    reasoning_parser_for,
    tool_parser_for,
)
from tests.support.gateway import served
from tests.support.tool_loop import READ, SCHEMA

JSON_CALL = r'{{- "<tool_call>\n{\"name\": " }}'
XML_CALL = "{{- '<tool_call>\\n<function=' + name + '>\\n<parameter=' }}"


@pytest.mark.parametrize(
    ("template", "parser"),
    [
        (JSON_CALL, "hermes"),
        (XML_CALL, "qwen3_coder"),
        ("[gMASK]<sop> <tool_call>{{ name }}<arg_key>", "glm45"),
        ("[AVAILABLE_TOOLS] [TOOL_CALLS]", "mistral"),
        (JSON_CALL + XML_CALL, None),
        ("<tool_call>{{ name }}", None),
        ("{{ message.content }}", None),
    ],
)
def test_a_parser_is_chosen_only_where_exactly_one_fits(template, parser):
    assert tool_parser_for([template]) == parser


def test_a_reasoning_parser_is_named_by_the_templates_tags():
    assert reasoning_parser_for(["<|im_start|> <think></think>"]) == "qwen3"
    assert reasoning_parser_for(["<|im_start|>"]) is None


@pytest.fixture
def source(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": JSON_CALL}))
    return str(tmp_path)


@pytest.mark.parametrize(
    ("fields", "name", "advice"),
    [
        ({}, "hermes", None),
        ({"tool_parser": "off"}, None, None),
        ({"tool_parser": "pythonic"}, "pythonic", None),
        ({"args": ("--enable-auto-tool-choice", "--tool-call-parser=xlam")}, None, None),
        ({"args": ("--tool-call-parser", "xlam")}, None, "--enable-auto-tool-choice"),
        ({"args": ("--reasoning-parser", "hf")}, None, "`tool_parser: hf`"),
        ({"args": ("--chat-template", "own.jinja")}, None, "--tool-call-parser"),
        ({"tokenizer": "/no/such/folder"}, None, "--tool-call-parser"),
    ],
)
def test_the_settings_overrule_the_template(source, fields, name, advice):
    parser = choose_tool_parser(ModelSettings(name="m", source=source, **fields), ask_hub=False)
    assert parser.name == name
    assert advice in parser.problem if advice else parser.problem is None


async def test_a_guessed_parser_is_dropped_if_the_engine_does_not_start(rig, source, caplog):
    with caplog.at_level(logging.WARNING):
        (replica,) = await rig.start(rig.model("--refuse-parser", "hermes", source=source))
    assert replica.routable
    assert "--tool-call-parser" not in rig.started(replica)["argv"]
    assert "did not start with the tool parser hermes" in caplog.text


async def test_tools_work_on_a_fleet_that_was_launched_with_no_flags(tmp_path):
    async with served(tmp_path, [{"name": "m", "engine": "sim", "replicas": 1}]) as gateway:
        tools = [{"type": "function", "function": READ | {"parameters": SCHEMA}}]
        reply = await gateway.chat("Read it.", tools=tools, max_tokens=99)
    assert reply.json()["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "read"
