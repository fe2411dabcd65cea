"""A client's body is refused with an ApiError, or is read and sent on with the same meaning."""

import json
from contextlib import suppress

from prefixgate.gateway.body import Body
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.relay import guards
from prefixgate.gateway.relay.editors.completion import plan_additions
from prefixgate.gateway.relay.http.generate import read_request
from prefixgate.gateway.routes import ROUTES
from prefixgate.gateway.session_ids import session_named_in
from prefixgate.routing.prompt.hashing import root_key, string_prefix, token_prefix
from tests.fuzz.mutation import mutated

READERS = list(dict.fromkeys(route.read for route in ROUTES.values()))

_PARTS = [
    {"type": "text", "text": "hi", "cache_control": {}},
    {"type": "image_url", "image_url": {"url": "data:,a"}, "uuid": "u"},
    {"type": "image", "source": {"url": "http://a.example/"}},
]
_CALL = {"function": {"name": "f", "arguments": "{}", "parameters": {}}}
_DOCUMENTS = [
    {
        "messages": [
            {"role": "system", "content": "x-anthropic-billing-header\n"},
            {"role": "user", "content": _PARTS, "name": "n"},
            {"role": "assistant", "tool_calls": [_CALL], "reasoning": "r"},
        ],
        "tools": [_CALL],
        "chat_template_kwargs": {"a": 1},
        "documents": [{}],
    },
    {"prompt": [[1, 2]], "stream": True, "stream_options": {"include_usage": False}, "echo": False},
    {"prompt": "a", "cache_salt": "s", "priority": -2000, "prompt_cache_key": "k"},
    {"input": "a", "instructions": "b", "system": "c", "vllm_xargs": {}, "return_token_ids": False},
    {"query": "q", "documents": ["a", "b"], "truncate_prompt_tokens": 1},
    {"text": ["a"], "sampling_params": [{"n": 2, "regex": "a", "top_p": 1}], "rid": ["r"]},
    {"input_ids": [1], "return_logprob": True, "logprob_start_len": 0, "lora_path": "l"},
]
SEEDS = [json.dumps(document).encode() for document in _DOCUMENTS]


def mutate(data, rng):
    return json.dumps(mutated(json.loads(data), rng.choice(_DOCUMENTS), rng)).encode()


def check(data):
    try:
        body = Body(data)
    except ApiError as error:
        json.loads(error.body())
        return
    for step in (_generate, _guard, _read, _send_on):
        with suppress(ApiError):
            step(body)


def _generate(body):
    for item in read_request(body.fields).items:
        _assert_means(body.write(item.completion), item.completion)


def _guard(body):
    session_named_in(body.fields, {})
    body = guards.salt_for_tenant(body, "tenant")
    assert abs(guards.cap_priority(body, {}, None)[1]) <= 1000
    guards.refuse_too_many_prompts(body.fields)
    guards.refuse_internals(body.fields)
    guards.refuse_foreign_media(body.fields, ("a.example",))


def _read(body):
    root = root_key("model", None)
    for read in READERS:
        try:
            prompt = read(body.fields)[0]
        except RecursionError:  # The pipeline then counts the prompt as unreadable.
            continue
        if prompt.ids is None:
            string_prefix(prompt.text, 16, root, prompt.options)
        else:
            with suppress(OverflowError):  # The prompt is then placed by load.
                token_prefix(prompt.ids, 2, root)


def _send_on(body):
    added = plan_additions(body.fields, chat=False, choices=1).fields
    _assert_means(body.encode(added), {**body.fields, **added})


def _assert_means(raw, fields):
    """As text, since NaN equals nothing."""
    assert json.dumps(json.loads(raw)) == json.dumps(fields)
