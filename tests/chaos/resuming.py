"""How long a stream pauses when its replica dies in a full fleet. It needs a quiet machine."""

import asyncio
import os
import signal
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import median
from time import monotonic

from benchmarks.bench.processes import BenchError
from prefixgate.loadtest.client.reply import (
    CHAT,
    MeasuredReply,
    chat_body,
    check_status,
    headers_for,
    words,
)
from tests.chaos.stage import MODEL, Finding, Stage, staged, until
from tests.chaos.users import PREFILL, SLOTS, Kind, User

_REPLICAS, _KILLS = 4, 8
_LOAD = 1.1 * _REPLICAS / 2  # Times what two replicas serve.
_WATCHED = Kind(4000, 20)
_KILL_AFTER = 5  # Pieces of the watched stream.
_ALLOWED_S = 1.0  # Besides its own prefill.
_SETTLING_S = 3.0
_LOADS = {
    "long prompts": (PREFILL, True),
    "long prompts that are not streamed": (PREFILL, False),
    "long outputs in every slot": (SLOTS, True),
}


async def resuming(folder: Path, say: Callable[[str], None]) -> list[Finding]:
    findings = []
    for name, (kind, streamed) in _LOADS.items():
        async with staged(folder, _REPLICAS, kind.flags) as stage:
            findings.append(await _under(User(stage, "", kind, streamed), name))
        say(findings[-1].text)
    return findings


async def _under(load: User, name: str) -> Finding:
    stage, pauses = load.stage, []
    alone = User(stage, "", _WATCHED)
    for number in range(4):
        await alone.ask(words(f"alone {number}", _WATCHED.prompt))
    allowed_s = median(reply.first_token_s or 0 for reply in alone.replies) + _ALLOWED_S
    loading = asyncio.create_task(load.send(_LOAD * load.kind.capacity, 600, name))
    try:
        for number in range(_KILLS):
            await asyncio.sleep(_SETTLING_S)
            await until(stage.all_ready, "the fleet to be whole")
            pauses.append(await _pause_s(stage, words(f"watched {number}", _WATCHED.prompt)))
        if loading.done():
            raise BenchError(f"the load ended too soon: {loading.exception()!r}")
    finally:
        loading.cancel()
        await asyncio.gather(loading, return_exceptions=True)
    return Finding(
        max(pauses) <= allowed_s,
        f"beside {name}, a stream went on {median(pauses):.2f} s after its replica was killed, "
        f"and {max(pauses):.2f} s at most, where {allowed_s:.2f} is allowed",
    )


async def _pause_s(stage: Stage, text: str) -> float:
    """The longest silence of a stream, from the moment at which its replica is killed."""
    pids = {replica["id"]: replica["pid"] for replica in await stage.replicas()}
    reply, times = MeasuredReply(True, monotonic()), []
    body = chat_body(MODEL, [{"role": "user", "content": text}], _WATCHED.output, True)
    # It is urgent only so that the trial need not wait for it: any broken stream goes first.
    headers = headers_for(None) | {"x-prefixgate-priority": "-9"}
    async with stage.http.post(stage.url + CHAT, data=body, headers=headers) as sent:
        if sent.status != 200:
            check_status(sent.status, await sent.read())
        async for data in sent.content.iter_any():
            times.append(monotonic())
            reply.feed(data, times[-1])
            if len(times) == _KILL_AFTER:
                os.kill(pids[sent.headers["x-prefixgate-replica"]], signal.SIGKILL)
    reply.end(monotonic())
    return max(b - a for a, b in pairwise(times[_KILL_AFTER - 1 :]))
