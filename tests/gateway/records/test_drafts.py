"""`report` says how many tokens a step speculation would give."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from prefixgate.gateway.records.analysis.drafts import METHODS, ReplySample
from prefixgate.gateway.records.reader import Selection
from tests.gateway.records.records import record, run, save
from tests.gateway.records.test_report import fresh, report

FILE = fresh("file", 600)


def answered(prompt, reply):
    return record("a", prompt, output_token_ids=Raw(json.dumps(reply).encode()))


def estimate(records):
    sample = ReplySample()
    list(sample.watching(records, Selection()))
    return sample.estimate()


def plainly(prompt, reply, lookup, drafts):
    """The rule with no regard for speed."""
    ids, known, steps = prompt + reply, len(prompt) + 1, 1
    while known < len(ids):
        copies = [
            (length, end)
            for length in range(lookup.shortest, lookup.longest + 1)
            for end in range(length, known)
            if ids[end - length : end] == ids[known - length : known]
        ]
        draft = ids[max(copies)[1] : known][:drafts] if copies else []
        right = [a == b for a, b in zip(draft, ids[known:], strict=False)]
        known, steps = known + [*right, False].index(False) + 1, steps + 1
    return len(reply) / steps


@given(*[st.lists(st.integers(0, 2), min_size=2, max_size=40)] * 2)
def test_it_counts_as_the_plain_rule_does(prompt, reply):
    found = estimate([answered(prompt, reply)]).tokens_per_step
    for method, lookup in METHODS.items():
        assert found[method] == {n: plainly(prompt, reply, lookup, n) for n in (2, 4, 8)}


@pytest.mark.parametrize("sessions", [True, False])
def test_replies_are_found_in_the_next_turns_of_interleaved_sessions(sessions):
    def turns(name, reply):
        prompt, session = FILE + fresh(name, 40), name if sessions else None
        yield record(f"{name}1", prompt, output_tokens=len(reply), session=session)
        yield record(f"{name}2", prompt + reply + fresh("result", 99), session=session)

    pairs = zip(turns("a", FILE[:501]), turns("b", fresh("new", 100)), strict=True)
    found = estimate([each for pair in pairs for each in pair])
    assert (found.replies, found.tokens) == (2, 601)
    assert found.tokens_per_step["suffix"][4] == pytest.approx(601 / (101 + 100), rel=0.02)


def test_the_report_shows_it_only_where_the_log_has_replies(tmp_path):
    assert report(tmp_path / "none", [record("a", FILE)])["speculation"] is None
    shown = run("report", "--log", save(tmp_path / "log", [answered(FILE, FILE[:501])])).stdout
    assert [line.split()[:3] for line in shown.splitlines() if line.startswith("suffix")] == [
        ["suffix", "2.98", "4.96"]
    ]
