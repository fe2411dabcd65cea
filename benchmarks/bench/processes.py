"""Starts the programs of a benchmark, waits for them, and stops them."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from random import SystemRandom

import httpx
from prometheus_client.parser import text_string_to_metric_families

HOST = "127.0.0.1"
_PORTS = range(20000, 32000)  # Below those that the system hands to outgoing connections.
_POLL_S = 0.2
_STOP_S = 3.0
_groups: set[int] = set()  # Of the programs that are running.


class BenchError(Exception):
    """The benchmark cannot go on. The message says why."""


@dataclass(frozen=True, slots=True)
class Program:
    process: subprocess.Popen[bytes]
    output: Path

    def wait_until(self, ready: Callable[[], bool], within_s: float) -> None:
        deadline = time.monotonic() + within_s
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if ready():
                    return
            time.sleep(_POLL_S)
        said = self.output.read_text(errors="replace")[-2000:]
        raise BenchError(f"{self.output.stem} did not start:\n{said}")


@contextmanager
def running(command: Sequence[str], output: Path, env: Mapping[str, str]) -> Iterator[Program]:
    with output.open("wb") as file:
        try:
            process = subprocess.Popen(
                command, stdout=file, stderr=file, env={**os.environ, **env}, start_new_session=True
            )
        except OSError as error:
            raise BenchError(f"cannot run {command[0]}: {error.strerror}") from error
    _groups.add(process.pid)
    try:
        yield Program(process, output)
    finally:
        try:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_S)
        finally:
            _kill(process.pid)
            process.wait()


def kill_programs() -> None:
    """For a signal handler that will not return."""
    for group in list(_groups):
        _kill(group)


def _kill(group: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS says the latter of a zombie.
        os.killpg(group, signal.SIGKILL)
    _groups.discard(group)


def interrupt_on_signals() -> None:
    """Treats them as Ctrl-C, so that the programs started here are stopped too."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)


def free_ports(count: int) -> list[int]:
    ports = []
    for port in SystemRandom().sample(_PORTS, len(_PORTS)):
        with suppress(OSError), socket.create_server((HOST, port)):
            ports.append(port)
        if len(ports) == count:
            return ports
    raise BenchError(f"fewer than {count} ports from {_PORTS[0]} to {_PORTS[-1]} are free")


def call(method: str, url: str, json: object = None, *, key: str = "") -> httpx.Response:
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    # No certificates: this is plain HTTP on loopback, and loading them takes tens of milliseconds.
    return httpx.request(
        method, url, json=json, headers=headers, timeout=60, trust_env=False, verify=False
    )


def metric(url: str, suffix: str, **labels: str) -> float:
    """The sum of the series at `url` whose names end so, and that have these labels."""
    families = text_string_to_metric_families(call("GET", url).text)
    samples = (sample for family in families for sample in family.samples)
    return sum(
        s.value for s in samples if s.name.endswith(suffix) and labels.items() <= s.labels.items()
    )
