"""What may change while the gateway runs."""

from operator import attrgetter
from typing import Any

from msgspec import to_builtins
from msgspec.structs import replace

from prefixgate.config.errors import SettingsError
from prefixgate.config.settings import Settings

_KEYS_DIFFER = "prefix keys of two kinds cannot be compared"
_ALREADY_BOUND = "the listening sockets are already open"

_FIXED = {
    "routing.hashing": _KEYS_DIFFER,
    "routing.chunk_bytes": _KEYS_DIFFER,
    "routing.block_tokens": _KEYS_DIFFER,
    "server.host": _ALREADY_BOUND,
    "server.port": _ALREADY_BOUND,
    "server.admin_port": _ALREADY_BOUND,
    "server.tls_cert": _ALREADY_BOUND,
    "server.tls_key": _ALREADY_BOUND,
    "server.state_dir": "the state store is already open",
    "batches.shared_dir": "the batches that are running would be left behind",
    "server.workers": "the processes are already running",
}
_OWN_SECTIONS = ("cluster", "token_log", "usage", "logging", "tracing")
_OWN_SERVER = (
    *(key.removeprefix("server.") for key in _FIXED if key.startswith("server.")),
    "allow_anonymous",
)


def with_own_parts(shared: Settings, own: Settings) -> Settings:
    """A cluster's settings as one of its gateways runs them: where it listens and logs is its own.

    Raises SettingsError if that would open its port to all.
    """
    try:
        server = replace(shared.server, **{key: getattr(own.server, key) for key in _OWN_SERVER})
    except ValueError as error:
        raise SettingsError(str(error)) from None
    return replace(shared, server=server, **{name: getattr(own, name) for name in _OWN_SECTIONS})


def shared_parts(settings: Settings) -> dict[str, Any]:
    """The settings that a cluster's gateways have in common, as plain data."""
    data: dict[str, Any] = to_builtins(settings)
    for name in _OWN_SECTIONS:
        del data[name]
    for key in _OWN_SERVER:
        del data["server"][key]
    return data


def check_change(old: Settings, new: Settings) -> None:
    """Raise SettingsError, with every reason, if `new` alters what is fixed for life."""
    refusals = [
        f"{key} cannot change from {before} to {after}: {reason}"
        for key, reason in _FIXED.items()
        if (before := attrgetter(key)(old)) != (after := attrgetter(key)(new))
    ]
    if old.cluster != new.cluster:
        refusals.append("cluster cannot change: the links between gateways are already open")
    if (old.ray and old.ray.address) != (new.ray and new.ray.address):
        refusals.append("ray.address cannot change: the replicas already have their GPUs")
    was_bare = {model.name: model.tokens_only for model in old.models}
    refusals += [
        f"`tokens_only` of {model.name} cannot change: old and new replicas would need "
        "different requests"
        for model in new.models
        if was_bare.get(model.name, model.tokens_only) != model.tokens_only
    ]
    was_openai = {model.name: model.engine == "openai" for model in old.models}
    refusals += [
        f"`engine` of {model.name} cannot change to or from `openai`: its replicas would need "
        "different requests"
        for model in new.models
        if was_openai.get(model.name) == (model.engine != "openai")
    ]
    if refusals:
        raise SettingsError("; ".join(refusals) + ". Undo the change, or restart the gateway.")
