"""The reasons for a job to wait although it has an engine.

Each gate returns the time until which it holds: minus infinity if it is open, and infinity if only
a reply can open it.
"""

from math import inf

from prefixgate.routing import tuning
from prefixgate.routing.fair_queue import Waiter
from prefixgate.routing.load import EngineState


def opens_at(waiter: Waiter, engine: EngineState, threshold_s: float, crowded: bool) -> float:
    """Return when the job may be sent. `crowded` says that as many wait as there are engines."""
    return max(
        prefill_pending(waiter, engine, threshold_s),
        slots_full(waiter, engine),
        memory_full(waiter, engine),
        -inf if crowded else reply_just_begun(waiter, engine),
    )


def may_pass(waiter: Waiter, other: Waiter, engine: EngineState, now: float) -> bool:
    """Let a job pass an earlier one that lacks memory, while that one still yields to others."""
    yields = waiter.account is other.account and now < other.order[0]
    return yields and memory_full(other, engine) > now


def pending_allowed_s(step_s: float, threshold_s: float, prefill_s: float = 0.0) -> float:
    """Return how much prefill may be pending. Short ones go together, to share a step's cost."""
    return max(threshold_s, tuning.BATCH_STEPS * step_s - prefill_s)


def prefill_pending(waiter: Waiter, engine: EngineState, threshold_s: float) -> float:
    """Hold a job that would only wait in the engine, where it can neither move nor be passed."""
    if waiter.split:
        return -inf
    step_s = engine.speed.fleet.step_s
    return engine.free_at - pending_allowed_s(step_s, threshold_s, waiter.seconds)


def slots_full(waiter: Waiter, engine: EngineState) -> float:
    """Hold a job until a slot is free, since the engine's own queue knows no fair shares."""
    slots = engine.slots
    limit = slots.tried if slots.limit == inf and waiter.job.account else slots.limit
    return inf if engine.in_flight and engine.running + waiter.job.sequences > limit else -inf


def memory_full(waiter: Waiter, engine: EngineState) -> float:
    """Hold a job while running requests leave no room for it.

    A read from the disk takes no GPU memory, so it may begin if there will be room when it ends.
    """
    return inf if engine.room_s(waiter.tokens) > waiter.disk_s else -inf


def light_account_active(waiter: Waiter, engine: EngineState) -> float:
    """Hold a backlog's prefills until the engine can start them, while a light key is active.

    The light key's next request would otherwise wait for all that was sent ahead of time. Behind a
    flood of short prompts, that makes its p95 first token about six times as long.
    """
    if waiter.split or (task := engine.newest) is None:
        return -inf
    step_s = engine.speed.fleet.step_s
    if task.job.streamed and task.first_token_at is None and task.job.account != waiter.job.account:
        # If the two shared a step, the other key's first token would wait for this prefill too.
        return engine.free_at + tuning.SETTLING_STEPS * step_s
    if task.job.streamed or waiter.seconds <= step_s:
        # The shortest still go together, or a flood of them would lose a fifth more throughput.
        return engine.free_at + min(step_s, waiter.seconds - tuning.LIGHT_BATCH_STEPS * step_s)
    # No first token will correct `free_at`. Without slack, its errors add up to a backlog.
    slack_s = tuning.UNSEEN_SLACK * task.work * engine.speed.prefill_s
    return engine.free_at + step_s / 2 + slack_s


def reply_just_begun(waiter: Waiter, engine: EngineState) -> float:
    """Give a reply that has just begun some steps to finish before a long prefill stalls it.

    Without this, the share in time falls by 5 points on Mooncake's synthetic trace, and by 1 point
    on recorded agents.
    """
    if waiter.work < tuning.LONG_WORK or engine.newest is None or waiter.job.first_leg:
        return -inf
    step_s = engine.speed.step_s(engine.kv_tokens)
    if waiter.seconds < tuning.REST_FROM_STEPS * step_s:
        return -inf
    return engine.free_at + min(tuning.REST_SHARE * waiter.seconds, tuning.REST_STEPS * step_s)
