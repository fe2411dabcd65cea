"""Why a job waits although it has a replica. Each reason gives the time until which it holds."""

from math import inf

from prefixgate.routing import tuning
from prefixgate.routing.fair_queue import Waiter
from prefixgate.routing.load import ReplicaLoad


def opens_at(waiter: Waiter, replica: ReplicaLoad, threshold_s: float, crowded: bool) -> float:
    """`crowded` says that as many jobs wait as there are replicas."""
    return max(
        prefill_pending(waiter, replica, threshold_s),
        slots_full(waiter, replica),
        memory_full(waiter, replica),
        another_accounts_step(waiter, replica),
        -inf if crowded else reply_just_begun(waiter, replica),
    )


def may_pass(waiter: Waiter, other: Waiter, replica: ReplicaLoad, now: float) -> bool:
    """Room that is too small for the job before it need not lie idle, while that one yields."""
    yields = waiter.account is other.account and now < other.order[0]
    return yields and memory_full(other, replica) > now


def pending_allowed_s(step_s: float, threshold_s: float, prefill_s: float = 0.0) -> float:
    """Short prefills go together, to share the fixed cost of a step."""
    return max(threshold_s, tuning.BATCH_STEPS * step_s - prefill_s)


def prefill_pending(waiter: Waiter, replica: ReplicaLoad, threshold_s: float) -> float:
    """It would only wait in the engine, where nothing can pass it and it cannot move."""
    if waiter.split:
        return -inf
    step_s = replica.speed.fleet.step_s
    return replica.free_at - pending_allowed_s(step_s, threshold_s, waiter.seconds)


def slots_full(waiter: Waiter, replica: ReplicaLoad) -> float:
    """In the engine's own queue neither priority nor a fair share would count."""
    slots = replica.slots
    limit = slots.tried if slots.limit == inf and waiter.job.account else slots.limit
    return inf if replica.in_flight and replica.running + waiter.job.sequences > limit else -inf


def memory_full(waiter: Waiter, replica: ReplicaLoad) -> float:
    """Running requests leave it no room."""
    return inf if replica.room_s(waiter.tokens) else -inf


def another_accounts_step(waiter: Waiter, replica: ReplicaLoad) -> float:
    """A short prefill that shared a step with this one would have to wait for all of it."""
    task = replica.newest
    if task is None or task.job.account == waiter.job.account or task.first_token_at is not None:
        return -inf
    if task.work > tuning.SMALL_PREFILL * waiter.work or waiter.work < tuning.LONG_WORK:
        return -inf
    return replica.free_at + task.job.streamed * tuning.SETTLING_STEPS * replica.speed.step_s(0)


def light_account_about(waiter: Waiter, replica: ReplicaLoad) -> float:
    """Its next job would sit out all that is sent early, so only the shortest go together."""
    if waiter.split or (task := replica.newest) is None:
        return -inf
    step_s = replica.speed.fleet.step_s
    if task.job.streamed and task.first_token_at is None and task.job.account != waiter.job.account:
        return replica.free_at + tuning.SETTLING_STEPS * step_s  # Or they would share a step.
    if task.job.streamed or waiter.seconds <= step_s:
        return replica.free_at + min(step_s, waiter.seconds - tuning.LIGHT_BATCH_STEPS * step_s)
    slack_s = tuning.UNSEEN_SLACK * task.work * replica.speed.prefill_s
    return replica.free_at + step_s / 2 + slack_s


def reply_just_begun(waiter: Waiter, replica: ReplicaLoad) -> float:
    """A short reply would sit out all of a long prefill, so it gets some steps to finish in."""
    if waiter.work < tuning.LONG_WORK or replica.newest is None or waiter.job.first_leg:
        return -inf
    step_s = replica.speed.step_s(replica.kv_tokens)
    if waiter.seconds < tuning.REST_FROM_STEPS * step_s:
        return -inf
    return replica.free_at + min(tuning.REST_SHARE * waiter.seconds, tuning.REST_STEPS * step_s)
