"""A relay's line to whichever process is the core. It outlasts any one link, and any one core."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import count
from math import inf
from time import monotonic
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from prefixgate.gateway.errors import ApiError, stranded, waited_too_long
from prefixgate.gateway.link import messages as m
from prefixgate.gateway.link.rpc import NoAnswer, Rpc
from prefixgate.gateway.link.transport import Link
from prefixgate.routing.messages import Job, Outcome

_EARLY_KEYS = 32  # Likely past a system prompt, and within a conversation's first turn.
_SPARE = 2  # A replica with more than this many times the mean load, and this many, is passed over.

_log = logging.getLogger(__name__)

_PATIENCE_S = 1.0  # Without a core for this long, requests are placed here.
_SILENT_HEARTBEATS = 7  # Counted in ticks, so that a stall of our own is not blamed on the core.
_REDIAL_S = 0.05
_REFUSED_S = 2.0
_MAX_UNSENT = 100_000

Dial = Callable[[], Link]


# Places requests while there is no core: no learning, no queue, and alike on every relay.


def place(job: Job, loads: Mapping[str, int]) -> str | None:
    """`loads` are this relay's open requests on each replica that can be tried."""
    able = [name for name in loads if job.only is None or name in job.only]
    able = [name for name in able if name not in job.avoid] or able
    if not able:
        return None
    keys = memoryview(job.prefix.keys).cast("Q")
    if not keys:
        return min(able, key=loads.__getitem__)
    key = keys[min(len(keys), _EARLY_KEYS) - 1]
    most = _SPARE * (1 + sum(loads[name] for name in able) / len(able))
    roomy = (name for name in able if loads[name] <= most)
    return max(roomy, key=lambda name: xxh3_64_intdigest(name.encode(), key))


class RelayCallbacks(Protocol):
    """The relay, as its line sees it."""

    def handle(
        self, message: m.Welcome | m.ReplicaChanged | m.ReplicaRemoved | m.Abandon | m.Commit
    ) -> None: ...

    def hold(self, hold: m.Hold) -> None: ...

    async def answer(self, question: m.ToRelay) -> Any: ...

    def heartbeat(self, lag_s: float | None) -> m.Heartbeat: ...

    def loads(self, model: str) -> dict[str, int]:
        """Its open requests on each replica that can be tried."""

    def replica(self, model: str, id_: str) -> m.ReplicaView | None: ...

    def queue_timeout_s(self, model: str) -> float: ...


class _Ticket(Struct):
    message: m.Admit | m.Submit  # As the next core must hear it.
    waiter: "asyncio.Future[m.Grant | m.Admitted | ApiError]"
    since: float
    streaming: bool = False


class CoreClient:
    def __init__(self, dial: Dial, hello: m.Hello, listener: RelayCallbacks) -> None:
        self._dial = dial
        self.joined = asyncio.Event()
        self._hello = hello
        self._listener = listener
        self._link: Link | None = None
        self._rpc: Rpc | None = None
        self._core: Link | None = None  # The link, once the core has welcomed us on it.
        self._ids = count()
        self._tickets: dict[int, _Ticket] = {}
        self._unsent: deque[m.Message] = deque(maxlen=_MAX_UNSENT)
        self._unanswered = 0
        self._alone_at = monotonic() + _PATIENCE_S
        self._redial_at = 0.0
        self._complaint: str | None = None

    async def admit(
        self, account: str, headers: list[tuple[str, str]], *, anthropic: bool = False
    ) -> int:
        """Counts a request against its key's limits, until `release`, and adds those to `headers`.

        Raises ApiError.
        """
        answer = await self._open(m.Admit(next(self._ids), account))
        assert isinstance(answer, m.Admitted)
        headers += answer.headers
        if answer.refusal:
            self.release(answer.id)
            raise answer.refusal.error()
        return answer.id

    async def lease(self, model: str, job: Job, digest: int, charge: m.Charge | None) -> m.Grant:
        """A replica for one attempt, until `release`. Raises ApiError."""
        grant = await self._open(m.Submit(next(self._ids), model, job, digest, charge))
        assert isinstance(grant, m.Grant)
        return grant

    def first_token(self, id_: int) -> None:
        if ticket := self._tickets.get(id_):
            ticket.streaming = True
            if self._core:
                self._core.send(m.FirstToken(id_))

    def release(self, id_: int, outcome: Outcome | None = None) -> None:
        if self._tickets.pop(id_, None) and self._core:
            try:
                self._core.send(m.Done(id_, outcome))
            except OverflowError:  # The engine gave a count beyond 64 bits.
                self._core.send(m.Done(id_))

    def refuse_waiting(
        self, error: ApiError, model: str | None = None, which: Callable[[Job], bool] = bool
    ) -> None:
        for ticket in self._waiting():
            asked = ticket.message
            if model is None or (
                isinstance(asked, m.Submit) and asked.model == model and which(asked.job)
            ):
                ticket.waiter.set_result(error)

    def send(self, message: m.Message) -> None:
        """If there is no core, the next one hears it."""
        if self._core:
            self._core.send(message)
        else:
            self._unsent.append(message)

    async def ask(self, question: m.Question, kind: Any, wait_s: float = 0) -> Any:
        """Raises ApiError, which is NoAnswer if no core comes within `wait_s`."""
        if not self._core and wait_s:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.joined.wait(), wait_s)
        if not (self._core and self._rpc):
            raise NoAnswer
        if isinstance(question, m.Show):  # What it shows of this relay must be up to date.
            self._core.send(self._listener.heartbeat(None))
        return await self._rpc.ask(question, kind)

    async def run(self) -> None:
        """Keeps a link open, and the heartbeat going."""
        due = monotonic()
        while True:
            self.connect()
            if (now := monotonic()) >= due:
                self._beat(now - due)
                due = now + m.HEARTBEAT_S
            if self._core is None:
                self._place_alone(now)
            await asyncio.sleep(max(due - now, 0.001) if self._core else _REDIAL_S)

    def close(self) -> None:
        self._redial_at = inf
        if self._link:
            self._link.close()

    async def _open(self, message: m.Admit | m.Submit) -> m.Grant | m.Admitted:
        waiter = asyncio.get_running_loop().create_future()
        ticket = self._tickets[message.id] = _Ticket(message, waiter, monotonic())
        try:
            if self._core:
                self._core.send(message)
            elif ticket.since >= self._alone_at:
                self._resolve_alone(ticket, ticket.since)
            result: m.Grant | m.Admitted | ApiError = await waiter
            if isinstance(result, ApiError):
                raise result
        except BaseException:
            self.release(message.id)
            raise
        return result

    def _waiting(self) -> list[_Ticket]:
        return [ticket for ticket in self._tickets.values() if not ticket.waiter.done()]

    def _resolve(self, answer: m.Grant | m.Admitted | m.Refuse) -> None:
        ticket = self._tickets.get(answer.id)
        if ticket is None or ticket.waiter.done():  # Its `Done` is on the way.
            return
        if isinstance(answer, m.Refuse):
            ticket.waiter.set_result(answer.refusal.error())
            return
        if isinstance(ticket.message, m.Admit):
            ticket.message = replace(ticket.message, running=True)
        elif isinstance(answer, m.Grant):
            replica = self._listener.replica(ticket.message.model, answer.replica)
            url = replica.url if replica else ""
            ticket.message = replace(
                ticket.message, running_at=url, label=answer.label, rank=answer.rank
            )
        ticket.waiter.set_result(answer)

    def _place_alone(self, now: float) -> None:
        if now >= self._alone_at:
            for ticket in self._waiting():
                self._resolve_alone(ticket, now)

    def _resolve_alone(self, ticket: _Ticket, now: float) -> None:
        message = ticket.message
        if isinstance(message, m.Admit):
            self._resolve(m.Admitted(message.id))
        elif message.job.first_leg:  # Its decoder will serve alone.
            ticket.waiter.set_result(stranded())
        elif replica := place(message.job, self._listener.loads(message.model)):
            self._resolve(m.Grant(message.id, replica, decision={"policy": "no_core"}))
        elif now - ticket.since >= self._listener.queue_timeout_s(message.model):
            ticket.waiter.set_result(waited_too_long())

    def connect(self) -> None:
        """Tries now, if there is no link."""
        if self._link or monotonic() < self._redial_at:
            return
        if not (link := self._dial()).closed:
            self._link, self._rpc = link, Rpc(link, self._listener.answer)
            self._unanswered = 0
            link.on_message, link.on_close = self._handle, self._lost
            link.send(self._hello)

    def _beat(self, lag_s: float) -> None:
        heartbeat = self._listener.heartbeat(lag_s)
        if self._link and self._unanswered >= _SILENT_HEARTBEATS:
            self._link.close()
            self._alone_at = 0.0
        elif self._link:
            self._unanswered += 1
            self._link.send(heartbeat)

    def _handle(self, message: m.Message) -> None:
        self._unanswered = 0
        if isinstance(message, m.Grant | m.Admitted | m.Refuse):
            self._resolve(message)
        elif isinstance(message, m.Ask | m.Answer):
            assert self._rpc is not None
            self._rpc.handle(message)
        elif isinstance(message, m.Welcome):
            self._listener.handle(message)
            self._join()
        elif isinstance(message, m.ReplicaChanged | m.ReplicaRemoved | m.Abandon | m.Commit):
            self._listener.handle(message)
        elif isinstance(message, m.Hold):
            self._listener.hold(message)
        elif isinstance(message, m.Rejected):
            if message.cause != self._complaint:
                _log.warning("The core refuses this relay, which goes on alone: %s.", message.cause)
            self._complaint, self._redial_at = message.cause, monotonic() + _REFUSED_S
            assert self._link is not None
            self._link.close()

    def _join(self) -> None:
        core = self._core = self._link
        assert core is not None
        # What runs is told first, so that what waits is placed around it.
        for ticket in sorted(self._tickets.values(), key=lambda ticket: not ticket.waiter.done()):
            core.send(ticket.message)
            if ticket.streaming:
                core.send(m.FirstToken(ticket.message.id))
        while self._unsent:
            with suppress(OverflowError):
                core.send(self._unsent.popleft())
        self.joined.set()

    def _lost(self) -> None:
        if self._core:
            self._alone_at = monotonic() + _PATIENCE_S
        if self._rpc:
            self._rpc.close()
        self._link = self._core = self._rpc = None
        self.joined.clear()
        self._listener.handle(m.Commit(apply=False))
