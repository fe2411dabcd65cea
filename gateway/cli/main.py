"""The entry point of the `prefixgate` command."""

from importlib import import_module
from typing import Any

import click

from prefixgate.config.errors import SettingsError
from prefixgate.replicas import progress_bars

# Each command, in the order of `--help`: where it is defined in this package, and the first
# sentence of its help. That is repeated here so that `--help` need import no command.
COMMANDS = {
    "serve": ("serve:command", "Start a gateway, and the replicas that it launches."),
    "check": ("check:command", "Check a settings file, and show what `serve` would launch."),
    "doctor": (
        "doctor:command",
        "Check that the engines do all that the gateway needs, and say what to change.",
    ),
    "trial": (
        "trial:command",
        "Launch two replicas, and try routing, sleep and failover on them.",
    ),
    "status": ("status:command", "Show a running gateway's replicas, load, queue and hit rate."),
    "reload": ("operations:reload", "Make a running gateway apply its settings file now."),
    "drain": ("operations:drain", "Let a replica finish its requests, then stop it."),
    "restart": (
        "operations:restart",
        "Restart one replica, those of one model, or all, one at a time.",
    ),
    "pause": ("operations:pause", "Pause a model."),
    "resume": ("operations:resume", "Resume a model that is paused or asleep."),
    "sleep": ("operations:sleep", "Put a model to sleep, which frees its GPU memory."),
    "wake": ("operations:wake", "Wake a model that is asleep or idle."),
    "reset-cache": ("operations:reset_cache", "Empty a model's caches, on every tier."),
    "load-weights": (
        "operations:load_weights",
        "Load the checkpoint at PATH on all replicas of a model.",
    ),
    "reset-weights": (
        "operations:reset_weights",
        "Give a model back the weights of its `source`.",
    ),
    "tokens": (
        "tokens:command",
        "Show a request's rendered prompt and token ids, without sending it.",
    ),
    "failures": (
        "failures:command",
        "List the failed requests in a token log, by cause and by time.",
    ),
    "sessions": ("sessions:command", "List the sessions in a token log, or show one turn by turn."),
    "explain": ("explain:command", "Show a logged prompt as text, and how it was routed."),
    "diff": ("diff:command", "Show the first token at which two logged prompts differ."),
    "report": (
        "report:command",
        "Rank the causes of missed cache in a token log, or compare two of its periods.",
    ),
    "key": ("key:command", "Make an API key, and print its entry for the settings."),
    "episodes": (
        "episodes:command",
        "Export the episodes of a model with `exact_turns`, as a line of JSON each.",
    ),
    "usage": ("usage:command", "Show how many requests and tokens each key has used."),
    "batch": ("batch:command", "Answer a file of requests, with no gateway running."),
    "simulate": (
        "simulate:command",
        "Compare routing settings and fleet sizes on modelled engines.",
    ),
    "tune": (
        "tune:command",
        "Try engine settings on free GPUs, and find those that serve the most.",
    ),
    "plan": ("plan:command", "Say how many replicas would serve a multiple of a log's users."),
    "loadtest": (
        "loadtest:command",
        "Put load on a server with Locust's chat, RAG and agent users.",
    ),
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
        module, _, name = COMMANDS[cmd_name][0].partition(":")
        command: click.Command = getattr(import_module(f"{__package__}.{module}"), name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with progress_bars.shown():
                return super().invoke(ctx)
        except SettingsError as error:
            raise _BadSettings(str(error)) from error


@click.group("prefixgate", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="prefixgate")
def main() -> None:
    """One OpenAI-compatible endpoint in front of vLLM replicas.

    To try it with no GPU, run `prefixgate serve --model demo --engine sim`. For a command's
    options, run `prefixgate COMMAND --help`.
    """
