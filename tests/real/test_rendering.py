"""Our ids and text against real vLLM and real transformers."""

import os
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from prefixgate.replicas.tokenizer_files import engine_options
from prefixgate.routing.prompt.detokenizer import Detokenizer
from prefixgate.routing.prompt.model_files import read_processor_template
from prefixgate.routing.prompt.options import EngineOptions
from prefixgate.routing.prompt.renderer import Renderer
from prefixgate.routing.prompt.tokenizer import Tokenizer
from tests.support import engine_side, vllm
from tests.support.generated_requests import TOOLS, generated_requests, text, tool_call
from tests.support.small_tokenizers import KINDS, TOOLS_TEMPLATE, write_tokenizer
from tests.support.waiting import free_port, wait_until

pytestmark = pytest.mark.real

HUB_TOKENIZERS = ["google-t5/t5-small", "FacebookAI/xlm-roberta-base", "openai-community/gpt2"]
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def ask(function, calls):
    return engine_side.ask(vllm.program(), function, calls)


def post(url, body, suffix=""):
    route = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
    body = {"model": vllm.MODEL, "max_tokens": 1, **body}
    reply = httpx.post(url + route + suffix, json=body, timeout=600)
    assert reply.status_code == 200, (body, reply.text)
    return reply.json()


def rendered_by_engine(url, body):
    reply = post(url, body, "/render")
    return [one["token_ids"] for one in (reply if "prompt" in body else [reply])]


def seen_by_model(url, body):
    reply = post(url, {**body, "return_token_ids": True})
    return (reply["choices"][0] if "prompt" in body else reply)["prompt_token_ids"]


def ours(renderer, body):
    body = {"max_tokens": 1, **body}
    prompts = renderer.completion(body) if "prompt" in body else [renderer.chat(body)]
    return [prompt.ids for prompt in prompts]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Tokenizers of every family, and some whose config changes them."""
    root = tmp_path_factory.mktemp("tokenizers")
    llama = {"kind": "byte_fallback", "tokenizer_class": "LlamaTokenizer"}
    variants = [
        *({"kind": kind, "tokenizer_class": "PreTrainedTokenizerFast"} for kind in KINDS),
        *({**llama, **more} for more in ({}, {"legacy": True}, {"add_prefix_space": False})),
        {**llama, "add_bos_token": False, "add_eos_token": True},
        {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True},
        {"tokenizer_class": "PreTrainedTokenizerFast", "split_special_tokens": True},
        {"tokenizer_class": "PreTrainedTokenizerFast", "extra_special_tokens": ["<|im_end|>"]},
    ]
    local = [write_tokenizer(root / str(i), **variant) for i, variant in enumerate(variants)]
    hub = [vllm.download(repo, vllm.TOKENIZER_FILES) for repo in (*HUB_TOKENIZERS, vllm.MODEL)]
    return [*local, *hub]


def test_engine_transformers_echo_and_gateway_agree_on_generated_requests(real_vllm):
    bodies = list(generated_requests(220))
    renderer = Renderer.from_folder(real_vllm.tokenizer)
    from_transformers = ask(
        engine_side.transformers_ids, [[real_vllm.tokenizer, b] for b in bodies]
    )
    for body, ids in zip(bodies, from_transformers, strict=True):
        assert rendered_by_engine(real_vllm.url, body) == [ids], body
        assert ours(renderer, body) == [ids], body

    sent_in = [{"prompt": ids} for ids in from_transformers]
    with ThreadPoolExecutor(8) as pool:
        echoed = pool.map(lambda body: seen_by_model(real_vllm.url, body), sent_in)
        assert list(echoed) == from_transformers
        # /render stood in for the routes that generate; a sample shows that it may.
        generated = pool.map(lambda body: seen_by_model(real_vllm.url, body), bodies[::10])
        assert list(generated) == from_transformers[::10]


def user(content):
    return {"role": "user", "content": content}


def parts(*texts):
    return [{"type": "text", "text": one} for one in texts]


HI = [user("Hi there, you")]
BILLING = "x-anthropic-billing-header: cch=1;"
ODD_TOOL = {"x": 1, "defer_loading": True, "function": {"strict": False, "y": 2, "name": "a"}}
CONVERSATIONS = [
    [user([*parts("a", "", "b"), "c"]), user([]), user(""), {**user("d"), "name": "Ann", "x": 1}],
    [user([{"cache_control": {"type": "ephemeral"}, "text": "a", "type": "text"}])],
    [{"role": "system", "content": f"{BILLING}\nRules"}, user(f"{BILLING}\nstays")],
    [{"role": "system", "content": parts(BILLING, "Rules", f"{BILLING}\nmore")}, *HI],
    [{"role": "developer", "content": "Rules", "name": "dev"}, *HI],
    [{"role": "system", "content": parts("a", "b")}, *HI, {"role": "developer", "content": "c"}],
    [*HI, {"role": "assistant", "content": "a", "reasoning_content": "why"}, *HI],
    [*HI, {"role": "assistant", "content": "a", "reasoning": "so", "tool_calls": []}, *HI],
    [*HI, {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]}, *HI],
    [*HI, {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}]}, *HI],
    *(
        [
            *HI,
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"index": 0, **tool_call(given)}],
            },
            {"role": "tool", "tool_call_id": "call_1", "content": parts("a", "", "b")},
        ]
        for given in ('{"b": 1e3, "a": "\\u00e9"}', "", "[1]", "{broken", "null")
    ),
]
OPEN = {"add_generation_prompt": False, "continue_final_message": True}
QUIRKS = [
    *({"messages": messages} for messages in CONVERSATIONS),
    {"messages": HI, "tools": [ODD_TOOL, *TOOLS], "tool_choice": "none"},
    {"messages": HI, "tools": [ODD_TOOL, *TOOLS]},
    {"messages": HI, "documents": [{"title": "t", "text": "x"}]},
    *({"messages": HI, "reasoning_effort": effort} for effort in ("none", "high")),
    {"messages": HI, "reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
    *({"messages": HI, "chat_template_kwargs": {"tone": t}} for t in ("dry", None, "auto")),
    {"messages": HI, "chat_template_kwargs": {"add_generation_prompt": False, "bos_token": "B"}},
    {"messages": [*HI, {"role": "assistant", "content": "So "}], **OPEN},
    {"messages": [*HI, {"role": "assistant", "content": parts("", "b ")}], **OPEN},
    {"messages": HI, "kv_transfer_params": {"prompt_token_ids": [5, 6]}},
]
TRUNCATIONS = [
    {**request, "truncate_prompt_tokens": keep, "truncation_side": side, "add_special_tokens": add}
    for request in (
        {"messages": HI},
        {"prompt": ["a b c d e", "f"]},
        {"prompt": [[5, 6, 7, 8], [9]]},
    )
    for keep in (1, 3, 100)
    for side in (None, "left", "right")
    for add in (True, False)
]


def test_quirks_and_truncation_match_the_engine(real_vllm):
    renderer = Renderer.from_folder(real_vllm.tokenizer, EngineOptions(max_model_len=4096))
    too_long = [
        {**request, "truncate_prompt_tokens": -1}
        for request in ({"prompt": "a b" * 2500}, {"messages": [user("a b" * 2500)]})
    ]
    for body in [*QUIRKS, *TRUNCATIONS, *too_long]:
        assert ours(renderer, body) == rendered_by_engine(real_vllm.url, body), body


FLAGS = [
    *("--default-chat-template-kwargs", '{"tone": "warm", "enable_thinking": true}'),
    "--exclude-tools-when-tool-choice-none",
]
_DUMP = (
    "{{ [messages, tools, documents] | tojson }} {{ tone }} {{ reasoning_effort }} {{ bos_token }}"
    "{{ enable_thinking }} {{ add_generation_prompt }} {{ continue_final_message }} {# content #}"
)
# Each prints all that it is given, so a difference in format, order or keys shows in the ids.
DUMPS = [
    _DUMP + ending
    for ending in (
        "",
        "{# 'developer' #}",
        "{% for m in messages[1:] %}{% for p in m['content'] | list %}{% endfor %}{% endfor %}",
        "{% set ms = messages %}{% for m in ms %}{% for p in m.content %}{% endfor %}{% endfor %}",
        "{% macro f(x) %}{% for p in x %}{% endfor %}{% endmacro %}"
        "{% for m in messages %}{{ f(m.content) }}{% endfor %}",
        "{% macro f(content) %}{% for p in content %}{% endfor %}{% endmacro %}",
        "{% generation %}{% set a = 1 %} g {% endgeneration %}{{ a }}",
    )
]


@pytest.fixture
def template_server(tmp_path):
    """vLLM without a model: it only renders, with FLAGS and any template that a request brings."""
    port, log = free_port(), tmp_path / "vllm.log"
    vllm.download(vllm.MODEL)
    command = [vllm.program(), "launch", "render", vllm.MODEL, "--host", "127.0.0.1"]
    command += ["--port", str(port), "--trust-request-chat-template", *FLAGS]
    command += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with log.open("wb") as file:
        process = subprocess.Popen(
            command, stdout=file, stderr=file, env=os.environ | vllm.ENV, start_new_session=True
        )

    def healthy():
        assert process.poll() is None, log.read_text()[-4000:]
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health").is_success

    try:
        wait_until(healthy, vllm.START_S, every=0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        vllm.kill(process)


def test_templates_are_given_what_the_engine_gives_them(template_server):
    folder = vllm.download(vllm.MODEL)
    tokenizer = Tokenizer.from_folder(folder)
    vision = read_processor_template(vllm.download(VISION_MODEL, vllm.TOKENIZER_FILES))
    package = next(Path(vllm.program()).parents[1].glob("lib/*/site-packages/vllm"))
    bundled = [path.read_text() for path in package.rglob("template_minicpmv45.jinja")]
    cases = [(template, QUIRKS) for template in (*DUMPS, TOOLS_TEMPLATE)]
    cases += [(template, [{"messages": HI * 3}, QUIRKS[3]]) for template in (vision, *bundled)]
    for template, bodies in cases:
        options = engine_options([*FLAGS, "--chat-template", template])
        renderer = Renderer(tokenizer, {}, options=options)
        for body in bodies:
            [theirs] = rendered_by_engine(template_server, {**body, "chat_template": template})
            [ids] = ours(renderer, body)
            assert (tokenizer.decode(ids), ids) == (tokenizer.decode(theirs), theirs), body


def prompts(folders, count):
    rng = random.Random(1)
    return [[folder, {"prompt": text(rng, 8)}] for folder in folders for _ in range(count)]


def test_ids_match_transformers_for_every_family_of_tokenizer(folders):
    vision = vllm.download(VISION_MODEL, vllm.TOKENIZER_FILES)
    calls = prompts([*folders, vision], 200)
    calls += ([folders[-1], body] for body in generated_requests(100))
    calls += ([vision, body, True] for body in generated_requests(100) if "tools" not in body)
    renderers = {folder: Renderer.from_folder(folder) for folder in (*folders, vision)}
    for (folder, body, *_), ids in zip(
        calls, ask(engine_side.transformers_ids, calls), strict=True
    ):
        assert ours(renderers[folder], body) == [ids], (folder, body)


def test_our_code_gives_the_same_with_the_engines_older_tokenizers_library(folders):
    calls = prompts(folders, 50) + [[folders[-1], body] for body in generated_requests(50)]
    for call, (version, *theirs) in zip(calls, ask(engine_side.our_results, calls), strict=True):
        assert version.startswith("0.")
        assert engine_side.our_results(*call)[1:] == theirs, call


def test_streamed_text_equals_that_of_the_engines_detokeniser(folders):
    rng, calls = random.Random(2), []
    tokenizers = {folder: Tokenizer.from_folder(folder) for folder in folders}
    for folder, tokenizer in tokenizers.items():
        for _ in range(300):
            ids = tokenizer.encode(text(rng, 12), False)
            for _ in range(rng.choice([0, 0, 2, 30])):  # Stray bytes, among others.
                ids.insert(rng.randint(0, len(ids)), rng.randrange(260) % tokenizer.vocab_size)
            options = {
                "stop": [text(rng, 1)[: rng.randint(1, 3)] for _ in range(rng.randint(0, 2))],
                "include_stop": rng.random() < 0.5,
                "skip_special_tokens": rng.random() < 0.5,
                "min_tokens": rng.choice([0, 0, 5]),
            }
            # vLLM repeats a prompt that ends in U+FFFD, so none does here.
            prompt = tokenizer.encode(text(rng) + rng.choice(["a", "語", "a</s>"]), True)
            calls.append([folder, prompt, ids[: rng.randint(0, len(ids) + 9)], options])
    for call, theirs in zip(calls, ask(engine_side.vllm_text, calls), strict=True):
        folder, prompt, ids, options = call
        stream = Detokenizer(tokenizers[folder], prompt, **options)
        said = stream.push(ids) + stream.finish()
        assert [said, stream.matched_stop, stream.token_count] == theirs, call
