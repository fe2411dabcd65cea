"""`prefixgate drain`."""

from urllib.parse import quote

import click

from prefixgate.gateway.cli.admin_client import admin_options, call_admin


@click.command("drain")
@click.argument("replica")
@click.option("--force", is_flag=True, help="Even if it is its model's last ready replica.")
@admin_options
def command(replica: str, force: bool, admin_url: str, admin_key: str | None) -> None:
    """Let a replica finish its requests, then stop it."""
    path = f"/admin/replicas/{quote(replica, safe='')}/drain"
    call_admin("POST", path, admin_url, admin_key, force=force, wait=True)
    click.echo(f"{replica} is drained. `prefixgate restart {replica}` brings it back.")
