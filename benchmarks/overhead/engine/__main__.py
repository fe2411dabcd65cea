"""Serves a replica on each port, all in one process."""

import asyncio
import gc
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click
import uvloop

from benchmarks.bench.processes import HOST
from benchmarks.overhead.engine.cache import Cache, Tier
from benchmarks.overhead.engine.server import Connection, Replica
from benchmarks.overhead.engine.tokens import Prompts


@click.command()
@click.argument("ports", type=int, nargs=-1)
@click.option("--tokenizer", type=Path, required=True)
@click.option("--cache-tokens", type=int, required=True)
@click.option("--host-tokens", type=int, default=0, help="And with it, a disk that all share.")
@click.option("--events", type=Path, help="Publish KV events on sockets in this folder.")
def main(
    ports: Sequence[int], tokenizer: Path, cache_tokens: int, host_tokens: int, events: Path | None
) -> None:
    prompts = Prompts(tokenizer)
    caches, disk = {}, Tier()
    for port in ports:
        below = {"CPU": Tier(host_tokens), "STORAGE": disk} if host_tokens else {}
        caches[port] = Cache(cache_tokens, f"ipc://{events}/{port}" if events else None, below)
    gc.disable()  # Its pauses would be charged to the router. Only connections make cycles.
    uvloop.run(_serve({port: Replica(prompts, cache) for port, cache in caches.items()}))


async def _serve(replicas: dict[int, Replica]) -> None:
    loop = asyncio.get_running_loop()
    for port, replica in replicas.items():
        await loop.create_server(partial(Connection, replica), HOST, port, backlog=4096)
    await loop.create_future()


if __name__ == "__main__":
    main()
