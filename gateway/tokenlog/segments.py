"""The rotated files of a log: `PATH.seg000001`, soon `PATH.seg000001.zst`. Higher is newer.

Every step leaves each record in at least one whole file, so a crash at any point loses nothing.
"""

import fcntl
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import zstandard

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
