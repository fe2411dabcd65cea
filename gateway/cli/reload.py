"""`prefixgate reload`."""

import click

from prefixgate.gateway.cli.admin_client import admin_options, call_admin


@click.command("reload")
@admin_options
def command(admin_url: str, admin_key: str | None) -> None:
    """Make a running gateway apply its settings file now."""
    applied = call_admin("POST", "/admin/reload", admin_url, admin_key)
    click.echo(f"The settings in {applied['path']} are in force.")
