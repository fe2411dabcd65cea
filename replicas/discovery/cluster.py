"""Which API server to ask, and as whom. Imported only if a model has `kubernetes`."""

import asyncio
import os
from dataclasses import dataclass
from pathlib import Path

from kubernetes_asyncio import config
from kubernetes_asyncio.client import ApiClient, Configuration

from prefixgate.config.discovery import KubernetesSettings

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_LOG_IN_S = 30  # A kubeconfig may run a program for its token.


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
