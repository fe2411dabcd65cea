"""`prefixgate serve`."""

import asyncio
import json
import logging
import os
import shlex
import signal
import socket
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import uvloop

from prefixgate.config.settings import Settings
from prefixgate.gateway.admin_key import generated_key, page_link
from prefixgate.gateway.cli.process import Signals, prepare_process
from prefixgate.gateway.cli.settings_flags import settings_command, settings_loader
from prefixgate.gateway.runtime.reload import SettingsFile
from prefixgate.gateway.runtime.roles import follow_logging, tune_gc
from prefixgate.gateway.runtime.service import Service, serving
from prefixgate.replicas.tasks import Tasks, first
from prefixgate.replicas.wording import some

_log = logging.getLogger(__name__)

_CHAT_EXAMPLE = ("chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]})
_IDS_EXAMPLE = ("completions", {"prompt": [1, 2, 3]})


@settings_command("serve")
@click.option(
    "--take-over",
    is_flag=True,
    help="Replace the gateway that runs at this address, with no outage. Its replicas keep "
    "running.",
)
@click.pass_context
def command(ctx: click.Context, /, config: Path | None, take_over: bool, **flags: Any) -> None:
    """Start a gateway, and the replicas that it launches.

    CONFIG is a settings file, which is applied again whenever you save it. Without one, describe a
    single model with --model and the other options. Arguments after `--` go to `vllm serve`.
    """
    load = settings_loader(ctx, config, flags)
    settings, source = load(), SettingsFile(config, load) if config else None
    prepare_process(settings.logging)
    with suppress(asyncio.CancelledError):  # A signal came before the gateway was up.
        if failure := uvloop.run(_serve(settings, source, take_over=take_over)):
            raise click.ClickException(failure)


async def _serve(settings: Settings, source: SettingsFile | None, *, take_over: bool) -> str | None:
    """Until a signal or a successor. Returns the reason if the replicas cannot be started."""
    signals, tasks = Signals(), Tasks()
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    async with serving(settings, source, take_over=take_over, on_part=follow_logging) as service:
        supervisor = service.supervisor
        signals.take_over(lambda: tasks.start(supervisor.broadcast("hurry")))
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, lambda: tasks.start(supervisor.reload()))
        tune_gc()
        _notify_systemd(f"MAINPID={os.getpid()}\nREADY=1")
        _log.info("Listening on %s, and for admin on %s.", service.url, service.admin_url)
        _print_link(settings, service.admin_url)
        announcer = tasks.start(_announce(service))
        failure = await first(
            signals.wait(), service.handover.until_replaced(), supervisor.failure()
        )
        announcer.cancel()
        service.handover.close()
        if service.handover.replaced:
            _log.info(
                "This gateway has been replaced, and exits once it has finished %s.",
                some(await supervisor.open_calls(), "open request"),
            )
            await supervisor.retire()
        elif failure is None:
            draining = tasks.start(supervisor.broadcast("drain"))
            count = await supervisor.open_calls()
            _log.info(
                "Stopping after finishing %s. Press Ctrl-C or signal again to stop at once.",
                some(count, "open request"),
            )
            await draining
        return failure


def _print_link(settings: Settings, admin_url: str) -> None:
    server = settings.server
    if server.admin_key or server.allow_anonymous_admin:
        link = page_link(admin_url, None)
    elif _output_is_private():
        link = page_link(admin_url, generated_key(server.state_path).secret)
    else:
        link = f"{page_link(admin_url, None)} (`prefixgate status` prints a link with its key)"
    click.echo(f"Status page: {link}")


def _output_is_private() -> bool:
    """A terminal is, and so is a file that others cannot open. A pipe may lead to any log."""
    with suppress(OSError, ValueError):
        if sys.stdout.isatty():
            return True
        file = Path(f"/proc/self/fd/{sys.stdout.fileno()}").resolve()
        mode = file.stat().st_mode
        closed_off = any(not folder.stat().st_mode & 0o011 for folder in file.parents)
        return stat.S_ISREG(mode) and (closed_off or not mode & 0o044)
    return False


def _notify_systemd(news: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices, suppress(OSError):
            notices.sendto(news.encode(), f"\0{address[1:]}" if address[0] == "@" else address)


async def _announce(service: Service) -> None:
    await service.supervisor.ready.wait()
    settings = service.supervisor.boot.settings
    model = settings.models[0]
    path, request = _IDS_EXAMPLE if model.tokens_only else _CHAT_EXAMPLE
    data = shlex.quote(json.dumps({"model": model.name, **request, "max_tokens": 32}))
    keys = [entry if isinstance(entry, str) else entry.key for entry in settings.server.api_keys]
    variable = os.environ.get("PREFIXGATE_API_KEY")
    secret = "$PREFIXGATE_API_KEY" if variable and variable in keys else "YOUR_KEY"
    key = f' -H "Authorization: Bearer {secret}"' if keys else ""
    click.echo("Ready. Try:")
    click.echo(f"curl {service.url}/v1/{path}{key} -H 'Content-Type: application/json' -d {data}")
