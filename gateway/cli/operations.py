"""The commands that give an order to a running gateway, such as `drain`, `reload` and `pause`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click

from prefixgate.gateway.cli.admin_client import admin_options, call_admin
from prefixgate.routing.prompt.detokenizer import printable


def steering_command(
    name: str, summary: str, *options: Callable[[Any], Any], route: str | None = None
) -> click.Command:
    """Its options go into the body, under their own names."""

    def run(admin_url: str, admin_key: str | None, named: str | None, **fields: Any) -> None:
        fields["model"] = fields["model"] or named
        if "path" in fields and Path(fields["path"]).exists():  # The gateway has another folder.
            fields["path"] = str(Path(fields["path"]).absolute())
        body = {key: value for key, value in fields.items() if value is not None}
        result = call_admin("POST", f"/admin/{route or name}", admin_url, admin_key, body=body)
        for replica in result["replicas"]:
            weights = f", with the weights {replica['weights']}" if replica["weights"] else ""
            click.echo(f"{replica['id']}: {replica['state']}{weights}")
            if replica["weights"] != result["weights"] and replica.get("problem"):
                click.echo(f"  {printable(replica['problem'])}")

    model = click.argument("model", required=False)
    flag = click.option("--model", "named", metavar="MODEL", help="The same as the argument.")
    for decorate in reversed((*options, model, flag, admin_options)):
        run = decorate(run)
    return click.command(name, help=f"{summary}\n\nMODEL is needed if there are several.")(run)


def mode_option(default: str) -> Callable[[Any], Any]:
    return click.option(
        "--mode",
        type=click.Choice(["keep", "wait", "abort"]),
        default=default,
        show_default=True,
        help="Running requests freeze, finish first, or return what they have.",
    )


@click.command("drain")
@click.argument("replica")
@click.option("--force", is_flag=True, help="Even if it is its model's last ready replica.")
@admin_options
def drain(replica: str, force: bool, admin_url: str, admin_key: str | None) -> None:
    """Let a replica finish its requests, then stop it."""
    path = f"/admin/replicas/{quote(replica, safe='')}/drain"
    call_admin("POST", path, admin_url, admin_key, force=force, wait=True)
    click.echo(f"{replica} is drained. `prefixgate restart {replica}` brings it back.")


@click.command("restart")
@click.argument("replica", required=False)
@click.option("--force", is_flag=True, help="Even if that leaves a model with no ready replica.")
@admin_options
def restart(replica: str | None, force: bool, admin_url: str, admin_key: str | None) -> None:
    """Restart one replica, or all of them one at a time."""
    path = f"/admin/replicas/{quote(replica, safe='')}/restart" if replica else "/admin/restart"
    for shown in call_admin("POST", path, admin_url, admin_key, force=force, wait=True):
        click.echo(f"{shown['id']}: {shown['state']}")


@click.command("reload")
@admin_options
def reload(admin_url: str, admin_key: str | None) -> None:
    """Make a running gateway apply its settings file now."""
    applied = call_admin("POST", "/admin/reload", admin_url, admin_key)
    click.echo(f"The settings in {applied['path']} are in force.")


_ABORT_QUEUED = click.option(
    "--abort-queued", is_flag=True, help="With --mode abort, queued requests return too, empty."
)

pause = steering_command(
    "pause", "Pause a model. New requests wait.", mode_option("keep"), _ABORT_QUEUED
)


resume = steering_command("resume", "Let a paused model go on.")


sleep = steering_command(
    "sleep",
    "Free a model's GPU memory. New requests wait.",
    mode_option("wait"),
    _ABORT_QUEUED,
    click.option("--level", type=click.IntRange(1, 2), help="2 drops the weights too."),
)


wake = steering_command("wake", "Wake a model that is asleep or idle.")


reset_cache = steering_command("reset-cache", "Empty a model's caches, on every tier.")


load_weights = steering_command(
    "load-weights",
    "Give a model new weights from PATH, as its engines see that.",
    click.argument("path"),
    click.option("--version", metavar="NAME", help="Their name. Default: the next number."),
    click.option("--force", is_flag=True, help="You have emptied the engines' own disk tiers."),
    click.option(
        "--complete",
        is_flag=True,
        help="Only the engines can see PATH, and all of its files have been written.",
    ),
    mode_option("keep"),
    route="weights/reload",
)


reset_weights = steering_command(
    "reset-weights",
    "Drop the order for a model's weights, and go back to those of its `source`.",
    click.option("--version", metavar="NAME", help="Go to this version, which a replica has."),
    route="weights/reset",
)
