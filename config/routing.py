"""The `routing` section: how prompts are hashed and replicas chosen."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from msgspec import Meta, defstruct
from msgspec.structs import asdict, fields, replace

from prefixgate.config.section import Section

_FOR_ALL_MODELS = ("hashing", "chunk_bytes", "block_tokens", "tokenize", "kv_events")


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
    policy: Annotated[
        str,
        Meta(
            description="`cost`, `prefix`, `least_busy`, `round_robin` or `package.module:Class`."
        ),
    ] = "cost"
    reuse_weight: Annotated[
        float,
        Meta(ge=0, le=1000, description="`cost`: how much a second of avoidable prefill weighs."),
    ] = 8.0
    eviction_weight: Annotated[
        float,
        Meta(ge=0, le=1000, description="`cost`: how much evicting a warm prefix weighs."),
    ] = 2.0
    max_index_blocks: Annotated[
        int, Meta(ge=1, description="Most chunks and blocks that one model's index holds.")
    ] = 32_000_000
    kv_events: Annotated[
        Literal["auto", "off"], Meta(description="Follow the engines' KV cache events.")
    ] = "auto"
    queue: Annotated[
        Literal["auto", "off"],
        Meta(description="Hold requests in the gateway while replicas are busy."),
    ] = "auto"
    queue_threshold_s: Annotated[
        float,
        Meta(ge=0, le=3600, description="A replica with more prefill pending than this is busy."),
    ] = 0.15
    queue_timeout_s: Annotated[
        float,
        Meta(gt=0, le=86400, description="A request that waits this long is answered with 503."),
    ] = 600.0
    max_queue: Annotated[
        int, Meta(ge=0, description="Most requests that wait for one model; more get 429.")
    ] = 10_000
    max_queue_mb: Annotated[
        float, Meta(ge=0, description="Most memory that their bodies hold; more get 429.")
    ] = 1024.0
    protect_sessions: Annotated[
        bool,
        Meta(description="In overload, new sessions wait so that running ones keep their cache."),
    ] = False
    session_quiet_s: Annotated[
        float,
        Meta(gt=0, le=86400, description="A session that sends nothing for this long is quiet."),
    ] = 90.0


def _optional(name: str, annotation: Any) -> tuple[str, Any, None]:
    kind, meta = get_args(annotation)[:2]
    limits = Meta(**{limit: getattr(meta, limit) for limit in ("ge", "gt", "le", "lt")})
    described = Meta(description=f"Default: `routing.{name}`.")
    return name, Annotated[Annotated[kind, limits] | None, described], None


# A model's own `routing` section has the keys of the main one that may differ between models.
if TYPE_CHECKING:
    ModelRouting = Section
else:
    ModelRouting = defstruct(
        "ModelRouting",
        [
            _optional(f.name, f.type)
            for f in fields(RoutingSettings)
            if f.name not in _FOR_ALL_MODELS
        ],
        bases=(Section,),
        frozen=True,
        kw_only=True,
        module=__name__,
    )


def laid_over(own: ModelRouting, shared: RoutingSettings) -> RoutingSettings:
    return replace(
        shared, **{key: value for key, value in asdict(own).items() if value is not None}
    )
