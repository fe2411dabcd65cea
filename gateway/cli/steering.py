"""What the commands that steer a whole model share."""

from collections.abc import Callable
from typing import Any

import click

from prefixgate.gateway.cli.admin_client import admin_options, call_admin
from prefixgate.routing.tokens.display import printable


def steering_command(
    name: str, summary: str, *options: Callable[[Any], Any], route: str | None = None
) -> click.Command:
    """Its options go into the body, under their own names."""

    def run(admin_url: str, admin_key: str | None, named: str | None, **fields: Any) -> None:
        fields["model"] = fields["model"] or named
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
