import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixgate.gateway.batch.lines import BadBatchFiles, BadLine, BatchRequest, read_lines
from tests.gateway.batch.files import request

BODY = '{"prompt": "é 😀 \u2028 \\u00e9",  "top_p":1.0e0}'
LINE = '{"custom_id": "ü", "method": "POST", "url": "/v1/completions", "body": ' + BODY + "}"


def read(data, max_bytes=1 << 20):
    return list(read_lines(io.BufferedReader(io.BytesIO(data)), max_bytes))


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_any_encoding_and_line_end_gives_the_same_body_bytes(encoding, end):
    lines = read(end.join([LINE, "", " \t", "\ufeff" + LINE]).encode(encoding))
    assert [(line.line, line.custom_id, line.body.raw) for line in lines] == [
        (1, "ü", BODY.encode()),
        (4, "ü", BODY.encode()),
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"{", "not valid JSON"),
        (b"[]", "not a JSON object"),
        (b'{"custom_id": "\xe9"}', "Save the file as UTF-8"),
        (b'{"body": ' + b"[" * 5000, "nested too deeply"),
        (b"x" * 30_000, "max_body_mb"),
        (request(7.5), "`custom_id` must be a string"),
        (request(""), "`custom_id` must be a string"),
        (request("a") | {"method": "GET"}, "must be POST"),
        (request("a", "/reset_prefix_cache"), "/v1/chat/completions"),
        (request("a") | {"body": "{}"}, "must be a JSON object"),
        (request("a", stream="true"), "cannot stream"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_names_its_cause_and_spoils_no_other(line, cause):
    data = line if isinstance(line, bytes) else json.dumps(line).encode()
    bad, good = read(data + b"\n" + LINE.encode(), max_bytes=10_000)
    assert cause in bad.message
    assert (bad.line, good.line, good.body.raw) == (1, 2, BODY.encode())


def test_a_file_cut_inside_a_character_keeps_its_whole_lines():
    good, bad = read(f"{LINE}\n{LINE}".encode("utf-16")[:-1])
    assert (type(good), type(bad), bad.line) == (BatchRequest, BadLine, 2)


def test_what_only_python_writes_is_left_to_the_engine():
    (line,) = read(json.dumps(request("\ud83d", prompt="\ud83d", top_p=float("inf"))).encode())
    assert line.custom_id == line.body.fields["prompt"] == "\ud83d"
    assert line.body.fields["top_p"] == float("inf")


def test_the_digest_follows_the_request_and_not_its_spelling():
    one = request("a", prompt="é")
    spellings = [json.dumps(one), json.dumps(one, sort_keys=True, ensure_ascii=False)]
    first, same, other = read("\n".join([*spellings, json.dumps(request("a"))]).encode())
    assert first.digest == same.digest != other.digest


@given(st.binary(max_size=40), st.integers(0, len(LINE)))
def test_damage_gives_bad_lines_and_never_an_exception(noise, at):
    whole = LINE.encode()
    lines = read(b"%b\n%b%b%b\n%b" % (whole, whole[:at], noise, whole[at:], whole))
    assert lines[0].digest == lines[-1].digest


@pytest.mark.parametrize(
    "change",
    [{"method": "post"}, {"custom_id": 7}, {"url": "/completions"}, {"url": "v1/completions/"}],
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_line_as_people_write_it_is_the_clean_one(change, pack):
    (clean,), (typed,) = (read(pack(json.dumps(request("7") | it).encode())) for it in ({}, change))
    assert (typed.custom_id, typed.digest) == ("7", clean.digest)


def test_a_damaged_gzip_file_is_named():
    with pytest.raises(BadBatchFiles, match="gzip"):
        read(gzip.compress(LINE.encode())[:-9])
