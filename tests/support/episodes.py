"""A chat agent that knows nothing of token ids, and checks of what its requests became."""

import json

from click.testing import CliRunner

from prefixgate.gateway.cli.main import main
from tests.support.gateway import CHAT, events_of, user

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
        },
    }
]


def messages_in(reply):
    """Each choice's message, put together from its chunks if the reply is a stream."""
    if not reply.headers["content-type"].startswith("text/event-stream"):
        return [choice["message"] for choice in reply.json()["choices"]]
    messages = {}
    for choice in (choice for chunk in events_of(reply.text) for choice in chunk["choices"]):
        message, delta = (
            messages.setdefault(choice["index"], {"role": "assistant"}),
            choice["delta"],
        )
        for name in filter(delta.get, ("content", "reasoning")):
            message[name] = message.get(name, "") + delta[name]
        for part in delta.get("tool_calls") or ():
            calls = message.setdefault("tool_calls", [])
            if part["index"] == len(calls):
                function = {"name": part["function"]["name"], "arguments": ""}
                calls.append({"id": part["id"], "type": "function", "function": function})
            calls[part["index"]]["function"]["arguments"] += part["function"].get("arguments") or ""
    return [{"content": None} | messages[index] for index in sorted(messages)]


class ChatAgent:
    """It answers each call with a result, and anything else with a further question."""

    def __init__(self, gateway, task, path=CHAT, headers=None, **fields):
        self.gateway, self.messages, self.replies = gateway, [user(task)], []
        self._path, self._headers, self._fields = path, headers or {}, fields

    def fork(self):
        other = ChatAgent(self.gateway, "", self._path, self._headers, **self._fields)
        other.messages, other.replies = json.loads(json.dumps(self.messages)), [*self.replies]
        return other

    async def turn(self, script=None, choice=0, **fields):
        body = {"messages": self.messages, "max_tokens": 200, **self._fields, **fields}
        if script is not None:
            body["vllm_xargs"] = {"script": script}
        reply = await self.gateway.post(self._path, body, headers=self._headers)
        assert reply.status_code == 200, reply.text
        self.replies.append(reply)
        self.take(messages_in(reply)[choice])
        return reply

    def take(self, message):
        results = [
            {
                "role": "tool",
                "tool_call_id": call["id"],
                "content": f"Rain, says {len(self.messages)}.",
            }
            for call in message.get("tool_calls") or ()
        ]
        self.messages = [
            *self.messages,
            message,
            *(results or [user(f"And {len(self.messages)}?")]),
        ]

    async def records(self):
        return [await self.gateway.record_of(reply) for reply in self.replies]


def sequence_of(record, choice=0):
    outputs = [record, *(record["other_choices"] or ())]
    return record["prompt_token_ids"] + outputs[choice]["output_token_ids"]


def break_in(earlier, later, choice=0):
    """Where the later prompt leaves the earlier one and its output, or None if it does not."""
    sampled, prompt = sequence_of(earlier, choice), later["prompt_token_ids"]
    return next((at for at, id_ in enumerate(sampled) if prompt[at : at + 1] != [id_]), None)


def run(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def episodes_in(log, *arguments):
    return [
        json.loads(line) for line in run("episodes", "--log", log, *arguments).stdout.splitlines()
    ]
