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

from prefixgate.config.elsewhere import check_name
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
        _Text | None,
        Meta(
            description="A file that holds the secret, in place of `key`. It is read again "
            "when it changes."
        ),
    ] = None
    key_sha256: Annotated[
        str | None,
        Meta(
            description="The secret's SHA-256 in hex, in place of `key`. `prefixgate key` "
            "prints it."
        ),
    ] = None
    expires: Annotated[
        str | None,
        Meta(
            description="The ISO date or time from which the key is refused. Without a zone, "
            "it is in UTC."
        ),
    ] = None
    name: Annotated[
        str | None,
        Meta(
            description="The name under which usage and logs show the key. Keys with the same "
            "name have one quota, and one share of a busy fleet."
        ),
    ] = None
    tenant: Annotated[
        _Text | None,
        Meta(
            description="The name of a group of keys. Its keys share cached prompts and stored "
            "responses with each other, and with no key outside it."
        ),
    ] = None
    requests_per_minute: Annotated[
        Annotated[float, Meta(gt=0)] | None,
        Meta(
            description="The most requests that the key may send in a minute. It may send them "
            "all at once."
        ),
    ] = None
    tokens_per_minute: Annotated[
        Annotated[int, Meta(ge=1, le=10**15)] | None,
        Meta(
            description="The most prompt and output tokens that the key may use in a minute, "
            "including cached tokens."
        ),
    ] = None
    weight: Annotated[
        float,
        Meta(
            ge=0.001,
            le=10**6,
            description="The key's share of a busy fleet, in proportion to the other keys' "
            "weights.",
        ),
    ] = 1
    models: Annotated[
        tuple[_Text, ...] | None,
        Meta(
            description="The models and adapters that the key may use. By default it may use all."
        ),
    ] = None
    max_concurrent: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="The most requests that the key may have open at once."),
    ] = None
    best_priority: Annotated[
        int,
        Meta(
            description="The most urgent `priority` that the key's requests may have. A lower "
            "number is more urgent, and 0 is normal. A request that asks for a more urgent one "
            "gets this one."
        ),
    ] = 0

    def __post_init__(self) -> None:
        if self.key_sha256 is not None:
            if self.key or self.key_file:
                raise ValueError("key_sha256: give only one of `key`, `key_file` and `key_sha256`.")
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
        Meta(
            description="The address to listen on. An address other than loopback needs "
            "`api_keys` or `allow_anonymous`."
        ),
    ] = "127.0.0.1"
    port: Annotated[
        int, Meta(ge=0, le=65535, description="The port for clients. 0 picks a free port.")
    ] = 8000
    admin_port: Annotated[
        int,
        Meta(
            ge=0,
            le=65535,
            description="The port for the status page and `/admin/*`. 0 picks a free port.",
        ),
    ] = 8001
    admin_key: Annotated[
        _Text | None,
        Meta(
            description="The key that the admin port asks for. If you set none, the gateway makes "
            "one in `state_dir`, and the admin port listens only on loopback."
        ),
    ] = None
    allow_anonymous_admin: Annotated[
        bool,
        Meta(
            description="Lets callers on loopback use the admin port with no key. Every user of "
            "the machine can then read prompts."
        ),
    ] = False
    state_dir: Annotated[
        _Text,
        Meta(
            description="A private folder for what must outlast a restart: pauses, drains, "
            "versions of weights, quotas, batches and the admin key."
        ),
    ] = "logs/state"
    workers: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_WORKERS)] | Literal["auto"],
        Meta(
            description="The number of processes that serve clients, which are called relays. "
            "With 1, the whole gateway is one process. `auto` chooses by the size of the fleet."
        ),
    ] = "auto"
    api_keys: Annotated[
        tuple[_Text | ApiKey, ...],
        Meta(
            description="The clients' keys. Each is the key itself, or a mapping as in the "
            "next table. With none, the main port asks for no key."
        ),
    ] = ()
    allow_anonymous: Annotated[
        bool, Meta(description="Lets the gateway listen beyond loopback without `api_keys`.")
    ] = False
    tls_cert: Annotated[
        _Text | None,
        Meta(
            description="A PEM file with a certificate chain. With it, the main port speaks HTTPS."
        ),
    ] = None
    tls_key: Annotated[
        _Text | None,
        Meta(
            description="A PEM file with the private key. It is not needed if `tls_cert` "
            "holds the key."
        ),
    ] = None
    media_domains: Annotated[
        tuple[_Text, ...],
        Meta(
            description="The hosts from which engines may fetch images and other media. If the "
            "gateway listens beyond loopback, it refuses a media URL on any other host."
        ),
    ] = ()
    cors_origins: Annotated[
        tuple[_Text, ...],
        Meta(description="The origins whose web pages may call the main port, or `*` for all."),
    ] = ()
    max_body_mb: Annotated[
        float,
        Meta(
            gt=0,
            description="The largest request body in MiB, after decompression. A larger one "
            "gets 413.",
        ),
    ] = 64
    max_open_bodies_mb: Annotated[
        float,
        Meta(
            gt=0,
            description="The most MiB that the bodies of all open requests may hold together. "
            "Further requests get 429.",
        ),
    ] = 2048
    read_timeout_s: Annotated[
        float,
        Meta(
            gt=0,
            description="How long a client may take to send a request's headers. It then has as "
            "long again for the body. An idle connection is closed after this time too.",
        ),
    ] = 75
    write_timeout_s: Annotated[
        float, Meta(gt=0, description="A client that stops reading for this long is cut off.")
    ] = 300
    keepalive_s: Annotated[
        float,
        Meta(
            ge=0,
            description="A stream that is silent this long gets an SSE comment, so that "
            "proxies keep it open. 0 turns that off.",
        ),
    ] = 15
    keepalive_in_queue: Annotated[
        bool,
        Meta(
            description="Sends the comments of `keepalive_s` while a request waits in the queue "
            "too. If the request is then refused, its client gets status 200 and an error event."
        ),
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
        str,
        Meta(
            min_length=1,
            description="A long random secret, which must be the same at every gateway.",
        ),
    ]
    address: Annotated[
        str, Meta(description="The HOST:PORT at which this gateway listens for the other gateways.")
    ]
    peers: Annotated[
        tuple[str, ...],
        Meta(
            description="The `address` of every gateway, listed in the same order at each. The "
            "first of them that answers runs the core, which is the process that routes for all."
        ),
    ] = ()
    kubernetes_lease: Annotated[
        str | None,
        Meta(
            description="The name of a Kubernetes Lease whose holder runs the core, in place "
            "of `peers`."
        ),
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
                raise ValueError(
                    "address: the other gateways get this address from the Lease, so give the "
                    "pod's own IP address."
                )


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
