"""From a Service's EndpointSlices to its replicas. No I/O."""

from collections.abc import Iterable, Iterator
from ipaddress import ip_address
from typing import Literal

from msgspec import Struct, field

from prefixgate.replicas.discovery.findings import Found, Pod, url_of

_DEFAULT_PORT_NAME = "http"


class UnclearPort(Exception):
    """The message is for the operator."""


class _Metadata(Struct, rename="camel"):
    name: str = ""
    uid: str = ""
    resource_version: str = ""


class _Conditions(Struct):
    ready: bool | None = None  # The API says to take an unknown state for ready.
    serving: bool | None = None  # `publishNotReadyAddresses` forces `ready`, but not this.
    terminating: bool | None = None


class _Endpoint(Struct, rename="camel"):
    addresses: list[str]
    conditions: _Conditions = field(default_factory=_Conditions)
    target_ref: _Metadata | None = None

    @property
    def pod(self) -> Pod | None:
        ref = self.target_ref
        return Pod(ref.name, ref.uid) if ref and (ref.name or ref.uid) else None

    @property
    def usable(self) -> bool:
        state = self.conditions
        return False not in (state.ready, state.serving) and not state.terminating


class _Port(Struct):
    name: str | None = None
    port: int | None = None


class Slice(Struct, rename="camel"):
    metadata: _Metadata = field(default_factory=_Metadata)
    address_type: str = ""
    endpoints: list[_Endpoint] | None = None
    ports: list[_Port] | None = None


class SliceList(Struct):
    metadata: _Metadata
    items: list[Slice] | None = None


class Change(Struct):
    """A line of a watch. An ERROR holds a Status, which decodes as an empty slice."""

    type: Literal["ADDED", "MODIFIED", "DELETED", "BOOKMARK", "ERROR"]
    object: Slice


def replicas_in(slices: Iterable[Slice], port: int | str | None) -> Found:
    """Each pod once, though it is in two slices while it moves, or if it has two addresses."""
    ipv4_first = sorted(slices, key=lambda each: (each.address_type, each.metadata.name))
    endpoints = [endpoint for each in ipv4_first for endpoint in each.endpoints or ()]
    # Termination is final, so a slice that has not heard of it yet is out of date.
    excluded = {endpoint.pod for endpoint in endpoints if endpoint.conditions.terminating}
    found: dict[str, Pod | None] = {}
    for url, pod in _usable(ipv4_first, port):
        if url not in found and (pod is None or pod not in excluded):
            found[url] = pod
            excluded.add(pod)
    return found


def _usable(slices: list[Slice], wanted: int | str | None) -> Iterator[tuple[str, Pod | None]]:
    filled = [each for each in slices if each.endpoints and each.address_type != "FQDN"]
    ports = [_port(each, wanted) for each in filled]
    if filled and not any(ports):
        names = sorted({p.name or str(p.port) for each in filled for p in each.ports or ()})
        raise UnclearPort(
            f"it has no port named {wanted or _DEFAULT_PORT_NAME}; set `kubernetes.port` to the "
            f"engine's (it has: {', '.join(names) or 'none'})"
        )
    for each, port in zip(filled, ports, strict=True):
        for endpoint in each.endpoints or ():
            if port and endpoint.usable and endpoint.addresses:
                yield url_of(ip_address(endpoint.addresses[0]), port), endpoint.pod


def _port(each: Slice, wanted: int | str | None) -> int | None:
    if isinstance(wanted, int):
        return wanted
    ports = each.ports or []
    if wanted is None and len(ports) == 1:
        return ports[0].port
    return next((p.port for p in ports if p.name == (wanted or _DEFAULT_PORT_NAME)), None)
