"""One generating request, from its admission to its end, however that comes."""

from typing import Any

from msgspec.json import encode

from prefixgate.replicas.sim.choice import Choice
from prefixgate.replicas.sim.driver import Driver
from prefixgate.replicas.sim.errors import ApiError
from prefixgate.replicas.sim.faults import Cut
from prefixgate.replicas.sim.http import Exchange
from prefixgate.replicas.sim.wire import Wire


class Reply:
    def __init__(
        self, exchange: Exchange, wire: Wire[Any], driver: Driver, open_replies: set["Reply"]
    ) -> None:
        self._exchange = exchange
        self._wire = wire
        self._driver = driver
        self._open_replies = open_replies
        self._streams = bool(wire.params.stream)
        self._unfinished = len(wire.choices)
        self._tokens = 0
        self._cut: Cut | None = None
        self._cut_after = 0
        self._admitted = self._silent = False
        open_replies.add(self)
        exchange.on_leave = self._close
        if self._streams:
            exchange.start_stream()
            self._send(wire.first_chunks())
            exchange.flush()

    def start(self, cut: Cut | None, after_chunks: int) -> None:
        self._cut, self._cut_after = cut, after_chunks
        if cut and not after_chunks:
            self._break(cut)
            return
        for choice in self._wire.choices:
            choice.on_token, choice.flush = self._on_token, self._exchange.flush
        self._driver.add(self._wire.choices)
        self._admitted = True

    def fail(self, error: ApiError) -> None:
        if self._streams:
            self._exchange.send_event(self._wire.failure(error))
            self._end_stream()
        else:
            self._exchange.respond(error.status, self._wire.refusal(error))
        self._close()

    def abort(self) -> None:
        """End as vLLM does when it shuts down."""
        self._stop_generating()
        for choice in self._wire.choices:
            if not choice.finish_reason:
                choice.abort()
                if self._streams and choice.output_tokens:
                    self._send(self._wire.chunks(choice, []))
        self._finish()

    def _on_token(self, choice: Choice) -> None:
        if self._silent:
            return
        if self._streams:
            self._send(self._wire.chunks(choice, choice.ids[-1:]))
        self._tokens += 1
        if choice.finish_reason:
            self._unfinished -= 1
        if not self._unfinished:
            self._finish()
        elif self._cut and self._tokens == self._cut_after:
            self._break(self._cut)

    def _finish(self) -> None:
        if self._streams:
            self._send(self._wire.last_chunks())
            self._end_stream()
        else:
            self._exchange.respond(200, encode(self._wire.whole() | self._wire.handover()))
        self._close()

    def _break(self, cut: Cut) -> None:
        if cut == "stall":
            self._stop_generating()
        elif cut == "abort":
            self.abort()
        elif cut == "error":
            self.fail(ApiError("A simulated fault ended this request.", status=500))
        elif cut == "close" and self._streams:
            self._exchange.end_stream()
            self._close()
        else:
            self._exchange.drop(reset=cut == "reset")
            self._close()

    def _send(self, chunks: list[dict[str, Any]]) -> None:
        for chunk in chunks:
            self._exchange.send_event(self._wire.event(chunk))

    def _end_stream(self) -> None:
        self._exchange.send_event(self._wire.ENDING)
        self._exchange.end_stream()

    def _stop_generating(self) -> None:
        self._silent = True
        if self._admitted:
            self._driver.remove(self._wire.choices)

    def _close(self) -> None:
        self._stop_generating()
        self._open_replies.discard(self)
