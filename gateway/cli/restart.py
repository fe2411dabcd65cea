"""`prefixgate restart`."""

from urllib.parse import quote

import click

from prefixgate.gateway.cli.admin_client import admin_options, call_admin


@click.command("restart")
@click.argument("replica", required=False)
@click.option("--force", is_flag=True, help="Even if that leaves a model with no ready replica.")
@admin_options
def command(replica: str | None, force: bool, admin_url: str, admin_key: str | None) -> None:
    """Restart one replica, or all of them one at a time."""
    path = f"/admin/replicas/{quote(replica, safe='')}/restart" if replica else "/admin/restart"
    for shown in call_admin("POST", path, admin_url, admin_key, force=force, wait=True):
        click.echo(f"{shown['id']}: {shown['state']}")
