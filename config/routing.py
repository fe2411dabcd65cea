"""The `routing` section: how prompts are hashed and replicas chosen."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from msgspec import Meta, defstruct
from msgspec.structs import asdict, fields, replace

from prefixgate.config.section import Section

_FOR_ALL_MODELS = ("hashing", "chunk_bytes", "block_tokens", "tokenize", "kv_events")


class RoutingSettings(Section, frozen=True, kw_only=True):
    hashing: Annotated[
        Literal["string", "token"],
        Meta(
            description="Whether prefixes are compared by the prompt's text or by its token "
            "ids. A change needs a restart."
        ),
    ] = "string"
    chunk_bytes: Annotated[
        int,
        Meta(
            ge=16,
            description="With `hashing: string`, prompts are compared in pieces of this many "
            "bytes. A change needs a restart.",
        ),
    ] = 256
    block_tokens: Annotated[
        int,
        Meta(
            ge=1,
            description="With `hashing: token`, prompts are compared in pieces of this many "
            "tokens. A change needs a restart.",
        ),
    ] = 16
    tokenize: Annotated[
        Literal["auto", "local", "engine"],
        Meta(
            description="Who tokenises prompts for `hashing: token`. `local` means the gateway, "
            "and `engine` means a replica. With `auto`, the gateway does it for as long as its "
            "token ids agree with the engine's."
        ),
    ] = "auto"
    policy: Annotated[
        str,
        Meta(
            description="How an engine is chosen: `cost`, `prefix`, `least_busy`, `round_robin`, "
            "or your own `package.module:Class`."
        ),
    ] = "cost"
    reuse_weight: Annotated[
        float,
        Meta(
            ge=0,
            le=1000,
            description="How strongly the `cost` policy prefers a replica that has the prompt "
            "cached. Raise it for more hits, and lower it for a more even load.",
        ),
    ] = 8.0
    eviction_weight: Annotated[
        float,
        Meta(
            ge=0,
            le=1000,
            description="How strongly the `cost` policy avoids a replica on which the prompt "
            "would push a recently used prefix out of the cache.",
        ),
    ] = 2.0
    max_index_blocks: Annotated[
        int,
        Meta(
            ge=1,
            description="The most pieces of prompts that the gateway remembers as cached, for "
            "each model. It forgets the oldest first.",
        ),
    ] = 32_000_000
    kv_events: Annotated[
        Literal["auto", "off"],
        Meta(
            description="Whether the gateway follows the KV events, in which engines report what "
            "they cache and evict. With `off`, it estimates what they have cached."
        ),
    ] = "auto"
    queue: Annotated[
        Literal["auto", "off"],
        Meta(
            description="Whether requests wait in the gateway while their engine is busy. With "
            "`off`, they wait in the engines, so the gateway cannot share a busy fleet between "
            "API keys."
        ),
    ] = "auto"
    queue_threshold_s: Annotated[
        float,
        Meta(
            ge=0,
            le=3600,
            description="An engine counts as busy while it has more than this many seconds of "
            "prefill to do.",
        ),
    ] = 0.15
    queue_timeout_s: Annotated[
        float,
        Meta(
            gt=0,
            le=86400,
            description="A request that waits this long in the gateway's queue is answered with "
            "503.",
        ),
    ] = 600.0
    max_queue: Annotated[
        int,
        Meta(
            ge=0,
            description="The most requests that may wait for one model. Further requests get 429.",
        ),
    ] = 10_000
    max_queue_mb: Annotated[
        float,
        Meta(
            ge=0,
            description="The most MiB that the bodies of one model's waiting requests may "
            "hold. Further requests get 429.",
        ),
    ] = 1024.0
    protect_sessions: Annotated[
        bool,
        Meta(
            description="Makes new sessions wait in overload, so that running sessions keep "
            "their cache."
        ),
    ] = False
    session_quiet_s: Annotated[
        float,
        Meta(
            gt=0,
            le=86400,
            description="A session that sends nothing for this long no longer counts as active. "
            "With `protect_sessions`, a waiting session may then take its place.",
        ),
    ] = 90.0


def _optional(name: str, annotation: Any) -> tuple[str, Any, None]:
    kind, meta = get_args(annotation)[:2]
    limits = Meta(**{limit: getattr(meta, limit) for limit in ("ge", "gt", "le", "lt")})
    described = Meta(description=f"Overrules `routing.{name}` for this model.")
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
