"""Waiting for a condition, so that no test sleeps for a fixed time."""

import asyncio
import inspect
import socket
import time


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
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _source(condition):
    try:
        return inspect.getsource(condition).strip()
    except (OSError, TypeError):
        return repr(condition)
