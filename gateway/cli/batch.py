"""`prefixgate batch`."""

import asyncio
import os
import signal
import sqlite3
from contextlib import ExitStack, closing, suppress
from io import BufferedReader
from pathlib import Path

import click
import uvloop

from prefixgate.config.loader import load_settings
from prefixgate.config.settings import Settings
from prefixgate.gateway.batch.backlog import Backlog
from prefixgate.gateway.batch.lanes import following_lanes, only_for
from prefixgate.gateway.batch.lines import BadBatchFiles, BatchStopped, read_lines
from prefixgate.gateway.batch.results import Results
from prefixgate.gateway.batch.run import BatchProgress, BatchRun
from prefixgate.gateway.cli.process import Signals, prepare_process
from prefixgate.gateway.runtime.embedded import in_one_process
from prefixgate.replicas.tasks import first
from prefixgate.routing.policies import load_policy

_INTERRUPTED = 130
_RESUME = "Run the same command again to resume."


@click.command("batch")
@click.argument("source", metavar="IN", type=click.File("rb"))
@click.option(
    "-o",
    "--output",
    metavar="OUT",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The results file. If it exists, the run resumes from it.",
)
@click.option("--config", required=True, type=click.Path(path_type=Path), help="The settings file.")
@click.option(
    "--concurrency",
    metavar="N",
    type=click.IntRange(min=1),
    default=256,
    show_default=True,
    help="The most requests that are open at one replica.",
)
def command(source: BufferedReader, output: Path, config: Path, concurrency: int) -> None:
    """Answer a file of requests, with no gateway running.

    IN is a file in OpenAI's batch format, or `-` for standard input. The command launches the
    replicas that --config describes, and stops them at the end.
    """
    settings = following_lanes(load_settings(config, None, {"routing.policy": load_policy}))
    _check_output(output, source, settings)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    progress = BatchProgress()
    try:
        _run(source, output, settings, concurrency, progress)
    except BadBatchFiles as error:
        raise click.UsageError(str(error)) from None
    except BatchStopped as error:
        raise click.ClickException(f"{error}\n{progress.summary()}. {_RESUME}") from None
    except sqlite3.OperationalError as error:
        message = (
            f"Cannot keep a temporary copy of the input: {error}. Set TMPDIR to a folder with "
            "more room."
        )
        raise click.ClickException(message) from None
    except (KeyboardInterrupt, asyncio.CancelledError):
        click.echo(f"Interrupted: {progress.summary()}. {_RESUME}", err=True)
        raise click.exceptions.Exit(_INTERRUPTED) from None
    click.echo(f"{progress.summary()}. The results are in {output}.", err=True)
    if progress.failed:
        raise click.exceptions.Exit(1)


def _check_output(output: Path, source: BufferedReader, settings: Settings) -> None:
    if output == Path("-"):
        raise click.UsageError("OUT must be a file, so that a run can resume from it.")
    if os.path.realpath(output) == os.path.realpath(settings.token_log.path):
        raise click.UsageError(f"{output} is the token log. Name another output file.")
    with suppress(OSError):
        if os.path.samestat(os.fstat(source.fileno()), output.stat()):
            raise click.UsageError(f"{output} is the input. Name another output file.")


def _run(
    source: BufferedReader,
    output: Path,
    settings: Settings,
    concurrency: int,
    progress: BatchProgress,
) -> None:
    with ExitStack() as stack:
        results = stack.enter_context(closing(Results(output)))
        backlog = stack.enter_context(closing(Backlog()))
        stack.enter_context(progress.bar)
        prepare_process(settings.logging)
        try:
            backlog.load(read_lines(source, int(settings.server.max_body_mb * 2**20)))
        except OSError as error:
            raise BadBatchFiles(f"Cannot read {source.name}: {error.strerror}.") from None
        run = BatchRun(backlog, results, progress)
        run.resume()
        if backlog.pending:
            uvloop.run(_send(run, only_for(backlog.models(), settings), concurrency))
        results.sync()


async def _send(run: BatchRun, settings: Settings, concurrency: int) -> None:
    signals = Signals()
    async with in_one_process(settings) as gateway:
        signals.take_over(gateway.hurry)
        sending = asyncio.create_task(run.send_all(gateway.relay, concurrency))
        try:
            ended = await first(asyncio.wait([sending]), signals.wait(), gateway.fleet.failure())
        finally:
            # Before the gateway stops, or its errors for the open requests would pass for results.
            sending.cancel()
            await asyncio.wait([sending])
        if isinstance(ended, str):
            raise BatchStopped(ended)
        sending.result()  # After a signal, this raises CancelledError.
