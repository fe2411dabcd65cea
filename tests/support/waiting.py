"""Waiting for a condition, so that no test sleeps for a fixed time."""

import asyncio
import inspect
import os
import random
import socket
import time
from contextlib import suppress
from itertools import cycle, islice

# Neither the system nor the gateway hands out these ports, and each of pytest's workers has its
# own share of them. So nothing takes a port between the test's choice of it and its use.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_PORTS = range(12_000, 20_000)[_WORKER :: int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))]
_next_ports = cycle(random.SystemRandom().sample(_PORTS, len(_PORTS)))


async def until(condition, within=30):
    """Poll `condition`, sync or async, and return its first true value."""
    deadline = time.monotonic() + within
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, f"still false after {within} s: {_source(condition)}"
        await asyncio.sleep(0.01)


def wait_until(condition, within=30, every=0.02):
    """`until`, for code outside an event loop."""
    deadline = time.monotonic() + within
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {within} s: {_source(condition)}"
        time.sleep(every)
    return value


def free_port():
    for port in islice(_next_ports, len(_PORTS)):
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("none of this worker's ports is free")


def _source(condition):
    try:
        return inspect.getsource(condition).strip()
    except (OSError, TypeError):
        return repr(condition)
