"""Where a model's replicas are looked up."""

import re
from typing import Annotated

from msgspec import Meta

from prefixgate.config.section import Section

_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
_HOST_AND_PORT = re.compile(r"((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?):([0-9]{1,5})", re.ASCII)


class KubernetesSettings(Section, frozen=True, kw_only=True):
    service: Annotated[str, Meta(description="The Service whose ready pods are the replicas.")]
    namespace: Annotated[
        str | None, Meta(description="Default: the gateway's own, or the kubeconfig context's.")
    ] = None
    port: Annotated[
        int | str | None,
        Meta(
            description="A port's name in the Service, or its number on the pods. "
            "Default: the only one, or `http`."
        ),
    ] = None
    kubeconfig: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        Meta(description="Default: `$KUBECONFIG`, the pod's service account, `~/.kube/config`."),
    ] = None

    def __post_init__(self) -> None:
        for key in ("service", "namespace", "port"):
            if isinstance(value := getattr(self, key), str):
                check_name(key, value)
        if isinstance(self.port, int) and not 0 < self.port < 2**16:
            raise ValueError("port: a number must be from 1 to 65535")


def check_name(key: str, value: str) -> None:
    if not _LABEL.fullmatch(value):
        raise ValueError(
            f"{key}: {value!r} is not a Kubernetes name: up to 63 lower-case letters, "
            "digits and dashes, with no dot"
        )


def split_dns(text: str) -> tuple[str, int]:
    """The name and the port in a model's `dns`."""
    match = _HOST_AND_PORT.fullmatch(text)
    if not match or not 0 < int(match[2]) < 2**16:
        raise ValueError("dns: write a host name and a port, such as vllm:8000")
    return match[1], int(match[2])
