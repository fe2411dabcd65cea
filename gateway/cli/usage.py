"""`prefixgate usage`."""

import csv
import json
import sys
from itertools import chain
from pathlib import Path
from time import time
from typing import Any

import click

from prefixgate.config.settings import DEFAULT_PATH
from prefixgate.gateway.records import usage
from prefixgate.gateway.records.usage import GROUPS, Counts, added_up, groups_in, hours_of
from prefixgate.gateway.timespec import period
from prefixgate.routing.prompt.detokenizer import printable

_FORMULA = ("=", "+", "-", "@")


@click.command("usage")
@click.option(
    "--db",
    "paths",
    type=click.Path(path_type=Path),
    multiple=True,
    default=[DEFAULT_PATH],
    show_default=True,
    help="The usage file. Repeat it to add up the files of several gateways.",
)
@click.option(
    "--by",
    multiple=True,
    help=f"Group by any of {', '.join(GROUPS)}, joined by commas. Default: key,model.",
)
@click.option(
    "--since",
    metavar="TIME",
    help="The start of the period: a span back from now, such as 7d, or a time, such as "
    "2026-03-01. Default: the first record.",
)
@click.option(
    "--until", metavar="TIME", help="The end of the period, written like --since. Default: now."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
def command(
    paths: tuple[Path, ...],
    by: tuple[str, ...],
    since: str | None,
    until: str | None,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Show how many requests and tokens each key has used.

    Usage is counted by the hour, so every hour that the period touches counts in full.
    """
    if as_json and as_csv:
        raise click.UsageError("Give --json or --csv, not both.")
    try:
        groups, hours = groups_in(by), hours_of(*period(since, until, time()))
        files = {usage.file_identity(path): path for path in paths}
        found = [usage.read_usage(path, *hours, groups) for path in files.values()]
    except (ValueError, usage.UsageFileError) as error:
        raise click.UsageError(str(error)) from None
    if len(files) < len(paths):
        click.echo("Some of the files are copies of one another. The last one counts.", err=True)
    rows, columns = added_up(chain(*found), groups), [*groups, *Counts._fields]
    if as_json:
        click.echo(json.dumps(rows))
    elif as_csv:
        csv.writer(sys.stdout).writerows([columns, *(map(_inert, row.values()) for row in rows)])
    else:
        _print_table(columns, rows)


def _inert(value: Any) -> Any:
    """A spreadsheet shows what follows an apostrophe, and does not work it out."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_FORMULA) else value


def _print_table(columns: list[str], rows: list[dict[str, Any]]) -> None:
    def cell(value: Any) -> str:
        return f"{value:,}" if isinstance(value, int) else printable(value or "(no key)")

    total = {columns[0]: "total"} | {
        name: sum(row[name] for row in rows) for name in Counts._fields
    }
    lines = [[name.replace("_", " ").upper() for name in columns]]
    lines += ([cell(row.get(name, " ")) for name in columns] for row in (*rows, total))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = zip(columns, line, widths, strict=True)
        padded = (text.ljust(n) if name in GROUPS else text.rjust(n) for name, text, n in cells)
        click.echo("  ".join(padded))
