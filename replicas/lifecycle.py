"""The states that a replica moves through. Every change of state goes through this table."""

from enum import Enum, auto

from prefixgate.replicas.replica import State


class Event(Enum):
    START = auto()
    UP = auto()  # It passed a check.
    PAUSE = auto()  # Likewise, but it is to get no requests.
    SLEEP = auto()
    DOWN = auto()  # It exited, failed a check or refused a connection.
    DRAIN = auto()
    GONE = auto()  # Its requests have ended, and so have its processes.


_CHECKED = {Event.UP: State.READY, Event.PAUSE: State.PAUSED, Event.SLEEP: State.ASLEEP}
_RUNNING = _CHECKED | {Event.DOWN: State.FAILED, Event.DRAIN: State.DRAINING}

TRANSITIONS = {
    State.STOPPED: {Event.START: State.STARTING},
    State.STARTING: _RUNNING,
    State.READY: _RUNNING,
    State.PAUSED: _RUNNING,
    State.ASLEEP: _RUNNING,
    # It may only have been taken out of rotation, and recover without a restart.
    State.FAILED: _CHECKED | {Event.START: State.STARTING, Event.DRAIN: State.DRAINING},
    State.DRAINING: {Event.GONE: State.STOPPED},
}


def after(state: State, event: Event) -> State:
    """An event that the table does not list for a state changes nothing."""
    return TRANSITIONS[state].get(event, state)


def back_off_s(failures: int, *, had_started: bool) -> float:
    """The pause after so many failures in a row. What did start is likely to start again."""
    return min(0.25 * 2.0 ** min(failures - 1, 10), 4 if had_started else 60)
