import json

import pytest

from tests.support.sim_client import CHAT, COMPLETIONS, compact, keys, user

BAD, SCHEMA = "BadRequestError", "Bad Request"
UNKNOWN_ID = 9_999_999


def refusal(response):
    assert response.headers["content-type"] == "application/json"
    body = compact(response.text)
    assert (keys(body), keys(body["error"])) == ("error", "message type param code")
    assert body["error"]["code"] == response.status_code
    return response.status_code, body["error"]["type"], body["error"]["param"]


@pytest.mark.parametrize(
    ("body", "kind", "param"),
    [
        ({"messages": []}, BAD, None),
        ({"messages": "Hi"}, SCHEMA, "body.messages"),
        ({"messages": [user("a " * 5000)]}, BAD, "input_tokens"),
        ({"max_tokens": 0}, BAD, "max_tokens"),
        ({"max_tokens": 4097}, BAD, "max_tokens"),
        ({"max_tokens": "many"}, SCHEMA, "body.max_tokens"),
        ({"min_tokens": 5}, BAD, None),
        ({"temperature": 3}, BAD, "temperature"),
        ({"top_p": 2}, BAD, "top_p"),
        ({"n": 0}, BAD, None),
        ({"n": 2, "temperature": 0}, BAD, None),
        ({"stop": [""]}, BAD, None),
        ({"top_logprobs": 1}, BAD, "top_logprobs"),
        ({"cache_salt": "a/b"}, BAD, "cache_salt"),
        ({"cache_salt": "a" * 129}, BAD, "cache_salt"),
        ({"reasoning_effort": "extreme"}, SCHEMA, "body.reasoning_effort"),
        ({"continue_final_message": True, "add_generation_prompt": True}, BAD, None),
        ({"chat_template": "{{ 1 }}"}, BAD, None),
        ({"tools": []}, BAD, "tools"),
        ({"tool_choice": "required"}, BAD, "tool_choice"),
        ({"truncate_prompt_tokens": 4097}, BAD, "truncate_prompt_tokens"),
        (
            {"kv_transfer_params": {"prompt_token_ids": [UNKNOWN_ID]}},
            BAD,
            "kv_transfer_params.prompt_token_ids",
        ),
    ],
    ids=lambda value: keys(value) if isinstance(value, dict) else "",
)
def test_a_bad_chat_is_refused_before_any_stream(engine, body, kind, param):
    for stream in (False, True):
        sent = {"messages": [user("Hi")], "max_tokens": 1, "stream": stream, **body}
        assert refusal(engine.send_json(CHAT, sent)) == (400, kind, param)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, None),
        ({"prompt": [UNKNOWN_ID]}, None),
        ({"prompt": [20] * 4096}, "max_tokens"),
        ({"prompt": [20] * 4097}, "input_tokens"),
        ({"prompt": "cut \ud83e here"}, None),
        ({"prompt": "a", "logprobs": 21}, "logprobs"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "stream_options": {"include_usage": True}}, "stream_options"),
    ],
)
def test_a_bad_completion_is_refused(engine, body, param):
    assert refusal(engine.send_json(COMPLETIONS, body)) == (400, BAD, param)


def test_an_unknown_id_is_an_error_inside_a_stream(engine):
    response = engine.send_json(COMPLETIONS, {"prompt": [UNKNOWN_ID], "stream": True})
    message = f"Token id {UNKNOWN_ID} is out of vocabulary"
    error = json.dumps({"error": {"message": message, "type": BAD, "param": None, "code": 400}})
    assert (response.status_code, response.text) == (200, f"data: {error}\n\ndata: [DONE]\n\n")


def test_too_many_logprobs_are_an_error_inside_a_stream(engine):
    response = engine.send_json(COMPLETIONS, {"prompt": "a", "logprobs": 21, "stream": True})
    assert response.status_code == 200
    assert response.text.endswith('"param": "logprobs", "code": 400}}\n\ndata: [DONE]\n\n')


@pytest.mark.parametrize("path", [COMPLETIONS, f"{COMPLETIONS}/render", "/tokenize"])
def test_an_unknown_model(engine, path):
    response = engine.send_json(path, {"model": "nope", "prompt": "a"})
    assert refusal(response) == (404, "NotFoundError", "model")


@pytest.mark.parametrize(
    ("content", "media_type", "param"),
    [
        ("{bad", "application/json", "body.1"),
        ("[]", "application/json", "body"),
        ("{}", "application/json", "body.messages"),
        ('{"messages": []}', "text/plain", None),
    ],
)
def test_a_body_that_is_no_request(engine, content, media_type, param):
    response = engine.post(CHAT, content=content, headers={"content-type": media_type})
    assert refusal(response) == (400, SCHEMA, param)


def test_unknown_routes_and_methods(engine):
    missing, wrong = engine.get("/nope"), engine.get(CHAT)
    assert (missing.status_code, missing.text) == (404, '{"detail":"Not Found"}')
    assert (wrong.status_code, wrong.text) == (405, '{"detail":"Method Not Allowed"}')


def test_unknown_fields_and_roles_are_accepted(engine):
    messages = [{"role": "critic", "content": "Hi", "x_note": 1}]
    reply = engine.chat(messages, max_tokens=1, top_k=7, x_future={"a": [1, None]})
    assert reply["usage"]["completion_tokens"] == 1
