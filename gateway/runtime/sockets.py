"""The listening sockets. The first process opens them, and passes them to all that need them."""

import os
import socket
import ssl
from collections.abc import Iterable
from typing import NamedTuple

from yarl import URL

from prefixgate.config.errors import SettingsError
from prefixgate.config.server import ServerSettings, is_loopback, split_address
from prefixgate.config.settings import Settings

_BACKLOG = 4096
_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}

Sockets = dict[str, socket.socket]  # By the setting that names each one's port.


class _Address(NamedTuple):
    host: str
    port: int
    advice: str


def listen(settings: Settings, inherited: Sockets) -> Sockets:
    """Takes from `inherited` those that are still wanted. Raises SettingsError."""
    opened: Sockets = {}
    try:
        for key, address in _addresses(settings).items():
            fits = key in inherited and _is_at(inherited[key], address)
            opened[key] = inherited.pop(key) if fits else _bind(address)
    except SettingsError:
        close_all(opened.values())
        raise
    finally:
        close_all(inherited.values())
    return opened


def close_all(sockets: Iterable[socket.socket]) -> None:
    for each in sockets:
        each.close()


def tls_of(server: ServerSettings) -> ssl.SSLContext | None:
    if server.tls_cert is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(server.tls_cert, server.tls_key, password="")
    except OSError as error:
        raise SettingsError(
            f"cannot use `server.tls_cert` and `server.tls_key`: {error}. They must be PEM files "
            "that belong together, the key without a passphrase."
        ) from None
    return context


def url_of(listener: socket.socket, scheme: str) -> str:
    host, port = listener.getsockname()[:2]
    return str(URL.build(scheme=scheme, host=_ANY_ADDRESS.get(host, host), port=port))


def _addresses(settings: Settings) -> dict[str, _Address]:
    server = settings.server
    admin_host = server.host if server.admin_key or is_loopback(server.host) else "127.0.0.1"
    advice = "Change `server.host` or `server.{0}` (--{1}), or replace a gateway with --take-over."
    addresses = {
        "port": _Address(server.host, server.port, advice.format("port", "port")),
        "admin_port": _Address(
            admin_host, server.admin_port, advice.format("admin_port", "admin-port")
        ),
    }
    if settings.cluster:
        host, port = split_address(settings.cluster.address)
        addresses["cluster"] = _Address(host, port, "Change `cluster.address`.")
    return addresses


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _is_at(listener: socket.socket, address: _Address) -> bool:
    host, port = listener.getsockname()[:2]
    try:
        found = socket.getaddrinfo(address.host, None, _family(address.host))
    except OSError:
        return False
    return address.port in (0, port) and host in (entry[4][0] for entry in found)


def _bind(address: _Address) -> socket.socket:
    host, port, advice = address
    try:
        return socket.create_server((host, port), family=_family(host), backlog=_BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise SettingsError(f"cannot listen on {host}:{port}: {reason}. {advice}") from None
