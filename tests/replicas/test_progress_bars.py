import os
import select
import sys
import threading

import pytest

from prefixgate.gateway.records.reader import read_records
from prefixgate.gateway.records.record import Record, encode_line
from prefixgate.replicas import progress_bars
from prefixgate.replicas.progress_bars import Bar, shown

SHOW_CURSOR = "\x1b[?25h"


class Terminal:
    def __init__(self):
        self._screen, device = os.openpty()
        self.file = os.fdopen(device, "w")

    def read_until(self, text):
        seen = b""
        while text.encode() not in seen:
            assert select.select([self._screen], [], [], 30)[0], seen
            seen += os.read(self._screen, 1 << 16)
        return seen.decode(errors="replace")

    def close(self):
        self.file.close()
        os.close(self._screen)


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress_bars, "_PATIENCE_S", 0.01)
    monkeypatch.setattr(progress_bars, "_REDRAW_S", 0.01)
    terminal = Terminal()
    yield terminal
    terminal.close()


def test_a_long_job_and_its_parts_are_drawn_and_then_cleared(terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal.file)
    with shown(), Bar("the [bold]whole", 4) as whole:
        whole.done = 1
        assert "the [bold]whole" in terminal.read_until("25%") + terminal.read_until("whole")
        with Bar("a part"):
            terminal.read_until("a part")
    terminal.read_until(SHOW_CURSOR)
    assert sys.stderr is terminal.file


def test_a_short_job_shows_nothing(terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal.file)
    monkeypatch.setattr(progress_bars, "_PATIENCE_S", 1000)
    with shown(), Bar("short") as bar:
        assert bar.is_seen
    print("end", file=sys.stderr, flush=True)
    assert terminal.read_until("end").startswith("end")


def test_without_a_terminal_nothing_is_drawn_and_no_thread_starts(capsys):
    threads = set(threading.enumerate())
    with shown(), Bar("piped", at_once=True) as bar:
        assert not bar.is_seen
        assert set(threading.enumerate()) <= threads
    assert capsys.readouterr() == ("", "")


def test_a_log_shows_how_much_is_read_and_an_interrupt_restores_the_terminal(
    terminal, monkeypatch, tmp_path
):
    record = Record(id="a", time="", request_id="a", route="", model=None, status=200)
    for name in ("log.seg000001", "log"):
        (tmp_path / name).write_bytes(encode_line(record))
    monkeypatch.setattr(sys, "stderr", terminal.file)
    with shown():
        records = read_records(tmp_path / "log")
        next(records)
        terminal.read_until("50%")
    terminal.read_until(SHOW_CURSOR)
    assert len(list(records)) == 1
