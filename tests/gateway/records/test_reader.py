import json
from pathlib import Path

import pytest
import zstandard

from prefixgate.gateway.records import reader
from prefixgate.gateway.records.reader import BadLines, Segment, read_records
from prefixgate.gateway.records.record import PromptUnpacker, Record, encode_line
from tests.gateway.records.records import record, save

# Never regenerate it: logs like it are on users' disks.
VERSION_1 = Path(__file__).with_name("version1.jsonl")
A, B = encode_line(record("a")), encode_line(record("b"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tokens.jsonl"


def read(path):
    bad = BadLines()
    return [record.id for record in read_records(path, bad)], bad


def test_a_version_1_log_opens_whole():
    written = [json.loads(line) for line in VERSION_1.read_text(encoding="utf-8").splitlines()]
    opened = [json.loads(encode_line(record)) for record in read_records(VERSION_1)]
    assert len(opened) == len(written) == 4
    assert all(new | old == new for old, new in zip(written, opened, strict=True))
    assert opened[-1]["id"] == written[-1]["request_id"]


def test_every_field_is_documented():
    page = (Path(__file__).parents[3] / "docs/reference/token-log.md").read_text(encoding="utf-8")
    assert [field for field in Record.__struct_fields__ if f"`{field}`" not in page] == []


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + A + B,
        (A + B).replace(b"\n", b"\r\n"),
        (A + B).decode().encode("utf-16"),
        b"\n" + A + b" \n" + B.rstrip(),
        A.replace(b'"warnings":[]', b'"warnings":["new"],"added":{"a":1}') + B,
        A.replace(b"request-a", rb"cut \ud83e") + B,
        A.replace(b'"status":200', b'"status":200.0') + B,
        zstandard.compress(A) + zstandard.compress(B),
    ],
    ids=["bom", "crlf", "utf-16", "blanks", "unknown", "surrogate", "float", "two-frames"],
)
def test_other_spellings_read_as_the_clean_log(path, content):
    path.write_bytes(content)
    assert read(path) == (["a", "b"], BadLines())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (A[:40], "not a whole JSON record"),
        (b"\0\xff\xfe", "not a whole JSON record"),
        (b"[1]", "not a record"),
        (A.replace(b"200", b'"ok"').rstrip(), "$.status"),
        (A.replace(b'"v":1', b'"v":2').rstrip(), "newer prefixgate"),
        (b" " * 2000 + b"{}", "longer than"),
    ],
    ids=range(6),
)
def test_a_bad_line_is_skipped_and_named(path, line, cause, monkeypatch):
    monkeypatch.setattr(reader, "_MAX_LINE_BYTES", 1000)
    path.write_bytes(A + line + b"\n" + B)
    found, bad = read(path)
    assert (found, bad.count) == (["a", "b"], 1)
    assert bad.examples[0].startswith(f"{path}, line 2: ")
    assert cause in bad.examples[0]


def test_rotated_files_come_first_and_once_each(path):
    Segment(path, 999_999).packed.write_bytes(zstandard.compress(A))
    Segment(path, 1_000_000).packed.write_bytes(zstandard.compress(B))
    Segment(path, 1_000_000).plain.write_bytes(B)
    assert read(save(path, [record("c")])) == (["a", "b", "c"], BadLines())


@pytest.mark.parametrize("damage", [lambda data: data[:-5], lambda data: data[:4] + b"\xff" * 50])
def test_a_damaged_rotated_file_is_reported_and_the_rest_read(path, damage):
    Segment(path, 1).packed.write_bytes(damage(zstandard.compress(A)))
    found, bad = read(save(path, [record("c")]))
    assert (found, bad.count) == (["c"], 1)


def test_a_rotation_during_a_read_hides_nothing(path):
    save(Segment(path, 1).plain, [record("a")])
    save(Segment(path, 2).plain, [record("b")])
    records = read_records(save(path, [record("c")]))
    assert next(records).id == "a"
    path.rename(Segment(path, 3).plain)
    for number in (2, 3):
        Segment(path, number).compress()
    assert [record.id for record in records] == ["b", "c"]


def test_prompts_that_share_slices_are_unpacked_as_each_would_be_alone():
    unpacker, long = PromptUnpacker(max_bytes=1 << 14), list(range(3000))
    prompts = [long[:1000], long, [*long[:700], 9, *long[701:]], [], long, long[:1000]]
    for ids in prompts:
        unpacked = unpacker.ids_of(record("a", ids))
        assert unpacked.tolist() == ids
        unpacked.reverse()  # What a caller does with its ids must not reach later prompts.
    for bad in (None, [*long, -1], [*long, 1 << 32], [*long, "x"], [long]):
        assert unpacker.ids_of(record("a", bad)) is None
