"""Endless series of chat requests. The same seed gives every router the same ones."""

from collections.abc import Iterator
from functools import cache
from itertools import count, cycle
from random import Random

import msgspec

from benchmarks.overhead.engine.replies import MODEL
from prefixgate.loadtest.client.reply import words

KB = 1024
FAMILIES = 8
_TURN_BYTES = 800  # About 200 tokens.
_SHORT_REPLY = b'"max_tokens":16'


def streamed(tokens: int, gap_ms: int) -> bytes:
    return b'"stream":true,"max_tokens":%d,"gap_ms":%d' % (tokens, gap_ms)


def families(size: int, seed: str, reply: bytes = _SHORT_REPLY) -> Iterator[bytes]:
    """Each starts like one of a few others, and its last quarter is new."""
    random = Random(seed)
    width = min(max(size // 16, 256), 4 * KB)
    messages = size // width
    shared = messages * 3 // 4
    starts = [_messages(random, range(shared), width) for _ in range(FAMILIES)]
    for start in cycle(starts):
        yield _body(reply, start, _messages(random, range(shared, messages), width))


def next_turns(size: int, seed: str) -> Iterator[bytes]:
    """A few long conversations, each sent again with a short exchange added."""
    random = Random(seed)
    talks = [[_messages(random, range(size // (4 * KB)), 4 * KB)] for _ in range(FAMILIES)]
    for talk in cycle(talks):
        talk.append(_messages(random, range(2, 4), _TURN_BYTES // 2))
        yield _body(_SHORT_REPLY, *talk)


def chats(users: int, seed: str) -> Iterator[bytes]:
    """Users in random order, with a few system prompts, who start anew after about ten turns."""
    random = Random(seed)
    systems = [_messages(random, range(1), 8 * KB) for _ in range(FAMILIES)]
    talks: list[list[bytes]] = [[] for _ in range(users)]
    while True:
        talk = random.choice(talks)
        if not talk or random.random() < 0.1:
            talk[:] = random.choice(systems), _messages(random, range(1, 2), 16 * KB)
        else:
            talk.append(_messages(random, range(2, 4), 2 * KB))
        yield _body(_SHORT_REPLY, *talk)


def unrelated(size: int, seed: str) -> Iterator[bytes]:
    """No two share a prefix. They differ only at the start, which spares the engines work."""
    rest = _messages(Random(seed), range(1, size // (2 * KB)), 2 * KB)
    for number in count():
        yield _body(_SHORT_REPLY, b'{"role":"system","content":"%d"}' % number, rest)


@cache
def _corpus() -> str:
    """Too long for the token log's compression to find a new passage in an earlier prompt."""
    return words("overhead", 4_000_000).replace(" that", ".\n")


def _messages(random: Random, places: range, width: int) -> bytes:
    corpus, width = _corpus(), width - len('{"role":"assistant","content":""},')
    messages = [
        {
            "role": "user" if place % 2 else "assistant" if place else "system",
            "content": corpus[(start := random.randrange(len(corpus) - width)) : start + width],
        }
        for place in places
    ]
    return msgspec.json.encode(messages)[1:-1]


def _body(reply: bytes, *messages: bytes) -> bytes:
    return b'{"model":"%b","messages":[%b],%b}' % (MODEL.encode(), b",".join(messages), reply)
