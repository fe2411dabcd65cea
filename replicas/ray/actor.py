"""What an actor does on its node besides holding a GPU: it finds the agent there, or starts it."""

import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress

from msgspec import msgpack
from xxhash import xxh3_64_hexdigest

from prefixgate.replicas.ray import wire

_AGENT = (sys.executable, "-P", "-m", "prefixgate.replicas.ray.agent")
_TRIES = 3
_ANSWER_S = 30
# Ray sets these for the actor, and they would confine every engine of the node to its GPU.
_OF_THE_ACTOR = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "OMP_NUM_THREADS")


def attach(gateway: str, host: str, gpus: float) -> dict[str, object]:
    """Return the address of this gateway's agent. This process ends when the agent does."""
    name = (
        f"prefixgate-{os.getuid()}-{xxh3_64_hexdigest(f'{gateway} {host} {wire.VERSION}'.encode())}"
    )
    # Ray's variables hold its token, which the engines have no use for.
    env = {
        k: v for k, v in os.environ.items() if not k.startswith("RAY_") and k not in _OF_THE_ACTOR
    }
    for _ in range(_TRIES):
        with suppress(ConnectionError):
            return _ask(name)
        subprocess.run(
            [*_AGENT, name, host, str(gpus)],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
            check=True,
        )
    return _ask(name)


def _ask(name: str) -> dict[str, object]:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_ANSWER_S)
        connection.connect(f"\0{name}")
        if wire.peer_uid(connection) != os.getuid():
            raise PermissionError(f"another user has taken the socket {name}")
        address: dict[str, object] = msgpack.decode(wire.read_frame(connection.makefile("rb")))
        threading.Thread(target=_end_with, args=[connection.dup()], daemon=True).start()
    return address


def _end_with(connection: socket.socket) -> None:
    connection.settimeout(None)
    with suppress(OSError):
        connection.recv(1)
    os._exit(0)
