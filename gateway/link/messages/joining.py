"""How a link begins and stays open. Every version must be able to read `Hello` and `Rejected`."""

import os
import socket
from importlib.metadata import version

from prefixgate.config.settings import Settings
from prefixgate.gateway.link.messages.base import Tagged
from prefixgate.gateway.link.messages.table import Row

VERSION = f"{version('prefixgate')}/2"  # The last part goes up with any change to the messages.
TICK_S = 0.25


class Hello(Tagged):
    version: str
    hashing: str  # With its units.
    gateway: str  # The same for all processes of one `prefixgate serve`.
    host: str
    pid: int


class Rejected(Tagged):
    cause: str


class Welcome(Tagged):
    """The relay has the core's settings. It now tells of the tickets that it has open."""

    replicas: list[Row]


class Tick(Tagged):
    """Every `TICK_S`. It is also the heartbeat."""

    output: list[tuple[int, int]]  # The tickets whose streams have grown, and their tokens so far.
    lag_s: float | None  # How late the event loop ran the timer, if that sent it.
    tasks: int
    log_written: int
    log_dropped: int
    log_oldest: str | None


class Tock(Tagged):
    """Answers a `Tick`."""


def hello_from(gateway: str, settings: Settings) -> Hello:
    return Hello(VERSION, _hashing_of(settings), gateway, socket.gethostname(), os.getpid())


def _hashing_of(settings: Settings) -> str:
    routing = settings.routing
    return (
        f"hashing: {routing.hashing}, chunk_bytes: {routing.chunk_bytes}, "
        f"block_tokens: {routing.block_tokens}"
    )


def mismatch(hello: Hello, settings: Settings) -> str | None:
    """Why a core with these settings cannot serve the sender."""
    if hello.version != VERSION:
        return f"the core runs version {VERSION}, and this gateway {hello.version}"
    if hello.hashing != (ours := _hashing_of(settings)):
        return f"the core has `{ours}`, and this gateway `{hello.hashing}`"
    return None


Joining = Hello | Rejected | Welcome | Tick | Tock
