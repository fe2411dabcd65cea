"""Finds the gateway whose core this one should follow, and takes the others' calls."""

import asyncio
import hashlib
import logging
import os
import socket
import ssl
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from prefixgate.config.elsewhere import KubernetesSettings
from prefixgate.config.errors import SettingsError
from prefixgate.config.server import ClusterSettings, split_address
from prefixgate.config.settings import Settings
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.link.core_client import CORE_SILENT_BEATS
from prefixgate.gateway.link.messages import (
    ExportIndex,
    ExportState,
    GatewayState,
    Join,
    Question,
    Role,
)
from prefixgate.gateway.link.rpc import NoAnswer, Rpc
from prefixgate.gateway.link.transport import Link, SocketLink
from prefixgate.replicas.tasks import Tasks

if TYPE_CHECKING:
    from prefixgate.gateway.runtime.kubernetes_lease import KubernetesLease

_NAME = x509.Name.from_rfc4514_string("CN=prefixgate cluster")
_VALID = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)

_log = logging.getLogger(__name__)

_HANDSHAKE_S = 10


class TlsContexts(NamedTuple):
    server: ssl.SSLContext
    client: ssl.SSLContext


def contexts_for(key: str) -> TlsContexts:
    """Mutual TLS from a shared key: every gateway derives one certificate, and trusts no other.

    It blocks. The derivation is slow on purpose, since anyone who connects sees the certificate.
    """
    secret = key.encode(errors="surrogateescape")
    seed = hashlib.scrypt(secret, salt=b"prefixgate cluster", n=1 << 14, r=8, p=1, dklen=32)
    private = Ed25519PrivateKey.from_private_bytes(seed)
    builder = x509.CertificateBuilder(_NAME, _NAME, private.public_key(), 1, *_VALID)
    certificate = builder.sign(private, None).public_bytes(Encoding.PEM)
    contexts = TlsContexts(*map(ssl.SSLContext, (ssl.PROTOCOL_TLS_SERVER, ssl.PROTOCOL_TLS_CLIENT)))
    with os.fdopen(os.memfd_create("cluster"), "wb", buffering=0) as file:  # ssl reads only files.
        file.write(private.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        file.write(certificate)
        for context in contexts:
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
            context.load_verify_locations(cadata=certificate.decode())
    return contexts


class GatewayPeer:
    """Another gateway, and a link to it for questions."""

    def __init__(self, address: str, tls: ssl.SSLContext) -> None:
        self.address = address
        self._tls = tls
        self.link = self.dial()
        self.rpc = Rpc.on(self.link, {})

    def dial(self) -> Link:
        host, port = split_address(self.address)
        connect = asyncio.get_running_loop().create_connection
        link = SocketLink().dial(partial(connect, host=host, port=port, ssl=self._tls))
        link.close_if_silent(CORE_SILENT_BEATS)
        return link


class LeaderElection:
    def __init__(
        self, settings: Settings, cluster: ClusterSettings, join: Callable[[], Join]
    ) -> None:
        """`join` makes this gateway's question to another. Raises SettingsError."""
        self.problem: str | None = None  # Why a gateway that answers cannot be joined.
        self._cluster, self._join = cluster, join
        self._tls = contexts_for(cluster.key)
        self._lease = _lease(settings, cluster)
        self._contacts: dict[str, GatewayPeer] = {}
        self._server: asyncio.Server | None = None
        self._tasks = Tasks()

    async def start(self, listener: socket.socket, accept: Callable[[Link], Link]) -> None:
        self._server = await asyncio.get_running_loop().create_server(
            lambda: accept(SocketLink()),  # type: ignore[arg-type, return-value]
            sock=listener.dup(),
            ssl=self._tls.server,
            ssl_handshake_timeout=_HANDSHAKE_S,
        )
        if self._lease:
            self._tasks.keep_running(self._lease.keep)
            await self._lease.tried.wait()

    async def stop(self) -> None:
        self._tasks.cancel()
        if self._server:
            self._server.close()
        for contact in self._contacts.values():
            contact.link.close()
        if self._lease:
            await self._lease.release()

    async def find_core(self) -> GatewayPeer | None:
        """The first gateway that is a core and will have us, or None if this must be its own."""
        addresses = [*filter(None, [self._lease.holder] if self._lease else self._cluster.peers)]
        if self._cluster.address in addresses:
            del addresses[addresses.index(self._cluster.address) :]
        for gone in self._contacts.keys() - addresses:
            self._contacts.pop(gone).link.close()
        problem, core = None, None
        for address in addresses:
            try:
                role = await self._ask(address)
            except ApiError as error:
                problem = f"The gateway at {address} cannot be joined: {error.message}."
                continue
            if role in ("core", "yourself"):
                core = self._contacts[address] if role == "core" else None
                break
        if problem and problem != self.problem:
            _log.error("%s %s", problem, "" if core else "This one serves by itself meanwhile.")
        self.problem = None if core else problem
        return core

    async def borrow_index(self) -> dict[str, bytes]:
        """The index of a gateway later in `peers`, which was the core while this one was away."""
        peers, own = self._cluster.peers, self._cluster.address
        later = peers[peers.index(own) + 1 :] if own in peers else ()
        return next(filter(None, await self._ask_each(later, ExportIndex(), dict[str, bytes])), {})

    async def borrow_state(self) -> list[GatewayState]:
        """The other peers' state stores and settings, which may be newer than this gateway's."""
        others = [peer for peer in self._cluster.peers if peer != self._cluster.address]
        return [*filter(None, await self._ask_each(others, ExportState(), GatewayState))]

    async def _ask_each(self, addresses: Iterable[str], question: Question, kind: Any) -> list[Any]:
        """The answer of a gateway that gives none is None."""

        async def ask(address: str) -> Any:
            with closing((contact := GatewayPeer(address, self._tls.client)).link):
                with suppress(ApiError):
                    return await contact.rpc.ask(question, kind)
                return None

        return await asyncio.gather(*map(ask, addresses))

    async def _ask(self, address: str) -> Role | None:
        """Its role, or None if it does not answer. Raises ApiError if it refuses."""
        contact = self._contacts.get(address)
        if contact is None or contact.link.closed:
            contact = self._contacts[address] = GatewayPeer(address, self._tls.client)
        try:
            role: Role = await contact.rpc.ask(self._join(), Role)
            return role
        except NoAnswer:
            pass
        except ApiError:
            contact.link.close()  # A gateway of another version may not know our heartbeat.
            raise
        if isinstance(contact.link.problem, ssl.SSLCertVerificationError):
            raise ApiError(401, "it has another `cluster.key`")
        return None


def _lease(settings: Settings, cluster: ClusterSettings) -> "KubernetesLease | None":
    if (name := cluster.kubernetes_lease) is None:
        return None
    try:
        from prefixgate.gateway.runtime.kubernetes_lease import KubernetesLease
    except ImportError:
        message = (
            "cluster.kubernetes_lease: install the extra, `pip install 'prefixgate[kubernetes]'`."
        )
        raise SettingsError(message) from None
    known = (model.kubernetes for model in settings.models if model.kubernetes)
    kubeconfig = next((each.kubeconfig for each in known), None)
    return KubernetesLease(
        name, cluster.address, KubernetesSettings(service=name, kubeconfig=kubeconfig)
    )
