"""`prefixgate episodes`: the token sequences of exact turns, for a trainer."""

import sys
from functools import partial
from pathlib import Path

import click
import msgspec

from prefixgate.gateway.cli.log_options import log_options, note, records_of, selecting
from prefixgate.gateway.records.episodes import Episode, Incomplete, find_episodes
from prefixgate.gateway.records.reader import BadLines, Selection
from prefixgate.gateway.session_ids import session_id

_MAX_NOTES = 20


@click.command("episodes")
@click.option("--session", metavar="ID", help="Only this session's.")
@selecting
@partial(log_options, texts=False)
def command(session: str | None, chosen: Selection, log: Path, as_json: bool) -> None:
    """Export the episodes of a model with `exact_turns`, as a line of JSON each.

    Each has its token ids, with a loss mask, a logprob and a version of the weights for each token.
    An episode is selected by its last turn. One that the log does not hold whole is not exported,
    but reported on standard error. With --json, each such report is a line of JSON too.
    """
    wanted = session and session_id(session)
    whole = incomplete = without_logprobs = 0
    for last, found in find_episodes(records_of(log, BadLines())):
        if last not in chosen or wanted not in (None, last.session):
            continue
        if isinstance(found, Episode):
            whole += 1
            without_logprobs += sum(found.loss_mask) > len(found.logprobs) - found.logprobs.count(
                None
            )
            sys.stdout.buffer.write(msgspec.json.encode(found) + b"\n")
        else:
            incomplete += 1
            _report(found, incomplete, as_json)
    sys.stdout.buffer.flush()
    if as_json:
        return
    if incomplete:
        note(f"{whole:,} episode(s) were exported, and {incomplete:,} were not, being incomplete.")
    elif not whole:
        note("No episode was found. Only a model with `exact_turns: true` has any.")
    if without_logprobs:
        note(f"In {without_logprobs:,} episode(s), the engine gave no logprob for some tokens.")


def _report(found: Incomplete, number: int, as_json: bool) -> None:
    if as_json:
        click.echo(msgspec.json.encode({"incomplete": found}), err=True)
    elif number <= _MAX_NOTES:
        note(f"The episode that ends in {found.record} is incomplete: {found.reason}.")
