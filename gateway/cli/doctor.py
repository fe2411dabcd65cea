"""`prefixgate doctor`: try the user's own engine, and say what to change."""

import asyncio
import json
import logging
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import uvloop

from prefixgate.gateway.cli.process import Signals
from prefixgate.gateway.cli.settings_flags import settings_command, settings_loader
from prefixgate.gateway.doctor.examination import examine, find_model, launches, time_to_load
from prefixgate.gateway.doctor.findings import DoctorReport, Level, count
from prefixgate.replicas.progress_bars import Bar

INTERRUPTED = 130
_COLOURS = {Level.OK: "green", Level.SKIPPED: None, Level.WARNING: "yellow", Level.BROKEN: "red"}
_INDENT = " " * 25


@settings_command("doctor")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.pass_context
def command(ctx: click.Context, /, config: Path | None, as_json: bool, **flags: Any) -> None:
    """Check that the engines do all that the gateway needs, and say what to change.

    To check an engine that is running, give --url. Otherwise give a settings file or the options of
    `serve`, and one replica of each model is launched. The exit status is 1 if something is broken.
    """
    if config is None and flags["name"] is None and not flags["urls"]:
        raise click.UsageError("Give a settings file, --url URL or --model NAME.")
    if config is None and flags["name"] is None and flags["replicas"] not in (None, "0"):
        raise click.UsageError("To launch replicas, name their model with --model NAME.")
    # The findings say what the fleet would log, and with keys hidden.
    logging.getLogger("prefixgate").addHandler(logging.NullHandler())
    try:
        reports = uvloop.run(_examine(ctx, config, flags))
    except asyncio.CancelledError:
        ctx.exit(INTERRUPTED)
    works = not count(reports, Level.BROKEN)
    if as_json:
        click.echo(json.dumps({"works": works, "replicas": [*map(asdict, reports)]}, indent=2))
    else:
        for report in reports:
            _print(report)
        broken, warnings = count(reports, Level.BROKEN), count(reports, Level.WARNING)
        verdict = "The gateway will work" if works else "Something is broken"
        click.secho(f"{verdict}. Broken: {broken}. Warnings: {warnings}.", bold=True)
    ctx.exit(0 if works else 1)


async def _examine(
    ctx: click.Context, config: Path | None, flags: dict[str, Any]
) -> list[DoctorReport]:
    Signals()  # One cancels this task, which stops whatever it has launched.
    if config is None and flags["name"] is None:
        unnamed = settings_loader(ctx, None, {**flags, "name": "unnamed"})()  # Checks the flags.
        found = await find_model(unnamed.models[0].urls[0])
        if isinstance(found, DoctorReport):
            return [found]
        flags = {**flags, "name": found}
    settings = settings_loader(ctx, config, flags)()
    if any(map(launches, settings.models)):
        click.echo(f"Launching one replica of each model.{time_to_load(settings.models)}", err=True)
    with Bar("Examining the engines"):
        return await examine(settings)


def _print(report: DoctorReport) -> None:
    where = report.url and ("launched" if report.launched else f"at {report.url}")
    title = ", ".join(filter(None, (report.model, where))) or "Settings"
    click.secho(encodable(title), bold=True)
    for finding in report.findings:
        level = click.style(f"{finding.level:<8}", fg=_COLOURS[finding.level])
        click.echo(f"  {level} {finding.check:<13} {encodable(finding.seen)}")
        for line in finding.output:
            click.echo(f"{_INDENT}| {encodable(line)}")
        if finding.cost:
            click.echo(f"{_INDENT}Cost: {finding.cost}\n{_INDENT}Change: {finding.change}")
    click.echo()


def encodable(text: str) -> str:
    encoding = sys.stdout.encoding
    return text.encode(encoding, "backslashreplace").decode(encoding)
