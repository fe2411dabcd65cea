import copy
import json
from contextlib import suppress
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefixgate.routing.prompt.media import media_digest
from prefixgate.routing.prompt.options import EngineOptions, RenderError
from prefixgate.routing.prompt.renderer import Renderer
from prefixgate.routing.prompt.tokenizer import Tokenizer
from tests.support.generated_requests import TOOLS, tool_call
from tests.support.small_tokenizers import BOS, TOOLS_TEMPLATE, write_tokenizer

PLAIN = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}|{% endfor %}"
DUMP = "{{ messages | tojson }}"
LOOP = "{% for m in messages %}{% for p in m.content %}{% endfor %}{% endfor %}"
PARTS = (
    "{% for m in messages %}{% for p in m.content %}"
    "{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}|{% endfor %}"
)
OPEN = {"continue_final_message": True, "add_generation_prompt": False}


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


HI = [says("user", "Hi")]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    tokenizer = Tokenizer.from_folder(write_tokenizer(tmp_path_factory.mktemp("tokenizer")))

    def renderer(template=PLAIN, **options):
        return Renderer(
            tokenizer,
            {"default": template},
            options=EngineOptions(**options),
            now=lambda: datetime(2030, 1, 2),
        )

    return renderer


@pytest.fixture
def text(build):
    return lambda template, messages=HI, **body: (
        build(template).chat({"messages": messages, **body}).text
    )


@pytest.mark.parametrize(
    ("asked", "in_chat", "in_completion"), [(None, 1, 1), (True, 2, 1), (False, 1, 0)]
)
def test_special_tokens_are_added_to_completions_only_unless_the_client_says(
    build, asked, in_chat, in_completion
):
    body = {} if asked is None else {"add_special_tokens": asked}
    assert build().chat({"messages": HI, **body}).ids.count(BOS) == in_chat
    assert build().completion({"prompt": "Hi", **body})[0].ids.count(BOS) == in_completion


def test_a_completion_takes_texts_and_ids_alone_or_in_lists(build):
    renderer = build()
    a, b = (renderer.tokenizer.encode(letter, True) for letter in "ab")
    for prompt, expected in [("a", [a]), (["a", "b"], [a, b]), ([7], [[7]]), ([a, b], [a, b])]:
        assert [one.ids for one in renderer.completion({"prompt": prompt})] == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"truncate_prompt_tokens": 3}, "<s>de"),
        ({"truncate_prompt_tokens": 3, "add_special_tokens": False}, "cde"),
        ({"truncate_prompt_tokens": 3, "truncation_side": "left"}, "cde"),
        ({"truncate_prompt_tokens": 3, "truncation_side": "right"}, "<s>ab"),
        ({"truncate_prompt_tokens": 6}, "<s>abcde"),
        ({"truncate_prompt_tokens": -1}, "<s>cde"),
        ({"truncate_prompt_tokens": -1, "max_tokens": 0}, "<s>bcde"),
    ],
)
def test_truncation(build, body, expected):
    renderer = build(max_model_len=5)
    [prompt] = renderer.completion({"prompt": "abcde", **body})
    assert (renderer.tokenizer.decode(prompt.ids), prompt.exact) == (expected, True)


def test_truncation_to_an_unknown_limit_is_not_called_exact(build):
    assert not build().chat({"messages": HI, "truncate_prompt_tokens": -1}).exact


def test_ids_sent_with_a_chat_replace_it_unless_it_echoes(build):
    body = {"messages": HI, "kv_transfer_params": {"prompt_token_ids": [5, 6]}}
    assert build().chat(body).ids == [5, 6]
    assert build().chat({**body, "echo": True}).text == "<s>[user]Hi|"


def test_tools_are_written_out_as_the_engine_does(text):
    tool = {"x": 1, "function": {"parameters": {"z": "é<", "a": 1}, "y": 2, "name": "f"}}
    assert text("{{ tools | tojson }}", tools=[tool]) == (
        '[{"type": "function", "function": '
        '{"name": "f", "description": null, "parameters": {"z": "é<", "a": 1}}}]'
    )


@pytest.mark.parametrize(("flag", "expected"), [(False, "False"), (True, "True")])
def test_tool_choice_none_hides_tools_only_with_the_engines_flag(build, flag, expected):
    renderer = build("{{ tools is none }}", exclude_tools_when_tool_choice_none=flag)
    assert renderer.chat({"messages": HI, "tools": TOOLS, "tool_choice": "none"}).text == expected


@pytest.mark.parametrize(
    ("given", "parsed"), [('{"b": 1, "a": 2}', {"b": 1, "a": 2}), ("", {}), ("[1]", {}), ("{", {})]
)
def test_tool_call_arguments_become_an_object(text, given, parsed):
    messages = [says("assistant", None, tool_calls=[tool_call(given)], reasoning_content="why")]
    [message] = json.loads(text(DUMP, messages))
    assert message["tool_calls"][0]["function"]["arguments"] == parsed
    assert (message["content"], message["reasoning"]) == ("", "why")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({}, "warm,,,True"),
        ({"chat_template_kwargs": {"tone": "dry", "add_generation_prompt": False}}, "dry,,,True"),
        ({"chat_template_kwargs": {"tone": None}, "add_generation_prompt": False}, "warm,,,False"),
        ({"reasoning_effort": "none"}, "warm,none,False,True"),
        ({"reasoning_effort": "medium"}, "warm,low,True,True"),
        (
            {"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}},
            "warm,high,False,True",
        ),
    ],
)
def test_template_arguments_come_from_flags_then_kwargs_then_fields(build, body, expected):
    renderer = build(
        "{{ tone }},{{ reasoning_effort }},{{ enable_thinking }},{{ add_generation_prompt }}",
        template_kwargs={"tone": "warm"},
        reasoning_effort_map={"medium": "low"},
    )
    assert renderer.chat({"messages": HI, **body}).text == expected


@pytest.mark.parametrize(
    ("template", "as_parts"),
    [
        ("", False),
        (LOOP, True),
        (LOOP.replace("m.content", "m['content'] | list"), True),
        (LOOP.replace("m.content", "m.tool_calls"), False),
        ("{% set a = messages[1:] %}{% set b = a %}" + LOOP.replace("messages", "b"), True),
        ("{% set ns = namespace(a=messages) %}" + LOOP.replace("messages", "ns.a"), True),
        ("{% for p in content %}{% endfor %}", True),
        ("{% macro f(content) %}{% for p in content %}{% endfor %}{% endmacro %}", False),
        (
            "{% macro f(x) %}{% for p in x %}{% endfor %}{% endmacro %}"
            "{% for m in messages %}{{ f(x=m.content) }}{% endfor %}",
            True,
        ),
    ],
)
def test_content_stays_in_parts_only_for_a_template_that_loops_over_it(text, template, as_parts):
    [message] = json.loads(text(DUMP + template, [says("user", parts("a", "b"))]))
    assert message["content"] == (parts("a", "b") if as_parts else "a\nb")


def test_the_engines_flag_overrides_the_content_format(build):
    rendered = build(DUMP, content_format="openai").chat({"messages": HI})
    assert json.loads(rendered.text) == [says("user", parts("Hi"))]


def test_developer_becomes_system_unless_the_template_knows_the_role(text):
    messages = [says("system", "a"), *HI, says("developer", "b")]
    assert text(PLAIN, messages) == "<s>[system]a\n\nb|[user]Hi|"
    assert text(PLAIN, messages[2:]) == "<s>[system]b|"
    assert text(PLAIN + "{# 'developer' #}", messages) == "<s>[system]a|[user]Hi|[developer]b|"


def test_the_billing_header_is_dropped_from_system_text_only(text):
    header = "x-anthropic-billing-header: 1"
    messages = [says("system", parts(header, f"{header}\nRules")), says("user", header)]
    assert text(PLAIN, messages) == f"<s>[system]Rules|[user]{header}|"


@pytest.mark.parametrize(
    ("template", "content", "expected"),
    [
        (PLAIN, "So ", "<s>[assistant]So "),
        (PLAIN.replace("content", "content | trim"), "So ", "<s>[assistant]So"),
        (PARTS, parts("a", "b "), "ab "),
    ],
)
def test_a_continued_message_is_left_open(text, template, content, expected):
    assert text(template, [says("assistant", content)], **OPEN) == expected


def test_templates_have_what_transformers_offers(text):
    template = (
        "{% for d in documents %}\n  {% generation %}{{ d | tojson(indent=1) }}{% endgeneration %}"
        "{% break %}{% endfor %}{{ strftime_now('%Y-%d') }}{{ eos_token }}"
    )
    assert text(template, documents=[{"t": "x"}, {}]) == '{\n "t": "x"\n}2030-02</s>'


@pytest.mark.parametrize("template", [PLAIN, PARTS])
def test_another_image_changes_the_ids_only_from_where_it_stands(build, template):
    renderer = build(template)
    images = [{"type": "image_url", "image_url": {"url": url}} for url in ("cat", "dog")]
    cat, dog = (
        renderer.chat(
            {"messages": [says("system", "Rules"), says("user", [image, *parts("What?")])]}
        )
        for image in images
    )
    [span] = cat.media
    assert (cat.exact, span.digest) == (False, media_digest(images[0]))
    assert cat.ids[: span.start] == dog.ids[: span.start]
    assert cat.ids[span.start : span.stop] != dog.ids[span.start : span.stop]
    assert "Rules" in renderer.tokenizer.decode(cat.ids[: span.start])
    assert renderer.tokenizer.decode(cat.ids[span.stop :]).strip() == "What?|"


def test_the_template_is_chosen_as_the_engine_chooses(tmp_path):
    def chosen(options=None, **body):
        renderer = Renderer.from_folder(tmp_path, options or EngineOptions())
        return renderer.chat({"messages": HI, **body}).text

    named = [{"name": name, "template": name} for name in ("default", "tool_use", "rag")]
    write_tokenizer(tmp_path, chat_template=named)
    assert (chosen(), chosen(tools=TOOLS), chosen(chat_template="rag")) == (
        "default",
        "tool_use",
        "rag",
    )
    (tmp_path / "chat_template.jinja").write_text("file")
    assert (chosen(), chosen(tools=TOOLS)) == ("file", "file")
    (tmp_path / "chat_template.json").write_text('{"chat_template": "processor"}')
    assert (chosen(), chosen(tools=TOOLS)) == ("processor", "file")
    assert chosen(EngineOptions(chat_template="flag")) == "flag"


@pytest.mark.parametrize(
    ("template", "body", "cause"),
    [
        (None, {}, "no Jinja chat template"),
        ("{% if %}", {}, "not valid Jinja"),
        ("{{ raise_exception('Roles must alternate') }}", {}, "Roles must alternate"),
        ("{{ messages.append(1) }}", {}, "unsafe"),
        ("{{ 1 / 0 }}", {}, "division by zero"),
        ("nothing", OPEN, "drops the message"),
        (PLAIN, {"continue_final_message": True}, "add_generation_prompt"),
        (PLAIN, {"chat_template": "{{ 1 }}"}, "request's own chat template"),
        (PLAIN, {"messages": []}, "messages"),
        (PLAIN, {"messages": [says("user", "cut \ud83e here")]}, r"\\ud83e"),
        (PLAIN, {"messages": [says("user", [{"type": "file"}])]}, "'file'"),
        (
            PLAIN,
            {"messages": [says("assistant", "", tool_calls=[tool_call("[" * 10**5)])]},
            "argum",
        ),
        (PLAIN, {"tools": [{"function": {}}]}, "name"),
    ],
)
def test_what_cannot_be_rendered_says_why(text, template, body, cause):
    with pytest.raises(RenderError, match=cause):
        text(template, **body)


@pytest.mark.parametrize("prompt", [None, [], [[]], [-1], [2**32], [True], ["a", [1]], "\ud83e"])
def test_a_malformed_prompt_is_refused(build, prompt):
    with pytest.raises(RenderError, match="prompt"):
        build().completion({"prompt": prompt})


FULL = {
    "messages": [
        says("developer", parts("a"), name="n"),
        says("user", [{"type": "image_url", "image_url": {"url": "u"}, "uuid": "1"}, "b"]),
        says("assistant", None, tool_calls=[tool_call("{}")], reasoning="r", refusal="no"),
        says("tool", [{"type": "tool_reference", "name": "t"}, *parts("c")], tool_call_id="1"),
    ],
    "prompt": [[1], [2]],
    "tools": TOOLS[1:],
    "chat_template_kwargs": {"tone": "dry"},
    "kv_transfer_params": {"prompt_token_ids": None},
    "truncate_prompt_tokens": 5,
    "reasoning_effort": "low",
    **OPEN,
}
ODD = [None, True, -1, 1.5, 10**30, "", "x", "\ud83e", [], [None], [[]], {}, {"\ud83e": [1]}]


def places(value):
    """Each container in a JSON value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@settings(max_examples=300)
@given(data=st.data(), template=st.sampled_from([TOOLS_TEMPLATE, DUMP + LOOP]))
def test_a_body_of_any_shape_is_left_unchanged_and_raises_only_render_error(build, data, template):
    body = copy.deepcopy(FULL)
    for _ in range(data.draw(st.integers(1, 3))):
        found = list(places(body))
        container, key = found[data.draw(st.integers(0, len(found) - 1))]
        container[key] = copy.deepcopy(data.draw(st.sampled_from(ODD)))
    before, renderer = json.dumps(body), build(template)
    with suppress(RenderError):
        renderer.chat(body)
    with suppress(RenderError):
        renderer.completion(body)
    assert json.dumps(body) == before
