"""Where an engine's events are to be had, seen from the gateway."""

from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

_WILDCARDS = ("*", "0.0.0.0", "[::]", "::")


@dataclass(slots=True, frozen=True)
class Source:
    endpoint: str
    replay: str | None = None
    # The engine names one host. Either it connects there, and we must bind, or it has bound that
    # address itself, and then we cannot.
    try_bind: bool = False

    def of_rank(self, number: int) -> "Source":
        """vLLM adds the rank to an address that holds the word `inproc`, as private ones do."""
        suffix = f"_dp{number}" if number else ""
        return Source(self.endpoint + suffix, self.replay and self.replay + suffix)

    def files(self) -> list[Path]:
        addresses = (self.endpoint, self.replay or "")
        return [
            Path(each.removeprefix("ipc://")) for each in addresses if each.startswith("ipc://")
        ]


def rank_numbers(listing: object) -> list[int]:
    """From the reply of /kv_event_sources."""
    names = listing if isinstance(listing, dict) else ()
    return [int(name) for name in names if name.isdecimal() and len(name) <= 4]


def find_source(listing: object, url: str, number: int | None = None) -> Source | None:
    """From the same: that of the rank with this number, or else the only one."""
    if not isinstance(listing, dict) or (number is None and len(listing) != 1):
        return None
    config = next(iter(listing.values())) if number is None else listing.get(str(number))
    if not isinstance(config, dict):
        return None
    host = urlsplit(url).hostname or ""
    named = config.get("endpoint")
    endpoint = _reachable(named, host)
    if endpoint is None:
        return None
    engine_binds = endpoint.startswith("ipc://") or "*" in str(named) or "::" in str(named)
    return Source(endpoint, _reachable(config.get("replay_endpoint"), host), not engine_binds)


def _reachable(address: object, engine_host: str) -> str | None:
    if not isinstance(address, str):
        return None
    scheme, _, rest = address.partition("://")
    if scheme == "ipc":
        return address if _is_loopback(engine_host) else None
    host, _, port = rest.rpartition(":")
    if scheme != "tcp" or not port.isdecimal():
        return None
    if host in _WILDCARDS:
        host = f"[{engine_host}]" if ":" in engine_host else engine_host
    elif _is_loopback(host) and not _is_loopback(engine_host):
        return None
    return f"tcp://{'127.0.0.1' if host == 'localhost' else host}:{port}"


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
