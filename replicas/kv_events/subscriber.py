"""One engine's event stream, put in order: replayed at the start and over gaps."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, suppress

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from prefixgate.replicas.kv_events.decode import Decoder
from prefixgate.replicas.kv_events.source import Source
from prefixgate.replicas.replica import EventCounts
from prefixgate.replicas.tasks import first
from prefixgate.routing.messages import CacheCleared, CacheEvent

_REPLAY_WAIT_MS = 2000  # For each reply: vLLM can drop replies, the end marker too.
_END_OF_REPLAY = 2**64 - 1
_QUEUED_BATCHES = 10_000  # As many as vLLM keeps for a replay.
# One turn of a busy event loop serves many requests, and each of them causes several batches.
_BATCHES_A_TURN = 64
_MAX_BATCH_BYTES = 64 * 2**20


class Subscriber:
    """Calls `live` with whether events can arrive now, and `deliver` with those that do."""

    def __init__(
        self,
        source: Source,
        model: str,
        counts: EventCounts,
        live: Callable[[bool], None],
        deliver: Callable[[list[CacheEvent]], None],
    ) -> None:
        self._source, self._counts, self._live, self._deliver = source, counts, live, deliver
        self._decoder = Decoder(model)
        self._next = 0  # The sequence number that should come next.
        self._taken = 0

    async def run(self) -> None:
        """Returns when the connection is lost. Raises ZMQError for an unusable address."""
        with ExitStack() as stack:
            socket = stack.enter_context(_socket(zmq.SUB, self._source.endpoint))
            socket.subscribe(b"")
            watcher = socket.get_monitor_socket(
                zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
            )
            stack.callback(watcher.close, linger=0)
            stack.callback(socket.disable_monitor)
            self._attach(socket)
            # ZeroMQ "connects" to anything without complaint; only a handshake shows a publisher.
            while await _next_event(watcher) != zmq.EVENT_HANDSHAKE_SUCCEEDED:
                pass
            self._live(True)
            # A second handshake ends it too: two engines at one address cannot be told apart.
            await first(self._receive(socket), _next_event(watcher))

    def _attach(self, socket: zmq.asyncio.Socket) -> None:
        if self._source.try_bind:
            with suppress(zmq.ZMQError):
                socket.bind(self._source.endpoint)
                return
        socket.connect(self._source.endpoint)

    async def _receive(self, socket: zmq.asyncio.Socket) -> None:
        await self._replay()
        last = (-1, b"")
        while True:
            batch = self._split(await socket.recv_multipart())
            if batch is None or batch == last:
                continue
            sequence, payload = batch
            if sequence <= last[0]:  # The engine has started again.
                self._deliver([CacheCleared()])
                self._next = 0
            last = batch
            if sequence > self._next:
                self._counts.gaps += self._next > 0
                await self._replay()
            await self._accept(sequence, payload)

    async def _replay(self) -> None:
        """Fetch what the engine still has, from `_next` on, asking again while that helps."""
        while self._source.replay:
            asked = self._next
            with _socket(zmq.DEALER, self._source.replay) as socket:
                try:
                    socket.connect(self._source.replay)
                except zmq.ZMQError:
                    return
                await socket.send_multipart([b"", asked.to_bytes(8, "big")])
                if await self._read_replay(socket, asked) or self._next == asked:
                    return

    async def _read_replay(self, socket: zmq.asyncio.Socket, asked: int) -> bool:
        """Whether it was complete."""
        while await socket.poll(_REPLAY_WAIT_MS):
            batch = self._split(await socket.recv_multipart())
            if batch is None:
                return False
            if batch[0] == _END_OF_REPLAY:
                return True
            if batch[0] > self._next > asked:  # Dropped on the way, not gone from the engine.
                return False
            await self._accept(*batch)
        return False

    async def _accept(self, sequence: int, payload: bytes) -> None:
        if sequence >= self._next:
            events, skipped = self._decoder.decode(payload)
            if sequence > self._next > 0:  # Removals may be among what was lost.
                events.insert(0, CacheCleared())
            self._next = sequence + 1
            self._counts.batches += 1
            self._counts.skipped += skipped
            self._live(self._decoder.useful)
            if events:
                self._deliver(events)
        self._taken += 1
        if self._taken % _BATCHES_A_TURN == 0:
            await asyncio.sleep(0)  # A socket with a backlog never suspends its reader.

    def _split(self, frames: list[bytes]) -> tuple[int, bytes] | None:
        """Whether a topic comes before the sequence number and payload depends on the version."""
        if len(frames) < 2 or len(frames[-2]) != 8:
            self._counts.skipped += 1
            return None
        return int.from_bytes(frames[-2], "big"), frames[-1]


def _socket(kind: int, address: str) -> zmq.asyncio.Socket:
    socket = zmq.asyncio.Context.instance().socket(kind)
    socket.linger = 0
    socket.rcvhwm = _QUEUED_BATCHES
    socket.maxmsgsize = _MAX_BATCH_BYTES
    socket.ipv6 = "[" in address
    socket.tcp_keepalive = 1  # There is no heartbeat, and an idle engine sends nothing.
    socket.tcp_keepalive_idle = 30
    return socket


async def _next_event(watcher: zmq.asyncio.Socket) -> int:
    return int(parse_monitor_message(await watcher.recv_multipart())["event"])
