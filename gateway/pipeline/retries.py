"""Decides whether a request whose attempt failed is tried again, and where not."""

import logging
from dataclasses import dataclass, field

from prefixgate.config.retry import RetrySettings
from prefixgate.gateway.call import Call
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.link.line import Line
from prefixgate.gateway.link.messages import Failure, Unreachable, Verdict
from prefixgate.gateway.link.questions import NoAnswer
from prefixgate.gateway.prompts.model import Model
from prefixgate.gateway.relay.failures import UpstreamError

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class History:
    """Of one request's failed attempts."""

    avoid: frozenset[str] = frozenset()  # For the next attempt.
    tried: set[str] = field(default_factory=set)
    unreachable: set[tuple[str, int]] = field(default_factory=set)  # Replicas and generations.
    deliveries: int = 0
    incidents: list[int] = field(default_factory=list)  # As the core numbers them.


async def may_retry(
    call: Call,
    model: Model,
    error: UpstreamError,
    history: History,
    line: Line,
    settings: RetrySettings,
) -> bool:
    """Notes the failure. Raises ApiError if there is more to tell the client than that."""
    assert call.grant is not None
    life = replica, _ = call.grant.replica, call.generation or 0
    _log.debug("Replica %s %s.", replica, error)
    history.tried.add(replica)
    history.avoid = frozenset(history.tried)
    history.deliveries += error.delivered
    if error.lost:
        if not error.delivered:
            line.tell(Unreachable(*life))
        if life in history.unreachable:  # The last replica standing keeps being offered.
            raise _none_reachable(model)
        history.unreachable.add(life)
    routable = (endpoint.replica.id for endpoint in model.routable(call.only))
    untried = [name for name in routable if name not in history.tried]
    worth_it = error.retryable and (bool(untried) or error.reply is None)
    if not (error.delivered and error.blames):
        return worth_it
    failure = Failure(
        *life,
        call.digest,
        call.request_id,
        error.lost,
        error.reply is not None,
        history.deliveries,
        untried,
        history.incidents,
    )
    try:
        verdict: Verdict = await line.ask(failure, Verdict)
    except NoAnswer:
        return worth_it and history.deliveries < settings.max_attempts
    history.avoid |= set(verdict.avoid)
    history.incidents = verdict.incidents
    return verdict.retry


def _none_reachable(model: Model) -> ApiError:
    message = (
        f"No replica of {model.name} can be reached. Try again later; the operator can see why "
        "with `prefixgate status`."
    )
    return ApiError(503, message, retry_after_s=2, cause="no_replica")
