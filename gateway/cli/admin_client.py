"""How commands reach a running gateway's admin port."""

from collections.abc import Callable
from typing import Any, TypeVar

import click
import httpx

_Function = TypeVar("_Function", bound=Callable[..., Any])

_CONNECT_S = 10


def admin_options(function: _Function) -> _Function:
    url = click.option(
        "--admin-url",
        metavar="URL",
        default="http://127.0.0.1:8001",
        envvar="PREFIXGATE_ADMIN_URL",
        show_default=True,
        show_envvar=True,
        help="The gateway's admin port.",
    )
    key = click.option(
        "--admin-key",
        metavar="KEY",
        envvar="PREFIXGATE_ADMIN_KEY",
        show_envvar=True,
        help="Its `server.admin_key`.",
    )
    return url(key(function))


def call_admin(
    method: str, path: str, admin_url: str, admin_key: str | None, body: object = None, **query: Any
) -> Any:
    """The reply's JSON. An operation may take as long as a model takes to load."""
    try:
        reply = httpx.request(
            method,
            admin_url.rstrip("/") + path,
            params=query,
            json=body,
            headers={"Authorization": f"Bearer {admin_key}"} if admin_key else {},
            timeout=httpx.Timeout(None, connect=_CONNECT_S),
            trust_env=False,
        )
        answer = reply.json()
        if reply.is_success:
            return answer
        raise click.ClickException(answer["error"]["message"])
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError, TypeError) as error:
        raise click.ClickException(
            f"No gateway's admin port answered at {admin_url} ({error}). Check --admin-url."
        ) from None
