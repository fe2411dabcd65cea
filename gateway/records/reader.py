"""Reading a log from its oldest record to its newest, while it may still be written."""

import codecs
import fcntl
import gzip
import io
import os
import re
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import zstandard

from prefixgate.gateway.records.record import Record, decode_line, ended_at
from prefixgate.gateway.timespec import unix_time
from prefixgate.replicas.progress_bars import Bar

# A prompt mostly repeats an earlier one, from further back than the default window reaches. With
# a sparse search of the last 32 MiB, the quickest ordinary level also makes the smaller files.
_COMPRESSION = zstandard.ZstdCompressionParameters.from_level(
    1,
    window_log=25,
    enable_ldm=True,
    ldm_hash_rate_log=10,
    ldm_hash_log=16,
    ldm_bucket_size_log=1,
    write_checksum=True,
)

GZIP_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error)

_MAX_LINE_BYTES = 32 << 20  # About 5 million ids.
_MAX_EXAMPLES = 5
_PIECE_BYTES = 1 << 16


# The rotated files of a log: `PATH.seg000001`, soon `PATH.seg000001.zst`. Higher is newer.
#
# Every step leaves each record in at least one whole file, so a crash at any point loses nothing.


@dataclass(frozen=True, slots=True)
class Segment:
    log: Path
    number: int

    @property
    def plain(self) -> Path:
        return Path(f"{self.log}.seg{self.number:06}")

    @property
    def packed(self) -> Path:
        return Path(f"{self.plain}.zst")

    @property
    def unfinished(self) -> Path:
        return Path(f"{self.packed}.tmp")

    def size(self) -> int:
        total = 0
        for file in (self.plain, self.packed, self.unfinished):
            with suppress(FileNotFoundError):
                total += file.stat().st_size
        return total

    def remove(self) -> None:
        for file in (self.plain, self.packed, self.unfinished):
            file.unlink(missing_ok=True)

    def compress(self) -> None:
        """Does nothing if it is done, or another process gets there first."""
        with suppress(FileNotFoundError), self.plain.open("r+b") as source:
            fcntl.flock(source, fcntl.LOCK_EX)
            if not self.plain.exists():
                return
            try:
                with open(self.unfinished, "wb", opener=_private) as target:
                    # zstandard lets go of the GIL for each piece that it compresses.
                    compressor = zstandard.ZstdCompressor(compression_params=_COMPRESSION)
                    compressor.copy_stream(source, target)
                    target.flush()
                    os.fsync(target.fileno())
                self.unfinished.replace(self.packed)
            finally:
                self.unfinished.unlink(missing_ok=True)
            self.plain.unlink()


def list_segments(log: Path) -> list[Segment]:
    """Oldest first."""
    name = re.compile(re.escape(log.name) + r"\.seg(\d{6,})(\.zst(\.tmp)?)?")
    try:
        found = [name.fullmatch(file.name) for file in log.parent.iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [Segment(log, number) for number in sorted({int(match[1]) for match in found if match})]


def prune(segments: list[Segment], room: int) -> None:
    """Remove the oldest of `segments` until the rest fit in `room` bytes."""
    for segment in reversed(segments):
        room -= segment.size()
        if room < 0:
            segment.remove()


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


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
        with Bar("Reading the token log", len(segments) + 1) as bar:
            for segment in segments:
                if rotated := _open_first(segment.plain, segment.packed):
                    with rotated:
                        yield from _records(rotated, bad, bar)
            if current:
                yield from _records(current, bad, bar)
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


def _records(file: io.BufferedReader, bad: BadLines, bar: Bar) -> Iterator[Record]:
    """The bar counts files, since each holds about as much however well it is compressed."""
    number, before = 0, bar.done
    size = os.fstat(file.fileno()).st_size if bar.is_seen and file.seekable() else 0
    try:
        for number, line in enumerate(_lines(_content(file)), start=1):
            if size:
                bar.done = before + min(file.tell() / size, 1)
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


# Finding records by the names that people have for them, and by what they are about.


@dataclass(slots=True)
class Matches:
    count: int = 0
    newest: deque[Record] = field(default_factory=lambda: deque(maxlen=5))  # Newest last.


def find_records(records: Iterable[Record], names: Sequence[str]) -> dict[str, Matches]:
    """For each name, the record with that id, or else those that a client knows by it.

    A client chooses its own ids, so one must never hide the record whose id it copies.
    """
    by_id = {name: Matches() for name in names}
    by_client = {name: Matches() for name in names}
    for record in records:
        known = {record.request_id, record.reply_id or _engines_id(record), record.custom_id}
        for matches in (by_id.get(record.id), *(by_client.get(name or "") for name in known)):
            if matches:
                matches.count += 1
                matches.newest.append(record)
    return {name: by_id[name] if by_id[name].count else by_client[name] for name in names}


def _engines_id(record: Record) -> str:
    """What vLLM called a reply, for the records of releases that did not note it."""
    return f"{'cmpl' if record.route == '/v1/completions' else 'chatcmpl'}-{record.request_id}"


@dataclass(slots=True, frozen=True)
class Selection:
    since: float | None = None  # Unix time. `until` is not included.
    until: float | None = None
    model: str | None = None  # Or an adapter.
    key: str | None = None
    by_end: bool = False  # The period holds a request's end, and not its arrival.

    def __contains__(self, record: Record) -> bool:
        if self.model not in (None, record.model) and self.model != record.adapter:
            return False
        if self.key not in (None, record.key):
            return False
        if self.since is None and self.until is None:
            return True
        if (time := ended_at(record) if self.by_end else unix_time(record.time)) is None:
            return False
        is_early = self.since is not None and time < self.since
        return not is_early and (self.until is None or time < self.until)
