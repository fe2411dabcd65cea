"""Chat agents for the storm, on models with `exact_turns`, and the check of their episodes."""

import asyncio
import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

import aiohttp

from prefixgate.gateway.records.episodes import Episode, find_episodes
from prefixgate.gateway.records.reader import BadLines, read_records
from tests.chaos.stage import Finding

TURNS = 4


@dataclass
class Turn:
    """What a client saw of one turn."""

    prompt: list
    output: list
    text: str
    earlier: "Turn | None"

    @property
    def is_broken(self):
        before = self.earlier.prompt + self.earlier.output if self.earlier else []
        return self.prompt[: len(before)] != before


class Agents:
    def __init__(self, site, time_limit_s):
        self._site, self._time_limit_s = site, time_limit_s
        self._turns, self._numbers = {}, count()  # By the request's id.

    async def play(self, model):
        """Play one episode after another. A turn that fails is asked again, as agents do."""
        for episode in count():
            messages, turn = [{"role": "user", "content": f"Task {episode % 3}."}], None
            while len(messages) < 2 * TURNS:
                await asyncio.sleep(0.3)
                with suppress(aiohttp.ClientError, OSError, LookupError):
                    turn = await self._ask(model, f"{model}-{episode}", messages, turn)
                    messages += [{"role": "assistant", "content": turn.text}]
                    messages += [{"role": "user", "content": "Go on."}]

    async def _ask(self, model, session, messages, earlier):
        number = next(self._numbers)
        body = {"model": model, "messages": messages, "max_tokens": 24, "return_token_ids": True}
        async with (
            asyncio.timeout(self._time_limit_s),
            self._site.http.post(
                f"{self._site.url}/sessions/{session}/v1/chat/completions",
                json=body | {"stream": True},
                headers={
                    "x-api-key": "free",
                    "x-request-id": f"turn-{number}",
                    "Connection": "close",
                },
                raise_for_status=True,
            ) as reply,
        ):
            lines = (await reply.text()).split("\n")
        chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        choices = [chunk["choices"][0] for chunk in chunks]  # An error event has none.
        self._turns[f"turn-{number}"] = turn = Turn(
            chunks[0]["prompt_token_ids"],
            [id_ for choice in choices for id_ in choice.get("token_ids") or ()],
            "".join(choice["delta"].get("content") or "" for choice in choices),
            earlier,
        )
        return turn

    def finding(self, log):
        """Compare the log with what the clients saw. A killed relay may have lost some records."""
        records = [it for it in read_records(log, BadLines()) if it.request_id in self._turns]
        seen = {record.id: self._turns[record.request_id] for record in records}
        problems = defaultdict(int)
        for record in records:
            if seen[record.id].is_broken and "turn_not_exact" not in record.warnings:
                problems["broke without a warning"] += 1
        exported = [found for _, found in find_episodes(records) if isinstance(found, Episode)]
        for episode in exported:
            if not _fits(episode, [seen[id_] for id_ in episode.records]):
                problems["differed from what their clients saw"] += 1
        whole = sum(len(episode.records) == TURNS for episode in exported)
        text = f"{whole:,} of {len(exported):,} exported episodes had all of their {TURNS} turns"
        faults = "".join(f", and {number} {what}" for what, number in problems.items())
        return Finding(not problems and whole > len(exported) / 2, text + faults)


def _fits(episode, turns):
    mask = []
    for turn in turns:
        mask += [0] * (len(turn.prompt) - len(mask)) + [1] * len(turn.output)
    known = [int(None not in pair) for pair in zip(episode.logprobs, episode.weights, strict=True)]
    ids = turns[-1].prompt + turns[-1].output
    return (episode.token_ids, episode.loss_mask, known) == (ids, mask, mask)
