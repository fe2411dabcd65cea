"""The `server` and `cluster` sections: where the gateway listens, for whom, and its peers."""

import hashlib
import os
import re
from datetime import UTC, datetime
from ipaddress import ip_address
from math import inf
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from msgspec import Meta
from msgspec.structs import force_setattr

from prefixgate.config.models import check_name
from prefixgate.config.section import Section

MAX_WORKERS = 64

_Text = Annotated[str, Meta(min_length=1)]
_SHA256 = re.compile(r"[0-9a-fA-F]{64}")


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def sha256_of(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="surrogateescape")).hexdigest()


class ApiKey(Section, frozen=True, kw_only=True):
    key: Annotated[str, Meta(description="The secret that the client sends.")] = ""
    key_file: Annotated[
        _Text | None, Meta(description="In place of `key`. It is read again when it changes.")
    ] = None
    key_sha256: Annotated[
        str | None,
        Meta(description="In place of `key`: its SHA-256 in hex, as `prefixgate key` prints it."),
    ] = None
    expires: Annotated[
        str | None,
        Meta(description="The ISO date or time from which it is refused. With no zone, it is UTC."),
    ] = None
    name: Annotated[
        str | None,
        Meta(description="For usage and logs. Keys of one name have one share and one quota."),
    ] = None
    tenant: Annotated[
        _Text | None, Meta(description="Cached prefixes and stored responses stay within a tenant.")
    ] = None
    requests_per_minute: Annotated[
        Annotated[float, Meta(gt=0)] | None,
        Meta(description="Rate limit. Up to a minute's worth may come at once."),
    ] = None
    tokens_per_minute: Annotated[
        Annotated[int, Meta(ge=1, le=10**15)] | None,
        Meta(description="Limit on prompt and output tokens together, cached ones included."),
    ] = None
    weight: Annotated[
        float,
        Meta(ge=0.001, le=10**6, description="Its share of a busy fleet, against the others'."),
    ] = 1
    models: Annotated[
        tuple[_Text, ...] | None, Meta(description="The models that it may use. Default: all.")
    ] = None
    max_concurrent: Annotated[
        Annotated[int, Meta(ge=1)] | None, Meta(description="Most requests open at once.")
    ] = None
    best_priority: Annotated[
        int, Meta(description="Cap on its requests' priority. Lower goes first; 0 is normal.")
    ] = 0

    def __post_init__(self) -> None:
        if self.key_sha256 is not None:
            if self.key or self.key_file:
                raise ValueError("key_sha256: it stands in place of `key` and `key_file`.")
            if not _SHA256.fullmatch(self.key_sha256):
                raise ValueError("key_sha256: expected 64 hex digits, as `prefixgate key` prints.")
            force_setattr(self, "key_sha256", self.key_sha256.lower())
        elif not (self.key or self.key_file):
            raise ValueError(
                "key: give the secret, its `key_sha256`, or a `key_file` that holds it."
            )
        try:
            _ = self.expires_at
        except (ValueError, OverflowError):
            raise ValueError(
                "expires: write a date such as 2027-06-30, or a time such as 2027-06-30T18:00Z."
            ) from None

    @property
    def digest(self) -> str | None:
        """The SHA-256 of its secret, or None while its file holds none."""
        return sha256_of(self.key) if self.key else self.key_sha256

    @property
    def expires_at(self) -> float:
        """The Unix time from which it is refused."""
        if self.expires is None:
            return inf
        moment = datetime.fromisoformat(self.expires.strip().upper())
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()

    def __repr__(self) -> str:
        return f"ApiKey(name={self.name!r})"


def digest_of(key: str | ApiKey) -> str | None:
    """The SHA-256 of an entry of `api_keys`, however that is written."""
    return sha256_of(key) if isinstance(key, str) else key.digest


class ServerSettings(Section, frozen=True, kw_only=True):
    host: Annotated[
        _Text,
        Meta(description="Where to listen. Beyond loopback, set `api_keys` or `allow_anonymous`."),
    ] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535, description="Main port; 0 picks a free one.")] = 8000
    admin_port: Annotated[
        int, Meta(ge=0, le=65535, description="Port of `/admin/*`; 0 picks a free one.")
    ] = 8001
    admin_key: Annotated[
        _Text | None,
        Meta(description="Key of the admin port. Default: one in `state_dir`, for loopback only."),
    ] = None
    allow_anonymous_admin: Annotated[
        bool, Meta(description="Let callers on loopback use the admin port with no key.")
    ] = False
    state_dir: Annotated[
        _Text,
        Meta(description="Private folder for orders, quota debts, batches and `admin_key`."),
    ] = "logs/state"
    workers: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_WORKERS)] | Literal["auto"],
        Meta(description="Relay processes; 1 keeps all in one process. `auto` follows the fleet."),
    ] = "auto"
    api_keys: Annotated[
        tuple[_Text | ApiKey, ...],
        Meta(description="Clients' keys, as strings or mappings. Empty: none is asked for."),
    ] = ()
    allow_anonymous: Annotated[
        bool, Meta(description="Listen beyond loopback without `api_keys`.")
    ] = False
    tls_cert: Annotated[
        _Text | None, Meta(description="PEM certificate chain: the main port then speaks HTTPS.")
    ] = None
    tls_key: Annotated[
        _Text | None, Meta(description="PEM private key, unless it is in `tls_cert`.")
    ] = None
    media_domains: Annotated[
        tuple[_Text, ...],
        Meta(description="Hosts that media URLs may name when listening beyond loopback."),
    ] = ()
    cors_origins: Annotated[
        tuple[_Text, ...],
        Meta(description="Origins whose pages may call the main port, or `*` for all."),
    ] = ()
    max_body_mb: Annotated[
        float, Meta(gt=0, description="Largest request body in MiB, after decompression.")
    ] = 64
    max_open_bodies_mb: Annotated[
        float, Meta(gt=0, description="Most MiB in the bodies of all open requests together.")
    ] = 2048
    read_timeout_s: Annotated[
        float, Meta(gt=0, description="Time to send a request's headers, and then its body.")
    ] = 75
    write_timeout_s: Annotated[
        float, Meta(gt=0, description="A client that stops reading for this long is cut off.")
    ] = 300
    keepalive_s: Annotated[
        float, Meta(ge=0, description="A stream that is silent this long gets a comment; 0 is off.")
    ] = 15
    keepalive_in_queue: Annotated[
        bool, Meta(description="Also before it has a replica. A refusal is then an error event.")
    ] = False

    @property
    def state_path(self) -> Path:
        return Path(os.path.expanduser(self.state_dir))  # noqa: PTH111  `~nobody` must not raise.

    def __post_init__(self) -> None:
        if not (is_loopback(self.host) or self.api_keys or self.allow_anonymous):
            raise ValueError(
                f"host: {self.host} would open the models to other machines. "
                "Set `api_keys`, or `allow_anonymous: true`."
            )
        if self.port and self.port == self.admin_port:
            raise ValueError(f"port: {self.port} is also `admin_port`. Change one of them.")
        if self.tls_key and not self.tls_cert:
            raise ValueError("tls_key: it needs `tls_cert` too.")
        digests = list(filter(None, map(digest_of, self.api_keys)))  # A file is read later.
        if len(set(digests)) < len(digests):
            raise ValueError("api_keys: one key is listed twice.")


class ClusterSettings(Section, frozen=True, kw_only=True):
    key: Annotated[
        str, Meta(min_length=1, description="A long random secret, the same at every gateway.")
    ]
    address: Annotated[str, Meta(description="HOST:PORT where this one listens for the others.")]
    peers: Annotated[
        tuple[str, ...],
        Meta(
            description="Every gateway's `address`, in one order. The first that answers is core."
        ),
    ] = ()
    kubernetes_lease: Annotated[
        str | None, Meta(description="In place of `peers`: the Lease whose holder is the core.")
    ] = None

    def __post_init__(self) -> None:
        host, _ = split_address(self.address, "address")
        for peer in self.peers:
            split_address(peer, "peers")
        if bool(self.peers) == (self.kubernetes_lease is not None):
            raise ValueError("peers: give either this list or `kubernetes_lease`.")
        if self.kubernetes_lease is not None:
            check_name("kubernetes_lease", self.kubernetes_lease)
            if host in ("0.0.0.0", "::"):
                raise ValueError("address: the Lease tells it to the others, so give the pod's.")


def split_address(text: str, key: str = "address") -> tuple[str, int]:
    """An IPv6 address may go without its brackets, as Kubernetes gives a pod's."""
    host, _, port = text.strip().rpartition(":")
    try:
        url = urlsplit(
            f"//[{host}]:{port}" if ":" in host and "[" not in host else f"//{host}:{port}"
        )
        if url.hostname and url.port and not (url.path or url.username):
            return url.hostname, url.port
    except ValueError:
        pass
    raise ValueError(f"{key}: write {text!r} as a host and a port, such as 10.0.0.1:8002")
