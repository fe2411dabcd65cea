"""A relay's client of whichever process is the core. It outlasts any one link, and any one core."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count
from math import inf
from time import monotonic
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from prefixgate.gateway.errors import NO_REPLICA, ApiError, falls_back, stranded, waited_too_long
from prefixgate.gateway.link import messages as m
from prefixgate.gateway.link.quota import Account, RelayQuotas
from prefixgate.gateway.link.rpc import Handlers, NoAnswer, Rpc
from prefixgate.gateway.link.transport import Link
from prefixgate.replicas.tasks import until_tick
from prefixgate.routing.messages import Job, Outcome

_EARLY_KEYS = 32  # Likely past a system prompt, and within a conversation's first turn.
_SPARE = 2  # A replica with more than this many times the mean load, and this many, is passed over.

_log = logging.getLogger(__name__)

_PATIENCE_S = 1.0  # Without a core for this long, requests are placed here.
CORE_SILENT_BEATS = 7  # A core that misses this many heartbeats is taken for lost.
_STATS_S = 0.25
_REDIAL_S = 0.05
_REFUSED_S = 2.0
_MAX_UNSENT = 100_000

Dial = Callable[[], Link]


def place(job: Job, loads: Mapping[str, int]) -> str | None:
    """Choose a replica while there is no core, by a hash that every relay works out alike.

    `loads` are this relay's open requests on each replica that can be tried.
    """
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
    """What the client needs of its relay."""

    def handlers(self) -> Handlers:
        """The relay's part of the table of messages from the core."""

    def welcomed(self, replicas: list[m.ReplicaView]) -> None: ...

    def core_lost(self) -> None: ...

    def stats(self, lag_s: float | None) -> m.RelayStats: ...

    def loads(self, model: str) -> dict[str, int]:
        """Its open requests on each replica that can be tried."""

    def replica(self, model: str, id_: str) -> m.ReplicaView | None: ...

    def queue_timeout_s(self, model: str) -> float: ...


class _Ticket(Struct):
    message: m.Admit | m.Submit  # It is kept as the next core must hear it.
    waiter: "asyncio.Future[m.Grant | m.Admitted | ApiError]"
    since: float
    streaming: bool = False
    counted_in: Account | None = None  # The account among whose open requests it is.
    ending: tuple[m.Done, asyncio.Handle] | None = None  # See `release_with_report`.


class CoreClient:
    def __init__(self, dial: Dial, hello: m.Hello, relay: RelayCallbacks) -> None:
        self.joined = asyncio.Event()
        self.quotas = RelayQuotas()
        self._dial, self._hello, self._relay = dial, hello, relay
        self._link: Link | None = None
        self._rpc: Rpc | None = None
        self._core: Link | None = None  # The link, once the core has welcomed us on it.
        self._ids = count()
        self._tickets: dict[int, _Ticket] = {}
        self._unsent: deque[m.Message] = deque(maxlen=_MAX_UNSENT)
        self._alone_at = monotonic() + _PATIENCE_S
        self._redial_at = 0.0
        self._complaint: str | None = None
        self._handlers: Handlers = {
            m.Welcome: self._join,
            m.Rejected: self._rejected,
            m.Debts: self._update_debts,
            m.Admitted: self._admitted,
            m.Queued: self._queued,
            m.Grant: self._granted,
            m.Refuse: self._refused,
            m.StateRows: lambda _: None,  # They are for a standby, which takes them off the link.
            **relay.handlers(),
        }

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()  # Each such call is a system call, in Python 3.11.

    async def admit(
        self, account: str, headers: list[tuple[str, str]], *, anthropic: bool = False
    ) -> int:
        """Count a request against its key's limits until `release`. Raises ApiError.

        Either way, it adds what is left of those limits to `headers`.
        """
        answer = await self._open(m.Admit(next(self._ids), account))
        assert isinstance(answer, m.Admitted)
        if known := self.quotas.accounts.get(account):
            headers += known.headers(monotonic(), anthropic=anthropic)
        if answer.refusal:
            self.release(answer.id)
            raise answer.refusal.error()
        return answer.id

    async def lease(
        self,
        model: str,
        job: Job,
        digest: int,
        charge: m.Charge | None,
        follows: int = 0,
        fallback: m.Fallback | None = None,
    ) -> m.Grant:
        """A replica for one attempt, until `release`. Raises ApiError."""
        grant = await self._open(
            m.Submit(
                id=next(self._ids),
                model=model,
                job=job,
                digest=digest,
                charge=charge,
                follows=follows,
                fallback=fallback,
            )
        )
        assert isinstance(grant, m.Grant)
        return grant

    def first_token(self, id_: int) -> None:
        if ticket := self._tickets.get(id_):
            ticket.streaming = True
            if self._core:
                self._core.send(m.FirstToken(id_))

    def release(self, id_: int, outcome: Outcome | None = None) -> None:
        if (ticket := self._tickets.pop(id_, None)) is None:
            return
        if ticket.counted_in:
            ticket.counted_in.open_requests -= 1
        if self._core is None:
            self._pay_alone(ticket, monotonic())  # `end_request` takes the estimate for paid.
        else:
            try:
                self._core.send(m.Done(id_, outcome))
            except OverflowError:  # The engine gave a count beyond 64 bits.
                self._core.send(m.Done(id_))

    def release_with_report(self, id_: int, outcome: Outcome) -> None:
        """Let `end_request` release this lease, or release it alone once the caller has to wait."""
        if ticket := self._tickets.get(id_):
            alone = ticket.waiter.get_loop().call_soon(self.release, id_, outcome)
            ticket.ending = m.Done(id_, outcome), alone

    def end_request(
        self,
        lease: int | None,
        report: m.Report,
        charge: m.Charge | None,
        summaries: Sequence[m.RecordSummary],
        sampled: m.SampledTurn | None = None,
    ) -> None:
        """Tell the core of a request that has ended. `lease` is the id of its last grant."""
        if self._core is None:
            if charge:
                self.quotas.spend(charge.account, monotonic(), tokens=charge.tokens)
            self._unsent += m.RequestEnded(report), *summaries
            return
        done = None
        if lease is not None and (ticket := self._tickets.get(lease)) and ticket.ending:
            done, alone = ticket.ending
            alone.cancel()
            del self._tickets[lease]
        try:
            self._core.send(
                m.RequestEnded(
                    report=report, charge=charge, done=done, summaries=summaries, sampled=sampled
                )
            )
        except (OverflowError, UnicodeEncodeError):
            # The engine gave a count beyond 64 bits, or half a character. The report has neither.
            done = done and m.Done(done.id)
            self._core.send(m.RequestEnded(report=report, charge=charge, done=done))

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
                async with asyncio.timeout(wait_s):
                    await self.joined.wait()
        if not (self._core and self._rpc):
            raise NoAnswer
        if isinstance(question, m.AdminCall):  # What it shows of this relay must be up to date.
            self._core.send(self._relay.stats(None))
        return await self._rpc.ask(question, kind)

    async def run(self) -> None:
        """Keep a link open, and send the relay's figures on it."""
        due = monotonic()
        while True:
            self.connect()
            if (now := monotonic()) >= due:
                if self._core:
                    self._core.send(self._relay.stats(now - due))
                due = now + until_tick(_STATS_S)
            if self._core is None:
                self._place_alone(now)
            await asyncio.sleep(max(due - now, 0.001) if self._core else _REDIAL_S)

    def connect(self) -> None:
        """Dial now, if there is no link."""
        if self._link or monotonic() < self._redial_at:
            return
        if not (link := self._dial()).closed:
            self._link, self._rpc = link, Rpc(link, self._handlers)
            link.on_message, link.on_close = self._rpc.handle, self._lost
            link.close_if_silent(CORE_SILENT_BEATS)
            link.send(self._hello)

    def close(self) -> None:
        self._redial_at = inf
        if self._link:
            self._link.close()

    async def _open(self, message: m.Admit | m.Submit) -> m.Grant | m.Admitted:
        waiter = self._loop.create_future()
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

    def _still_waiting(self, id_: int) -> _Ticket | None:
        """An answer may cross the `Done` of a ticket that was given up."""
        ticket = self._tickets.get(id_)
        return ticket if ticket and not ticket.waiter.done() else None

    # The core's answers.

    def _admitted(self, answer: m.Admitted) -> None:
        if (ticket := self._still_waiting(answer.id)) is None:
            return
        assert isinstance(ticket.message, m.Admit)
        account = self.quotas.accounts.get(ticket.message.account)
        if account and answer.debt:
            account.set_debt(answer.debt, monotonic())
        if account and not answer.refusal:
            account.open_requests += 1
            ticket.counted_in = account
        ticket.message = replace(ticket.message, running=True)
        ticket.waiter.set_result(answer)

    def _queued(self, queued: m.Queued) -> None:
        if ticket := self._tickets.get(queued.id):
            ticket.message = replace(ticket.message, charge=None)

    def _granted(self, grant: m.Grant) -> None:
        if (ticket := self._still_waiting(grant.id)) is None:
            return
        assert isinstance(ticket.message, m.Submit)
        replica = self._relay.replica(ticket.message.model, grant.replica)
        ticket.message = replace(
            ticket.message,
            job=replace(ticket.message.job, session=grant.session),
            charge=None,
            running_at=replica.url if replica else "",
            label=grant.label,
            rank=grant.rank,
        )
        ticket.waiter.set_result(grant)

    def _refused(self, refuse: m.Refuse) -> None:
        if ticket := self._still_waiting(refuse.id):
            ticket.message = replace(ticket.message, charge=None)
            ticket.waiter.set_result(refuse.refusal.error())

    def _update_debts(self, debts: m.Debts) -> None:
        self.quotas.relays, now = debts.relays, monotonic()
        for account, debt in debts.by_account.items():
            self.quotas.update(account, debt, now)

    # Without a core, the relay answers its tickets itself.

    def _place_alone(self, now: float) -> None:
        if now >= self._alone_at:
            for ticket in self._waiting():
                self._resolve_alone(ticket, now)

    def _resolve_alone(self, ticket: _Ticket, now: float) -> None:
        message = ticket.message
        try:
            if isinstance(message, m.Admit):
                self.quotas.admit(message.account, now)
                self._admitted(m.Admitted(message.id))
                return
            if message.charge and message.charge.refusable:
                self.quotas.check_tokens(message.charge.account, now)
        except ApiError as error:
            if isinstance(message, m.Admit):
                self._admitted(m.Admitted(message.id, refusal=m.Refusal.of(error)))
            else:
                self._refused(m.Refuse(message.id, m.Refusal.of(error)))
            return
        self._pay_alone(ticket, now)
        self._place_ticket_alone(ticket, message, now)

    def _place_ticket_alone(self, ticket: _Ticket, message: m.Submit, now: float) -> None:
        # Only a core knows what is spare, so background work waits for one.
        loads = {} if message.job.background else self._relay.loads(message.model)
        fallback = message.fallback
        if message.job.first_leg:  # Its decoder will serve alone.
            ticket.waiter.set_result(stranded())
        elif fallback and (fallback.unreachable or not loads) and self._relay.loads(fallback.model):
            ticket.waiter.set_result(falls_back(NO_REPLICA))
        elif replica := place(message.job, loads):
            decision, session = {"policy": "no_core"}, message.job.session
            self._granted(m.Grant(message.id, replica, decision=decision, session=session))
        elif now - ticket.since >= self._relay.queue_timeout_s(message.model):
            ticket.waiter.set_result(waited_too_long())

    def _pay_alone(self, ticket: _Ticket, now: float) -> None:
        if isinstance(ticket.message, m.Submit) and (charge := ticket.message.charge):
            self.quotas.spend(charge.account, now, tokens=charge.tokens)
            ticket.message = replace(ticket.message, charge=None)

    # The beginning and the end of a link.

    def _join(self, welcome: m.Welcome) -> None:
        self._relay.welcomed(welcome.replicas)
        core = self._core = self._link
        assert core is not None
        if spent := self.quotas.take_unreported(monotonic()):
            core.send(m.SpentAlone(spent))
        # What runs is told first, so that what waits is placed around it.
        for ticket in sorted(self._tickets.values(), key=lambda ticket: not ticket.waiter.done()):
            core.send(ticket.message)
            if ticket.streaming:
                core.send(m.FirstToken(ticket.message.id))
        while self._unsent:
            with suppress(OverflowError):
                core.send(self._unsent.popleft())
        if self._core:
            self.joined.set()

    def _rejected(self, rejected: m.Rejected) -> None:
        if rejected.cause != self._complaint:
            _log.warning(
                "The core refuses this relay, which therefore serves by itself, with no queue: %s.",
                rejected.cause,
            )
        self._complaint, self._redial_at = rejected.cause, monotonic() + _REFUSED_S
        assert self._link is not None
        self._link.close()

    def _lost(self) -> None:
        if self._link and isinstance(self._link.problem, TimeoutError):
            self._alone_at = 0.0  # Requests have waited long enough already.
        elif self._core:
            self._alone_at = monotonic() + _PATIENCE_S
        if self._rpc:
            self._rpc.close()
        self._link = self._core = self._rpc = None
        self.joined.clear()
        self._relay.core_lost()
