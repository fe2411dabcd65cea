"""One engine's event stream, put in order: replayed at the start and over gaps."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from time import monotonic
from typing import Self
from urllib.parse import urlsplit

import zmq
from xxhash import xxh3_64_intdigest
from zmq.utils.monitor import parse_monitor_message

from prefixgate.replicas.kv_events.decode import Decoder
from prefixgate.replicas.replica import Engine
from prefixgate.replicas.tasks import first
from prefixgate.routing.messages import BatchMark, CacheCleared, CacheEvent

_WILDCARDS = ("*", "0.0.0.0", "[::]", "::")

_REPLAY_WAIT_S = 2.0  # For each reply: vLLM can drop replies, the end marker too.
_END_OF_REPLAY = 2**64 - 1
_QUEUED_BATCHES = 10_000  # As many as vLLM keeps for a replay.
_TURN_S = 0.001  # A backlog keeps the event loop for this long at a time, or to keep up with it.
_MAX_BATCH_BYTES = 64 * 2**20
_DIGESTED_BYTES = 256  # A batch begins with its time.

_Socket = zmq.Socket[bytes]


@dataclass(slots=True, frozen=True)
class EventSource:
    """Where an engine's events are to be had, seen from the gateway."""

    endpoint: str
    replay: str | None = None
    # The engine names one host. Either it connects there, and we must bind, or it has bound that
    # address itself, and then we cannot.
    try_bind: bool = False

    def of_rank(self, number: int) -> "EventSource":
        """vLLM adds the rank to an address that holds the word `inproc`, as private ones do."""
        suffix = f"_dp{number}" if number else ""
        return EventSource(self.endpoint + suffix, self.replay and self.replay + suffix)

    def files(self) -> list[Path]:
        addresses = (self.endpoint, self.replay or "")
        return [
            Path(each.removeprefix("ipc://")) for each in addresses if each.startswith("ipc://")
        ]


def rank_numbers(listing: object) -> list[int]:
    """The ranks that a reply of /kv_event_sources names."""
    names = listing if isinstance(listing, dict) else ()
    return [int(name) for name in names if name.isdecimal() and len(name) <= 4]


def find_source(listing: object, url: str, number: int | None = None) -> EventSource | None:
    """The source that /kv_event_sources names for this rank, or else the only one."""
    if not isinstance(listing, dict) or (number is None and len(listing) != 1):
        return None
    config = next(iter(listing.values())) if number is None else listing.get(str(number))
    if not isinstance(config, dict):
        return None
    host = urlsplit(url).hostname or ""
    named = config.get("endpoint")
    endpoint = _reachable(named, host)
    if endpoint is None:
        return None
    engine_binds = endpoint.startswith("ipc://") or "*" in str(named) or "::" in str(named)
    return EventSource(endpoint, _reachable(config.get("replay_endpoint"), host), not engine_binds)


def _reachable(address: object, engine_host: str) -> str | None:
    if not isinstance(address, str):
        return None
    scheme, _, rest = address.partition("://")
    if scheme == "ipc":
        return address if _is_loopback(engine_host) else None
    host, _, port = rest.rpartition(":")
    if scheme != "tcp" or not port.isdecimal():
        return None
    if host in _WILDCARDS:
        host = f"[{engine_host}]" if ":" in engine_host else engine_host
    elif _is_loopback(host) and not _is_loopback(engine_host):
        return None
    return f"tcp://{'127.0.0.1' if host == 'localhost' else host}:{port}"


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


class _Inbox:
    """Owns a socket and waits for its messages, which costs far less than pyzmq's asyncio sockets.

    The event loop watches the socket for as long as it is open, since starting and ending that
    for each message would take eight system calls.
    """

    def __init__(self, socket: _Socket) -> None:
        self.socket = socket
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    def __enter__(self) -> Self:
        self._loop.add_reader(self.socket.fileno(), self._stirred)
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.remove_reader(self.socket.fileno())
        self.socket.close(linger=0)

    def has_message(self) -> bool:
        return self.socket.getsockopt(zmq.EVENTS) in (1, 3)  # POLLIN, with or without POLLOUT.

    def arrival(self) -> asyncio.Future[None]:
        """Return a future for the next message. `has_message` must just have been false."""
        self._waiter = self._loop.create_future()
        return self._waiter

    def take(self) -> list[bytes]:
        return self.socket.recv_multipart(zmq.NOBLOCK)

    def _stirred(self) -> None:
        # Asking also resets the descriptor, so it must be done even if nobody waits.
        if self.has_message() and self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Subscriber:
    """Calls `live` with whether events can arrive now, and `deliver` with those that do."""

    def __init__(
        self,
        source: EventSource,
        engine: Engine,
        live: Callable[[bool], None],
        deliver: Callable[[list[CacheEvent]], None],
    ) -> None:
        self._source, self._live, self._deliver = source, live, deliver
        self._counts, self._rewind = engine.replica.event_counts, engine.rewind
        self._decoder = Decoder(engine.replica.model)
        self._next = 0  # The sequence number that should come next.
        self._last: BatchMark | None = None  # The last that came live.
        self._turn_ends_at = 0.0

    async def run(self) -> None:
        """Returns when the connection is lost. Raises ZMQError for an unusable address."""
        with ExitStack() as stack:
            inbox = stack.enter_context(_inbox(zmq.SUB, self._source.endpoint))
            socket = inbox.socket
            socket.subscribe(b"")
            news = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
            watcher = stack.enter_context(_Inbox(socket.get_monitor_socket(news)))
            stack.callback(socket.disable_monitor)
            self._attach(socket)
            # ZeroMQ "connects" to anything without complaint; only a handshake shows a publisher.
            while await self._next_event(watcher) != zmq.EVENT_HANDSHAKE_SUCCEEDED:
                pass
            self._live(True)
            # A second handshake ends it too: two engines at one address cannot be told apart.
            await first(self._follow(inbox), self._next_event(watcher))

    def _attach(self, socket: _Socket) -> None:
        if self._source.try_bind:
            with suppress(zmq.ZMQError):
                socket.bind(self._source.endpoint)
                return
        socket.connect(self._source.endpoint)

    async def _follow(self, inbox: _Inbox) -> None:
        while True:
            mark = self._rewind.take()
            await first(self._receive(inbox, mark), self._rewind.asked.wait())

    async def _receive(self, inbox: _Inbox, mark: BatchMark | None) -> None:
        if mark is not None:
            await self._go_back_to(mark)
        await self._replay()
        while True:
            batch = self._split(await self._read(inbox))
            if batch is None or batch[0] == self._last:
                continue
            mark, payload = batch
            if self._last and mark.sequence <= self._last.sequence:
                self._start_again()
            self._last = mark
            if mark.sequence > self._next:
                self._counts.gaps += self._next > 0
                await self._replay()
            self._accept(mark, payload)

    async def _go_back_to(self, mark: BatchMark) -> None:
        """The index is now another core's, and holds only if the engine is still the same."""
        self._next = mark.sequence + 1
        if not self._source.replay:
            self._last = self._last or mark
            if self._last != mark and self._last.sequence <= mark.sequence:
                self._start_again()
            return
        with _inbox(zmq.DEALER, self._source.replay) as inbox:
            batch = await self._replayed(inbox) if self._ask(inbox.socket, mark.sequence) else None
        if batch is None or batch[0] != mark:
            self._start_again()

    def _start_again(self) -> None:
        self._deliver([CacheCleared()])
        self._next = 0

    async def _replay(self) -> None:
        """Fetch what the engine still has, from `_next` on, asking again while that helps."""
        while self._source.replay:
            asked = self._next
            with _inbox(zmq.DEALER, self._source.replay) as inbox:
                if not self._ask(inbox.socket, asked):
                    return
                if await self._read_replay(inbox, asked) or self._next == asked:
                    return

    def _ask(self, socket: _Socket, sequence: int) -> bool:
        try:
            socket.connect(self._source.replay or "")
            socket.send_multipart([b"", sequence.to_bytes(8, "big")], zmq.NOBLOCK)
        except zmq.ZMQError:
            return False
        return True

    async def _read_replay(self, inbox: _Inbox, asked: int) -> bool:
        """Replay the batches that were missed, and return whether all of them came."""
        while batch := await self._replayed(inbox):
            if batch[0].sequence == _END_OF_REPLAY:
                return True
            if batch[0].sequence > self._next > asked:  # Dropped on the way, not by the engine.
                return False
            self._accept(*batch)
        return False

    async def _replayed(self, inbox: _Inbox) -> tuple[BatchMark, bytes] | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_REPLAY_WAIT_S):
                return self._split(await self._read(inbox))
        return None

    def _accept(self, mark: BatchMark, payload: bytes) -> None:
        if mark.sequence < self._next or self._rewind.asked.is_set():
            return
        useful = self._decoder.useful
        events, skipped = self._decoder.decode(payload)
        if mark.sequence > self._next > 0:  # Removals may be among what was lost.
            events.insert(0, CacheCleared())
        self._next = mark.sequence + 1
        self._counts.batches += 1
        self._counts.skipped += skipped
        if self._decoder.useful != useful:
            self._live(self._decoder.useful)
        self._deliver([*events, mark])

    def _split(self, frames: list[bytes]) -> tuple[BatchMark, bytes] | None:
        """Whether a topic comes before the sequence number and payload depends on the version."""
        if len(frames) < 2 or len(frames[-2]) != 8:
            self._counts.skipped += 1
            return None
        digest = xxh3_64_intdigest(frames[-1][:_DIGESTED_BYTES])
        return BatchMark(int.from_bytes(frames[-2], "big"), digest), frames[-1]

    async def _read(self, inbox: _Inbox) -> list[bytes]:
        if not inbox.has_message():
            await inbox.arrival()
            self._turn_ends_at = monotonic() + _TURN_S
        elif (began := monotonic()) > self._turn_ends_at:
            await asyncio.sleep(0)
            # A long turn of the loop served many requests, and each of them causes batches.
            self._turn_ends_at = (now := monotonic()) + max(_TURN_S, (now - began) / 2)
        return inbox.take()

    async def _next_event(self, watcher: _Inbox) -> int:
        if not watcher.has_message():
            await watcher.arrival()
        return int(parse_monitor_message(watcher.take())["event"])


def _inbox(kind: int, address: str) -> _Inbox:
    socket: _Socket = zmq.Context.instance().socket(kind)
    socket.linger = 0
    socket.rcvhwm = _QUEUED_BATCHES
    socket.maxmsgsize = _MAX_BATCH_BYTES
    socket.ipv6 = "[" in address
    socket.tcp_keepalive = 1  # There is no heartbeat, and an idle engine sends nothing.
    socket.tcp_keepalive_idle = 30
    return _Inbox(socket)
