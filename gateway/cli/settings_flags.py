"""CONFIG, the flags that stand in for it and the arguments after `--`, for commands to share."""

import json
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import click
import msgspec
from click.core import ParameterSource

from prefixgate.config.loader import build_settings, load_settings
from prefixgate.config.models import ModelSettings
from prefixgate.config.settings import Settings
from prefixgate.routing.policies import load_policy

_SECTION_OF = {
    **dict.fromkeys(("host", "port", "admin_port", "api_keys"), "server"),
    **dict.fromkeys(("hashing", "policy"), "routing"),
}
_ENGINE_ARGS = "prefixgate.engine_args"
_PARAMETERS = (
    click.argument("config", required=False, type=click.Path(path_type=Path)),
    click.option(
        "--model",
        "name",
        metavar="NAME",
        help="The hub id or folder of the model, if you give no settings file.",
    ),
    click.option(
        "--engine",
        metavar="vllm|sim|openai",
        help="The kind of engine to launch, or the kind that --url points to. Default: vllm.",
    ),
    click.option(
        "--replicas",
        metavar="N",
        help="The number of replicas to launch. Default: as many as the GPUs allow.",
    ),
    click.option(
        "--gpus-per-replica",
        metavar="N",
        help="The GPUs for each replica. With a fraction, replicas share a GPU. With 0, they "
        "run on the CPU.",
    ),
    click.option("--command", metavar="TEXT", help="Launch this in place of `vllm serve`."),
    click.option(
        "--cache-host-mb",
        metavar="SIZE",
        help="The host memory for each replica's cache tier, such as 128GB. 0 turns the tier off. "
        "Default: a share of the free memory.",
    ),
    click.option(
        "--cache-disk",
        metavar="FOLDER",
        help="A folder for a cache tier on disk, which the replicas share.",
    ),
    click.option(
        "--cache-disk-mb",
        metavar="SIZE",
        help="The most that the folder of --cache-disk may hold, such as 2TB. Default: what the "
        "disk can spare.",
    ),
    click.option(
        "--tokenizer",
        metavar="NAME",
        help="The hub id or folder of the tokenizer. Default: the model's own.",
    ),
    click.option(
        "--url",
        "urls",
        metavar="URL",
        multiple=True,
        help="The URL of a replica that is already running. Repeat it for several.",
    ),
    click.option(
        "--hashing",
        metavar="string|token",
        help="Compare prefixes by their text or by their token ids. Default: string.",
    ),
    click.option(
        "--policy",
        metavar="NAME",
        help="How a replica is chosen: cost, prefix, least_busy or round_robin. Default: cost.",
    ),
    click.option(
        "--host",
        metavar="ADDRESS",
        help="The address to listen on. Any but loopback needs an API key. Default: 127.0.0.1.",
    ),
    click.option("--port", metavar="N", help="The port for clients. Default: 8000."),
    click.option(
        "--admin-port",
        metavar="N",
        help="The port for the status page and admin commands. Default: 8001.",
    ),
    click.option(
        "--api-key",
        "api_keys",
        metavar="KEY",
        multiple=True,
        envvar="PREFIXGATE_API_KEY",
        show_envvar=True,
        help="A key that clients must send. Repeat it to accept several. The variable applies "
        "only if the settings file lists no keys.",
    ),
)


class _WithEngineArgs(click.Command):
    """Keeps what follows `--` apart, where click would take its first word for CONFIG."""

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- VLLM_ARGS]"]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        ctx.meta[_ENGINE_ARGS] = args[cut + 1 :]
        try:
            return super().parse_args(ctx, args[:cut])
        except click.NoSuchOption as error:
            hint = f"{error.format_message()} Flags for vLLM go after `--`."
            raise click.UsageError(hint, ctx) from None


def settings_command(name: str) -> Callable[[Callable[..., None]], click.Command]:
    """In place of `click.command`. The function gets `config`, and each flag by keyword."""

    def decorate(function: Callable[..., None]) -> click.Command:
        for parameter in reversed(_PARAMETERS):
            function = parameter(function)
        return click.command(name, cls=_WithEngineArgs)(function)

    return decorate


def settings_loader(
    ctx: click.Context, config: Path | None, flags: dict[str, Any]
) -> Callable[..., Settings]:
    """Each call of the result reads `config` afresh, with the flags on top.

    A running gateway passes it the key files that it has in use.
    """
    given = {name: value for name, value in flags.items() if value not in (None, ())}
    # A variable that happens to be set must not replace the file's keys, with their quotas.
    inherited = config and ctx.get_parameter_source("api_keys") is ParameterSource.ENVIRONMENT
    default_keys = given.pop("api_keys", ()) if inherited else ()
    return partial(_settings, config, given, default_keys, ctx.meta[_ENGINE_ARGS])


def model_named(settings: Settings, name: str | None) -> ModelSettings:
    """Return the model that clients reach by this name, or the only one that there is."""
    for model in settings.models:
        if len(settings.models) == 1 or name in (model.name, *model.aliases, *model.adapters):
            return model
    names = ", ".join(model.name for model in settings.models)
    raise click.UsageError(f"The settings have several models, so name one of them: {names}.")


def _settings(
    config: Path | None,
    flags: dict[str, Any],
    default_keys: Collection[str],
    engine_args: list[str],
    in_use: Collection[str] = (),
) -> Settings:
    data: dict[str, Any] = {}
    model: dict[str, Any] = {}
    for name, value in flags.items():
        section = data.setdefault(_SECTION_OF[name], {}) if name in _SECTION_OF else model
        if name.startswith("cache_"):
            section, name = model.setdefault("cache", {}), name.removeprefix("cache_")
        section[name] = list(value) if isinstance(value, tuple) else value
    checks = {"routing.policy": load_policy}
    if config is None:
        if "name" not in model:
            raise click.UsageError("Give a settings file, or --model NAME.")
        data["models"] = [{**model, "args": engine_args}]
        return build_settings(data, "the command line", checks)
    if model:
        raise click.UsageError(f"Describe the models in {config} or with flags, not both.")
    load = partial(
        load_settings, config, data, checks, key_files_in_use=in_use, default_api_keys=default_keys
    )
    if engine_args:
        models = msgspec.json.encode(load().models)
        data["models"] = [{**m, "args": m["args"] + engine_args} for m in json.loads(models)]
    return load()
