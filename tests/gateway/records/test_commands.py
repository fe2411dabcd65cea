import json
import re
from array import array
from itertools import zip_longest

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from prefixgate.gateway.records.record import TokenizerName, first_difference, unpack_ids
from prefixgate.replicas.tokenizer_files import tokenizer_folder
from prefixgate.routing.prompt.tokenizer import Tokenizer
from tests.gateway.records.records import record, run, save

TOKENIZER = Tokenizer.from_folder(tokenizer_folder("sim"))


@pytest.fixture
def on_log(tmp_path):
    return lambda records, *words: run(*words, "--log", save(tmp_path / "log", records))


def said(name, text, **fields):
    return record(name, TOKENIZER.encode(text, False), tokenizer=TokenizerName("sim"), **fields)


def test_explain_shows_the_text_the_scores_and_the_cache(on_log):
    candidates = [
        {"in_flight": 1, "replica": "m-0", "score": 0.25},
        {"replica": "m-1", "score": 1.5, "in_flight": 0, "new_term": 42},
    ]
    logged = said(
        "a",
        "Red kite\nflies",
        decision={"policy": "cost", "candidates": candidates},
        expected_cached_tokens=16,
        warnings=["tokenizer_drift"],
        details={"tokenizer_drift": {"position": 5}},
    )
    shown = on_log([logged], "explain", "request-a").stdout
    for part in ("Red kite\nflies", "expected 16, actual 0", "from token 5 on"):
        assert part in shown
    assert re.search(r"new_term\n\* +m-0 +0.25 +1\n +m-1 +1.5 +0 +42\n", shown)
    data = json.loads(on_log([logged], "explain", "a", "--json").stdout)
    assert (data["text"], data["decision"]) == ("Red kite\nflies", logged.decision)


@pytest.mark.parametrize("tokenizer", [None, TokenizerName("/no/such/folder")])
def test_without_a_tokenizer_ids_are_shown_and_the_reason_given(on_log, tokenizer):
    records = [record("a", TOKENIZER.encode("kite", False), tokenizer=tokenizer)]
    result = on_log(records, "explain", "a")
    assert " ".join(map(str, TOKENIZER.encode("kite", False))) in result.stdout
    assert "Using ids, not text" in result.stderr
    assert "kite" in on_log(records, "explain", "a", "--tokenizer", "sim").stdout


@pytest.mark.parametrize("flags", [[], ["--json"]])
@pytest.mark.parametrize("words", [["explain", "r"], ["diff", "r", "r"], ["report"]])
def test_nothing_from_a_client_can_drive_the_terminal(on_log, words, flags):
    text = "\x1b[2J\x9b\x7f\u202e\r[bold]x"
    decision = {"policy": text, "candidates": [{text: text}, text]}
    fields = {"request_id": "r", "model": text, "warnings": [text], "decision": decision}
    records = [said(text + end, text + end, replica=text + end, **fields) for end in "ab"]
    shown = on_log(records, *words, *flags).output
    assert shown.replace("\n", "").isprintable()
    assert "[bold]x" in shown


def test_a_repeated_request_id_means_its_newest_record_and_never_hides_a_record_id(on_log):
    records = [record("a", request_id="r"), record("b", request_id="r"), record(1, request_id="a")]
    result = on_log(records, "explain", "r", "--json")
    assert json.loads(result.stdout)["id"] == "b"
    assert "a, b" in result.stderr
    assert json.loads(on_log(records, "explain", "a", "--json").stdout)["id"] == "a"
    compared = json.loads(on_log(records, "diff", "r", "r", "--json").stdout)["records"]
    assert [side["id"] for side in compared] == ["a", "b"]


@pytest.mark.parametrize(("ids", "at"), [([1, 9, 3], 1), ([1, 2], 2), ([1, 2, 3], None), ([0], 0)])
def test_diff_gives_the_index_of_the_first_difference(on_log, ids, at):
    result = on_log([record("a", [1, 2, 3]), record("b", ids)], "diff", "a", "b", "--json")
    assert (result.exit_code, json.loads(result.stdout)["first_difference"]) == (0, at)


def test_diff_marks_the_place_in_the_text_and_names_other_reasons_for_a_miss(on_log):
    records = [said("a", "It is\n1 now"), said("b", "It is\n2 now", salt_digest="f00")]
    shown = on_log(records, "diff", "a", "b").stdout
    for part in (r"It is\n⟦here⟧1 now", r"It is\n⟦here⟧2 now", "salt_digest: None and f00"):
        assert part in shown


@pytest.mark.parametrize(("replica", "emptied"), [("m-0", True), ("m-1", False)])
def test_diff_speaks_of_an_emptied_cache_only_for_one_replica(on_log, replica, emptied):
    first = record("a", replica="m-0", emptied_at=1.5)
    shown = on_log([first, record("b", replica=replica, emptied_at=2.5)], "diff", "a", "b").stdout
    assert ("cache was emptied between" in shown) == emptied
    assert "emptied_at" not in shown


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["explain", "nope"], 1, "no record or request with id nope"),
        (["diff", "a", "none"], 1, "has no ids (sampled_out)"),
        (["explain", "a", "--tokenizer", "/no/such/folder"], 2, "neither a folder nor a hub id"),
        (["explain", "none"], 0, "has no prompt ids"),
    ],
)
def test_what_cannot_be_shown_is_said_plainly(on_log, words, code, message):
    result = on_log([record("a"), record("none", None, warnings=["sampled_out"])], *words)
    assert result.exit_code == code
    assert message in result.output


def test_a_missing_log_or_another_kind_of_file_exits_with_2(tmp_path):
    path = tmp_path / "log"
    assert "cannot read" in run("report", "--log", path).stderr
    path.write_text("models: []")
    result = run("report", "--log", path)
    assert (result.exit_code, "line 1" in result.stderr) == (2, True)


@given(*[st.lists(st.integers(0, 2), max_size=70)] * 3)
def test_the_first_difference_is_the_length_of_the_common_start(start, one, other):
    first, second = start + one, start + other
    expected = next((n for n, (a, b) in enumerate(zip_longest(first, second)) if a != b), None)
    assert first_difference(array("I", first), array("I", second)) == expected


def test_long_lists_of_ids_unpack_whole_and_other_values_not_at_all():
    ids = list(range(150_000))
    assert unpack_ids(Raw(json.dumps(ids).encode())).tolist() == ids
    assert [unpack_ids(Raw(raw)) for raw in (b"null", b"[-1]", b'["a"]', b"7")] == [None] * 4
