"""Trace files: JSON Lines, plain or gzipped, with a request or an agent's session on each line."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from prefixgate.config.text import open_text
from prefixgate.loadtest.simulator.workload import (
    Sessions,
    Timeline,
    Trace,
    TraceCall,
    TraceError,
    chained,
)

_MOONCAKE_BLOCK = 512
_MAX_PAUSE_S = 60.0

_Count = Annotated[int, Meta(ge=0, le=10**8)]
_Time = Annotated[float, Meta(ge=0, le=1e15)]
_Ids = list[Annotated[int, Meta(ge=0, le=2**63 - 1)]]
_Line = TypeVar("_Line")


class _Request(Struct):
    timestamp: _Time  # Milliseconds.
    input_length: _Count
    output_length: _Count
    hash_ids: _Ids


class _Turn(Struct):
    type: str = "s"
    prompt: _Count | None = field(name="in", default=None)
    out: _Count = 0
    hash_ids: _Ids | None = None
    think_time: float | None = None
    requests: "list[_Turn] | None" = None  # A subagent's.


class _Session(Struct):
    requests: list[_Turn]
    block_size: Annotated[int, Meta(ge=2, le=65536, multiple_of=2)] = 64


def read_trace(path: Path) -> Trace:
    """Raises TraceError, naming the line, for anything that is not a trace."""
    lines = list(_lines(path))
    if not lines:
        raise TraceError(f"{path} is empty")
    name = path.name.removesuffix(".gz").removesuffix(".jsonl")
    first = _parse(path, lines[0], dict[str, msgspec.Raw])
    if "requests" in first:
        return _sessions(name, path, lines)
    if "request_id" in first:
        raise TraceError(f"{path} is a token log: give it with --log")
    requests = [_parse(path, line, _Request) for line in lines]
    for (number, _), request in zip(lines, requests, strict=True):
        _check(f"{path}, line {number}", request.input_length, request.hash_ids, _MOONCAKE_BLOCK)
    requests.sort(key=lambda request: request.timestamp)
    calls = [
        TraceCall(
            (request.timestamp - requests[0].timestamp) / 1000,
            chained(request.hash_ids[: request.input_length // _MOONCAKE_BLOCK]),
            max(1, request.input_length),
            max(1, request.output_length),
        )
        for request in requests
    ]
    return Timeline(name, _MOONCAKE_BLOCK, calls)


def _sessions(name: str, path: Path, lines: list[tuple[int, str]]) -> Sessions:
    sessions, block = [], 0
    for line in lines:
        session, where = _parse(path, line, _Session), f"{path}, line {line[0]}"
        block = block or session.block_size
        if session.block_size != block:
            raise TraceError(f"{where}: block_size is {session.block_size}, but {block} before")
        if calls := list(_turns(where, session.requests, block)):
            sessions.append(calls)
    if not sessions:
        raise TraceError(f"{path} has no session with a request")
    return Sessions(name, block, sessions)


def _turns(where: str, turns: list[_Turn], block: int) -> Iterator[TraceCall]:
    for turn in turns:
        if turn.requests is not None:
            yield from _turns(where, turn.requests, block)
            continue
        if turn.prompt is None or turn.hash_ids is None:
            raise TraceError(f"{where}: each request needs `in` and `hash_ids`")
        _check(where, turn.prompt, turn.hash_ids, block)
        pause = max(0.0, min(turn.think_time or 0.0, _MAX_PAUSE_S))
        keys = chained(turn.hash_ids[: turn.prompt // block])
        yield TraceCall(pause, keys, max(1, turn.prompt), max(1, turn.out), turn.type != "n")


def _check(where: str, tokens: int, ids: list[int], block: int) -> None:
    if not tokens // block <= len(ids) <= tokens // block + 1:
        raise TraceError(
            f"{where}: {len(ids)} hash_ids for {tokens} tokens; give one for each {block} tokens"
        )


def _parse(path: Path, line: tuple[int, str], kind: type[_Line]) -> _Line:
    try:
        return msgspec.json.decode(line[1], type=kind, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise TraceError(
            f"{path}, line {line[0]}: {error}. A trace has one JSON object on each line: a request "
            "(timestamp, input_length, output_length, hash_ids) or a session (requests)."
        ) from error


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open("rb") as file:
            raw = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            # Only numbers are read, so a name in another encoding does no harm.
            text = open_text(raw, errors="replace")
            for number, line in enumerate(text, start=1):
                if content := line.strip("\ufeff\x1a \t\r\n"):
                    yield number, content
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(f"{path} cannot be read: {error}") from error
