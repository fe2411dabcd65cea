import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixgate.routing.prompt.detokenizer import marked_pieces, marked_text, pieces, printable
from prefixgate.routing.prompt.tokenizer import Tokenizer
from tests.support.small_tokenizers import EOS, write_tokenizer


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer.from_folder(write_tokenizer(tmp_path_factory.mktemp("tokenizer")))


def test_special_and_unknown_ids_are_marked_and_text_cannot_imitate_the_marks(tokenizer):
    ids = [*tokenizer.encode("Red⟦\n</s>", True), 99999]
    assert marked_text(tokenizer, ids) == "⟦<s>⟧Red\\u27e6\n⟦</s>⟧⟦id 99999⟧"


def test_each_id_gets_a_piece_and_a_split_character_goes_to_its_last(tokenizer):
    ids = tokenizer.encode("😀\n", False)
    assert marked_pieces(tokenizer, ids, keep_newlines=False) == ["", "", "", "😀", "\\n"]


def test_an_unfinished_character_is_shown(tokenizer):
    ids = tokenizer.encode("a😀", False)[:-1]
    assert "".join(pieces(tokenizer, ids)) == "a\ufffd"
    assert marked_text(tokenizer, [*ids, EOS]) == "a\ufffd⟦</s>⟧"


def test_terminal_controls_are_spelled_out():
    assert printable("\x1b[2J\r\x9b\u202e\t語") == "\\x1b[2J\\r\\x9b\\u202e\\t語"


@given(st.text(st.characters()))
def test_nothing_that_a_terminal_acts_on_is_left(text):
    shown = printable(text, keep_newlines=False)
    assert not {unicodedata.category(char) for char in shown} & {"Cc", "Cf", "Cs"}
