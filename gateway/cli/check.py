"""`prefixgate check`: read the settings as `serve` would, and start nothing."""

import json
from pathlib import Path
from typing import Any

import click
import msgspec

from prefixgate.config.loader import load_settings
from prefixgate.config.secrets import masked
from prefixgate.config.settings import Settings
from prefixgate.replicas.tokenizer_files import tokenizer_source
from prefixgate.routing.policies import load_policy


@click.command("check")
@click.argument("config", type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print the resolved settings.")
def command(config: Path, as_json: bool) -> None:
    """Check a settings file. Secrets are never shown."""
    settings = load_settings(config, checks={"routing.policy": load_policy})
    if as_json:
        click.echo(json.dumps(_resolved(settings), indent=2))
        return
    models = ", ".join(model.name for model in settings.models)
    routing = settings.routing
    click.echo(f"{config} is valid: {models}; {routing.hashing} hashing, policy {routing.policy}.")


def _resolved(settings: Settings) -> Any:
    data = msgspec.to_builtins(settings)
    for model, shown in zip(settings.models, data["models"], strict=True):
        shown["source"] = model.weights
        shown["tokenizer"] = tokenizer_source(model) or "none"
        if (
            model.replicas is None and model.run_elsewhere
        ):  # Otherwise it depends on the machine's GPUs.
            shown["replicas"] = 0
    return masked(data)
