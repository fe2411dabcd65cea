"""Stands in on the gateway's machine for an engine that runs on a node, as `ssh` would.

It runs under a shim like any engine, so logs, orphans and adoption need nothing of their own. It
prints the engine's output, passes SIGTERM on, and offers the engine's KV events on private sockets.
The engine lives for as long as this process keeps its connection to the node's agent.
"""

import asyncio
import signal
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec import msgpack

from prefixgate.replicas.launch.runtime_dir import RunDir
from prefixgate.replicas.ray import wire


async def _main(run: RunDir) -> None:
    order = msgpack.decode(run.tunnel_order.read_bytes(), type=wire.TunnelOrder)
    known = wire.RunNews()
    try:
        await _follow(run, order, known)
    except OSError as error:
        known.ending = f"{wire.LOST} {order.agent.host} ({error.strerror or error})"
    _note(run, known)


async def _follow(run: RunDir, order: wire.TunnelOrder, known: wire.RunNews) -> None:
    reader, writer = await wire.connect(order.agent, order.run)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, writer.write, b".")
    for name in order.sockets:
        await asyncio.start_unix_server(partial(_forward, order, name), run.folder / name)
    while not known.ending:
        news = msgpack.decode(await wire.receive(reader), type=wire.RunNews)
        if news.output:
            sys.stdout.buffer.write(news.output)
            sys.stdout.buffer.flush()
        else:
            known.pid, known.listens, known.ending = news.pid, news.listens, news.ending
            _note(run, known)


async def _forward(
    order: wire.TunnelOrder, name: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    with suppress(OSError, asyncio.CancelledError):  # The subscriber connects again.
        remote = await wire.connect(order.agent, wire.Events(order.run.id, name))
        await wire.join((reader, writer), remote)
    writer.close()


def _note(run: RunDir, known: wire.RunNews) -> None:
    with suppress(OSError):  # The gateway still notices when this process ends.
        run.write(run.tunnel_news, msgpack.encode(known))


if __name__ == "__main__":
    asyncio.run(_main(RunDir(Path(sys.argv[1]))))
