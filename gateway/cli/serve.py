"""`prefixgate serve`."""

import asyncio
import gc
import json
import logging
import shlex
import signal
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click
import msgspec
import uvloop

from prefixgate.config.loader import build_settings, load_settings
from prefixgate.config.settings import Settings
from prefixgate.gateway.cli.runtime import Signals, first_of, prepare_process
from prefixgate.gateway.reloading import Source
from prefixgate.gateway.service import Service, serving
from prefixgate.routing.policies import load_policy

_log = logging.getLogger(__name__)

_SECTION_OF = {
    **dict.fromkeys(("host", "port", "admin_port", "api_keys"), "server"),
    **dict.fromkeys(("hashing", "policy"), "routing"),
}
_ENGINE_ARGS = "prefixgate.engine_args"
_CHAT_EXAMPLE = ("chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]})
_IDS_EXAMPLE = ("completions", {"prompt": [1, 2, 3]})


class _Serve(click.Command):
    """Keeps what follows `--` apart, where click would take its first word for CONFIG."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        ctx.meta[_ENGINE_ARGS] = args[cut + 1 :]
        return super().parse_args(ctx, args[:cut])


@click.command("serve", cls=_Serve, options_metavar="[OPTIONS] [-- VLLM_ARGS]")
@click.argument("config", required=False, type=click.Path(path_type=Path))
@click.option("--model", "name", metavar="NAME", help="Serve this model, with no settings file.")
@click.option("--engine", metavar="vllm|sim", help="What to launch.")
@click.option("--replicas", metavar="N", help="Default: as many as the GPUs allow.")
@click.option("--gpus-per-replica", metavar="N", help="0 runs on the CPU; a fraction shares a GPU.")
@click.option("--command", metavar="TEXT", help="Launch this in place of `vllm serve`.")
@click.option("--tokenizer", metavar="NAME", help="Hub id or folder. Default: the model's.")
@click.option("--url", "urls", metavar="URL", multiple=True, help="A replica that is running.")
@click.option("--hashing", metavar="string|token", help="How prefixes are hashed.")
@click.option("--policy", metavar="NAME", help="cost, prefix, least_busy or round_robin.")
@click.option("--host", metavar="ADDRESS", help="Default: 127.0.0.1.")
@click.option("--port", metavar="N", help="Default: 8000.")
@click.option("--admin-port", metavar="N", help="Default: 8001.")
@click.option(
    "--api-key",
    "api_keys",
    metavar="KEY",
    multiple=True,
    envvar="PREFIXGATE_API_KEY",
    show_envvar=True,
    help="A key that clients must send.",
)
@click.pass_context
def command(ctx: click.Context, /, config: Path | None, **flags: Any) -> None:
    """Launch the replicas and serve. Arguments after `--` go to vLLM."""
    given = {name: value for name, value in flags.items() if value not in (None, ())}
    load = partial(_settings, config, given, ctx.meta[_ENGINE_ARGS])
    settings, source = load(), Source(config, load) if config else None
    prepare_process()
    with suppress(asyncio.CancelledError):  # A signal came before the gateway was up.
        if failure := uvloop.run(_serve(settings, source)):
            raise click.ClickException(failure)


def _settings(config: Path | None, flags: dict[str, Any], engine_args: list[str]) -> Settings:
    data: dict[str, Any] = {}
    model: dict[str, Any] = {}
    for name, value in flags.items():
        section = data.setdefault(_SECTION_OF[name], {}) if name in _SECTION_OF else model
        section[name] = list(value) if isinstance(value, tuple) else value
    checks = {"routing.policy": load_policy}
    if config is None:
        if "name" not in model:
            raise click.UsageError("Give a settings file, or --model NAME.")
        data["models"] = [{**model, "args": engine_args}]
        return build_settings(data, "the command line", checks)
    if model:
        raise click.UsageError(f"Describe the models in {config} or with flags, not both.")
    if engine_args:
        models = msgspec.json.encode(load_settings(config, data, checks).models)
        data["models"] = [{**m, "args": m["args"] + engine_args} for m in json.loads(models)]
    return load_settings(config, data, checks)


async def _serve(settings: Settings, source: Source | None) -> str | None:
    """Serves until a signal. Returns the reason if the replicas cannot be started."""
    signals = Signals()
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    async with serving(settings, source) as service:
        gateway = service.gateway
        signals.take_over(gateway.hurry)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, gateway.reloader.start_reload)
        gc.freeze()  # What has been loaded so far stays, so the collector need not look at it.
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
