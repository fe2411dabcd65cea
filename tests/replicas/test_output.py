"""Keeping and explaining an engine's output."""

from io import BytesIO

import pytest

from prefixgate.replicas.launch.output import Output, copy_output


def output_of(data, path):
    tail = next(folder for folder in path.parents if folder.is_dir()) / "tail"
    copy_output(BytesIO(data), "the-key", path, tail)
    return Output(tail)


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory.", "ran out of memory"),
        ("ValueError: Free memory on device is less than desired GPU memory", "ran out of memory"),
        ("RepositoryNotFoundError: 401 Client Error", "was not found"),
        ("OSError: You are trying to access a gated repo.", "is gated"),
        ("vllm: error: unrecognized arguments: --x", "rejected a flag"),
    ],
)
def test_a_common_cause_is_quoted_from_above_the_traceback_with_a_hint(tmp_path, line, hint):
    text = output_of(line.encode() + b"\n  File x" * 200 + b"\nthe end", tmp_path / "log").explain(
        "log"
    )
    assert line in text
    assert "the end" in text
    assert hint in text.splitlines()[-1]
    assert len(text.splitlines()) < 20


def test_a_mention_of_gated_repos_in_the_hubs_not_found_error_is_no_hint(tmp_path):
    data = b"Repository Not Found for url\nIf you are trying to access a private or gated repo, ..."
    assert "was not found" in output_of(data, tmp_path / "log").explain("log")


def test_a_healthy_engines_chatter_is_neither_a_cause_nor_its_last_word(tmp_path):
    fits = b"Auto-fit max_model_len: 8192 fits in available KV cache memory (0.56 GiB CPU)"
    output = output_of(
        fits + b'\n- "GET /health HTTP/1.1" 200 OK\n- "GET /is_paused HTTP/1.1" 404' * 20,
        tmp_path / "log",
    )
    assert output.explain("log").endswith(fits.decode())


def test_quoted_output_is_short_and_free_of_terminal_codes(tmp_path):
    output = output_of(b"x" * 100_000 + b"\n10%\r\x1b[31m90%\x07 \xff\n", tmp_path / "log")
    assert output.last_line() == "90% \ufffd"
    assert len(output.explain("log")) < 4000
    assert "Hint" not in output.explain("log")


def test_the_files_are_rotated_under_a_cap(tmp_path, monkeypatch):
    monkeypatch.setattr("prefixgate.replicas.launch.output._FILE_BYTES", 1000)
    output_of(b"".join(b"line %d\n" % n for n in range(1000)), tmp_path / "log")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log", "log.1", "log.2", "tail"]
    assert max(path.stat().st_size for path in tmp_path.glob("log*")) <= 1000
    assert (tmp_path / "log").read_text().endswith("line 999\n")


def test_a_file_that_cannot_be_written_does_not_hide_the_last_lines(tmp_path):
    (tmp_path / "file").touch()
    assert output_of(b"one\ntwo\n", tmp_path / "file/log").last_line() == "two"
