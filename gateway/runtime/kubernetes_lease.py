"""Holds a Kubernetes Lease, or watches who does. Imported only with `kubernetes_lease`."""

import asyncio
import logging
from contextlib import suppress
from datetime import UTC, datetime
from time import monotonic
from typing import Any

import aiohttp
from kubernetes_asyncio import client as k8s

from prefixgate.config.elsewhere import KubernetesSettings
from prefixgate.replicas.discovery.kubernetes import Cluster, NoAccess, connect

_log = logging.getLogger(__name__)

_DURATION_S = 5
_RENEW_S = 1
_CALL_S = 3
_LOST_A_RACE = 409
_FAILURES = (k8s.ApiException, aiohttp.ClientError, OSError, NoAccess)


class KubernetesLease:
    def __init__(self, name: str, address: str, access: KubernetesSettings) -> None:
        self.holder: str | None = None  # As last seen: it stays while the API server is away.
        self.tried = asyncio.Event()
        self._name, self._address, self._access = name, address, access
        self._cluster: Cluster | None = None
        self._version, self._seen_at = "", 0.0  # Clocks differ, so age is counted from here.
        self._problem: str | None = None

    async def keep(self) -> None:
        while True:
            try:
                async with asyncio.timeout(_CALL_S):
                    await self._claim()
                self._problem = None
            except _FAILURES as error:
                await self._record(error)
            self.tried.set()
            await asyncio.sleep(_RENEW_S)

    async def release(self) -> None:
        """Spares the others the wait for its end."""
        with suppress(*_FAILURES):
            async with asyncio.timeout(_CALL_S):
                if self.holder == self._address:
                    await self._claim(release=True)
        if self._cluster:
            await self._cluster.client.close()

    async def _claim(self, *, release: bool = False) -> None:
        self._cluster = self._cluster or await connect(self._access)
        api, namespace = k8s.CoordinationV1Api(self._cluster.client), self._cluster.namespace
        spec = k8s.V1LeaseSpec(
            holder_identity="" if release else self._address,
            lease_duration_seconds=_DURATION_S,
            renew_time=datetime.now(UTC).replace(microsecond=1),  # It must show a fraction.
        )
        try:
            lease: Any = await api.read_namespaced_lease(self._name, namespace)
        except k8s.ApiException as error:
            if error.status != 404:
                raise
            new = k8s.V1Lease(metadata=k8s.V1ObjectMeta(name=self._name), spec=spec)
            await api.create_namespaced_lease(namespace, new)
        else:
            if lease.metadata.resource_version != self._version:
                self._version, self._seen_at = lease.metadata.resource_version, monotonic()
            self.holder = lease.spec.holder_identity or None
            if (
                self.holder not in (None, self._address)
                and monotonic() < self._seen_at + _DURATION_S
            ):
                return
            lease.spec = spec  # With the version that was read, so that only one taker wins.
            await api.replace_namespaced_lease(self._name, namespace, lease)
        self.holder = self._address

    async def _record(self, error: Exception) -> None:
        status = getattr(error, "status", None)
        if status == _LOST_A_RACE:
            return
        problem = f"the API server answers {status}" if status else str(error) or "no answer"
        if status == 403:
            problem += ": the gateway needs `get`, `create` and `update` on leases"
        if problem != self._problem:
            _log.warning("The Lease %s cannot be used: %s.", self._name, problem)
        self._problem = problem
        if cluster := self._cluster:  # Its token may have been rotated.
            self._cluster = None
            await cluster.client.close()
