"""The `routing` section: how prompts are hashed and replicas chosen."""

from typing import Annotated, Literal

from msgspec import Meta

from prefixgate.config.section import Section


class RoutingSettings(Section, frozen=True, kw_only=True):
    hashing: Annotated[
        Literal["string", "token"],
        Meta(description="Hash the prompt's text or its ids. Fixed for the life of the process."),
    ] = "string"
    chunk_bytes: Annotated[int, Meta(ge=16, description="Unit of `string` hashing. Fixed too.")] = (
        256
    )
    block_tokens: Annotated[int, Meta(ge=1, description="Unit of `token` hashing. Fixed too.")] = 16
    tokenize: Annotated[
        Literal["auto", "local", "engine"],
        Meta(description="Who tokenises. `auto`: the gateway, while it agrees with the engine."),
    ] = "auto"
    policy: Annotated[str, Meta(description="`cost`, `prefix`, `least_busy` or `round_robin`.")] = (
        "cost"
    )
    kv_events: Annotated[
        Literal["auto", "off"], Meta(description="Follow the engines' KV cache events.")
    ] = "auto"
    queue: Annotated[
        Literal["auto", "off"],
        Meta(description="Hold requests in the gateway while replicas are busy."),
    ] = "auto"
