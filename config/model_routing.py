"""A model's own `routing` section: the keys of the main one that may differ between models."""

from typing import TYPE_CHECKING, Annotated, Any, get_args

from msgspec import Meta, defstruct
from msgspec.structs import asdict, fields, replace

from prefixgate.config.routing import RoutingSettings
from prefixgate.config.section import Section

_FOR_ALL_MODELS = ("hashing", "chunk_bytes", "block_tokens", "tokenize", "kv_events")


def _optional(name: str, annotation: Any) -> tuple[str, Any, None]:
    kind, meta = get_args(annotation)[:2]
    limits = Meta(**{limit: getattr(meta, limit) for limit in ("ge", "gt", "le", "lt")})
    described = Meta(description=f"Default: `routing.{name}`.")
    return name, Annotated[Annotated[kind, limits] | None, described], None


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
