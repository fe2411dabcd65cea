"""Seeded greedy requests, and their answers."""

from dataclasses import dataclass
from random import Random
from time import monotonic

import aiohttp

from prefixgate.loadtest.client.reply import CHAT, MeasuredReply, ReplyError, check_status, words
from tests.chaos.stage import MODEL

FAILURES = (ReplyError, aiohttp.ClientError, TimeoutError)

_SYSTEM_PROMPTS = 8


@dataclass(frozen=True, slots=True)
class Question:
    id: str
    system: str
    user: str
    output_tokens: int
    streamed: bool

    def body(self) -> dict[str, object]:
        messages = [
            {"role": "system", "content": self.system},
            {"role": "user", "content": self.user},
        ]
        stream = {"stream": True, "stream_options": {"include_usage": True}}
        return {
            "model": MODEL,
            "messages": messages,
            "max_tokens": self.output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            **(stream if self.streamed else {}),
        }


def question(seed: int, number: int, prompt_tokens: int = 100) -> Question:
    """Every second one is streamed. A fifth of the prompt is shared with others."""
    id_ = f"{seed}-{number}"
    rng, shared = Random(id_), prompt_tokens // 5
    system = words(rng.randrange(_SYSTEM_PROMPTS), shared)
    user = words(id_, prompt_tokens - shared)
    return Question(id_, system, user, rng.randint(16, 48), streamed=number % 2 == 0)


async def ask(http: aiohttp.ClientSession, url: str, asked: Question) -> MeasuredReply:
    """Raises one of FAILURES."""
    reply = MeasuredReply(asked.streamed, monotonic())
    async with http.post(url + CHAT, json=asked.body(), headers={"x-request-id": asked.id}) as sent:
        if sent.status != 200:
            check_status(sent.status, await sent.read())
        async for data in sent.content.iter_any():
            reply.feed(data, monotonic())
    reply.end(monotonic())
    return reply
