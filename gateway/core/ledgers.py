"""Reads the relays' usage files as one, wherever they are."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from itertools import chain
from typing import Any

from prefixgate.gateway.core.peer import Peer
from prefixgate.gateway.link.messages import Flush, Holder, Owner, Question, Rows, Usage
from prefixgate.gateway.link.questions import NoAnswer
from prefixgate.gateway.usage.totals import Counts, Slot, added_up


async def usage_of(peers: Collection[Peer], asked: Usage) -> list[dict[str, Any]]:
    """Relays that share a file read it once."""
    peers = list(peers)
    files = await asyncio.gather(*(_ask(peer, Flush(), str | None) for peer in peers))
    readers = {file: peer for file, peer in zip(files, peers, strict=True) if file}.values()
    questions = (Rows(asked.first_hour, asked.last_hour, peer in readers) for peer in peers)
    kind = list[tuple[Slot, Counts]]
    rows = await asyncio.gather(*map(lambda peer, rows: _ask(peer, rows, kind), peers, questions))
    return await asyncio.to_thread(added_up, chain(*filter(None, rows)), asked.by)


async def owner_of(peers: Collection[Peer], response: str) -> Holder:
    tenants = await asyncio.gather(*(_ask(peer, Owner(response), str | None) for peer in peers))
    return Holder("", next((tenant for tenant in tenants if tenant is not None), None))


async def _ask(peer: Peer, question: Question, kind: Any) -> Any:
    with suppress(NoAnswer):
        return await peer.questions.ask(question, kind)
    return None
