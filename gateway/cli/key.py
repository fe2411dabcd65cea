"""`prefixgate key`."""

import json
import secrets
from contextlib import suppress
from time import time

import click

from prefixgate.config.server import sha256_of
from prefixgate.gateway.timespec import iso_time, seconds_in, unix_time

_RANDOM_BYTES = 32  # So many that a fast hash is safe: nobody can search them.


@click.command("key")
@click.argument("name")
@click.option(
    "--expires",
    metavar="WHEN",
    help="When the key expires: a span from now, such as 90d, or an ISO date or time. Default: "
    "never.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the key and its entry as JSON.")
def command(name: str, expires: str | None, as_json: bool) -> None:
    """Make an API key, and print its entry for the settings. The entry holds only a hash."""
    if not (name.strip() and name.isprintable()):
        raise click.BadParameter("it must be printable text on one line.", param_hint="NAME")
    key = f"pg-{secrets.token_urlsafe(_RANDOM_BYTES)}"
    entry = {"key_sha256": sha256_of(key), "name": name}
    if expires is not None:
        entry["expires"] = _expiry(expires)
    if as_json:
        click.echo(json.dumps({"key": key, "entry": entry}, indent=2))
        return
    click.echo(f"Give this key to its user. It is stored nowhere, and is not shown again.\n\n{key}")
    click.echo(f"\nAdd this entry to `server.api_keys`:\n\n- {_as_yaml(entry)}")


def _expiry(text: str) -> str:
    now, moment = time(), unix_time(text.strip().upper())
    with suppress(ValueError):
        moment = now + seconds_in(text)
    if moment is None:
        message = "give a span such as 90d, or a date or time such as 2027-06-30T18:00Z."
        raise click.BadParameter(message, param_hint="--expires")
    if moment <= now:
        raise click.BadParameter("that time has passed.", param_hint="--expires")
    return iso_time(moment, "seconds").removesuffix("T00:00:00Z")


def _as_yaml(entry: dict[str, str]) -> str:
    """The name is quoted, and `$${` keeps the loader from taking a part of it for a variable."""
    name = json.dumps(entry["name"].replace("${", "$${"), ensure_ascii=False)
    members = (f"{key}: {value}" for key, value in (entry | {"name": name}).items())
    return "{" + ", ".join(members) + "}"
