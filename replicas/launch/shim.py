"""The parent of one engine. It outlives the gateway, so that the engine can too.

It copies the engine's output, notes how it ended, and clears up after it. If no gateway holds the
runtime folder for `orphan_s`, it ends the engine. The order comes as JSON on standard input, and
standard output is the run's notify FIFO. Every replica has one, so it imports little beyond the
standard library.
"""

import fcntl
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from prefixgate.replicas.launch import process_tree
from prefixgate.replicas.launch.output import copy_output
from prefixgate.replicas.launch.runtime_dir import RunDir

_GRACE_S = 3
_LOOK_S = 0.2


def run_engine(run: RunDir, order: dict[str, Any]) -> None:
    """Start the engine, wait for it to end, and clear up after it."""
    runtime_dir = os.open(run.folder.parent, os.O_RDONLY)
    try:
        engine = _start(order["argv"], order["env"] | {process_tree.MARK: run.mark})
    except (OSError, ValueError) as error:
        return _report(run, ending=f"could not be launched: {error}")
    _report(run, pid=engine.pid)
    sinks = Path(order["log"]), run.tail
    copier = threading.Thread(target=copy_output, args=[engine.stdout, order["key"], *sinks])
    watchdog = threading.Thread(target=_end_orphan, args=[run, runtime_dir, engine.pid])
    for thread in (copier, watchdog):
        thread.daemon = True
        thread.start()

    code = engine.wait()
    ending = f"exited with code {code}"
    if code < 0:
        ending = f"was ended by signal {-code} ({signal.strsignal(-code)})"
    _report(run, pid=engine.pid, ending=ending)
    killing = process_tree.Killing([engine.pid], run.mark)
    while killing.step():
        time.sleep(0.05)
    copier.join(1)
    run.free_memory()
    if not run.state.exists():  # Otherwise a gateway has yet to read it.
        run.remove()
    with suppress(OSError):
        fcntl.flock(runtime_dir, fcntl.LOCK_EX | fcntl.LOCK_NB)
        run.remove()
        for file in filter(Path.is_socket, run.folder.parent.iterdir()):  # The dead gateway's.
            file.unlink()
        run.folder.parent.rmdir()
    return None


def _start(argv: list[str], env: dict[str, str]) -> "subprocess.Popen[bytes]":
    """If we are killed, the pipe that we hold closes, and Linux kills the engine's whole group."""
    fuse, _ours = os.pipe()
    engine = subprocess.Popen(
        argv,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        pass_fds=[fuse],
    )
    if sys.platform == "linux":
        fcntl.fcntl(fuse, fcntl.F_SETOWN, -engine.pid)
        fcntl.fcntl(fuse, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(fuse, fcntl.F_SETFL, os.O_ASYNC)
    os.close(fuse)
    return engine


def _report(run: RunDir, **status: object) -> None:
    with suppress(OSError):  # The gateway still notices when we go.
        run.write(run.status, json.dumps(status).encode())
    os.write(sys.stdout.fileno(), b".")


def _end_orphan(run: RunDir, runtime_dir: int, leader: int) -> None:
    """End the engine once no gateway has held the runtime folder for `orphan_s`."""
    alone_since = time.monotonic()
    while True:
        asked = time.monotonic()
        fcntl.flock(runtime_dir, fcntl.LOCK_EX)  # Waits for as long as any gateway holds it.
        fcntl.flock(runtime_dir, fcntl.LOCK_UN)
        if (now := time.monotonic()) - asked > _LOOK_S:  # Other shims hold it for an instant.
            alone_since = now
        if now - alone_since >= run.orphan_s():
            break
        time.sleep(_LOOK_S)
    run.state.unlink(missing_ok=True)  # Too late to adopt it.
    # SIGTERM comes first, since a wrapper such as `docker run` cannot pass SIGKILL on.
    process_tree.send(leader, signal.SIGTERM)
    time.sleep(_GRACE_S)
    process_tree.send(leader, signal.SIGKILL)


if __name__ == "__main__":
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # The engine would inherit SIG_IGN.
    run_engine(RunDir(Path(sys.argv[1])), json.load(sys.stdin))
