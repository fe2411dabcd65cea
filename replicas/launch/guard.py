"""Which launched engines get the middleware in `plugins/`, such as the guard of their key."""

from pathlib import Path

from prefixgate.config.models import ModelSettings

GUARD = "prefixgate_guard.RequireKey"  # The value of vLLM's `--middleware`.
NAME_UPDATES = "prefixgate_versions.NameUpdates"  # It names the weights of a direct update.
PLUGINS = Path(__file__).with_name("plugins")  # It is on every launched engine's PYTHONPATH.
DEV_MODE = "VLLM_SERVER_DEV_MODE"
RUST_FRONTEND = "VLLM_USE_RUST_FRONTEND"


def has_control_routes(model: ModelSettings) -> bool:
    """Whether its engines serve the routes that pause them and replace their weights."""
    return model.controlled or model.env.get(DEV_MODE, "0") != "0"


def can_be_guarded(model: ModelSettings) -> bool:
    """Whether its engines load middleware, which they do unless `env` picks the Rust front end."""
    return model.env.get(RUST_FRONTEND, "0") == "0"
