"""Decides when a request goes to its model's fallback, and keeps its session there.

The core decides this because only it knows how long the queue is, and because all relays must agree
on where a session has gone. It refuses the ticket with a special cause, and the relay then prepares
the request for the other model.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from math import inf
from typing import NamedTuple

from prefixgate.gateway.core.model_pool import ModelPool, refuse
from prefixgate.gateway.core.peer import Ticket
from prefixgate.gateway.errors import NO_REPLICA, ApiError, falls_back
from prefixgate.gateway.link.messages import Fallback
from prefixgate.routing.sessions import Session

_LOOK_S = 0.1  # Waiting tickets are looked at this often, and at their own time.
_EVIDENCE = 0.5  # A queue's pace is judged once a ticket has waited for this share of `after_s`.
_FORGOTTEN_S = 900.0  # A named session that is silent for this long returns to its own model.


class _Watched(NamedTuple):
    """What is kept of a waiting ticket that may yet go to its fallback."""

    fallback: Fallback
    session: Session | None
    since: float
    granted: int  # Its model had granted so many tickets by then.


class Fallbacks:
    def __init__(
        self, models: Callable[[], Mapping[str, ModelPool]], wake_at: Callable[[float], None]
    ) -> None:
        self._models, self._wake_at = models, wake_at
        self._watched = defaultdict[ModelPool, dict[Ticket, _Watched]](dict)  # The oldest is first.

    def submit(self, model: ModelPool, ticket: Ticket, fallback: Fallback, now: float) -> None:
        """Give the ticket to its model, or raise the ApiError that sends it to the fallback."""
        job, sessions = ticket.job, model.scheduler.sessions
        named = sessions.find(job.account, job.session) if job.session else None
        if named and now - named.last_at > _FORGOTTEN_S:
            named.fallback = None
        session, other = sessions.identify(job, now), self._serving(fallback.model)
        if session and session.fallback:
            if other and session.fallback == other.name:
                raise falls_back("its session had gone to the fallback before")
            session.fallback = None
        watched = _Watched(fallback, session, now, model.granted)
        if other and (fallback.unreachable or not model.ready):
            raise _move(watched, NO_REPLICA)
        is_new = session is None or session.engine is None
        if is_new and self._is_slow(model, fallback, now) and self._is_quick(fallback, now):
            raise _move(watched, f"a new session would have waited over {fallback.after_s:g} s")
        try:
            model.submit(ticket, now)
        except ApiError as error:
            if other is None or model.retired:
                raise
            raise _move(watched, error.message.partition(".")[0].lower()) from None
        if job in model.waiting:
            self._watched[model][ticket] = watched
            self._wake_at(now + min(fallback.after_s, _LOOK_S))

    def send_due(self, now: float) -> None:
        """Send on the tickets that have waited too long, or whose model has lost its replicas."""
        for model, tickets in list(self._watched.items()):
            ready, leaving, quick = model.ready, [], dict[Fallback, bool]()
            for ticket, watched in tickets.items():
                fallback = watched.fallback
                if ticket.job not in model.waiting:
                    leaving.append(ticket)
                elif ready and now < watched.since + fallback.after_s < inf:
                    self._wake_at(watched.since + fallback.after_s)
                    break
                elif self._may_leave(watched, ready, quick, now):
                    leaving.append(ticket)
                    model.finish(ticket, None, now)
                    waited = f"it had waited {fallback.after_s:g} s" if ready else NO_REPLICA
                    refuse(ticket, _move(watched, waited))
            for ticket in leaving:
                del tickets[ticket]
            if tickets:
                self._wake_at(now + _LOOK_S)
            else:
                del self._watched[model]

    def _may_leave(
        self, watched: _Watched, ready: bool, quick: dict[Fallback, bool], now: float
    ) -> bool:
        """`quick` keeps the answers of `_is_quick` for one pass over a model's tickets."""
        fallback = watched.fallback
        if not ready:
            return self._serving(fallback.model) is not None
        if fallback not in quick:
            quick[fallback] = fallback.after_s < inf and self._is_quick(fallback, now)
        return quick[fallback]

    def _serving(self, name: str) -> ModelPool | None:
        """An idle model counts, since a request wakes it. One that an operator paused does not."""
        model = self._models().get(name)
        usable = model and model.ready and not (model.retired or model.hold.orders.rest)
        return model if usable else None

    def _is_quick(self, fallback: Fallback, now: float) -> bool:
        """Nothing is gained by going to a fallback whose own queue is longer than `after_s`."""
        other = self._serving(fallback.model)
        waited_s = other.scheduler.longest_wait_s(now) if other else inf
        return waited_s <= max(fallback.after_s, _LOOK_S) or bool(other and other.hold.held)

    def _is_slow(self, model: ModelPool, fallback: Fallback, now: float) -> bool:
        """Say whether the queue, at its pace since the oldest ticket came, takes over `after_s`."""
        tickets = self._watched.get(model, {})
        oldest = next((it for ticket, it in tickets.items() if ticket.job in model.waiting), None)
        if oldest is None or (waited_s := now - oldest.since) < _EVIDENCE * fallback.after_s:
            return False
        each_s = waited_s / (model.granted - oldest.granted + 1)
        return (model.scheduler.waiting + 1) * each_s > fallback.after_s


def _move(watched: _Watched, reason: str) -> ApiError:
    """Tie the ticket's session to the fallback, and return the refusal that sends it there."""
    if session := watched.session:
        # It no longer takes room in its own model's caches.
        session.fallback, session.engine, session.tokens = watched.fallback.model, None, 0
    return falls_back(reason)
