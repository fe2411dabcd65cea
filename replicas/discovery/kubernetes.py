"""The replicas behind a Kubernetes Service. Imported only if a model has `kubernetes`."""

import asyncio
import os
import random
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from time import monotonic
from typing import Any, Literal

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError
from kubernetes_asyncio import config
from kubernetes_asyncio.client import ApiClient, Configuration, DiscoveryV1Api
from msgspec import Struct, field

from prefixgate.config.elsewhere import KubernetesSettings
from prefixgate.replicas.discovery.findings import Findings, Found, Pod, url_of
from prefixgate.replicas.lifecycle import back_off_s

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_LOG_IN_S = 30  # A kubeconfig may run a program for its token.

_DEFAULT_PORT_NAME = "http"

_ANSWER_S = 15
# A watch is never resumed. Listing one Service again is cheap, and it covers an expired version, a
# restored etcd, a rotated token and a connection that died in silence, all in the same way.
_WATCH_S = 60
_STEADY_S = 5  # A round that lasts this long ends the back-off.


# Access to the API server.


class NoAccess(Exception):
    """The message is for the operator."""


@dataclass(slots=True, frozen=True)
class Cluster:
    client: ApiClient  # The caller closes it.
    namespace: str


async def connect(settings: KubernetesSettings) -> Cluster:
    """Reads the credentials anew, as they are rotated. Sends nothing to the API server."""
    paths = settings.kubeconfig or os.environ.get("KUBECONFIG")
    if not paths and not os.environ.get("KUBERNETES_SERVICE_HOST"):
        paths = "~/.kube/config"
    if paths and not _any_exists(paths):
        raise NoAccess(
            f"there is no kubeconfig at {paths}. Set `kubernetes.kubeconfig`, or run the gateway "
            "in a pod with a service account"
        )
    access = Configuration()
    access.trust_env = False  # A pod's proxy is for the hub, and cannot reach the API server.
    try:
        async with asyncio.timeout(_LOG_IN_S):
            own = await _from_kubeconfig(paths, access) if paths else _from_pod(access)
        return Cluster(ApiClient(access), settings.namespace or own)
    except (config.ConfigException, OSError) as error:
        reason = str(error) or type(error).__name__
    except Exception as error:  # noqa: BLE001  The client does not check a file's shape.
        reason = f"it is malformed ({type(error).__name__})"  # The text could quote a token.
    origin = f"the kubeconfig {paths}" if paths else "the pod's service account"
    raise NoAccess(f"{origin} cannot be used: {reason.rstrip('.')}")


def _any_exists(paths: str) -> bool:
    return any(Path(os.path.expanduser(p)).is_file() for p in paths.split(os.pathsep))  # noqa: PTH111


async def _from_kubeconfig(paths: str, access: Configuration) -> str:
    loader = await config.load_kube_config(paths, client_configuration=access, persist_config=False)
    context = (loader.current_context or {}).get("context", {})
    return str(context.get("namespace") or "default")


def _from_pod(access: Configuration) -> str:
    config.load_incluster_config(access)
    return _OWN_NAMESPACE.read_text().strip()


# Reading a Service's EndpointSlices, which needs no I/O.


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


async def follow_service(settings: KubernetesSettings, findings: Findings) -> None:
    short_rounds = 0
    while True:
        began = monotonic()
        try:
            cluster = await connect(settings)
            async with cluster.client:
                await _Round(cluster, settings, findings).run()
        except (NoAccess, UnclearPort) as error:
            findings.failed(str(error))
        except TimeoutError:
            findings.failed("the API server does not answer")
        except aiohttp.ClientConnectorError as error:
            findings.failed(f"the API server cannot be reached ({error})")
        except (aiohttp.ClientError, HttpProcessingError, OSError):
            findings.failed("the connection to the API server broke")
        except ValueError:
            findings.failed("the API server's answer cannot be read")
        short_rounds = short_rounds + 1 if monotonic() - began < _STEADY_S else 1
        await asyncio.sleep(back_off_s(short_rounds, had_started=True) * random.uniform(0.5, 1))


class _Round:
    """One list, and the watch that follows it."""

    def __init__(self, cluster: Cluster, settings: KubernetesSettings, findings: Findings) -> None:
        self._cluster, self._settings, self._findings = cluster, settings, findings
        self._slices: dict[str, Slice] = {}

    async def run(self) -> None:
        async with self._ask(_ANSWER_S) as response:
            listed = msgspec.json.decode(await response.read(), type=SliceList)
        self._slices = {each.metadata.name: each for each in listed.items or ()}
        self._report()
        options = {"resource_version": listed.metadata.resource_version, "watch": True}
        async with self._ask(_WATCH_S + _ANSWER_S, timeout_seconds=_WATCH_S, **options) as response:
            self._findings.recovered()
            async for line in response.content:
                change = msgspec.json.decode(line, type=Change)
                if change.type == "ERROR":  # Most often, that the version has expired.
                    return
                self._apply(change)

    def _apply(self, change: Change) -> None:
        if change.type == "DELETED":
            self._slices.pop(change.object.metadata.name, None)
        elif change.type != "BOOKMARK":
            self._slices[change.object.metadata.name] = change.object
        self._report()

    def _report(self) -> None:
        self._findings.report(replicas_in(self._slices.values(), self._settings.port))

    @asynccontextmanager
    async def _ask(self, within_s: float, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        """The raw reply: the client's own models take milliseconds of the event loop to build."""
        namespace = self._cluster.namespace
        response: Any = await DiscoveryV1Api(self._cluster.client).list_namespaced_endpoint_slice(
            namespace,
            label_selector=f"kubernetes.io/service-name={self._settings.service}",
            _preload_content=False,
            _request_timeout=aiohttp.ClientTimeout(total=within_s, connect=_ANSWER_S),
            **options,
        )
        async with response:
            if response.status in (401, 403):
                raise NoAccess(
                    f"the API server answers {response.status}. The gateway's account needs "
                    f"`list` and `watch` on endpointslices.discovery.k8s.io in {namespace}"
                )
            if response.status != 200:
                raise NoAccess(f"the API server answers {response.status}")
            yield response
