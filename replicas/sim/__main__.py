"""`python -m prefixgate.replicas.sim serve MODEL [flags]`, in place of `vllm serve`."""

import asyncio
import gc
import os
import signal
import sys

import uvloop

from prefixgate.replicas.sim.errors import StartError
from prefixgate.replicas.sim.flags import Flags, parse_flags
from prefixgate.replicas.sim.server import Server


def main() -> int:
    try:
        flags = parse_flags(sys.argv[1:])
    except StartError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    _say(f"Simulated engine for {flags.source}: no model runs, and replies are made up.")
    if flags.ignored:
        _say(f"Ignoring flags that mean nothing to it: {' '.join(flags.ignored)}")
    try:
        uvloop.run(_serve(flags))
    except StartError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


async def _serve(flags: Flags) -> None:
    server, stopping = Server(flags, _crash), asyncio.Event()
    port = await server.start()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    gc.freeze()  # Later collections skip all that start-up made.
    _say(f"Listening on http://{flags.host}:{port}")
    await stopping.wait()
    server.abort_replies()
    server.stop()
    await asyncio.sleep(0)  # The last writes leave.


def _crash(code: int) -> None:
    _say(f"Exiting with code {code}, as a simulated fault.")
    os._exit(code)


def _say(line: str) -> None:
    print(line, flush=True)


if __name__ == "__main__":
    sys.exit(main())
