"""A model's `prefill` section: a second pool of replicas, which compute prompts for the first."""

from typing import Annotated, Literal

from msgspec import Meta

from prefixgate.config.discovery import KubernetesSettings
from prefixgate.config.section import Section


class PrefillSettings(Section, frozen=True, kw_only=True):
    replicas: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        Meta(description="How many to launch. Default: 1; 0 beside `urls`, `dns` or `kubernetes`."),
    ] = None
    gpus_per_replica: Annotated[
        Annotated[float, Meta(ge=0)] | None,
        Meta(description="Default: the model's, or what the parallel sizes in `args` come to."),
    ] = None
    args: Annotated[
        tuple[str, ...], Meta(description="They follow the model's `args`, and so overrule them.")
    ] = ()
    env: Annotated[dict[str, str], Meta(description="Laid over the model's `env`.")] = {}
    urls: Annotated[tuple[str, ...], Meta(description="Replicas that someone else runs.")] = ()
    dns: Annotated[str | None, Meta(description="As the model's `dns`.")] = None
    kubernetes: Annotated[
        KubernetesSettings | None, Meta(description="As the model's `kubernetes`.")
    ] = None
    api_key: Annotated[str | None, Meta(description="Default: the model's `api_key`.")] = None
    split: Annotated[
        Literal["auto", "always"],
        Meta(description="Which prompts they compute. `auto`: those for which that costs less."),
    ] = "auto"
    lease_s: Annotated[
        int,
        Meta(
            ge=6,
            description="How long they keep a prompt's blocks for its decoder: vLLM's "
            "`kv_lease_duration`, which the gateway sets on those that it launches.",
        ),
    ] = 30
