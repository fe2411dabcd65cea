"""Why a job waits although it has a replica. Each reason gives the time until which it holds."""

from math import inf

from prefixgate.routing import tuning
from prefixgate.routing.fair_queue import Waiter
from prefixgate.routing.load import EngineState


def opens_at(waiter: Waiter, engine: EngineState, threshold_s: float, crowded: bool) -> float:
    """`crowded` says that as many jobs wait as there are replicas."""
    return max(
        prefill_pending(waiter, engine, threshold_s),
        slots_full(waiter, engine),
        memory_full(waiter, engine),
        another_accounts_step(waiter, engine),
        -inf if crowded else reply_just_begun(waiter, engine),
    )


def may_pass(waiter: Waiter, other: Waiter, engine: EngineState, now: float) -> bool:
    """Room that is too small for the job before it need not lie idle, while that one yields."""
    yields = waiter.account is other.account and now < other.order[0]
    return yields and memory_full(other, engine) > now


def pending_allowed_s(step_s: float, threshold_s: float, prefill_s: float = 0.0) -> float:
    """Short prefills go together, to share the fixed cost of a step."""
    return max(threshold_s, tuning.BATCH_STEPS * step_s - prefill_s)


def prefill_pending(waiter: Waiter, engine: EngineState, threshold_s: float) -> float:
    """It would only wait in the engine, where nothing can pass it and it cannot move."""
    if waiter.split:
        return -inf
    step_s = engine.speed.fleet.step_s
    return engine.free_at - pending_allowed_s(step_s, threshold_s, waiter.seconds)


def slots_full(waiter: Waiter, engine: EngineState) -> float:
    """In the engine's own queue neither priority nor a fair share would count."""
    slots = engine.slots
    limit = slots.tried if slots.limit == inf and waiter.job.account else slots.limit
    return inf if engine.in_flight and engine.running + waiter.job.sequences > limit else -inf


def memory_full(waiter: Waiter, engine: EngineState) -> float:
    """Running requests leave it no room."""
    return inf if engine.room_s(waiter.tokens) else -inf


def another_accounts_step(waiter: Waiter, engine: EngineState) -> float:
    """A short prefill that shared a step with this one would have to wait for all of it."""
    task = engine.newest
    if task is None or task.job.account == waiter.job.account or task.first_token_at is not None:
        return -inf
    if task.work > tuning.SMALL_PREFILL * waiter.work or waiter.work < tuning.LONG_WORK:
        return -inf
    return engine.free_at + task.job.streamed * tuning.SETTLING_STEPS * engine.speed.step_s(0)


def light_account_about(waiter: Waiter, engine: EngineState) -> float:
    """Its next job would sit out all that is sent early, so only the shortest go together."""
    if waiter.split or (task := engine.newest) is None:
        return -inf
    step_s = engine.speed.fleet.step_s
    if task.job.streamed and task.first_token_at is None and task.job.account != waiter.job.account:
        return engine.free_at + tuning.SETTLING_STEPS * step_s  # Or they would share a step.
    if task.job.streamed or waiter.seconds <= step_s:
        return engine.free_at + min(step_s, waiter.seconds - tuning.LIGHT_BATCH_STEPS * step_s)
    slack_s = tuning.UNSEEN_SLACK * task.work * engine.speed.prefill_s
    return engine.free_at + step_s / 2 + slack_s


def reply_just_begun(waiter: Waiter, engine: EngineState) -> float:
    """A short reply would sit out all of a long prefill, so it gets some steps to finish in."""
    if waiter.work < tuning.LONG_WORK or engine.newest is None or waiter.job.first_leg:
        return -inf
    step_s = engine.speed.step_s(engine.kv_tokens)
    if waiter.seconds < tuning.REST_FROM_STEPS * step_s:
        return -inf
    return engine.free_at + min(tuning.REST_SHARE * waiter.seconds, tuning.REST_STEPS * step_s)
