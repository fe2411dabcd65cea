"""Reading a log from its oldest record to its newest, while it may still be written."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import zstandard

from prefixgate.gateway.tokenlog.lines import decode_line
from prefixgate.gateway.tokenlog.record import Record
from prefixgate.gateway.tokenlog.segments import Segment, list_segments

GZIP_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error)

_MAX_LINE_BYTES = 32 << 20  # About 5 million ids.
_MAX_EXAMPLES = 5
_PIECE_BYTES = 1 << 16


@dataclass(slots=True)
class BadLines:
    """What a reader had to skip."""

    count: int = 0
    examples: list[str] = field(default_factory=list)  # The first few, with file and line.

    def add(self, file: str, number: int, cause: str) -> None:
        self.count += 1
        if len(self.examples) < _MAX_EXAMPLES:
            self.examples.append(f"{file}, line {number}: {cause}")


def read_records(path: str | Path, bad: BadLines | None = None) -> Iterator[Record]:
    """The records of the log at `path` and of its rotated files, in the order of writing.

    Lines that cannot be read are skipped, and noted in `bad`. Raises OSError if there is no log.
    """
    bad = BadLines() if bad is None else bad
    log = Path(path)
    segments, current = _snapshot(log.resolve() if log.is_file() else log)
    try:
        for segment in segments:
            if rotated := _open_first(segment.plain, segment.packed):
                with rotated:
                    yield from _records(rotated, bad)
        if current:
            yield from _records(current, bad)
    finally:
        if current:
            current.close()


def _snapshot(log: Path) -> tuple[list[Segment], io.BufferedReader | None]:
    """The segments and the current file at one moment: a rotation must not hide a file."""
    while True:
        segments = list_segments(log)
        current = _open_first(log) if segments else log.open("rb")
        if list_segments(log)[-1:] == segments[-1:]:
            return segments, current
        if current:
            current.close()


def _open_first(*paths: Path) -> io.BufferedReader | None:
    for path in paths:
        with suppress(FileNotFoundError):
            return path.open("rb")
    return None


def _records(file: io.BufferedReader, bad: BadLines) -> Iterator[Record]:
    number = 0
    try:
        for number, line in enumerate(_lines(_content(file)), start=1):
            try:
                if line is None:
                    raise ValueError(f"longer than {_MAX_LINE_BYTES >> 20} MiB")
                if not line.isspace():
                    yield decode_line(line)
            except ValueError as error:
                bad.add(file.name, number, str(error))
    except (zstandard.ZstdError, *GZIP_ERRORS):
        bad.add(file.name, number + 1, "the compressed file is damaged from here on")


def unzipped(file: io.BufferedReader) -> io.BufferedReader | gzip.GzipFile:
    """Reading a damaged one raises one of `GZIP_ERRORS`."""
    return gzip.GzipFile(fileobj=file, mode="rb") if file.peek(2)[:2] == b"\x1f\x8b" else file


def _content(file: io.BufferedReader) -> Iterator[bytes]:
    """The file's UTF-8 text, in pieces."""
    if file.peek(4).startswith(zstandard.FRAME_HEADER):
        return _decompressed(file)
    plain = unzipped(file)
    pieces = iter(lambda: plain.read1(_PIECE_BYTES), b"")
    if plain.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # PowerShell's `>`.
        return (text.encode() for text in codecs.iterdecode(pieces, "utf-16", "replace"))
    return pieces


def _decompressed(file: io.BufferedReader) -> Iterator[bytes]:
    """Unlike zstandard's own readers, this notices a file that is cut short."""
    frame = zstandard.ZstdDecompressor().decompressobj()
    rest = b""
    while piece := rest or file.read(1024):  # Little at a time: it may expand 30,000-fold.
        if frame.eof:
            frame = zstandard.ZstdDecompressor().decompressobj()
        yield frame.decompress(piece)
        rest = frame.unused_data
    if not frame.eof:
        raise zstandard.ZstdError("cut short")


def _lines(pieces: Iterator[bytes]) -> Iterator[bytes | None]:
    """Each line with its ending, or None in place of one that is too long to hold."""
    parts: list[bytes] = []
    size = 0
    for piece in pieces:
        for part in io.BytesIO(piece):
            size += len(part)
            if size <= _MAX_LINE_BYTES:
                parts.append(part)
            if part.endswith(b"\n"):
                yield b"".join(parts) if size <= _MAX_LINE_BYTES else None
                parts, size = [], 0
    if size:
        yield b"".join(parts) if size <= _MAX_LINE_BYTES else None
