"""What only a fleet can show: a sleep, a killed replica in mid-stream, and its restart."""

import os
import signal
from itertools import pairwise
from time import monotonic

from prefixgate.gateway.doctor.findings import Finding, Level
from prefixgate.gateway.doctor.harness import Harness, StepFailed, used_mib
from prefixgate.gateway.records.record import unpack_ids
from prefixgate.gateway.relay.progress import Progress
from prefixgate.replicas.control.controller import Faults
from prefixgate.replicas.replica import Replica

_PROMPT = "Count up from one: 1, 2, 3,"
_SHORT, _LONG = 8, 128  # Output tokens.
_KILL_AT_WRITE = 3


async def sleep(harness: Harness) -> Finding:
    if not harness.model.control:
        return Finding("sleep", Level.SKIPPED, "It was left out with --no-sleep")
    controller, before, awake_mib = (
        harness.gateway.fleet.controller(harness.model.name),
        await _outputs(harness),
        await used_mib(),
    )
    began = monotonic()
    try:
        _check(await controller.sleep("wait", 1))
        sleep_s, asleep_mib = monotonic() - began, await used_mib()
    finally:
        began = monotonic()
        faults = await controller.wake()
    _check(faults)
    seen = f"It slept in {sleep_s:.1f} s and woke in {monotonic() - began:.1f} s"
    if harness.replicas[0].gpus and awake_mib is not None and asleep_mib is not None:
        seen += f", and freed {awake_mib - asleep_mib:,} MiB of GPU memory meanwhile"
    if await _outputs(harness) == before:
        return Finding("sleep", Level.OK, f"{seen}. It then gave the same output")
    cost, change = "Its weights may not survive a sleep.", "Use `idle: {action: stop}` instead."
    return Finding("sleep", Level.WARNING, f"{seen}. Its output then differed", cost, change)


async def failover(harness: Harness) -> Finding:
    tokens, writes = min(_LONG, harness.context_tokens // 2), list[float]()

    def kill_midway(progress: Progress) -> None:
        writes.append(monotonic())
        pid = progress.grant and harness.gateway.fleet.replicas[progress.grant.replica].pid
        if len(writes) == _KILL_AT_WRITE and pid:
            os.kill(pid, signal.SIGKILL)

    whole = await harness.complete(_PROMPT, tokens)
    broken = await harness.complete(_PROMPT, tokens, on_write=kill_midway)
    if "resumed" not in broken.warnings:
        return Finding("failover", Level.SKIPPED, "The stream had ended before the kill")
    if broken.output_tokens != tokens:
        raise StepFailed(f"The stream went on, but had {broken.output_tokens} of {tokens} tokens.")
    pause_ms = 1000 * max(later - earlier for earlier, later in pairwise(writes))
    same = unpack_ids(broken.output_token_ids) == unpack_ids(whole.output_token_ids)
    text = "the same ids as an unbroken one" if same else "other ids, as rounding can give"
    seen = f"A stream whose replica was killed went on after {pause_ms:,.0f} ms, with {text}"
    return Finding("failover", Level.OK, seen)


async def restart(harness: Harness) -> Finding:
    """Check that the replica which `failover` has killed comes back."""
    began = monotonic()
    await harness.until(lambda: any(_was_killed(each) for each in harness.replicas))
    await harness.all_ready()
    await _outputs(harness)
    return Finding("restart", Level.OK, f"Both served again {monotonic() - began:,.0f} s later")


def _was_killed(replica: Replica) -> bool:
    failures = (replica.last_failure, *replica.earlier_failures)
    return any(failure and failure.output for failure in failures)


async def _outputs(harness: Harness) -> list[bytes]:
    records = [
        await harness.complete(_PROMPT, _SHORT, replica=each.id) for each in harness.replicas
    ]
    return [bytes(record.output_token_ids) for record in records]


def _check(faults: Faults) -> None:
    if faults:
        raise StepFailed(
            " ".join(f"Replica {name} failed. {fault}" for name, fault in faults.items())
        )
