"""Conversations that keep a gateway busy while a test does something to it."""

import asyncio
from contextlib import asynccontextmanager
from itertools import count

from tests.support.gateway import events_of
from tests.support.texts import prose
from tests.support.waiting import until


class Traffic:
    def __init__(self):
        self.replies = []
        self.stopping = False

    async def more(self, requests):
        goal = len(self.replies) + requests
        await until(lambda: len(self.replies) >= goal, 60)

    def hit_rate(self, start=0):
        """Of the replies from `start` on, each of which must have succeeded."""
        usages = [events_of(reply.text)[-1]["usage"] for reply in self.replies[start:]]
        cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
        return cached / sum(usage["prompt_tokens"] for usage in usages)


@asynccontextmanager
async def under_load(gateway, users=4):
    """Each user streams questions about a text of its own. No request may fail."""

    async def ask(user):
        for turn in count():
            if traffic.stopping:
                return
            question = f"{prose(user, 400)} Question {turn}?"
            usage = {"include_usage": True}
            traffic.replies.append(await gateway.chat(question, stream=True, stream_options=usage))

    traffic = Traffic()
    asking = asyncio.gather(*map(ask, range(users)))
    try:
        await traffic.more(2 * users)
        yield traffic
    finally:
        traffic.stopping = True
        await asking
    assert [r.text for r in traffic.replies if r.status_code != 200 or '"error"' in r.text] == []
