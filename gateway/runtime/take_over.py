"""How a new gateway takes over from a running one, over a socket in their common runtime folder.

    old: its listening sockets        new: starts its relays, which take no connection yet
    new: STEP_DOWN                    old: ends its core, leaving the replicas and the index
    new: starts its core, opens, LEAVE    old: finishes its requests, and exits

If the connection ends before LEAVE, the old gateway starts its core again and goes on.
"""

import asyncio
import logging
import socket
from contextlib import closing, suppress
from pathlib import Path

import httpx

from prefixgate.config.errors import SettingsError
from prefixgate.config.settings import Settings
from prefixgate.gateway import admin_key
from prefixgate.gateway.runtime.sockets import Sockets, url_of
from prefixgate.gateway.runtime.supervisor import ProcessSupervisor
from prefixgate.replicas.control.desired import INITIAL, Orders
from prefixgate.replicas.state_store import StateStore

_log = logging.getLogger(__name__)

_STEP_DOWN, _LEAVE, _DONE = b"S", b"L", b"."
_ANSWER_S = 30  # For the old gateway to answer, and for the new one's core to start.
_MAX_SOCKETS = 8


def _path(runtime_dir: Path) -> str:
    return str(runtime_dir / "gateway.sock")


def has_gateway(runtime_dir: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(_path(runtime_dir)) == 0


class HandoverClient:
    """The running gateway, as the new one sees it. Each step raises SettingsError."""

    def __init__(self, runtime_dir: Path) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(_ANSWER_S)
        try:
            self._socket.connect(_path(runtime_dir))
            names, descriptors, _, _ = socket.recv_fds(self._socket, 1024, _MAX_SOCKETS)
        except OSError as error:
            self.close()
            raise _no_answer(error) from None
        self.sockets: Sockets = {
            name: socket.socket(fileno=descriptor)
            for name, descriptor in zip(names.decode().split(), descriptors, strict=True)
        }
        self.admin_url = url_of(self.sockets["admin_port"], "http")
        self._socket.setblocking(False)

    async def step_down(self) -> None:
        await self._send(_STEP_DOWN)

    async def leave(self) -> None:
        await self._send(_LEAVE)

    def close(self) -> None:
        self._socket.close()

    async def _send(self, order: bytes) -> None:
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(_ANSWER_S):
                await loop.sock_sendall(self._socket, order)
                answer = await loop.sock_recv(self._socket, 1)
        except OSError as error:
            raise _no_answer(error) from None
        if answer != _DONE:
            raise _no_answer("it closed the connection")


class HandoverServer:
    """The running gateway's end."""

    def __init__(self, supervisor: ProcessSupervisor) -> None:
        self._supervisor = supervisor
        self._path = Path(_path(supervisor.boot.runtime_dir))
        self._path.unlink(missing_ok=True)
        self._socket = socket.create_server(str(self._path), family=socket.AF_UNIX)
        self._socket.setblocking(False)
        self.replaced = False

    async def until_replaced(self) -> None:
        loop = asyncio.get_running_loop()
        while not self.replaced:
            successor, _ = await loop.sock_accept(self._socket)
            with successor:
                await self._hand_over(successor)

    def close(self) -> None:
        was_open = self._socket.fileno() >= 0
        self._socket.close()
        if was_open and not self.replaced:
            self._path.unlink(missing_ok=True)

    async def _hand_over(self, successor: socket.socket) -> None:
        loop, supervisor = asyncio.get_running_loop(), self._supervisor
        sockets = supervisor.boot.sockets
        try:
            descriptors = [each.fileno() for each in sockets.values()]
            socket.send_fds(successor, [" ".join(sockets).encode()], descriptors)
            if await loop.sock_recv(successor, 1) != _STEP_DOWN:
                return
        except OSError:
            return
        _log.info("A new gateway is taking over.")
        async with supervisor.changing:
            await supervisor.step_down()
            with suppress(OSError):
                async with asyncio.timeout(_ANSWER_S):
                    await loop.sock_sendall(successor, _DONE)
                    if await loop.sock_recv(successor, 1) == _LEAVE:
                        await loop.sock_sendall(successor, _DONE)
                        self.replaced = True
                        return
        successor.close()
        _log.warning("The new gateway did not start, so this one goes on.")
        await supervisor.replace("core")


class StateLink:
    """A symbolic link from the runtime folder to the running gateway's `state_dir`.

    That setting is relative by default, so a successor that starts in another folder would begin
    with no orders, no debts and another admin key. By this link it finds the old ones.
    """

    def __init__(self, runtime_dir: Path, state_dir: Path, address: str) -> None:
        self._link, self._state_dir, self._address = runtime_dir / "state", state_dir, address

    def inherit_admin_key(self) -> None:
        """A key that this gateway's folder already has is kept. Raises SettingsError."""
        old = self._link / admin_key.FILE_NAME
        if old.is_file():
            admin_key.generated_key(self._state_dir, admin_key.generated_key(self._link).secret)

    async def inherit_weights(self, admin_url: str, settings: Settings) -> None:
        """Learn from a gateway that has no state store which weights its models have.

        Nothing else tells that of a model whose replicas are stopped, or of listed replicas that
        disagree. Call this while its core still runs. Raises SettingsError.
        """
        if self._link.is_symlink() or not any(model.controlled for model in settings.models):
            return
        try:
            async with httpx.AsyncClient(trust_env=False, timeout=_ANSWER_S) as http:
                key = {"x-api-key": settings.server.admin_key or ""}
                reply = await http.get(f"{admin_url}/admin/status", headers=key)
            models = reply.raise_for_status().json()["models"]
        except httpx.HTTPError as error:
            raise SettingsError(
                f"the running gateway does not say which weights its models have ({error}). "
                "Take over with the same `server.admin_key`, and change it afterwards."
            ) from None
        sources = {model.name: model for model in settings.models}
        orders = {
            # The lowest serial lets the fuller orders in a replica's state file win.
            name: Orders(
                serial=1, weights=each["weights"], launched=not sources[name].run_elsewhere
            )
            for each in models
            if (name := each["name"]) in sources and each["weights"] not in (None, INITIAL)
        }
        with closing(StateStore(self._state_dir, self._address)) as store:
            store.write("orders", orders)

    def inherit_rows(self) -> None:
        """Call it once the old core has ended. Raises SettingsError."""
        if self._link.is_dir() and self._link.resolve() != self._state_dir.resolve():
            with (
                closing(StateStore(self._link, self._address)) as old,
                closing(StateStore(self._state_dir, self._address)) as new,
            ):
                new.merge(old.export(), durable=True)

    def point_here(self) -> None:
        try:
            self.remove()
            self._link.symlink_to(self._state_dir.absolute())
        except OSError as error:
            _log.warning(
                "A gateway that takes over from another folder will not find this one's state: %s",
                error,
            )

    def remove(self) -> None:
        self._link.unlink(missing_ok=True)


def _no_answer(cause: object) -> SettingsError:
    return SettingsError(f"the running gateway did not hand over: {str(cause) or 'no answer'}.")
