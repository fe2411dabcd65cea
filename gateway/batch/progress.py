"""Counts a batch's results, and shows them: as a bar on a terminal, else as a line now and then."""

import logging
from datetime import timedelta
from time import monotonic

from rich import progress as rich
from rich.console import Console

_log = logging.getLogger(__name__)

_LINE_EVERY_S = 10


class Progress:
    def __init__(self) -> None:
        self.total = self.succeeded = self.failed = 0
        self._prompt_tokens = self._cached_tokens = 0
        self._earlier = 0  # Lines settled before this run sent anything.
        self._started = self._shown = monotonic()
        console = Console(stderr=True)
        self._bar = rich.Progress(
            rich.BarColumn(20),
            rich.TextColumn("{task.description}"),
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=not console.is_interactive,
        )
        self._task = self._bar.add_task("Reading the input", total=None)

    def open(self) -> None:
        """On a terminal it replaces `sys.stderr`, so that log lines appear above the bar."""
        self._bar.start()

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def begin(self) -> None:
        """Sending starts now: speed is counted from here."""
        self._earlier = self.succeeded + self.failed
        self._started = self._shown = monotonic()

    def count_tokens(self, prompt: int | None, cached: int | None) -> None:
        if prompt and cached is not None:
            self._prompt_tokens += prompt
            self._cached_tokens += cached

    def show(self) -> None:
        now, done = monotonic(), self.succeeded + self.failed
        text = self.summary()
        if self._earlier < done < self.total:
            left_s = (self.total - done) * (now - self._started) / (done - self._earlier)
            text += f", {timedelta(seconds=round(left_s))} left"
        self._bar.update(self._task, description=text, total=self.total, completed=done)
        if self._bar.disable and now - self._shown >= _LINE_EVERY_S:
            self._shown = now
            _log.info("%s.", text)

    def summary(self) -> str:
        text = f"{self.succeeded:,} of {self.total:,} succeeded, {self.failed:,} failed"
        if self._prompt_tokens:
            text += f", {self._cached_tokens / self._prompt_tokens:.1%} of prompt tokens cached"
        return text
