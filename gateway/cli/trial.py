"""`prefixgate trial`: a first run on new hardware, with a result to paste into a bug report."""

import asyncio
import json
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import click
import uvloop

from prefixgate.config.models import ModelSettings
from prefixgate.config.settings import Settings
from prefixgate.gateway.cli.doctor import INTERRUPTED, encodable
from prefixgate.gateway.cli.process import Signals
from prefixgate.gateway.cli.settings_flags import settings_command, settings_loader
from prefixgate.gateway.doctor.examination import launches
from prefixgate.gateway.doctor.trial import Trial, run_trial


@settings_command("trial")
@click.option(
    "--no-sleep",
    is_flag=True,
    help="Do not try sleep, and do not give the engines the flags that it needs.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.pass_context
def command(
    ctx: click.Context, /, config: Path | None, no_sleep: bool, as_json: bool, **flags: Any
) -> None:
    """Launch two replicas, and try routing, sleep and failover on them.

    Give a settings file or the options of `serve`. The trial uses the first model that would be
    launched, and needs its GPUs to be free. The exit status is 1 if something is broken.
    """
    settings = settings_loader(ctx, config, flags)()
    if (model := next(filter(launches, settings.models), None)) is None:
        raise click.UsageError(
            "A trial kills a replica, so it uses only those that it launches. "
            "For engines that are running, use `prefixgate doctor`."
        )
    logging.getLogger("prefixgate").addHandler(logging.NullHandler())
    try:
        trial = uvloop.run(_run(settings, model, with_sleep=not no_sleep))
    except asyncio.CancelledError:
        ctx.exit(INTERRUPTED)
    if as_json:
        click.echo(json.dumps({"works": trial.works, **asdict(trial)}, indent=2))
    else:
        click.echo(encodable("\n".join(_markdown(trial))))
    ctx.exit(0 if trial.works else 1)


async def _run(settings: Settings, model: ModelSettings, *, with_sleep: bool) -> Trial:
    Signals()  # One cancels this task, which stops whatever it has launched.
    say = partial(click.echo, err=True)
    return await run_trial(settings, model, with_sleep=with_sleep, say=say)


def _markdown(trial: Trial) -> Iterator[str]:
    yield f"{trial.machine} Model: {_inert(trial.model)}.\n"
    rows = (
        (it.check, it.level, " ".join(filter(None, (it.seen, it.cost, it.change))))
        for it in trial.findings
    )
    yield from _table(("Check", "Result", "Seen"), rows)
    if trial.comparison:
        head = ("Policy", "Requests", "Prompt tokens", "Hit rate", "First token, p50", "p90")
        figures = (
            (
                it.policy,
                str(it.requests),
                f"{it.prompt_tokens:,}",
                f"{it.hit_rate:.1%}",
                f"{it.first_token_p50_ms:,.0f} ms",
                f"{it.first_token_p90_ms:,.0f} ms",
            )
            for it in trial.comparison
        )
        yield from _table(head, figures)
    for finding in trial.findings:
        if finding.output:
            yield f"The output of {finding.check}:\n"
            yield from (*(f"    {line}" for line in finding.output), "")
    yield "Nothing is broken." if trial.works else "Something is broken."


def _table(head: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> Iterator[str]:
    """Padded but for its last column, so that it reads well in a terminal too."""
    lines = [head, *(tuple(map(_inert, row)) for row in rows)]
    widths = [*(max(map(len, column)) for column in list(zip(*lines, strict=True))[:-1]), 3]
    lines.insert(1, tuple("-" * width for width in widths))
    yield from ("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
    yield ""


def _inert(text: str) -> str:
    """An engine's words must neither end a cell nor become markup or a link."""
    return re.sub(r"[\\|<]|(?<=\])\(", r"\\\g<0>", text)
