"""`prefixgate tune`: find the engine settings with which the operator's traffic fits best."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from random import Random
from typing import Any

import click
import msgspec
import uvloop
from xxhash import xxh3_64_hexdigest

from prefixgate.config.errors import SettingsError
from prefixgate.config.models import ModelSettings
from prefixgate.config.settings import Settings
from prefixgate.gateway.capacity.rewriting import write_change
from prefixgate.gateway.capacity.traffic import NoTraffic, read_traffic
from prefixgate.gateway.capacity.tuning import Notes, Search, Subject
from prefixgate.gateway.cli.doctor import INTERRUPTED
from prefixgate.gateway.cli.engine_options import Positive
from prefixgate.gateway.cli.log_options import note, print_json
from prefixgate.gateway.cli.process import Signals, allow_many_files
from prefixgate.gateway.cli.settings_flags import model_named, settings_command, settings_loader
from prefixgate.gateway.cli.tune_output import as_data, failure_of, in_words
from prefixgate.gateway.doctor.examination import launches
from prefixgate.loadtest.simulator.builtin import BUILT_IN
from prefixgate.loadtest.simulator.recorded import busiest, recorded
from prefixgate.loadtest.simulator.workload import TraceError, Workload
from prefixgate.replicas.plan import Planner
from prefixgate.replicas.wording import some

_LOGGED_A_REPLICA, _MOST_LOGGED = 300, 2400  # This many requests are taken from a log.
_FAILURE_LINES = 12


@settings_command("tune")
@click.option(
    "--log",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The token log to replay. Default: the log that the settings name, if it has requests "
    "for the model.",
)
@click.option(
    "--workload",
    type=click.Choice(list(BUILT_IN)),
    help="Replay this built-in traffic, and not a log. Default if there is no log: agents.",
)
@click.option(
    "--minutes",
    type=Positive(),
    default=60,
    show_default=True,
    help="Stop after this many minutes.",
)
@click.option(
    "--lossy", is_flag=True, help="Also try a KV cache in FP8, which changes the model's outputs."
)
@click.option("--write", is_flag=True, help="Write the best settings into CONFIG.")
@click.option("--afresh", is_flag=True, help="Forget what earlier runs have measured.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.pass_context
def command(ctx: click.Context, /, config: Path | None, **flags: Any) -> None:
    """Try engine settings on free GPUs, and find those that serve the most.

    The command launches one replica at a time, and replays your traffic on it. If you stop it or
    its time runs out, the same command goes on from there. Give a settings file or the options of
    `serve`. With CONFIG, --model chooses among its models.
    """
    own = ("log", "workload", "minutes", "lossy", "write", "afresh", "as_json")
    options = {name: flags.pop(name) for name in own}
    if not find_spec("scipy"):
        raise click.UsageError("This needs the `tune` extra: pip install 'prefixgate[tune]'.")
    if options["write"] and config is None:
        raise click.UsageError("--write needs a settings file to change.")
    if options["log"] and options["workload"]:
        raise click.UsageError("Give only one of --log and --workload.")
    name = flags.pop("name") if config else None
    settings = settings_loader(ctx, config, flags)()
    model = _model(settings, name)
    logging.getLogger("prefixgate").addHandler(logging.NullHandler())
    allow_many_files()
    subject, search, stopped = uvloop.run(_run(settings, model, options))
    if search.best is None:
        raise _no_result(search, settings, stopped=stopped)
    if options["as_json"]:
        print_json(as_data(subject, search))
    else:
        click.echo("\n".join(in_words(subject, search)))
    if not search.finished:
        note("The search is not finished. Run the same command again to go on.")
    if config and options["write"] and not stopped:
        _write(config, model, search)
    ctx.exit(INTERRUPTED if stopped else 0)


def _model(settings: Settings, name: str | None) -> ModelSettings:
    launched = list(filter(launches, settings.models))
    model = launched[0] if len(launched) == 1 and not name else model_named(settings, name)
    if name and name not in (model.name, *model.aliases):
        raise click.UsageError(f"The settings have no model {name}.")
    if not launches(model):
        raise click.UsageError(
            f"Someone else runs the engines of {model.name}, so their settings cannot be tried."
        )
    return model


async def _run(
    settings: Settings, model: ModelSettings, options: dict[str, Any]
) -> tuple[Subject, Search, bool]:
    """Return the search, and whether a signal has stopped it."""
    plans = await Planner().plan(settings)
    replicas = next(max(1, it.count, it.most) for it in plans if it.model.name == model.name)

    def notes_on(source: str) -> tuple[Path, Notes]:
        basis = msgspec.json.encode([model, settings.routing, replicas, source])
        path = settings.server.state_path / f"tune-{xxh3_64_hexdigest(basis)}.json"
        return path, Notes() if options["afresh"] else Notes.read(path)

    log, workload = options["log"] or Path(settings.token_log.path), None
    if options["log"] or (not options["workload"] and log.is_file()):
        path, notes = notes_on(str(log.resolve()))
        try:
            workload = _logged(log, model, notes)
        except TraceError as error:
            if options["log"] or not isinstance(error, NoTraffic):
                raise SettingsError(str(error)) from None
            note(f"{log} has nothing to replay for {model.name}, so built-in agents are used.")
    if workload is None:
        path, notes = notes_on(source := options["workload"] or "agents")
        workload = BUILT_IN[source](Random(0))
    notes.save(path)
    if notes.outcomes:
        earlier = some(len(notes.outcomes), "setting")
        note(f"Going on after {earlier} from before. --afresh forgets them.")
    subject = Subject(settings=settings, model=model, replicas=replicas, workload=workload)
    search = Search(subject, notes, partial(notes.save, path), note)
    Signals()  # One cancels this task, which stops whatever it has launched.
    with suppress(asyncio.CancelledError):
        await search.run(60 * options["minutes"], lossy=options["lossy"])
        return subject, search, False
    return subject, search, True


def _logged(log: Path, model: ModelSettings, notes: Notes) -> Workload:
    """Return the traffic that the notes were made on. If that is gone, they begin again."""
    read = partial(read_traffic, log, model.name, note, keep_ids=True)
    traffic = None
    if notes.until is not None:
        with suppress(TraceError):
            traffic = read(until=notes.until)
    if traffic is None or len(traffic.requests) != notes.requests:
        traffic = read()
        notes.until = max(each.ended_at or each.time for each in traffic.requests)
        notes.requests, notes.outcomes = len(traffic.requests), []
    most = min(_MOST_LOGGED, _LOGGED_A_REPLICA * max(1, len(traffic.replicas)))
    return recorded(traffic.name, *busiest(traffic.requests, most))


def _no_result(search: Search, settings: Settings, *, stopped: bool) -> Exception:
    if stopped:
        note("Nothing was measured yet. Run the same command again to start over.")
        return click.exceptions.Exit(INTERRUPTED)
    if search.tried:
        lines = failure_of(search.tried[0], settings).splitlines()
        shown = "\n".join([lines[0], *lines[1:][-_FAILURE_LINES:]])
        return click.ClickException(f"The present settings could not be measured. {shown}")
    return click.ClickException(
        "The time ran out before the present settings were measured. Give more --minutes."
    )


def _write(config: Path, model: ModelSettings, search: Search) -> None:
    assert search.best is not None
    if search.best is search.tried[0]:
        note(f"{config} needs no change." if search.finished else f"{config} is left as it is.")
        return
    write_change(config, model.name, search.best.change)
    note(f"{config} has been changed. A gateway that runs on it restarts its replicas in turn.")
