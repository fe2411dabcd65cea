"""Clients that send one kind of request at a given rate, however slow the answers are."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from random import Random
from time import monotonic

from prefixgate.loadtest.client.reply import (
    CHAT,
    MeasuredReply,
    chat_body,
    check_status,
    headers_for,
    words,
)
from tests.chaos.stage import MODEL, Stage

_DOCUMENTS = 4


@dataclass(frozen=True, slots=True)
class Kind:
    prompt: int
    output: int
    capacity: float = 0  # About what the two replicas serve in a second.
    flags: tuple[str, ...] = ()


LIGHT = Kind(300, 10)
PREFILL = Kind(8000, 4, 8)
SLOTS = Kind(100, 400, 2.7, ("--max-num-seqs", "4"))


@dataclass(slots=True)
class User:
    stage: Stage
    key: str
    kind: Kind
    streamed: bool = True
    replies: list[MeasuredReply] = field(default_factory=list)
    refused: int = 0

    async def send(self, per_s: float, seconds: float, seed: str) -> None:
        """Whatever the answers. Those that are open in the end are left out."""
        rng, due, end = Random(seed), monotonic(), monotonic() + seconds
        async with asyncio.TaskGroup() as group:
            tasks = []
            for text in prompts(self.kind, seed):
                if (due := due + rng.expovariate(per_s)) > end:
                    break
                await asyncio.sleep(due - monotonic())
                tasks.append(group.create_task(self.ask(text)))
            for task in tasks if self.kind is not LIGHT else ():
                task.cancel()

    async def ask(self, text: str) -> None:
        reply = MeasuredReply(self.streamed, monotonic())
        body = chat_body(
            MODEL, [{"role": "user", "content": text}], self.kind.output, self.streamed
        )
        url, headers = self.stage.url + CHAT, headers_for(self.key)
        async with self.stage.http.post(url, data=body, headers=headers) as sent:
            if sent.status == 429:
                self.refused += 1
                return
            if sent.status != 200:
                check_status(sent.status, await sent.read())
            async for data in sent.content.iter_any():
                reply.feed(data, monotonic())
        reply.end(monotonic())
        self.replies.append(reply)

    def p95_s(self) -> float:
        times = sorted(first_token_at(reply) - reply.sent_at for reply in self.replies)
        return times[int(0.95 * len(times))]


def prompts(kind: Kind, seed: str) -> Iterator[str]:
    """A quarter of each is one of a few documents, and most of the rest is the same filler."""
    documents = [words(f"{kind} {n}", kind.prompt // 4) for n in range(_DOCUMENTS)]
    filler = words(seed, kind.prompt * 3 // 4 - 8)
    for number in count():
        yield f"{documents[number % _DOCUMENTS]} {words(f'{seed} {number}', 8)} {filler}"


def first_token_at(reply: MeasuredReply) -> float:
    assert reply.first_token_s is not None
    return reply.sent_at + reply.first_token_s
