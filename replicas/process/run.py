"""The folder of one run of an engine, through which its keeper and any gateway talk.

Keepers import this, so it needs only the standard library.
"""

import os
from contextlib import suppress
from pathlib import Path

SHARED_MEMORY = Path("/dev/shm")
_PREFIX = "run-"


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.mark = folder.name.removeprefix(_PREFIX)  # In its environment and its engine id.
        self.state = folder / "state.json"  # From the gateway, for its successor.
        self._orphan_s = folder / "orphan_s"  # From the gateway, for the keeper.
        self.status = folder / "status.json"  # From the keeper: `pid`, and at last `ending`.
        self.bell = folder / "bell"  # A pipe: a byte for each status, and closed with the keeper.
        self.tail = folder / "output"

    @classmethod
    def make(cls, home: Path) -> "Run":
        run = cls(home / f"{_PREFIX}{os.urandom(6).hex()}")
        run.folder.mkdir(mode=0o700)
        return run

    @classmethod
    def all_in(cls, home: Path) -> list["Run"]:
        return [cls(folder) for folder in sorted(home.glob(_PREFIX + "[0-9a-f]" * 12))]

    def write(self, file: Path, content: bytes) -> None:
        """A reader finds the old content or the new."""
        draft = file.with_suffix(".new")
        draft.touch(mode=0o600)
        draft.write_bytes(content)
        draft.replace(file)

    def orphan_s(self) -> float:
        try:
            return float(self._orphan_s.read_bytes())
        except (OSError, ValueError):
            return 0

    def set_orphan_s(self, seconds: float) -> None:
        self.write(self._orphan_s, str(seconds).encode())

    def free_memory(self) -> None:
        """vLLM leaves its host tier behind, in files that are named after the engine id."""
        for file in SHARED_MEMORY.glob(f"vllm_*{self.mark}*"):
            with suppress(OSError):
                file.unlink()

    def remove(self) -> None:
        with suppress(OSError):
            for file in self.folder.iterdir():
                file.unlink(missing_ok=True)
            self.folder.rmdir()
