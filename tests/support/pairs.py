"""Requests of every generating route, for comparing a prefill/decode pair with one engine."""

import json

from tests.support.gateway import CHAT, COMPLETIONS, events_of, text_of, user

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
ROUTES = (CHAT, COMPLETIONS, MESSAGES, RESPONSES)


def body_of(path, prompt, tokens=8, **fields):
    asked = {
        COMPLETIONS: {"prompt": prompt, "max_tokens": tokens},
        RESPONSES: {"input": prompt, "max_output_tokens": tokens},
    }.get(path, {"messages": [user(prompt)], "max_tokens": tokens})
    return {**asked, "temperature": 0, **fields}


def said(reply):
    """The text of a reply on any route, streamed or whole."""
    assert reply.status_code == 200, reply.text
    path = reply.request.url.path
    if path in (CHAT, COMPLETIONS):
        return text_of(reply)
    if "event-stream" in reply.headers["content-type"]:
        deltas = (
            e["delta"] for e in events_of(reply.text) if e["type"].endswith(("k_delta", "t.delta"))
        )
        return "".join(each["text"] if path == MESSAGES else each for each in deltas)
    message = reply.json() if path == MESSAGES else reply.json()["output"][0]
    return message["content"][0]["text"]


def nixl(role, lease_s=30):
    extra = {"kv_lease_duration": lease_s}
    config = {"kv_connector": "NixlConnector", "kv_role": role, "kv_connector_extra_config": extra}
    return "--kv-transfer-config", json.dumps(config)
