"""Shows on a terminal how far each long job has come.

A job opens a `Bar` and sets its `done`, which costs it nearly nothing. A thread draws the bars,
but only within `shown`, and only once a job has lasted long enough for someone to wonder.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

_PATIENCE_S = 1.0
_REDRAW_S = 0.2


class Bar:
    """One job, for as long as its `with` block lasts. With no `total`, its bar only pulses."""

    def __init__(self, text: str, total: float | None = None, *, at_once: bool = False) -> None:
        """While a bar is drawn, `sys.stderr` is a stand-in that prints above the bars.

        A job that hands `sys.stderr` to a logger needs that from its start, and says `at_once`.
        """
        self.text, self.total = text, total
        self.done: float = 0
        self.due_at = monotonic() + (0 if at_once else _PATIENCE_S)
        self._screen = _screen

    def __enter__(self) -> Self:
        if self._screen:
            self._screen.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        if self._screen:
            self._screen.remove(self)

    @property
    def is_seen(self) -> bool:
        """Whether there is a terminal to draw it on."""
        return self._screen is not None


class _Screen:
    """The open bars. All are drawn once one is due, so a long job also shows its short parts."""

    def __init__(self) -> None:
        self._bars: dict[Bar, TaskID | None] = {}
        self._display: Progress | None = None
        self._drawing: threading.Thread | None = None
        self._changed = threading.Condition()

    def add(self, bar: Bar) -> None:
        with self._changed:
            self._bars[bar] = None
            self._draw()
            if self._drawing is None:
                self._drawing = threading.Thread(target=self._keep_drawing, daemon=True)
                self._drawing.start()

    def remove(self, bar: Bar) -> None:
        with self._changed:
            task = self._bars.pop(bar, None)
            if self._display and task is not None:
                self._display.remove_task(task)
            if not self._bars:
                self.clear()

    def clear(self) -> None:
        with self._changed:
            self._bars.clear()
            if self._display:
                self._display.stop()
            self._display = None
            self._changed.notify()

    def _keep_drawing(self) -> None:
        with self._changed:
            while self._bars:
                self._draw()
                self._changed.wait(_REDRAW_S)
            self._drawing = None

    def _draw(self) -> None:
        if self._display is None:
            if all(monotonic() < bar.due_at for bar in self._bars):
                return
            self._display = _new_display()
            self._display.start()
        for bar, task in self._bars.items():
            if task is None:
                task = self._bars[bar] = self._display.add_task(bar.text, total=bar.total)
            self._display.update(task, description=bar.text, total=bar.total, completed=bar.done)
        self._display.refresh()


def _new_display() -> "Progress":
    from rich import progress  # It is slow to load, and most commands never need it.
    from rich.console import Console

    return progress.Progress(
        progress.BarColumn(20),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=Console(file=sys.stderr),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    )


_screen: _Screen | None = None


@contextmanager
def shown(wanted: bool = True) -> Iterator[None]:
    """Draw the bars that are opened meanwhile, if they are `wanted` and stderr is a terminal."""
    global _screen
    can_draw = sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    before, screen = _screen, _Screen() if wanted and can_draw else None
    _screen = screen
    try:
        yield
    finally:
        _screen = before
        if screen:  # After an interrupt, a generator may still hold its bar open.
            screen.clear()
