"""The `cluster` section: several gateways with one core."""

from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta

from prefixgate.config.discovery import check_name
from prefixgate.config.section import Section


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
