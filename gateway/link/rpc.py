"""Questions and their answers, in both directions of one link."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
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


async def _no_answer(question: object) -> None:
    raise NoAnswer


class Rpc:
    def __init__(self, link: Link, answer: Callable[[Any], Awaitable[Any]]) -> None:
        """`answer` may raise ApiError, which the asker then gets."""
        self._link = link
        self._answer = answer
        self._ids = count()
        self._open: dict[int, asyncio.Future[Answer | None]] = {}
        self._answering = Tasks()

    @classmethod
    def on(cls, link: Link, answer: Callable[[Any], Awaitable[Any]] = _no_answer) -> Self:
        """For a link that carries nothing else."""
        rpc = cls(link, answer)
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

    def handle(self, message: Ask | Answer) -> None:
        if isinstance(message, Ask):
            self._answering.start(self._reply(message))
        elif (waiter := self._open.get(message.id)) and not waiter.done():
            waiter.set_result(message)

    def close(self) -> None:
        self._answering.cancel()
        for waiter in self._open.values():
            if not waiter.done():
                waiter.set_result(None)

    async def _reply(self, ask: Ask) -> None:
        try:
            self._link.send(Answer(ask.id, await self._answer(ask.question)))
        except ApiError as error:
            self._link.send(Answer(ask.id, None, Refusal.of(error)))
        except Exception:  # noqa: BLE001  The asker must not wait for ever.
            _log.exception("The gateway could not answer a %s.", type(ask.question).__name__)
            fault = ApiError(500, "The gateway failed. Its log has the cause.")
            self._link.send(Answer(ask.id, None, Refusal.of(fault)))
