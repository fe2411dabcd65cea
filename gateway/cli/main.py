"""The entry point. Each command is the `command` of the module that bears its name."""

from importlib import import_module
from typing import Any

import click

from prefixgate.config.errors import SettingsError

COMMANDS = (
    "serve",
    "check",
    "doctor",
    "trial",
    "status",
    "reload",
    "drain",
    "restart",
    "pause",
    "resume",
    "sleep",
    "wake",
    "reset-cache",
    "load-weights",
    "tokens",
    "failures",
    "explain",
    "diff",
    "report",
    "usage",
    "batch",
    "simulate",
    "loadtest",
)


class _BadSettings(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    """Imports a command only when it is run, so that each pays for its own libraries alone."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = import_module(f"prefixgate.gateway.cli.{cmd_name.replace('-', '_')}")
        command: click.Command = module.command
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
