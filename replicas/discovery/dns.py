"""Replicas at every address of one name."""

import asyncio
import socket
from collections.abc import Callable
from ipaddress import ip_address

from prefixgate.config.discovery import split_dns
from prefixgate.replicas.discovery.findings import Findings, Found, url_of

_MAX_PAUSE_S = 10


async def follow_name(setting: str, findings: Findings, interval_s: Callable[[], float]) -> None:
    name, port = split_dns(setting)
    while True:
        try:
            found = await _resolve(name, port)
        except OSError as error:  # Resolvers also say "no such name" when they are cut off.
            findings.failed(error.strerror or str(error))
        else:
            findings.recovered()
            findings.report(found)
        await asyncio.sleep(min(interval_s(), _MAX_PAUSE_S))


async def _resolve(name: str, port: int) -> Found:
    entries = await asyncio.get_running_loop().getaddrinfo(name, port, type=socket.SOCK_STREAM)
    addresses = {ip_address(entry[4][0]) for entry in entries}
    # A host with an address of each family is one replica, with one cache.
    chosen = {address for address in addresses if address.version == 4} or addresses
    return dict.fromkeys(url_of(address, port) for address in chosen)
