"""The commands that give an order to a running gateway, such as `drain`, `reload` and `pause`."""

from collections.abc import Callable
from functools import partial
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
        if fields.get("path") == "":  # `Path` would take it for the current folder.
            raise click.UsageError("PATH is empty. Give the checkpoint's path or hub id.")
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
    flag = click.option("--model", "named", metavar="MODEL", help="Another way to give MODEL.")
    for decorate in reversed((*options, model, flag, admin_options)):
        run = decorate(run)
    return click.command(
        name,
        help=f"{summary}\n\nThe model needs `control: true`. Name it as MODEL if the gateway has "
        "several.",
    )(run)


def mode_option(default: str) -> Callable[[Any], Any]:
    return click.option(
        "--mode",
        type=click.Choice(["keep", "wait", "abort"]),
        default=default,
        show_default=True,
        help="What happens to running requests. With keep, they freeze and go on later. With "
        "wait, they finish first. With abort, they return what they have.",
    )


@click.command("drain")
@click.argument("replica")
@click.option(
    "--force",
    is_flag=True,
    help="Drain the replica even if it is its model's last ready one, or the last with weights "
    "that a trainer sent.",
)
@admin_options
def drain(replica: str, force: bool, admin_url: str, admin_key: str | None) -> None:
    """Let a replica finish its requests, then stop it."""
    path = f"/admin/replicas/{quote(replica, safe='')}/drain"
    call_admin("POST", path, admin_url, admin_key, force=force, wait=True)
    click.echo(f"{replica} is drained. `prefixgate restart {replica}` brings it back.")


@click.command("restart")
@click.argument("replica", required=False)
@click.option("--model", metavar="MODEL", help="Restart only the replicas of this model.")
@click.option(
    "--force",
    is_flag=True,
    help="Restart even if that leaves a model with no ready replica, or loses weights that a "
    "trainer sent.",
)
@admin_options
def restart(
    replica: str | None, model: str | None, force: bool, admin_url: str, admin_key: str | None
) -> None:
    """Restart one replica, those of one model, or all, one at a time."""
    post = partial(
        call_admin, "POST", admin_url=admin_url, admin_key=admin_key, force=force, wait=True
    )
    if replica and model is not None:
        raise click.UsageError("Give either REPLICA or --model, and not both.")
    if replica:
        fleet = post(f"/admin/replicas/{quote(replica, safe='')}/restart")
        replicas = [each for each in fleet if each["id"] == replica]
    elif model is not None:
        replicas = post("/admin/models/restart", model=model)
    else:
        replicas = post("/admin/restart")
    for shown in replicas:
        listed = shown.get("launched") is False
        note = (
            ". Its server was not restarted, since the gateway does not run it." if listed else ""
        )
        click.echo(f"{shown['id']}: {shown['state']}{note}")


@click.command("reload")
@admin_options
def reload(admin_url: str, admin_key: str | None) -> None:
    """Make a running gateway apply its settings file now."""
    applied = call_admin("POST", "/admin/reload", admin_url, admin_key)
    click.echo(f"The settings in {applied['path']} are in force.")


_ABORT_QUEUED = click.option(
    "--abort-queued",
    is_flag=True,
    help="With --mode abort, make queued requests return too, with no output.",
)

pause = steering_command(
    "pause",
    "Pause a model. New requests wait until it is resumed.",
    mode_option("keep"),
    _ABORT_QUEUED,
)


resume = steering_command("resume", "Resume a model that is paused or asleep.")


sleep = steering_command(
    "sleep",
    "Put a model to sleep, which frees its GPU memory. New requests wait until it is woken.",
    mode_option("wait"),
    _ABORT_QUEUED,
    click.option(
        "--level",
        type=click.IntRange(1, 2),
        help="Level 1 keeps the weights in host memory, and level 2 drops them. Default: 1.",
    ),
)


wake = steering_command("wake", "Wake a model that is asleep or idle.")


reset_cache = steering_command("reset-cache", "Empty a model's caches, on every tier.")


load_weights = steering_command(
    "load-weights",
    "Load the checkpoint at PATH on all replicas of a model. The engines read PATH themselves, "
    "so give an absolute path or a hub id.",
    click.argument("path"),
    click.option(
        "--version", metavar="NAME", help="The name of the new weights. Default: the next number."
    ),
    click.option(
        "--force",
        is_flag=True,
        help="Load even though the engines have a KV store that the gateway cannot empty. Empty "
        "that store yourself first.",
    ),
    click.option(
        "--complete",
        is_flag=True,
        help="Load a PATH that only the engines can see. Make sure first that all of its files "
        "have been written.",
    ),
    mode_option("keep"),
    route="weights/reload",
)


reset_weights = steering_command(
    "reset-weights",
    "Give a model back the weights of its `source`.",
    click.option(
        "--version",
        metavar="NAME",
        help="Choose this version instead, which one of the replicas must have.",
    ),
    route="weights/reset",
)
