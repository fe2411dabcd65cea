"""`prefixgate serve`."""

import asyncio
import gc
import json
import logging
import shlex
import signal
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import uvloop

from prefixgate.config.settings import Settings
from prefixgate.gateway.cli.logs import configure_logs
from prefixgate.gateway.cli.runtime import Signals, first_of, prepare_process
from prefixgate.gateway.cli.settings_flags import settings_command, settings_loader
from prefixgate.gateway.reloading import Source
from prefixgate.gateway.service import Service, serving

_log = logging.getLogger(__name__)

_YOUNG_OBJECTS = 10_000  # Requests make no cycles, so frequent collections would find nothing.
_CHAT_EXAMPLE = ("chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]})
_IDS_EXAMPLE = ("completions", {"prompt": [1, 2, 3]})


@settings_command("serve")
@click.pass_context
def command(ctx: click.Context, /, config: Path | None, **flags: Any) -> None:
    """Launch the replicas and serve. Arguments after `--` go to vLLM."""
    load = settings_loader(ctx, config, flags)
    settings, source = load(), Source(config, load) if config else None
    prepare_process(settings.logging)
    with suppress(asyncio.CancelledError):  # A signal came before the gateway was up.
        if failure := uvloop.run(_serve(settings, source)):
            raise click.ClickException(failure)


async def _serve(settings: Settings, source: Source | None) -> str | None:
    """Serves until a signal. Returns the reason if the replicas cannot be started."""
    signals = Signals()
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    async with serving(settings, source) as service:
        gateway = service.gateway
        signals.take_over(gateway.hurry)
        gateway.on_settings.append(lambda new: configure_logs(new.logging))
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, gateway.reloader.start_reload)
        gc.freeze()  # What has been loaded so far stays, so the collector need not look at it.
        gc.set_threshold(_YOUNG_OBJECTS)
        _log.info("Listening on %s, and for admin on %s.", service.url, service.admin_url)
        announcer = asyncio.create_task(_announce(service))
        failure: str | None = await first_of(signals.wait(), gateway.fleet.failure())
        announcer.cancel()
        if failure is None:
            count = gateway.pipeline.open_calls
            _log.info("Stopping after %d open requests. Signal again to stop at once.", count)
            await gateway.drain()
        return failure


async def _announce(service: Service) -> None:
    await service.gateway.until_ready()
    settings = service.gateway.settings
    model = settings.models[0]
    path, request = _IDS_EXAMPLE if model.tokens_only else _CHAT_EXAMPLE
    data = shlex.quote(json.dumps({"model": model.name, **request, "max_tokens": 32}))
    key = ' -H "Authorization: Bearer $PREFIXGATE_API_KEY"' if settings.server.api_keys else ""
    click.echo("Ready. Try:")
    click.echo(f"curl {service.url}/v1/{path}{key} -H 'Content-Type: application/json' -d {data}")
