"""What only a fleet can show: a sleep, a killed replica in mid-stream, and its restart."""

import os
import signal
from itertools import pairwise
from time import monotonic

from prefixgate.gateway.call import Call
from prefixgate.gateway.doctor.findings import Finding, Level
from prefixgate.gateway.doctor.trial.machine import used_mib
from prefixgate.gateway.doctor.trial.rig import Failed, Rig
from prefixgate.gateway.tokenlog.ids import unpack_ids
from prefixgate.replicas.control import resting
from prefixgate.replicas.control.crew import Faults
from prefixgate.replicas.replica import Replica

_PROMPT = "Count up from one: 1, 2, 3,"
_SHORT, _LONG = 8, 128  # Output tokens.
_KILL_AT_WRITE = 3


async def sleep(rig: Rig) -> Finding:
    if not rig.model.control:
        return Finding("sleep", Level.SKIPPED, "It was left out with --no-sleep")
    crew, before, awake_mib = (
        rig.gateway.fleet.crew(rig.model.name),
        await _outputs(rig),
        await used_mib(),
    )
    began = monotonic()
    try:
        _check(await resting.sleep(crew, "wait", 1))
        sleep_s, asleep_mib = monotonic() - began, await used_mib()
    finally:
        began = monotonic()
        faults = await resting.wake(crew)
    _check(faults)
    seen = f"It slept in {sleep_s:.1f} s and woke in {monotonic() - began:.1f} s"
    if rig.replicas[0].gpus and awake_mib is not None and asleep_mib is not None:
        seen += f", and freed {awake_mib - asleep_mib:,} MiB of GPU memory meanwhile"
    if await _outputs(rig) == before:
        return Finding("sleep", Level.OK, f"{seen}. It then gave the same output")
    cost, change = "Its weights may not survive a sleep.", "Use `idle: {action: stop}` instead."
    return Finding("sleep", Level.WARNING, f"{seen}. Its output then differed", cost, change)


async def failover(rig: Rig) -> Finding:
    tokens, writes = min(_LONG, rig.context_tokens // 2), list[float]()

    def kill_midway(call: Call) -> None:
        writes.append(monotonic())
        pid = call.grant and rig.gateway.fleet.replicas[call.grant.replica].pid
        if len(writes) == _KILL_AT_WRITE and pid:
            os.kill(pid, signal.SIGKILL)

    whole = await rig.complete(_PROMPT, tokens)
    broken = await rig.complete(_PROMPT, tokens, on_write=kill_midway)
    if "resumed" not in broken.warnings:
        return Finding("failover", Level.SKIPPED, "The stream had ended before the kill")
    if broken.output_tokens != tokens:
        raise Failed(f"The stream went on, but had {broken.output_tokens} of {tokens} tokens.")
    pause_ms = 1000 * max(later - earlier for earlier, later in pairwise(writes))
    same = unpack_ids(broken.output_token_ids) == unpack_ids(whole.output_token_ids)
    text = "the same ids as an unbroken one" if same else "other ids, as rounding can give"
    seen = f"A stream whose replica was killed went on after {pause_ms:,.0f} ms, with {text}"
    return Finding("failover", Level.OK, seen)


async def restart(rig: Rig) -> Finding:
    """Of the replica that `failover` has killed."""
    began = monotonic()
    await rig.until(lambda: any(_was_killed(each) for each in rig.replicas))
    await rig.all_ready()
    await _outputs(rig)
    return Finding("restart", Level.OK, f"Both served again {monotonic() - began:,.0f} s later")


def _was_killed(replica: Replica) -> bool:
    failures = (replica.last_failure, *replica.earlier_failures)
    return any(failure and failure.output for failure in failures)


async def _outputs(rig: Rig) -> list[bytes]:
    records = [await rig.complete(_PROMPT, _SHORT, replica=each.id) for each in rig.replicas]
    return [bytes(record.output_token_ids) for record in records]


def _check(faults: Faults) -> None:
    if faults:
        raise Failed(" ".join(f"Replica {name} {fault}." for name, fault in faults.items()))
