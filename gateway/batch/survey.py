"""Finds out what is left to do of an open batch, in a process of its own.

Parsing and sorting 200 MB takes seconds of CPU, which a relay's streams could not spare. The first
survey of a batch checks its input and turns it into a backlog. Each survey then counts the results
that are there, and puts the remaining lines in order or gives them an error.
"""

import asyncio
import os
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from io import FileIO
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from prefixgate.gateway.batch.backlog import Backlog, BacklogEntry, PrefixOrder
from prefixgate.gateway.batch.lines import (
    BadBatchFiles,
    BadLine,
    BatchRequest,
    BatchStopped,
    read_lines,
)
from prefixgate.gateway.batch.results import BatchFailure, CannotOpen, Results
from prefixgate.gateway.batch.store import OpenBatch, Problem, RequestCounts, TokenCounts
from prefixgate.gateway.errors import quoted
from prefixgate.gateway.records.reader import GZIP_ERRORS, unzipped

DISK_ERRORS = (OSError, sqlite3.OperationalError, BatchStopped, CannotOpen)

_MODULE = "prefixgate.gateway.batch.survey"
_MAX_PROBLEMS = 100
_NICENESS = 10
_PIECE_BYTES = 1 << 20


class SurveyRequest(Struct, frozen=True, kw_only=True):
    folder: bytes
    endpoint: str
    max_lines: int
    max_line_bytes: int
    max_file_bytes: int
    give_up: BatchFailure | None = None  # If it is set, every remaining line gets this error.


class Survey(Struct, kw_only=True):
    problems: list[Problem] = []  # The batch cannot run, for these reasons.
    disk_error: str | None = None  # The survey must be repeated once the disk has room.
    counts: RequestCounts = field(default_factory=RequestCounts)
    tokens: TokenCounts = field(default_factory=TokenCounts)
    model: str | None = None  # It is set if all the lines name the same model.
    # For each model's name, the remaining lines in order, as `PrefixOrder.to_bytes` gives them.
    orders: list[tuple[str | None, bytes]] = []


class SurveyCrashed(Exception):
    """The process was killed, or has met a fault that its standard error shows."""


async def survey(asked: SurveyRequest, lock: FileIO) -> Survey:
    """The process shares the batch's `lock`, so nobody else starts while it outlives its relay."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", _MODULE),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        pass_fds=[lock.fileno()],
        start_new_session=True,  # A Ctrl-C is for the gateway, which then ends this process.
    )
    try:
        output, _ = await process.communicate(msgspec.msgpack.encode(asked))
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
    try:
        return msgspec.msgpack.decode(output, type=Survey)
    except msgspec.DecodeError:
        raise SurveyCrashed(f"its reader ended with the code {process.returncode}") from None


def count_tokens(tokens: TokenCounts, usage: Any) -> None:
    """Add a reply's `usage`, in the shape of any of the APIs."""

    def number(holder: Any, *names: str) -> int:
        values = (holder.get(name) for name in names) if isinstance(holder, dict) else ()
        return next((n for n in values if isinstance(n, int) and 0 <= n < 1 << 40), 0)

    if isinstance(usage, dict):
        tokens.input += number(usage, "prompt_tokens", "input_tokens")
        tokens.output += number(usage, "completion_tokens", "output_tokens")
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        tokens.cached += number(details, "cached_tokens")
        details = usage.get("completion_tokens_details") or usage.get("output_tokens_details")
        tokens.reasoning += number(details, "reasoning_tokens")


def _survey(asked: SurveyRequest) -> Survey:
    batch = OpenBatch(Path(os.fsdecode(asked.folder)))
    if not batch.backlog.exists() and (problems := _make_backlog(batch, asked)):
        return Survey(problems=problems)
    batch.input.unlink(missing_ok=True)
    with (
        closing(Backlog.saved(batch.backlog)) as backlog,
        closing(Results(batch.output)) as output,
        closing(Results(batch.errors)) as errors,
    ):
        backlog.begin_run()
        found, models = Survey(), backlog.models()
        found.model = _printable(models.pop()) if len(models) == 1 else None

        def count(result: dict[str, Any]) -> None:
            found.counts.completed += 1
            if isinstance(body := result["response"]["body"], dict):
                count_tokens(found.tokens, body.get("usage"))

        output.resume(backlog.settle, on_result=count)
        errors.resume(backlog.settle, keep_failures=True)
        if asked.give_up:
            for _, entry in list(backlog.by_prefix()):
                line = backlog.fetch(entry.line)
                errors.add(line.digest, line.custom_id, None, asked.give_up)
            errors.sync()
        else:
            found.orders = _orders(backlog.by_prefix())
        left = 0 if asked.give_up else backlog.pending
        found.counts.total = backlog.total
        found.counts.failed = backlog.total - found.counts.completed - left
    return found


def _orders(lines: Iterator[tuple[str | None, BacklogEntry]]) -> list[tuple[str | None, bytes]]:
    orders: dict[str | None, PrefixOrder] = {}
    for name, entry in lines:
        orders.setdefault(_printable(name), PrefixOrder()).add(entry)
    return [(name, order.to_bytes()) for name, order in orders.items()]


def _printable(text: str | None) -> str | None:
    return text and text[:1000].encode(errors="replace").decode()


def _make_backlog(batch: OpenBatch, asked: SurveyRequest) -> list[Problem]:
    """As at OpenAI, a batch with any line that is malformed does not start."""
    if _unpacked_bytes(batch.input, asked.max_file_bytes) > asked.max_file_bytes:
        message = "Unpacked, the file is larger than `batches.max_file_mb` allows. Split it up."
        return [Problem(code="file_too_large", message=message)]
    partial = batch.partial_backlog
    partial.unlink(missing_ok=True)
    try:
        with batch.input.open("rb") as file, closing(Backlog(partial)) as backlog:
            lines = _at_endpoint(read_lines(file, asked.max_line_bytes), asked.endpoint)
            backlog.load(islice(lines, asked.max_lines + 1))
            if problems := _problems_of(backlog, asked.max_lines):
                return problems
            backlog.save()
        partial.rename(batch.backlog)
    finally:
        partial.unlink(missing_ok=True)
    return []


def _unpacked_bytes(path: Path, limit: int) -> int:
    size = 0
    with path.open("rb") as file, suppress(*GZIP_ERRORS):  # Reading the lines reports those.
        content = unzipped(file)
        while size <= limit and (piece := content.read(_PIECE_BYTES)):
            size += len(piece)
    return size


def _at_endpoint(
    lines: Iterator[BatchRequest | BadLine], endpoint: str
) -> Iterator[BatchRequest | BadLine]:
    for line in lines:
        if isinstance(line, BatchRequest) and line.route.path != endpoint:
            message = f"`url` is {quoted(line.route.path)}, but the batch's endpoint is {endpoint}."
            yield BadLine(line.line, line.custom_id, message)
        else:
            yield line


def _problems_of(backlog: Backlog, max_lines: int) -> list[Problem]:
    if not backlog.total:
        return [Problem(code="empty_file", message="The input file holds no request.")]
    if backlog.total > max_lines:
        message = f"The file has over {max_lines:,} requests (`batches.max_lines`). Split it up."
        return [Problem(code="too_many_requests", message=message)]
    return [
        Problem(code="invalid_line", message=_printable(bad.message) or "", line=bad.line)
        for bad in islice(backlog.bad_lines(), _MAX_PROBLEMS)
    ]


def _main() -> None:
    os.nice(_NICENESS)
    os.umask(0o077)
    asked = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=SurveyRequest)
    try:
        found = _survey(asked)
    except DISK_ERRORS as error:
        found = Survey(disk_error=_printable(str(error)))
    except (BadBatchFiles, sqlite3.DatabaseError) as error:
        message = str(error).replace(os.fsdecode(asked.folder), "The batch's folder")
        found = Survey(problems=[Problem(code="damaged_file", message=_printable(message) or "")])
    sys.stdout.buffer.write(msgspec.msgpack.encode(found))


if __name__ == "__main__":
    _main()
