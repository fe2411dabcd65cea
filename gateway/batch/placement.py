"""The settings that a batch runs with: which models are launched, and how requests are placed."""

from collections.abc import Iterable

from msgspec.structs import replace

from prefixgate.config.engine_args import flag_values
from prefixgate.config.model_routing import ModelRouting
from prefixgate.config.models import ModelSettings
from prefixgate.config.settings import Settings
from prefixgate.config.usage import UsageSettings


def following_lanes(settings: Settings) -> Settings:
    """A request goes to its lane's replica, and to the least busy if that one fails it.

    Online policies copy a busy prefix to every replica, and the queue reorders requests.
    """
    routing = replace(settings.routing, policy="least_busy", queue="off")
    models = tuple(replace(model, routing=ModelRouting()) for model in settings.models)
    return replace(settings, routing=routing, models=models, usage=UsageSettings(enabled=False))


def only_for(names: Iterable[str | None], settings: Settings) -> Settings:
    """Without the models that no request can mean, which would only take GPUs."""
    needed: set[str] = set()
    for name in names:
        if name:
            needed.update(model.name for model in _may_serve(name, settings.models))
        else:  # Alone, one model would pass for the default of a request that names none.
            needed.update(model.name for model in settings.models[:2])
    models = tuple(model for model in settings.models if model.name in needed)
    return replace(settings, models=models or settings.models[:1])


def _may_serve(name: str, models: tuple[ModelSettings, ...]) -> list[ModelSettings]:
    """Failing a model that the settings call so, those whose engines may know more names."""
    return [it for it in models if name in (it.name, *it.aliases)] or [
        it
        for it in models
        if it.run_elsewhere
        or name in (flag_values(it.engine_args, "--served-model-name") or ())
        or flag_values(it.engine_args, "--enable-lora") is not None
    ]
