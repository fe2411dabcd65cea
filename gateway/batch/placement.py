"""A batch's requests go to their lane's replica, and to the least busy if that one fails them."""

from msgspec.structs import replace

from prefixgate.config.model_routing import ModelRouting
from prefixgate.config.settings import Settings
from prefixgate.config.usage import UsageSettings


def following_lanes(settings: Settings) -> Settings:
    """Online policies copy a busy prefix to every replica, and the queue reorders requests."""
    routing = replace(settings.routing, policy="least_busy", queue="off")
    models = tuple(replace(model, routing=ModelRouting()) for model in settings.models)
    return replace(settings, routing=routing, models=models, usage=UsageSettings(enabled=False))
