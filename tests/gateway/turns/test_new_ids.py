"""What follows a reply with a tool call, in the shapes that real chat templates have.

Each character is a token here: `$` and `#` end a turn, and `>` opens a tool's result.
"""

import json
from types import SimpleNamespace

import pytest

from prefixgate.gateway.body import Body, dumps
from prefixgate.gateway.relay.turns.history import read_history
from prefixgate.gateway.relay.turns.new_ids import ids_after_reply
from prefixgate.gateway.relay.upstream.errors import Declined
from prefixgate.gateway.routes import CHAT
from tests.support.gateway import user

# Each has the form of a reply that a result follows, and that of a reply at the very end.
QWEN = "{text}{calls}$>{result}$A", "{text}{calls}$"
GLM = "{text}{calls}>{result}A", "{text}{calls}"  # No id of its own ends a turn.
GEMMA = "{calls}>{result}{text}", "{calls}>{text}"  # A reply's text comes after the result.
OLMO = "{text}{calls}$>{result}$A", "{text}{calls}#"
NO_CALLS = "{text}$>{result}$A", "{text}$"
NO_REPLY = ">{result}$A", "$"


async def after(template, last_token, *, ends_turn):
    async def render(route, body):
        _, reply, *results = body.fields["messages"]
        calls = "".join(f"({it['function']['arguments']})" for it in reply.get("tool_calls", ()))
        form = template[not results] if calls or template is not GEMMA else "{text}$"
        text = form.format(text=reply["content"], calls=calls, result="rain")
        return [dumps(list(text.encode()))]

    call = {"id": "1", "function": {"name": "weather", "arguments": json.dumps({"in": "Rome"})}}
    reply = {"role": "assistant", "content": "I will look.", "tool_calls": [call]}
    fields = {"messages": [user("Is it dry?"), reply, {"role": "tool", "content": "rain"}]}
    request = SimpleNamespace(route=CHAT, body=Body(dumps(fields)))
    place, engine = read_history(CHAT, fields, []).last_reply, SimpleNamespace(render=render)
    ids = await ids_after_reply(engine, request, place, ord(last_token), ends_turn=ends_turn)
    return bytes(ids).decode()


@pytest.mark.parametrize(
    ("template", "last_token", "new"),
    [
        (QWEN, "$", ">rain$A"),
        (QWEN, ")", "$>rain$A"),
        (GLM, ">", "rainA"),
        (GLM, ")", ">rainA"),
        (GEMMA, ">", "rain"),
        (OLMO, "$", ">rain$A"),
        (OLMO, ")", "$>rain$A"),
        (NO_CALLS, "$", ">rain$A"),
    ],
)
async def test_only_the_result_and_what_the_reply_lacks_are_new(template, last_token, new):
    assert await after(template, last_token, ends_turn=last_token != ")") == new


@pytest.mark.parametrize("template", [GEMMA, NO_REPLY])
async def test_an_end_that_the_template_does_not_show_is_not_guessed(template):
    with pytest.raises(Declined):
        await after(template, ")", ends_turn=False)
