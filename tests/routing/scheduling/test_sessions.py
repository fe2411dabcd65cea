"""Which session a job is put in, when its client names one and when it does not."""

from random import Random

import pytest
from msgspec.structs import replace

from prefixgate.routing.messages import Job
from prefixgate.routing.prompt.hashing import string_prefix
from prefixgate.routing.prompt.reading import lineage_of, read_chat
from prefixgate.routing.sessions import SessionTracker
from tests.routing.scheduling.support import ROOT, Bench, as_text, as_tokens, ids

SYSTEM = ids("system", 3000)


def session_of(bench, tokens, hashed=as_tokens, **job):
    return bench.serve(hashed(tokens), **job).job.session


def chat_session(bench, *texts, system="Be brief. " * 300):
    roles = ["user", "assistant"] * len(texts)
    turns = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    [prompt] = read_chat({"messages": [{"role": "system", "content": system}, *turns]})
    prefix = string_prefix(prompt.text, 256, ROOT)
    return bench.serve(prefix, lineage=lineage_of(prompt)).job.session


@pytest.mark.parametrize("hashed", [as_tokens, as_text])
@pytest.mark.parametrize("seed", range(3))
def test_interleaved_agents_with_one_system_prompt_are_told_apart(hashed, seed):
    bench, rng = Bench(), Random(seed)
    contexts = {agent: SYSTEM + ids(f"task {agent}", rng.randint(70, 900)) for agent in range(30)}
    found = {agent: set() for agent in contexts}
    for turn in range(400):
        agent = rng.choice(list(contexts))
        found[agent].add(session_of(bench, contexts[agent], hashed))
        if rng.random() < 0.9:  # Otherwise the client sends the same prompt again.
            contexts[agent] = contexts[agent] + ids(turn, rng.randint(70, 500))
        elif len(contexts[agent]) < len(SYSTEM) + 900:
            contexts[agent] = contexts[agent] + ids(turn, 900)
    assert all(len(sessions) == 1 for sessions in found.values())
    assert len(set().union(*found.values())) == len(contexts)


def test_turns_that_are_shorter_than_a_key_are_linked_by_their_text():
    bench = Bench()
    first, second = chat_session(bench, "Hi"), chat_session(bench, "Hello")
    assert first != second
    assert chat_session(bench, "Hello", "Yes?", "Nothing") == second
    assert chat_session(bench, "Hi", "Yes?", "Help") == first
    assert chat_session(bench, "Hi", "Yes?", "Help", "How?", "So") == first
    assert chat_session(bench, "A longer question. " * 40) not in (first, second)


def test_a_chat_stays_one_session_when_its_system_prompt_changes():
    bench = Bench()
    first = chat_session(bench, "Fix it", system="Today is Monday.")
    assert chat_session(bench, "Fix it", "Done", "Thanks", system="Today is Tuesday.") == first


def test_rollouts_of_one_prompt_are_a_session_each():
    bench, task = Bench(), SYSTEM + ids("task", 200)
    openings = {session_of(bench, task) for _ in range(4)}
    second_turns = {session_of(bench, task + ids(rollout, 100)) for rollout in range(4)}
    assert len(openings) == 4
    assert second_turns == openings


def test_questions_about_one_document_are_not_a_conversation():
    bench = Bench()
    lengths = [3, 5, 40, 4, 90, 200]
    assert len({session_of(bench, SYSTEM + ids(n, n)) for n in lengths}) == len(lengths)


def test_a_prompt_whose_end_is_written_anew_stays_in_its_session():
    bench, opening = Bench(), ids("own", 4000)
    second = opening + ids(1, 500)
    assert len({session_of(bench, it) for it in (opening, second, second[:-20] + ids(2, 500))}) == 1


def test_an_agent_that_rewrites_its_history_is_known_by_a_start_that_no_other_has():
    bench, shared = Bench(), ids("system", 9000)

    def grown(own):
        turns = (shared + own + ids("turns", 2000 * turn) for turn in range(5))
        [session] = {session_of(bench, turn) for turn in turns}
        return session

    first, second = grown(ids("first", 6000)), grown(ids("second", 6000))
    assert first != second
    assert session_of(bench, shared + ids("first", 6000) + ids("summary", 7000)) == first
    assert session_of(bench, shared + ids("third", 13_000)) not in (first, second)
    assert session_of(bench, shared + ids("second", 6000) + ids("task", 50)) != second


def test_no_key_follows_the_session_of_another():
    bench, context = Bench(), ids("own", 500)
    bench.serve(as_tokens(context), on="B", session="s", account="ann")
    assert bench.submit(as_tokens(ids(1, 500)), session="s", account="bo").job.last_engine is None
    assert bench.submit(as_tokens(ids(2, 500)), session="s", account="ann").job.last_engine == "B"
    assert session_of(bench, context + ids(3, 100), account="cy") != "s"


def test_a_new_core_goes_on_with_the_same_sessions():
    old, new, once, twice = Bench(), Bench(), ids("once", 500), ids("twice", 500)
    expected = [session_of(old, once), session_of(old, twice)]
    session_of(old, twice := twice + ids(1, 100))
    new.now = 5000.0
    new.scheduler.restore(old.scheduler.export(old.now), new.now)
    assert [session_of(new, each + ids(2, 100)) for each in (once, twice)] == expected


def test_single_requests_push_out_no_conversation_and_leave_nothing_behind():
    tracker, context = SessionTracker(quiet_s=90), ids("agent", 200)
    tracker.identify(Job(as_tokens(context)), 0)
    agent = tracker.identify(Job(as_tokens(context := context + ids(1, 100))), 0)
    for number in range(20_000):
        tracker.identify(Job(as_tokens([number] * 16)), 1)
    assert tracker.identify(Job(as_tokens(context + ids(2, 100))), 2) is agent
    assert len(list(tracker.active(2))) < 5000
    assert len(tracker._marks[""]) < 5000
    assert list(tracker.active(91.5)) == [agent]


def test_an_embedding_has_no_session():
    job = Job(as_tokens(ids(1, 100)))
    assert SessionTracker(90).identify(replace(job, conversational=False), 0) is None


def test_an_older_snapshot_does_not_take_a_sessions_place_away():
    old, new = SessionTracker(90), SessionTracker(90)
    old.identify(Job(as_tokens(ids(1, 100)), session="s"), 0)
    session = new.identify(Job(as_tokens(ids(1, 100)), session="s"), 5)
    session.placed = True  # The new core has adopted its running request.
    new.restore(old.export(1), 5)
    assert (session.placed, session.first_at) == (True, 4)
