"""`prefixgate loadtest`: locust, with the users that come in this package."""

import os
import sys
from importlib.resources import files
from importlib.util import find_spec

import click


@click.command("loadtest", context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(arguments: tuple[str, ...]) -> None:
    """Put load on a server with Locust's chat, RAG and agent users. It takes Locust's arguments."""
    if find_spec("locust") is None:
        raise click.UsageError("This command needs locust: pip install 'prefixgate[loadtest]'")
    users = str(files("prefixgate.loadtest") / "locustfile.py")
    os.execv(sys.executable, [sys.executable, "-m", "locust", "-f", users, *arguments])
