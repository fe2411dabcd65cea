"""The whole of the settings, as the rest of the program reads them."""

from typing import Annotated

from msgspec import Meta, field

from prefixgate.config.health import HealthSettings
from prefixgate.config.models import ModelSettings
from prefixgate.config.retry import RetrySettings
from prefixgate.config.routing import RoutingSettings
from prefixgate.config.section import Section
from prefixgate.config.server import ServerSettings
from prefixgate.config.tokens import TokenLogSettings, TokenSettings


class Settings(Section, frozen=True, kw_only=True):
    server: ServerSettings = field(default_factory=ServerSettings)
    models: Annotated[tuple[ModelSettings, ...], Meta(min_length=1)]
    routing: RoutingSettings = field(default_factory=RoutingSettings)
    health: HealthSettings = field(default_factory=HealthSettings)
    retry: RetrySettings = field(default_factory=RetrySettings)
    tokens: TokenSettings = field(default_factory=TokenSettings)
    token_log: TokenLogSettings = field(default_factory=TokenLogSettings)

    def __post_init__(self) -> None:
        names = [model.name for model in self.models]
        for position, name in enumerate(names):
            if name in names[:position]:
                raise ValueError(
                    f"models.{position}.name: {name} is listed twice. "
                    "For more copies of one model, raise its `replicas`."
                )
