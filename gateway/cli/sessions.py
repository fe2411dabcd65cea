"""`prefixgate sessions`: the sessions in a token log, or one of them turn by turn."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from prefixgate.gateway.cli.log_options import (
    BadArgument,
    Texts,
    aligned,
    log_options,
    note,
    one_line,
    print_json,
    records_of,
    selecting,
)
from prefixgate.gateway.records.analysis.edits import EXPLANATIONS
from prefixgate.gateway.records.analysis.sessions import Turn, summarise, turns_of
from prefixgate.gateway.records.reader import BadLines, Selection
from prefixgate.gateway.records.record import Record, failure_of, in_words, without_input
from prefixgate.gateway.session_ids import session_id

_CONTEXT_TOKENS = 10
_FROM_RECORD = (
    *("id", "request_id", "time", "model", "status", "prompt_tokens", "expected_cached_tokens"),
    *("cached_tokens", "output_tokens", "queue_ms", "first_token_ms", "total_ms", "warnings"),
)


@click.command("sessions")
@click.argument("name", metavar="[ID]", required=False)
@selecting
@click.option(
    "--limit",
    type=click.IntRange(min=1),
    default=50,
    show_default=True,
    help="How many of the latest sessions to list.",
)
@log_options
def command(
    name: str | None, chosen: Selection, limit: int, log: Path, tokenizer: str | None, as_json: bool
) -> None:
    """List the sessions in a token log, or show one turn by turn."""
    records = (record for record in records_of(log, BadLines()) if record in chosen)
    if name is None:
        _list(records, limit, as_json=as_json)
    else:
        _show(
            _records_of_session(records, session_id(name), log), Texts(tokenizer), as_json=as_json
        )


def _list(records: Iterable[Record], limit: int, *, as_json: bool) -> None:
    summaries, dropped = summarise(records)
    total = len(summaries) + dropped
    if as_json:
        print_json({"total": total, "sessions": list(map(asdict, summaries[:limit]))})
        return
    if not total:
        note(
            "No record has a session. If you narrowed the search, note that --model and --key "
            "take whole names, and that times are in UTC."
        )
        return
    headings = "SESSION,KEY,MODEL,LAST TURN,TURNS,FAILED,CONTEXT,HITS,WORST WAIT,MOVES"
    rows = [
        [
            *(it.session, it.key, it.model, it.last, it.turns, it.failed, it.context_tokens),
            *(_share(it.cached_tokens, it.prompt_tokens), _seconds(it.worst_wait_ms), it.moves),
        ]
        for it in summaries[:limit]
    ]
    click.echo("\n".join(_table(headings, rows)))
    if total > limit:
        click.echo(f"These are the latest {limit:,} of {total:,} sessions. --limit shows more.")
    click.echo("`prefixgate sessions ID` shows one turn by turn.")


def _records_of_session(records: Iterable[Record], id_: str, log: Path) -> list[Record]:
    found = [record for record in records if record.session == id_ and not record.prompt_index]
    if not found:
        message = f"{log} has no session {id_}. `prefixgate sessions` lists those that it has."
        raise click.ClickException(one_line(message))
    if len(keys := {record.key or "" for record in found}) > 1:
        names = ", ".join(sorted(keys))
        raise BadArgument(one_line(f"Several keys have this session: {names}. Choose with --key."))
    return found


def _show(records: list[Record], texts: Texts, *, as_json: bool) -> None:
    turns = [_described(turn, texts) for turn in turns_of(records)]
    [summary] = summarise(sorted(records, key=lambda record: record.time))[0]
    if as_json:
        print_json(asdict(summary) | {"turns": turns})
        return
    whose = f" of {summary.key}" if summary.key else ""
    hits = _share(summary.cached_tokens, summary.prompt_tokens) or "no known"
    click.echo(
        one_line(f"Session {summary.session}{whose}, on {summary.model}: {hits} hits.") + "\n"
    )
    headings = "TURN,ARRIVED,RECORD,STATUS,REPLICA,PROMPT,HITS,OUTPUT,WAIT,FIRST TOKEN,TOTAL"
    rows = [
        [
            *(number, it["time"], it["id"], it["status"], it["replica"], it["prompt_tokens"]),
            *(_share(it["cached_tokens"], it["prompt_tokens"]), it["output_tokens"]),
            *(_seconds(it[time]) for time in ("queue_ms", "first_token_ms", "total_ms")),
        ]
        for number, it in enumerate(turns, start=1)
    ]
    heading, *lines = _table(headings, rows)
    click.echo(heading)
    for line, turn in zip(lines, turns, strict=True):
        click.echo("\n      ".join([line, *turn["remarks"]]))


def _described(turn: Turn, texts: Texts) -> dict[str, Any]:
    record, remarks = turn.record, []
    if waited_s := record.decision.get("place_wait_s"):
        remarks.append(
            f"The session waited {one_line(waited_s)} s for a place, as the fleet was full."
        )
    if turn.moved_from:
        remarks.append(
            f"It moved from {one_line(turn.moved_from)}. `prefixgate explain` shows why."
        )
    if (broke := turn.broke) and turn.ids:
        why = f" {EXPLANATIONS[broke.cause][0]}." if broke.cause else ""
        remarks.append(
            f"Its prompt stops repeating the turn before at token {broke.position:,}.{why}"
        )
        remarks.append(texts.around(record, turn.ids, broke.position, _CONTEXT_TOKENS))
    warnings = (in_words(each, record) for each in _notable(record.warnings))
    troubles = dict.fromkeys(filter(None, [without_input(failure_of(record)), *warnings]))
    remarks += map(one_line, troubles)
    return {
        **{name: getattr(record, name) for name in _FROM_RECORD},
        "replica": turn.engine,
        "moved_from": turn.moved_from,
        "prefix_broke": asdict(turn.broke) if turn.broke else None,
        "remarks": remarks,
    }


def _notable(warnings: list[str]) -> list[str]:
    """Leave out the repairs, which would be the same on every turn."""
    return [warning for warning in warnings if not warning.endswith("_fixed")]


def _table(headings: str, rows: Sequence[Sequence[object]]) -> list[str]:
    return aligned([headings.split(","), *([_cell(value) for value in row] for row in rows)])


def _cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else one_line(value)


def _share(part: int | None, whole: int | None) -> str | None:
    return f"{part / whole:.0%}" if whole and part is not None else None


def _seconds(ms: float | None) -> str | None:
    return None if ms is None else f"{ms / 1000:.2f} s"
