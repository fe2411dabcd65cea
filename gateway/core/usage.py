"""Reads the relays' usage files as one, wherever they are, and knows when one is missing."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from time import time
from typing import Any, NamedTuple

from msgspec import Struct

from prefixgate.gateway.core.core import Core
from prefixgate.gateway.core.peer import RelayPeer
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.link.messages import FindTenant, FlushUsage, ReadUsage, ResponseOwner
from prefixgate.gateway.link.rpc import NoAnswer
from prefixgate.gateway.records.usage import HOUR_S, MAX_ROWS, Counts, Slot, added_up
from prefixgate.replicas.state_store import StateError, StateStore
from prefixgate.replicas.tasks import in_thread

_log = logging.getLogger(__name__)


class _KnownFile(Struct):
    """A usage file that a gateway of the cluster has written. It is a row of the state store."""

    host: str
    last_hour: int  # The last hour in which that gateway was seen, in Unix time.


class FleetUsage(NamedTuple):
    rows: list[dict[str, Any]]
    gaps: list[str]  # A sentence for each reason why the rows may be too small.


class UsageFiles:
    def __init__(self, core: Core, store: StateStore) -> None:
        self._core, self._store = core, store
        self._recorded: dict[str, int] = {}  # The hour that was last stored for each file.
        self._turn = asyncio.Lock()  # One query at a time bounds the memory that they take.

    def record_in_use(self, peer: RelayPeer, file: str) -> None:
        """Remember a cluster's file, so that any later core misses it when its gateway is down."""
        hour = int(time() // HOUR_S * HOUR_S)
        if self._core.settings.cluster and self._recorded.get(file) != hour:
            self._recorded[file] = hour
            known = _KnownFile(host=peer.hello.host, last_hour=hour)
            try:
                self._store.write("usage", {file: known}, durable=False)
            except StateError as error:
                _log.warning("The usage file of %s could not be recorded: %s", known.host, error)

    async def read(self, first_hour: int, last_hour: int, by: Sequence[str]) -> FleetUsage:
        """Relays that share a file read it once. Raises ApiError."""
        async with self._turn:
            peers, gaps = list(self._core.peers), set[str]()

            async def ask(peer: RelayPeer, question: FlushUsage | ReadUsage, kind: Any) -> Any:
                try:
                    return await peer.rpc.ask(question, kind)
                except NoAnswer:
                    gaps.add(f"A relay on {peer.hello.host} did not answer.")
                except ApiError as error:
                    gaps.add(f"The usage on {peer.hello.host} is unreadable: {error.message}.")
                return None

            async def rows_of(peer: RelayPeer) -> list[tuple[Slot, Counts]]:
                question = ReadUsage(first_hour, last_hour, tuple(by), peer in readers.values())
                return await ask(peer, question, list[tuple[Slot, Counts]]) or []

            files = await asyncio.gather(*(ask(peer, FlushUsage(), str | None) for peer in peers))
            readers = {file: peer for file, peer in zip(files, peers, strict=True) if file}
            parts = await asyncio.gather(*map(rows_of, peers))
            if any(len(part) > MAX_ROWS for part in parts):
                raise ApiError(
                    400,
                    f"That makes over {MAX_ROWS:,} rows. Ask for a shorter period or fewer groups, "
                    "or read the files with `prefixgate usage`.",
                )
            gaps.update(self._absent(peers, set(readers), first_hour))
            return FleetUsage(await in_thread(added_up, chain(*parts), by), sorted(gaps))

    async def owner_of(self, response: str) -> ResponseOwner:
        async def ask(peer: RelayPeer) -> str | None:
            with suppress(NoAnswer):
                tenant: str | None = await peer.rpc.ask(FindTenant(response), str | None)
                return tenant
            return None

        tenants = await asyncio.gather(*map(ask, self._core.peers))
        return ResponseOwner(tenant=next((each for each in tenants if each is not None), None))

    def _absent(self, peers: list[RelayPeer], files: set[str], first_hour: int) -> list[str]:
        if (cluster := self._core.settings.cluster) is None:
            return []
        gaps = [
            f"A usage file that was on {known.host} is not there now."
            for file, known in self._store.read("usage", _KnownFile).items()
            if file not in files and known.last_hour >= first_hour
        ]
        present = len({peer.hello.gateway for peer in peers})
        if present < len(cluster.peers):
            gaps.append(f"Only {present} of the {len(cluster.peers)} gateways answered.")
        return gaps
