"""Where the text of a late system or developer message is put."""

from copy import deepcopy

from hypothesis import given
from hypothesis import strategies as st

from prefixgate.routing.prompt.late_system import kept_in_place, late_roles

BOTH = {"system", "developer"}


def turn(role, content):
    return {"role": role, "content": content}


def result(text):
    return turn("user", [{"type": "tool_result", "tool_use_id": "t", "content": text}])


def kept(*turns):
    return kept_in_place(list(turns), BOTH, "text")


def test_a_reminder_joins_the_result_or_the_message_before_it():
    assert kept(result("r"), turn("system", "s")) == [result("r\n\ns")]
    assert kept(turn("user", "u"), turn("system", "s")) == [turn("user", "u\n\ns")]


def test_policy_never_joins_a_tools_output():
    output = {"type": "function_call_output", "call_id": "t", "output": "r"}
    assert kept(output, turn("developer", "d")) == [output, turn("user", "d")]


def test_after_the_assistant_it_is_a_user_turn_and_roles_still_alternate():
    start = turn("user", "u"), turn("assistant", "a")
    assert kept(*start, turn("system", "s")) == [*start, turn("user", "s")]
    late = turn("system", "s"), turn("developer", "d"), turn("user", "v")
    assert kept(*start, *late) == [*start, turn("user", "s\n\nd\n\nv")]


def test_opening_messages_and_those_with_media_stay_as_they_are():
    turns = [turn("developer", "d"), turn("user", "u"), turn("system", [{"type": "image"}])]
    assert kept(*turns) == turns


@given(st.lists(st.sampled_from(["user", "assistant", "system", "developer", "result"])))
def test_no_text_is_lost_or_reordered_and_an_answered_turn_never_changes(roles):
    turns = [result(f"<{n}>") if r == "result" else turn(r, f"<{n}>") for n, r in enumerate(roles)]
    before, repaired = deepcopy(turns), kept(*turns)
    assert turns == before
    assert not late_roles(repaired)
    places = [str(repaired).index(f"<{n}>") for n in range(len(roles))]
    assert places == sorted(places)
    assistants = [each for each in turns if each["role"] == "assistant"]
    assert [each for each in repaired if each["role"] == "assistant"] == assistants
    longer = kept(*turns, turn("assistant", "a"), turn("system", "s"))
    assert longer[: len(repaired)] == repaired
