import fcntl
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from prefixgate.config.errors import SettingsError
from prefixgate.config.settings import TokenLogSettings
from prefixgate.gateway.records import writer
from prefixgate.gateway.records.reader import BadLines, read_records
from prefixgate.gateway.records.record import TokenizerName, decode_line, encode_line
from prefixgate.gateway.records.writer import TokenLog
from tests.gateway.records.records import record, save, time_of
from tests.support.waiting import wait_until

PREAMBLE = """
import sys
from prefixgate.config.settings import TokenLogSettings
from prefixgate.gateway.records.writer import TokenLog
from tests.gateway.records.records import record
from tests.support.waiting import wait_until
log = TokenLog(TokenLogSettings(path=sys.argv[1], max_total_mb=1))
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tokens.jsonl"


@pytest.fixture
def start(path):
    logs = []

    def start(path=path, **settings):
        logs.append(TokenLog(TokenLogSettings(path=str(path), **settings)))
        return logs[-1]

    yield start
    for log in logs:
        log.close()


def program(code, *arguments, **options):
    command = [sys.executable, "-c", PREAMBLE + code, *map(str, arguments)]
    return subprocess.Popen(command, cwd=Path(__file__).parents[3], text=True, **options)


def names(path, bad_lines=0):
    bad = BadLines()
    found = [record.id for record in read_records(path, bad)]
    assert bad.count == bad_lines
    return found


def test_a_record_reaches_a_private_file_without_a_close(start, tmp_path):
    path = tmp_path / "new" / "folder" / "tokens.jsonl"
    log = start(path)
    log.write(record("a", second=7))
    wait_until(lambda: log.written == 1 and log.oldest_time == time_of(7))
    assert json.loads(path.read_text())["prompt_token_ids"] == [1, 2, 3]
    assert path.stat().st_mode & 0o777 == 0o600


def test_an_open_file_is_made_private(start, path):
    path.touch(0o644)
    start()
    assert path.stat().st_mode & 0o777 == 0o600


def test_rotation_keeps_the_newest_records_in_order_under_the_cap(start, path):
    log = start(max_total_mb=0.25)
    generator = random.Random(0)
    for n in range(600):
        log.write(record(n, [generator.randrange(10**5) for _ in range(300)], second=n))
    log.close()
    kept, files = names(path), list(path.parent.iterdir())
    assert kept == [str(n) for n in range(600 - len(kept), 600)]
    assert 2**17 < sum(file.stat().st_size for file in files) <= 2**18
    assert {file.suffix for file in files} == {".jsonl", ".zst"}
    assert {file.stat().st_mode & 0o777 for file in files} == {0o600}
    assert (log.written, log.dropped, log.oldest_time) == (600, 0, time_of(int(kept[0])))


def test_a_burst_loses_nothing_that_fits_once_compressed(start, path):
    log = start(max_total_mb=0.1)
    for n in range(1000):
        log.write(record(n))
    log.close()
    assert len(names(path)) == 1000


def test_a_line_torn_by_a_crash_spoils_no_other(start, path):
    path.write_bytes(encode_line(record("a")) + encode_line(record("b"))[:50])
    log = start()
    log.write(record("c"))
    log.close()
    assert names(path, bad_lines=1) == ["a", "c"]


def test_a_rotation_cut_off_by_a_crash_is_finished(start, path):
    save(Path(f"{path}.seg000001"), [record("a")])
    Path(f"{path}.seg000001.zst.tmp").write_bytes(b"half")
    unrelated = save(Path(f"{path}.20260105"), [record("mine")])
    assert names(path) == ["a"]
    start().close()
    assert set(path.parent.iterdir()) == {path, Path(f"{path}.seg000001.zst"), unrelated}
    assert names(path) == ["a"]


@pytest.mark.parametrize("remove", [Path.unlink, lambda path: path.rename(f"{path}.old")])
def test_a_file_deleted_or_moved_is_started_again(start, path, remove):
    log = start()
    log.write(record("a"))
    wait_until(lambda: log.written)
    remove(path)
    log.write(record("b"))
    log.close()
    assert names(path) == ["b"]


def test_processes_that_share_a_path_lose_and_mix_nothing(path):
    code = """
print(flush=True), input()
for n in range(600):
    log.write(record(f"{sys.argv[2]}{n}", [7] * 1000))
    wait_until(lambda: n - log.written < 100, every=0.001)
log.close()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with program(code, path, "a", **pipes) as a, program(code, path, "b", **pipes) as b:
        a.stdout.readline(), b.stdout.readline()
        for process in (a, b):
            print(file=process.stdin, flush=True)
    found = names(path)
    for prefix in "ab":
        assert [name for name in found if name[0] == prefix] == [f"{prefix}{n}" for n in range(600)]


def test_a_disk_that_fills_in_mid_line_costs_whole_records_until_there_is_room(path):
    code = """
import resource
unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (4000, unlimited[1]))
for n in range(5):
    log.write(record(n, [7] * 300))
    wait_until(lambda: log.written + log.dropped > n)
resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
log.write(record("later"))
log.close()
print(log.written, log.dropped)
"""
    out, errors = program(code, path, stdout=subprocess.PIPE, stderr=subprocess.PIPE).communicate()
    assert (out, errors.count("dropping records")) == ("3 3\n", 1)
    assert names(path) == ["0", "1", "later"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_device_that_takes_nothing_costs_records_and_one_warning(start, caplog):
    log = start("/dev/full")
    for n in range(3):
        log.write(record(n))
        wait_until(lambda n=n: log.dropped > n)
    assert log.written == 0
    assert caplog.text.count("No space left") == 1


def test_standard_output_is_written_and_never_rotated(path):
    code = "for n in range(200): log.write(record(n, [7] * 1000))\nlog.close()"
    with path.open("w") as out:
        program(code, "/dev/stdout", stdout=out).wait()
    assert (len(names(path)), list(path.parent.iterdir())) == (200, [path])


def test_a_stalled_disk_fills_a_bounded_queue_and_blocks_nobody(start, path, monkeypatch):
    monkeypatch.setattr(writer, "_MAX_QUEUE_BYTES", 10 * len(encode_line(record(10))))
    log = start()
    with path.open() as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        for n in range(10, 50):
            log.write(record(n))
        assert (log.written, log.dropped) == (0, 30)
    wait_until(lambda: log.written == 10)
    log.write(record(99))
    log.close()
    assert names(path) == [*map(str, range(10, 20)), "99"]


def test_a_path_that_cannot_be_opened_is_a_settings_error(start, path):
    os.mkfifo(path)
    for unusable in (path.parent, path, path / "below"):
        with pytest.raises(SettingsError, match=r"token_log\.path: cannot write"):
            start(unusable)


def test_settings_change_between_one_record_and_the_next(start, path):
    other = path.with_name("other.jsonl")
    log = start(enabled=False)
    log.write(record("off"))
    assert not path.exists()
    for name, settings in [("a", {"path": str(path)}), ("b", {"path": str(other)})]:
        log.configure(TokenLogSettings(**settings))
        log.write(record(name))
    with pytest.raises(SettingsError):
        log.configure(TokenLogSettings(path=str(path.parent), sample=0))
    log.write(record("c"))
    log.configure(TokenLogSettings(enabled=False))
    log.write(record("off"))
    log.close()
    assert (names(path), names(other), log.dropped) == (["a"], ["b", "c"], 0)
    assert "sampled_out" not in other.read_text()


def test_sampling_drops_ids_and_never_records(start, path):
    log = start(sample=0.5, output_ids=True)
    same = record("a", output_token_ids=Raw(b"[4]"))
    for _ in range(100):
        log.write(same)
    log.close()
    fields = ("prompt_token_ids", "output_token_ids", "ids_from", "warnings", "prompt_tokens")
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert len(lines) == 100
    assert {json.dumps([line[field] for field in fields]) for line in lines} == {
        '[[1, 2, 3], [4], "engine", [], 3]',
        '[null, null, null, ["sampled_out"], 3]',
    }


def test_output_ids_are_left_out_by_default(start, path):
    log = start()
    log.write(record("a", output_token_ids=Raw(b"[4]")))
    log.close()
    assert json.loads(path.read_text())["output_token_ids"] is None


def test_a_record_that_cannot_be_written_is_counted_and_raises_nothing(start):
    log, endless = start(), {}
    endless["self"] = endless
    log.write(record("a", details=endless))
    log.close()
    log.write(record("late"))
    assert (log.written, log.dropped) == (0, 2)


@given(st.text(st.characters() | st.sampled_from("\n\r\ud83e\udd8a")))
def test_any_text_and_any_spacing_of_ids_give_one_line_of_strict_json(text):
    line = encode_line(
        record(
            "a",
            request_id=text,
            details={text: [text]},
            tokenizer=TokenizerName(text),
            prompt_token_ids=Raw(b"[1,\r\n 2]"),
        )
    )
    assert len(line.splitlines()) == 1
    parsed = json.loads(line.decode())
    assert parsed["prompt_token_ids"] == [1, 2]
    assert parsed["request_id"].encode() == decode_line(line).tokenizer.source.encode()
    assert parsed["request_id"] == text or not set("\ud83e\udd8a").isdisjoint(text)
