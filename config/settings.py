"""The whole of the settings, as the rest of the program reads them."""

from typing import Annotated

from msgspec import Meta, field

from prefixgate.config.cluster import ClusterSettings
from prefixgate.config.health import HealthSettings
from prefixgate.config.model_routing import laid_over
from prefixgate.config.models import ModelSettings
from prefixgate.config.observability import LoggingSettings, TracingSettings
from prefixgate.config.retry import RetrySettings
from prefixgate.config.routing import RoutingSettings
from prefixgate.config.section import Section
from prefixgate.config.server import ServerSettings
from prefixgate.config.tokens import TokenLogSettings, TokenSettings
from prefixgate.config.usage import UsageSettings


class Settings(Section, frozen=True, kw_only=True):
    server: ServerSettings = field(default_factory=ServerSettings)
    cluster: ClusterSettings | None = None
    models: Annotated[tuple[ModelSettings, ...], Meta(min_length=1)]
    routing: RoutingSettings = field(default_factory=RoutingSettings)
    health: HealthSettings = field(default_factory=HealthSettings)
    retry: RetrySettings = field(default_factory=RetrySettings)
    tokens: TokenSettings = field(default_factory=TokenSettings)
    token_log: TokenLogSettings = field(default_factory=TokenLogSettings)
    usage: UsageSettings = field(default_factory=UsageSettings)
    logging: LoggingSettings = field(default_factory=LoggingSettings)
    tracing: TracingSettings = field(default_factory=TracingSettings)

    def __post_init__(self) -> None:
        names: set[str] = set()
        for position, model in enumerate(self.models):
            keys = {"name": [model.name], "aliases": model.aliases, "adapters": model.adapters}
            for key, name in ((key, name) for key, given in keys.items() for name in given):
                if name in names:
                    raise ValueError(
                        f"models.{position}.{key}: the name {name} is used twice. "
                        "For more copies of one model, raise its `replicas`."
                    )
                names.add(name)
            pools = filter(None, (model, model.prefill_pool))
            if self.cluster and any(pool.replicas or not pool.run_elsewhere for pool in pools):
                raise ValueError(
                    f"models.{position}.name: a cluster launches no replicas, since any gateway "
                    f"may be its core. Give {model.name} `urls`, `dns` or `kubernetes` alone."
                )

    def routing_for(self, model: ModelSettings) -> RoutingSettings:
        return laid_over(model.routing, self.routing)
