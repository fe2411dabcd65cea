import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixgate.gateway.body import MAX_VALUES, REMOVE, Body
from prefixgate.gateway.errors import ApiError

NAMES = st.sampled_from(["a", "b", "}", '"', "é", "\ud83e"])
VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | NAMES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)
OBJECTS = st.dictionaries(NAMES, VALUES)
CHANGES = st.dictionaries(NAMES, VALUES | st.just(REMOVE), max_size=3)


@given(OBJECTS, CHANGES, CHANGES, st.sampled_from([None, 1]), st.sampled_from(["utf-8", "utf-16"]))
def test_an_edited_body_is_the_original_with_the_changes(fields, first, extra, indent, encoding):
    body = Body((json.dumps(fields, indent=indent) + "\n").encode(encoding))
    original, body = body, body.edited(first)
    assert json.loads(original.encode({})) == original.fields == fields
    expected = {k: v for k, v in {**fields, **first, **extra}.items() if v is not REMOVE}
    members = json.loads(body.encode(extra), object_pairs_hook=list)
    assert len(members) == len(expected), "a key is repeated"
    assert json.loads(body.encode(extra)) == expected


def test_replacing_a_field_keeps_the_spelling_of_the_others():
    body = Body(b'{"a": 1.50e1, "b": false, "c": {"z": "\\u00e9", "y": 1}}')
    assert body.encode({"b": True}) == b'{"a":1.50e1,"b":true,"c":{"z": "\\u00e9", "y": 1}}'


@pytest.mark.parametrize(
    ("raw", "status", "cause"),
    [
        (b"", 400, "not valid JSON"),
        (b'{"a": 1', 400, "not valid JSON"),
        (b'{"a": "\xff"}', 400, "not valid JSON"),
        (b"[1]", 400, "object"),
        (b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}", 400, "nested"),
        (b'{"a":[' + b"[]," * (MAX_VALUES // 2) + b"0]}", 413, "values"),
    ],
    ids=range(6),
)
def test_a_body_that_cannot_be_used_says_why(raw, status, cause):
    with pytest.raises(ApiError, match=cause) as caught:
        Body(raw)
    assert caught.value.status == status


@pytest.mark.parametrize("odd", [b"1e999", b"NaN", b'"\\ud83e"'])
def test_adding_to_json_that_only_python_reads_keeps_its_spelling(odd):
    raw = b'{"y": 1.10, "x": %b' % odd
    assert Body(raw + b"}").encode({"z": 1}) == raw + b',"z":1}'


def test_commas_count_as_values_only_outside_strings():
    text = '\\"' + "," * 4_100_000 + "\\"
    assert Body(json.dumps({"prompt": text}).encode()).fields["prompt"] == text
    with pytest.raises(ApiError, match="values"):
        Body(json.dumps({"prompt": '"\\', "ids": [0] * 4_100_000}).encode())
