"""`prefixgate episodes`: the token sequences of exact turns, for a trainer."""

import sys
from functools import partial
from pathlib import Path

import click
import msgspec

from prefixgate.gateway.cli.log_options import log_options, note, records_of, selecting
from prefixgate.gateway.records.episodes import Episode, Incomplete, find_episodes
from prefixgate.gateway.records.reader import BadLines, Selection
from prefixgate.gateway.records.record import Record
from prefixgate.gateway.session_ids import session_id
from prefixgate.replicas import progress_bars
from prefixgate.replicas.wording import some

_MAX_NOTES = 20


@click.command("episodes")
@click.option("--session", metavar="ID", help="Export only the episodes of this session.")
@selecting
@partial(log_options, texts=False)
def command(session: str | None, chosen: Selection, log: Path, as_json: bool) -> None:
    """Export the episodes of a model with `exact_turns`, as a line of JSON each.

    An episode has its token ids, and for each token a loss mask, a logprob and the version of the
    weights. The options select an episode by its last turn. If the log lacks part of an episode,
    that episode is reported on standard error and not exported. With --json, those reports are JSON
    too.
    """
    wanted = session and session_id(session)
    whole = incomplete = without_logprobs = 0

    def is_wanted(last: Record) -> bool:
        return wanted in (None, last.session) and last in chosen

    # A bar would be drawn into the episodes, if those went to the terminal too.
    click.get_current_context().with_resource(progress_bars.shown(not sys.stdout.isatty()))
    for _, found in find_episodes(records_of(log, BadLines()), is_wanted):
        if isinstance(found, Episode):
            whole += 1
            without_logprobs += found.logprobs.count(None) > found.loss_mask.count(0)
            sys.stdout.buffer.write(msgspec.json.encode(found) + b"\n")
        else:
            incomplete += 1
            _report(found, incomplete, as_json)
    sys.stdout.buffer.flush()
    if as_json:
        return
    if incomplete:
        note(
            f"Exported {some(whole, 'episode')}, and left out "
            f"{some(incomplete, 'incomplete episode')}."
        )
    elif not whole and (wanted or chosen != Selection()):
        note("No episode fits these options. Leave them out to see all that the log has.")
    elif not whole:
        note("No episode was found. Only a model with `exact_turns: true` has any.")
    if without_logprobs:
        affected = some(without_logprobs, "episode")
        note(f"In {affected}, the engine gave no logprob for some tokens.")


def _report(found: Incomplete, number: int, as_json: bool) -> None:
    if as_json:
        click.echo(msgspec.json.encode({"incomplete": found}), err=True)
    elif number <= _MAX_NOTES:
        whose = f" of session {found.session}" if found.session else ""
        note(f"The episode{whose} that ends in {found.record} is incomplete: {found.reason}.")
