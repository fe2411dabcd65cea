"""What the commands that read the log share. All that a log holds came from clients."""

import json
import sys
from collections.abc import Callable, Iterator
from functools import reduce, wraps
from pathlib import Path
from time import time
from typing import Any

import click

from prefixgate.config.settings import TokenLogSettings
from prefixgate.gateway.records.reader import (
    BadLines,
    Matches,
    Selection,
    find_records,
    read_records,
)
from prefixgate.gateway.records.record import Ids, Record, TokenizerName
from prefixgate.gateway.timespec import period
from prefixgate.replicas.tokenizer_files import tokenizer_folder
from prefixgate.replicas.wording import some
from prefixgate.routing.prompt.detokenizer import marked_pieces, printable
from prefixgate.routing.prompt.options import TokenizerUnavailable
from prefixgate.routing.prompt.tokenizer import Tokenizer


class BadArgument(click.ClickException):
    exit_code = 2


_JSON = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_TOKENIZER = click.option(
    "--tokenizer",
    metavar="SOURCE",
    help="The hub id or folder of the tokenizer that turns ids into text, or `none` to show ids. "
    "Default: each record's own, if it is on this machine.",
)
_LOG = click.option(
    "--log",
    type=click.Path(dir_okay=False, path_type=Path),
    default=TokenLogSettings().path,
    show_default=True,
    help="The token log. Its rotated files are read too.",
)
_SELECTING = (
    click.option("--key", metavar="NAME", help="Use only the requests of the key with this name."),
    click.option(
        "--model", metavar="NAME", help="Use only the requests for this model or adapter."
    ),
    click.option(
        "--until", metavar="TIME", help="The end of the period, written like --since. Default: now."
    ),
    click.option(
        "--since",
        metavar="TIME",
        help="The start of the period: a span back from now, such as 1h or 7d, or a time, such as "
        "2026-03-01T09:00.",
    ),
)


def log_options(command: Callable[..., None], *, texts: bool = True) -> Callable[..., None]:
    command = _JSON(command)
    return _LOG(_TOKENIZER(command) if texts else command)


def selecting(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that choose among records. The command gets them as `chosen`."""

    @wraps(command)
    def run(
        since: str | None, until: str | None, model: str | None, key: str | None, **others: Any
    ) -> None:
        try:
            start, end = period(since, until, time())
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        command(chosen=Selection(start, end, model, key), **others)

    return reduce(lambda decorated, option: option(decorated), _SELECTING, run)


def one_line(value: object) -> str:
    return printable(str(value), keep_newlines=False)


def aligned(rows: list[list[str]]) -> list[str]:
    """Return the lines of a table."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def note(message: str) -> None:
    click.echo(one_line(message), sys.stderr)  # `err=True` would write across a progress bar.


def print_json(data: Any) -> None:
    """Print JSON in ASCII, so that it holds no control character of any kind."""
    click.echo(json.dumps(data).replace("\x7f", r"\u007f"))


def records_of(log: Path, bad: BadLines) -> Iterator[Record]:
    """Says at the end which lines were skipped. A file without one good line is an error."""
    empty = True
    try:
        for record in read_records(log, bad):
            empty = False
            yield record
    except OSError as error:
        raise BadArgument(f"cannot read {log}: {error.strerror}. Give --log PATH.") from None
    if empty and bad.count:
        raise BadArgument(one_line(f"no token log record found: {bad.examples[0]}"))
    if bad.count:
        note(f"Skipped {some(bad.count, 'unreadable line')}: {'; '.join(bad.examples)}")


def look_up(log: Path, *names: str) -> dict[str, Matches]:
    found = find_records(records_of(log, BadLines()), names)
    for name, matches in found.items():
        if not matches.count:
            raise click.ClickException(one_line(f"{log} has no record or request with id {name}"))
        if matches.count > 1:
            ids = ", ".join(record.id for record in matches.newest)
            note(f"{matches.count:,} records match {name}; using the newest. The last ids: {ids}")
    return found


class Texts:
    """Turns records' ids into text, or says once why it cannot."""

    def __init__(self, source: str | None) -> None:
        """`source` is the value of --tokenizer."""
        self._chosen = None if source is None else TokenizerName(source)
        self._loaded: dict[TokenizerName | None, Tokenizer] = {}  # One at most: they are large.
        self._unavailable: set[TokenizerName | None] = {TokenizerName("none")}
        if source and source != "none":
            try:
                tokenizer_folder(source)
            except TokenizerUnavailable as error:
                raise BadArgument(f"--tokenizer: {_cause(error)}") from None

    def text(self, name: TokenizerName | None, ids: Ids) -> str | None:
        """Raw text, which is not safe to print."""
        tokenizer = self._tokenizer(name)
        return tokenizer.decode(ids) if tokenizer else None

    def pieces(self, record: Record, ids: Ids, keep_newlines: bool = False) -> list[str]:
        """Return each id's printable text with special tokens marked, or else the id itself."""
        tokenizer = self._tokenizer(record.tokenizer)
        if tokenizer is None:
            return [f"{id_} " for id_ in ids]
        return marked_pieces(tokenizer, ids, keep_newlines)

    def around(self, record: Record, ids: Ids, at: int, context: int) -> str:
        """Return one line of `context` tokens on each side of a mark before `ids[at]`."""
        start = max(0, at - context)
        pieces = self.pieces(record, ids[start : at + context])
        pieces.insert(at - start, "⟦here⟧")
        return "…" * (start > 0) + "".join(pieces) + ("…" if at + context < len(ids) else "⟦end⟧")

    def _tokenizer(self, name: TokenizerName | None) -> Tokenizer | None:
        name = self._chosen or name
        if name not in self._loaded and name not in self._unavailable:
            self._loaded.clear()
            try:
                self._loaded[name] = _load(name)
            except TokenizerUnavailable as error:
                self._unavailable.add(name)
                note(f"Using ids, not text: {_cause(error)}. For text, give --tokenizer SOURCE.")
        return self._loaded.get(name)


def _cause(error: TokenizerUnavailable) -> str:
    """Return the error's cause without its advice, which is about the settings file."""
    return str(error).partition("\n")[0].partition(". Set ")[0].rstrip(".")


def _load(name: TokenizerName | None) -> Tokenizer:
    if name is None:
        raise TokenizerUnavailable("the record names no tokenizer")
    return Tokenizer.from_folder(tokenizer_folder(name.source, name.revision, download=False))
