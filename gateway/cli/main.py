"""The entry point of the `prefixgate` command."""

from importlib import import_module
from typing import Any

import click

from prefixgate.config.errors import SettingsError

# Each command, in the order of `--help`, and where it is defined in this package.
COMMANDS = {
    "serve": "serve:command",
    "check": "check:command",
    "doctor": "doctor:command",
    "trial": "trial:command",
    "status": "status:command",
    "reload": "operations:reload",
    "drain": "operations:drain",
    "restart": "operations:restart",
    "pause": "operations:pause",
    "resume": "operations:resume",
    "sleep": "operations:sleep",
    "wake": "operations:wake",
    "reset-cache": "operations:reset_cache",
    "load-weights": "operations:load_weights",
    "tokens": "tokens:command",
    "failures": "failures:command",
    "explain": "explain:command",
    "diff": "diff:command",
    "report": "report:command",
    "usage": "usage:command",
    "batch": "batch:command",
    "simulate": "simulate:command",
    "loadtest": "loadtest:command",
}


class _BadSettings(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    """Imports a command only when it is run, so that each pays for its own libraries alone."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module, _, name = COMMANDS[cmd_name].partition(":")
        command: click.Command = getattr(import_module(f"{__package__}.{module}"), name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SettingsError as error:
            raise _BadSettings(str(error)) from error


@click.group("prefixgate", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="prefixgate")
def main() -> None:
    """One OpenAI-compatible endpoint that routes by prefix to the vLLM replicas it supervises."""
