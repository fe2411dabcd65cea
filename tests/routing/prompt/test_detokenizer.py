from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixgate.routing.prompt.detokenizer import Detokenizer
from prefixgate.routing.prompt.tokenizer import Tokenizer
from tests.support.small_tokenizers import BOS, BYTE_LETTERS, EOS, KINDS, write_tokenizer
from tests.support.vllm import TOKENIZER_FILES, download

HUB = ["google-t5/t5-small", "FacebookAI/xlm-roberta-base", "openai-community/gpt2"]
EVERY_KIND = [*KINDS, *(pytest.param(repo, marks=pytest.mark.real) for repo in HUB)]
WITH_BYTES = ["byte_level", "byte_fallback"]

fragments = st.sampled_from(
    [
        "Red",
        " kite",
        " ",
        "  ",
        "\n",
        " 日本",
        "語",
        "語語",
        " 😀",
        "👩‍🔬",
        "é",
        "stop",
        " end",
        "</s>",
    ]
)
texts = st.lists(fragments | st.characters(codec="utf-8", exclude_characters="\ufffd")).map("".join)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @cache
    def tokenizer(kind):
        if kind in HUB:
            return Tokenizer.from_folder(download(kind, TOKENIZER_FILES))
        return Tokenizer.from_folder(write_tokenizer(tmp_path_factory.mktemp(kind), kind))

    return tokenizer


@pytest.fixture
def tokenizer(load):
    return load("byte_level")


def byte_ids(tokenizer, data):
    """One id for each byte."""
    ids = {tokenizer.token(id_): id_ for id_ in range(tokenizer.vocab_size)}
    return [ids.get(f"<0x{byte:02X}>") or ids[BYTE_LETTERS[byte]] for byte in data]


def streamed(stream, ids, size=1):
    deltas = [stream.push(ids[i : i + size]) for i in range(0, len(ids), size)]
    return [*deltas, stream.finish()]


def one_shot(tokenizer, prompt, ids, skip):
    before, whole = tokenizer.decode(prompt, skip), tokenizer.decode(prompt + ids, skip)
    assert whole.startswith(before)
    return whole[len(before) :]


@pytest.mark.parametrize("kind", EVERY_KIND)
@given(prompt=texts, reply=texts, skip=st.booleans(), size=st.integers(1, 5))
def test_joined_deltas_equal_the_one_shot_decode(load, kind, prompt, reply, skip, size):
    tokenizer = load(kind)
    prompt, ids = tokenizer.encode(prompt, True), tokenizer.encode(reply, False)
    deltas = streamed(Detokenizer(tokenizer, prompt, skip_special_tokens=skip), ids, size)
    assert "".join(deltas) == one_shot(tokenizer, prompt, ids, skip)


@pytest.mark.parametrize("kind", EVERY_KIND)
@given(reply=texts, include=st.booleans(), size=st.integers(1, 5), data=st.data())
def test_text_ends_at_the_stop_string_that_ends_first(load, kind, reply, include, size, data):
    tokenizer = load(kind)
    prompt, ids = tokenizer.encode("Red", True), tokenizer.encode(f"kite 日本語{reply}", False)
    whole = one_shot(tokenizer, prompt, ids, True)
    spans = st.tuples(st.integers(0, len(whole) - 1), st.integers(1, 8))
    stops = [whole[at : at + n] for at, n in data.draw(st.lists(spans, min_size=1, max_size=3))]
    first = min(stops, key=lambda stop: whole.index(stop) + len(stop))
    end = whole.index(first) + len(first)

    stream = Detokenizer(tokenizer, prompt, ["never said", *stops], include)
    assert "".join(streamed(stream, ids, size)) == whole[: end if include else end - len(first)]
    assert stream.matched_stop == first
    assert one_shot(tokenizer, prompt, ids[: stream.token_count], True).startswith(whole[:end])


@given(st.lists(st.integers(0, 255), max_size=80).map(bytes))
def test_any_bytes_give_the_one_shot_decode(load, data):
    tokenizer = load("byte_level")
    deltas = streamed(Detokenizer(tokenizer, [BOS]), byte_ids(tokenizer, data + b"."))
    assert "".join(deltas) == data.decode(errors="replace") + "."


@pytest.mark.parametrize("kind", KINDS)
def test_no_space_or_line_break_is_lost(load, kind):
    tokenizer = load(kind)
    ids = tokenizer.encode("the Red kite \n  flies", False)
    cut = len(tokenizer.encode("the", False))
    deltas = streamed(Detokenizer(tokenizer, ids[:cut]), ids[cut:])
    assert "".join(deltas) == " Red kite \n  flies"


@pytest.mark.parametrize("kind", WITH_BYTES)
@pytest.mark.parametrize("cut", [1, 2, 3])
def test_a_prompt_that_ends_inside_a_character_is_not_repeated(load, kind, cut):
    tokenizer = load(kind)
    emoji = byte_ids(tokenizer, "😀".encode())
    prompt = byte_ids(tokenizer, "secret 中文中文中文".encode()) + emoji[:cut]
    ids = emoji[cut:] + byte_ids(tokenizer, "語!".encode())
    assert "".join(streamed(Detokenizer(tokenizer, prompt), ids)) == "😀語!"


@pytest.mark.parametrize("kind", WITH_BYTES)
@given(prompt=st.binary(max_size=30))
def test_nothing_of_any_prompt_is_repeated(load, kind, prompt):
    tokenizer = load(kind)
    stream = Detokenizer(tokenizer, byte_ids(tokenizer, prompt))
    assert "".join(streamed(stream, tokenizer.encode("Red", False))).strip() == "Red"


@pytest.mark.parametrize("kind", WITH_BYTES)
def test_a_character_comes_whole_or_not_at_all(load, kind):
    tokenizer = load(kind)
    ids = byte_ids(tokenizer, "😀😀".encode()[:-1])
    assert streamed(Detokenizer(tokenizer, [BOS]), ids) == ["", "", "", "😀", "", "", "", ""]


@pytest.mark.parametrize("kind", WITH_BYTES)
@pytest.mark.parametrize(
    "run", [b"\xff" * 3000, b"\xff" + "語".encode() * 1000], ids=["all", "one"]
)
def test_work_is_linear_in_a_long_run_with_invalid_bytes(load, kind, run, monkeypatch):
    tokenizer = load(kind)
    ids = byte_ids(tokenizer, run) + tokenizer.encode("Red kite", False)
    expected, decode, decoded = tokenizer.decode(ids), tokenizer.decode, []
    monkeypatch.setattr(tokenizer, "decode", lambda ids: decoded.extend(ids) or decode(ids))
    assert "".join(streamed(Detokenizer(tokenizer, [BOS]), ids)) == expected
    assert len(decoded) < 10 * len(ids)


def test_the_start_of_a_stop_string_is_held_back_until_it_comes_to_nothing(tokenizer):
    stream = Detokenizer(tokenizer, [], ["END"])
    assert streamed(stream, byte_ids(tokenizer, b"aENxE")) == ["", "", "a", "E", "N", "xE"]
    assert stream.matched_stop is None


def test_ids_after_a_stop_string_are_not_taken(tokenizer):
    stream = Detokenizer(tokenizer, [], "END")
    assert stream.push(byte_ids(tokenizer, b"aENDbc")) == "a"
    assert (stream.push([50]), stream.finish(), stream.token_count) == ("", "", 4)


def test_a_stop_string_counts_only_after_min_tokens_and_never_from_the_prompt(tokenizer):
    stream = Detokenizer(tokenizer, byte_ids(tokenizer, b"a"), ["ab"], min_tokens=3)
    assert "".join(streamed(stream, byte_ids(tokenizer, b"bab.ab."))) == "bab."


@pytest.mark.parametrize(("include", "text"), [(False, "a"), (True, "a</s>")])
def test_the_id_that_ended_the_sequence_is_shown_only_on_request(tokenizer, include, text):
    stream = Detokenizer(tokenizer, [], include_stop=include, skip_special_tokens=False)
    assert stream.push([*byte_ids(tokenizer, b"a"), EOS], ends_with_stop_id=True) == text
    assert stream.token_count == 2


def test_ids_outside_the_vocabulary_have_no_text(tokenizer):
    stream = Detokenizer(tokenizer, [-1, 2**40])
    assert stream.push([10**6, *byte_ids(tokenizer, b"a"), -5]) == "a"
