"""A log by session: `prefixgate sessions`, and what `report` makes of a session's turns."""

import json

import pytest

from prefixgate.gateway.records.analysis.sessions import summarise, turns_of
from prefixgate.gateway.records.record import TokenizerName
from tests.gateway.records.records import record, run, save
from tests.gateway.records.test_report import TOKENIZER, fresh, losses, prose, report

SYSTEM, FILE = fresh("system", 320), fresh("file", 1600)


def turn(name, ids, cached, second, **fields):
    return record(name, ids, second=second, cached_tokens=cached, session=name[0], **fields)


def blamed(records):
    return set(losses(records)) - {"new_content", "partial_block"}


def test_sessions_that_only_append_are_not_blamed_for_reading_the_same_file():
    a, b = SYSTEM + fresh("a", 96), SYSTEM + fresh("b", 160)
    turns = [("a1", a, 0), ("b1", b, 320), ("a2", a + FILE, 416), ("b2", b + FILE, 480)]
    assert not blamed([turn(*each, second=n) for n, each in enumerate(turns)])


@pytest.mark.parametrize("lengths", [(16, 16, 16), (16, 200, 90)])
def test_tasks_that_differ_only_in_the_users_words_are_new_content(lengths):
    prompts = [SYSTEM + fresh(n, length) + FILE for n, length in enumerate(lengths)]
    assert not blamed([turn(f"{n}", ids, 320 if n else 0, n) for n, ids in enumerate(prompts)])


def test_a_session_that_rewrites_its_own_history_is_named_past_a_side_request():
    first = SYSTEM + fresh("old", 160) + FILE
    turns = [("a1", first, 0), ("a2", fresh("title", 64), 0), ("a3", SYSTEM + FILE, 320)]
    assert blamed([turn(*each, second=n) for n, each in enumerate(turns)]) == {"rewritten_history"}


def test_a_trimmed_chat_is_named_although_it_began_a_new_session():
    before, after = SYSTEM + fresh("old", 160) + FILE, SYSTEM + FILE + fresh("new", 64)
    assert blamed([turn("a", before, 0, 0), turn("b", after, 320, 1)]) == {"rewritten_history"}


def test_a_timestamp_is_still_found_between_sessions(tmp_path):
    texts = [f"It is 10:{minute} now. {prose('rules', 400)}" for minute in (17, 42)]
    records = [
        turn(f"{n}", TOKENIZER.encode(text, True), 0, n, tokenizer=TokenizerName("sim"))
        for n, text in enumerate(texts)
    ]
    assert "timestamp" in [row["cause"] for row in report(tmp_path / "log", records)["causes"]]


@pytest.fixture
def log(tmp_path):
    first = SYSTEM + fresh("old", 160)
    return save(
        tmp_path / "log",
        [
            turn("a1", first, 0, 0, queue_ms=2500.0, key="ann"),
            turn("a2", first + FILE, 480, 1, key="ann"),
            turn("a3", SYSTEM + FILE, 320, 2, key="ann", replica="m-1"),
            turn("b1", SYSTEM, 0, 3, key="bo\x1b[2J", status=503, error="No replica."),
            record("none", SYSTEM, second=4),
        ],
    )


def test_the_list_sums_up_each_session(log):
    latest, first = json.loads(run("sessions", "--log", log, "--json").stdout)["sessions"]
    assert (latest["session"], latest["failed"]) == ("b", 1)
    expected = {"turns": 3, "moves": 1, "worst_wait_ms": 2500, "cached_tokens": 800, "key": "ann"}
    assert expected.items() <= first.items()
    shown = run("sessions", "--log", log, "--limit", "1").stdout
    assert "the latest 1 of 2 sessions" in shown
    assert "\x1b" not in shown


def test_one_session_shows_its_moves_and_where_its_prefix_broke(log):
    turns = json.loads(run("sessions", "a", "--log", log, "--json").stdout)["turns"]
    assert [each["moved_from"] for each in turns] == [None, None, "m-0"]
    broke = {"earlier": "a2", "position": 320, "cause": "rewritten_history"}
    assert [each["prefix_broke"] for each in turns] == [None, None, broke]
    shown = run("sessions", "a", "--log", log).stdout
    assert "2.50 s" in shown
    assert "stops repeating the turn before at token 320" in shown
    assert "⟦here⟧" in shown


def test_an_id_that_is_unknown_or_that_two_keys_have_is_explained(tmp_path):
    log = save(tmp_path / "log", [turn("a", SYSTEM, 0, 0, key=key) for key in ("ann", "bo")])
    assert "has no session z" in run("sessions", "z", "--log", log).stderr
    assert "ann, bo. Choose with --key" in run("sessions", "a", "--log", log).stderr
    assert "Session a of bo" in run("sessions", "a", "--key", "bo", "--log", log).stdout


def test_a_question_to_a_second_model_is_no_move_and_breaks_no_prefix():
    records = [
        turn("a1", fresh("title", 64), 0, 0, model="small", replica="small-0"),
        turn("a2", SYSTEM, 0, 1, model="large", replica="large-0"),
        turn("a3", fresh("title", 64), 0, 2, model="small", replica="small-0"),
        turn("a4", SYSTEM + FILE, 320, 3, model="large", replica="large-1"),
    ]
    [summary], _ = summarise(records)
    assert (summary.model, summary.moves, summary.context_tokens) == ("large", 1, 1920)
    turns = [(each.moved_from, each.broke) for each in turns_of(records)]
    assert turns == [(None, None)] * 3 + [("large-0", None)]
