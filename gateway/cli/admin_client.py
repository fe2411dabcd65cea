"""How commands reach a running gateway's admin port."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import click
import httpx

from prefixgate.gateway.admin_key import CHALLENGE_HEADER, follow_directions
from prefixgate.replicas.progress_bars import Bar

_Function = TypeVar("_Function", bound=Callable[..., Any])

_CONNECT_S = 10
_GOES_ON = (
    "This only ends the wait. The gateway still carries out the order, and `prefixgate status` "
    "shows how far it is."
)
_KEY_ADVICE = (
    "Give it with --admin-key or PREFIXGATE_ADMIN_KEY. A key that the gateway made can be read "
    "only by the gateway's user. If its file is gone, SIGHUP has the gateway make another."
)


def admin_options(function: _Function) -> _Function:
    url = click.option(
        "--admin-url",
        metavar="URL",
        default="http://127.0.0.1:8001",
        envvar="PREFIXGATE_ADMIN_URL",
        show_default=True,
        show_envvar=True,
        help="The URL of the gateway's admin port.",
    )
    key = click.option(
        "--admin-key",
        metavar="KEY",
        envvar="PREFIXGATE_ADMIN_KEY",
        show_envvar=True,
        help="The admin key. Default: the key that a gateway on this machine made for itself.",
    )
    return url(key(function))


def call_admin(
    method: str, path: str, admin_url: str, admin_key: str | None, body: object = None, **query: Any
) -> Any:
    """Return the reply's JSON. An operation may take as long as a model takes to load."""
    with Bar("Waiting for the gateway"), _connected(admin_url) as http:
        key = admin_key or _find_key(http)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            reply = http.request(method, path, params=query, json=body, headers=headers)
        except KeyboardInterrupt:
            if method == "POST":
                click.echo(f"\n{_GOES_ON}", err=True)
            raise
        answer = reply.json()
        if reply.is_success:
            return answer
        if reply.status_code == 401:
            problem = "The admin key is not valid." if key else "No admin key could be read."
            raise click.ClickException(f"{problem} {answer['error']['message']} {_KEY_ADVICE}")
        # What is a field of the body for other callers is an option for a command.
        message = answer["error"]["message"].replace("Set `model` to", "Set --model to")
        raise click.ClickException(message)


def find_key(admin_url: str) -> str | None:
    """The key that this gateway made for itself, if it asks for one and this user can read it."""
    with _connected(admin_url) as http:
        return _find_key(http)


def _find_key(http: httpx.Client) -> str | None:
    challenge = secrets.token_hex()
    headers = {CHALLENGE_HEADER: challenge}
    with http.stream("HEAD", "/admin/", headers=headers, timeout=_CONNECT_S) as reply:
        address = reply.extensions["network_stream"].get_extra_info("server_addr")
        reply.read()  # The call that follows can then use the connection that gave the proof.
    return follow_directions(reply.headers, challenge, address)


@contextmanager
def _connected(admin_url: str) -> Iterator[httpx.Client]:
    timeout = httpx.Timeout(None, connect=_CONNECT_S)
    try:
        with httpx.Client(base_url=admin_url, timeout=timeout, trust_env=False) as http:
            yield http
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError, TypeError) as error:
        raise click.ClickException(
            f"No gateway's admin port answered at {admin_url} ({error}). Check that the gateway "
            "is running, or give its admin port with --admin-url."
        ) from None
