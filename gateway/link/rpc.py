"""Dispatches the messages of one link, with questions and answers in both directions."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any, Self

import msgspec

from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.link.messages import Answer, Ask, Refusal
from prefixgate.gateway.link.transport import Link
from prefixgate.replicas.tasks import Tasks

_log = logging.getLogger(__name__)


class NoAnswer(ApiError):
    def __init__(self) -> None:
        message = "The gateway's core does not answer. Requests are still served; try again soon."
        super().__init__(503, message, retry_after_s=1, cause="no_core")


# Each end of a link has one table of these, by the type of the message. A question's handler is a
# coroutine function. Its result is the answer, and its ApiError is raised at the asker's end.
Handlers = Mapping[type, Callable[[Any], Any]]


class Rpc:
    """Passes each message of a link to its handler, and matches answers to questions."""

    def __init__(self, link: Link, handlers: Handlers) -> None:
        self._link = link
        self._handlers: Handlers = {**handlers, Ask: self._asked, Answer: self._answered}
        self._ids = count()
        self._open: dict[int, asyncio.Future[Answer | None]] = {}
        self._answering = Tasks()

    @classmethod
    def on(cls, link: Link, handlers: Handlers) -> Self:
        """Take all of the link's messages, and end with it."""
        rpc = cls(link, handlers)
        link.on_message, link.on_close = rpc.handle, rpc.close
        return rpc

    async def ask(self, question: Any, kind: Any = Any) -> Any:
        """Raises the other end's ApiError, or NoAnswer if the link closes first."""
        if self._link.closed:
            raise NoAnswer
        id_ = next(self._ids)
        waiter = self._open[id_] = asyncio.get_running_loop().create_future()
        try:
            self._link.send(Ask(id_, question))
            answer = await waiter
        finally:
            del self._open[id_]
        if answer is None:
            raise NoAnswer
        if answer.refusal:
            raise answer.refusal.error()
        return msgspec.convert(answer.value, kind)

    def handle(self, message: Any) -> None:
        self._handlers[type(message)](message)

    def close(self) -> None:
        self._answering.cancel()
        for waiter in self._open.values():
            if not waiter.done():
                waiter.set_result(None)

    def _asked(self, ask: Ask) -> None:
        self._answering.start(self._reply(ask))

    def _answered(self, answer: Answer) -> None:
        if (waiter := self._open.get(answer.id)) and not waiter.done():
            waiter.set_result(answer)

    async def _reply(self, ask: Ask) -> None:
        try:
            result = await self._handlers[type(ask.question)](ask.question)
            self._link.send(Answer(ask.id, result))
        except ApiError as error:
            self._link.send(Answer(ask.id, None, Refusal.of(error)))
        except Exception:  # noqa: BLE001  The asker must not wait for ever.
            _log.exception("The gateway could not answer a %s.", type(ask.question).__name__)
            fault = ApiError(500, "The gateway failed. Its log has the cause.")
            self._link.send(Answer(ask.id, None, Refusal.of(fault)))
