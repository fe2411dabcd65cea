"""The settings that say where to find replicas that someone else runs, and their checks."""

import re
from collections.abc import Sequence
from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta

from prefixgate.config.section import Section

_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
_HOST_AND_PORT = re.compile(r"((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?):([0-9]{1,5})", re.ASCII)
_VERSION = re.compile(r"/v[0-9]+(?:(?:alpha|beta)[0-9]*)?(?:/|$)")


class KubernetesSettings(Section, frozen=True, kw_only=True):
    service: Annotated[str, Meta(description="The Service whose ready pods are the replicas.")]
    namespace: Annotated[
        str | None,
        Meta(
            description="The Service's namespace. The default is the gateway's own, or that "
            "of the kubeconfig's context."
        ),
    ] = None
    port: Annotated[
        int | str | None,
        Meta(
            description="The name of a port in the Service, or its number on the pods. The "
            "default is the only port, or else the one named `http`."
        ),
    ] = None
    kubeconfig: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        Meta(
            description="The kubeconfig file to use. By default the gateway tries "
            "`$KUBECONFIG`, the pod's service account, and `~/.kube/config`."
        ),
    ] = None

    def __post_init__(self) -> None:
        for key in ("service", "namespace", "port"):
            if isinstance(value := getattr(self, key), str):
                check_name(key, value)
        if isinstance(self.port, int) and not 0 < self.port < 2**16:
            raise ValueError("port: a number must be from 1 to 65535")


class PoolSection(Section, frozen=True, kw_only=True):
    """The keys that a model and its `prefill` pool have in common."""

    urls: Annotated[
        tuple[str, ...], Meta(description="The URLs of replicas that someone else runs.")
    ] = ()
    dns: Annotated[
        str | None,
        Meta(
            description="A `name:port` to look up in DNS. Each address of that name is a replica."
        ),
    ] = None
    kubernetes: Annotated[
        KubernetesSettings | None,
        Meta(description="A Kubernetes Service, each of whose ready pods is a replica."),
    ] = None
    api_key: Annotated[
        str | None,
        Meta(
            description="The API key that the gateway sends to replicas that someone else runs. "
            "A `prefill` pool that has none uses its model's."
        ),
    ] = None

    @property
    def run_elsewhere(self) -> bool:
        """Whether someone else runs replicas of it, so that none is launched by default."""
        return bool(self.urls or self.dns or self.kubernetes)


def check_name(key: str, value: str) -> None:
    if not _LABEL.fullmatch(value):
        raise ValueError(
            f"{key}: {value!r} is not a Kubernetes name: up to 63 lower-case letters, "
            "digits and dashes, with no dot"
        )


def split_dns(text: str) -> tuple[str, int]:
    """Split a model's `dns` into the host name and the port."""
    match = _HOST_AND_PORT.fullmatch(text)
    if not match or not 0 < int(match[2]) < 2**16:
        raise ValueError("dns: write a host name and a port, such as vllm:8000")
    return match[1], int(match[2])


def names_version(base: str) -> bool:
    """Say whether an OpenAI server's URL has a version of its own, as /v1beta/openai does.

    Its routes then follow that URL directly, with no /v1 before them.
    """
    return bool(_VERSION.search(urlsplit(base).path))


def base_urls(urls: Sequence[str], *, openai: bool) -> tuple[str, ...]:
    bases = tuple(_base_url(url, openai=openai) for url in urls)
    for base in bases:
        if bases.count(base) > 1:
            raise ValueError(f"urls: {base} is listed twice")
    return bases


def _base_url(url: str, *, openai: bool) -> str:
    if "@" in url:  # Not quoted back: it may hold a password.
        raise ValueError("urls: an address cannot hold credentials; set `api_key` instead")
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.query or parts.fragment or " " in parts.netloc:
        raise ValueError(f"urls: {url!r} is not an address like http://10.0.0.5:8000")
    path = parts.path.rstrip("/").removesuffix("/v1").rstrip("/")
    if openai and _VERSION.search(path):
        path = parts.path.rstrip("/")
    return f"{parts.scheme}://{parts.netloc.lower()}{path}"
