"""The `models` section: what is served, and by which replicas."""

from typing import Annotated, Literal

from msgspec import Meta

from prefixgate.config.section import Section


class ModelSettings(Section, frozen=True, kw_only=True):
    name: Annotated[str, Meta(min_length=1, description="What clients send as `model`.")]
    source: Annotated[str | None, Meta(description="Hub id or folder. Default: `name`.")] = None
    tokenizer: Annotated[
        str | None,
        Meta(description="Hub id or folder of the tokenizer, or `none`. Default: `source`."),
    ] = None
    engine: Annotated[
        Literal["vllm", "sim"], Meta(description="What to launch: vLLM or the simulated engine.")
    ] = "vllm"
    replicas: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        Meta(description="How many to launch. Default: all that the GPUs allow; 0 beside `urls`."),
    ] = None
    gpus_per_replica: Annotated[
        float, Meta(ge=0, description="0 runs on the CPU; a fraction shares a GPU.")
    ] = 1
    command: Annotated[
        tuple[str, ...],
        Meta(
            min_length=1,
            description="Followed by the source, the gateway's own flags, then `args`.",
        ),
    ] = ("vllm", "serve")
    args: Annotated[tuple[str, ...], Meta(description="More arguments for the engine.")] = ()
    env: Annotated[dict[str, str], Meta(description="More environment for the engine.")] = {}
    urls: Annotated[tuple[str, ...], Meta(description="Replicas that someone else runs.")] = ()
    api_key: Annotated[str | None, Meta(description="The key of the replicas in `urls`.")] = None
    tokens_only: Annotated[
        bool, Meta(description="The replicas have no tokenizer; the gateway does that work.")
    ] = False

    @property
    def weights(self) -> str:
        """The hub id or folder that the engine loads."""
        return self.source or self.name
