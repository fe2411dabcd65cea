"""Replicas behind a Service. Imported only if a model has `kubernetes`."""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic
from typing import Any

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError
from kubernetes_asyncio.client import DiscoveryV1Api

from prefixgate.config.discovery import KubernetesSettings
from prefixgate.replicas.discovery.cluster import Cluster, NoAccess, connect
from prefixgate.replicas.discovery.findings import Findings
from prefixgate.replicas.discovery.slices import Change, Slice, SliceList, UnclearPort, replicas_in
from prefixgate.replicas.lifecycle import back_off_s

_ANSWER_S = 15
# A watch is never resumed. Listing one Service again is cheap, and it covers an expired version, a
# restored etcd, a rotated token and a connection that died in silence, all in the same way.
_WATCH_S = 60
_STEADY_S = 5  # A round that lasts this long ends the back-off.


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
