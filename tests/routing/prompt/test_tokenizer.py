import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from prefixgate.routing.prompt.options import TokenizerUnavailable
from prefixgate.routing.prompt.tokenizer import Tokenizer
from tests.support.small_tokenizers import BOS, EOS, KINDS, UNK, wrapping, write_tokenizer


def load(folder, *args, **config):
    return Tokenizer.from_folder(write_tokenizer(folder, *args, **config))


def tokens(tokenizer, text):
    return [tokenizer.token(id_) for id_ in tokenizer.encode(text, False)]


@pytest.mark.parametrize("kind", KINDS)
def test_text_survives_a_round_trip_with_the_bos_added_on_request(tmp_path, kind):
    tokenizer = load(tmp_path, kind)
    ids = tokenizer.encode("Red kite 日本語😀", False)
    assert tokenizer.encode("Red kite 日本語😀", True) == [BOS, *ids]
    assert tokenizer.decode([BOS, *ids, EOS], skip_special_tokens=True) == "Red kite 日本語😀"
    assert (tokenizer.bos_id, tokenizer.eos_id) == (BOS, EOS)
    assert tokenizer.special_ids == {UNK, BOS, EOS}


def test_it_knows_what_is_added_around_a_text(tmp_path):
    tokenizer = load(tmp_path, definition={"post_processor": wrapping(["<s>", "<unk>"], ["</s>"])})
    assert (tokenizer.added_before, tokenizer.added_after) == ((BOS, UNK), (EOS,))


def test_truncation_and_padding_in_the_file_are_ignored(tmp_path):
    limits = {
        "truncation": {"max_length": 3, "strategy": "LongestFirst", "stride": 0},
        "padding": {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0},
    }
    assert len(load(tmp_path, definition=limits).encode("abcde", False)) == 5


def test_add_bos_token_yields_to_the_tokenizer_file_as_in_transformers(tmp_path):
    assert load(tmp_path, add_bos_token=False, add_eos_token=True).encode("", True) == [BOS]


def test_tokens_that_only_the_config_names_are_added(tmp_path):
    size = load(tmp_path).vocab_size
    tokenizer = load(
        tmp_path,
        added_tokens_decoder={str(size): {"content": "<think>", "special": False, "rstrip": True}},
        pad_token={"content": "<pad>"},
        additional_special_tokens=["<tool>"],
    )
    assert tokenizer.encode("<think> <pad><tool>", False) == [size, size + 1, size + 2]
    assert tokenizer.special_ids == {UNK, BOS, EOS, size + 1, size + 2}
    assert tokenizer.vocab_size == size + 3


def test_older_files_name_the_special_tokens(tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "tokenizer_config.json").unlink()
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "</s>"}}')
    (tmp_path / "config.json").write_text('{"bos_token_id": 1, "eos_token_id": 9}')
    tokenizer = Tokenizer.from_folder(tmp_path)
    assert (tokenizer.bos_id, tokenizer.eos_id) == (BOS, EOS)


def test_a_bos_that_the_config_sets_to_null_is_absent(tmp_path):
    (tmp_path / "config.json").write_text('{"bos_token_id": 1}')
    assert load(tmp_path, bos_token=None).bos_id is None


@pytest.mark.parametrize(
    ("model_type", "legacy", "expected"),
    [
        ("llama", False, ["<s>", "Red"]),
        ("llama", True, ["<s>", "▁", "Red"]),
        ("mistral", False, ["<s>", "▁", "Red"]),
    ],
)
def test_llamas_class_decides_the_space_after_a_special_token(
    tmp_path, model_type, legacy, expected
):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    tokenizer = load(tmp_path, "byte_fallback", tokenizer_class="LlamaTokenizer", legacy=legacy)
    assert tokens(tokenizer, "<s>Red") == expected


def test_gpt2s_class_drops_the_files_own_splitting_rule(tmp_path):
    level = KINDS["byte_level"]()["pre_tokenizer"]
    digits = {"type": "Digits", "individual_digits": True}
    rule = {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [digits, level]}}
    assert tokens(load(tmp_path, definition=rule), "  1") == ["ĠĠ", "1"]
    rebuilt = load(tmp_path, definition=rule, tokenizer_class="GPT2TokenizerFast")
    assert tokens(rebuilt, "  1") == ["Ġ", "Ġ", "1"]


def test_threads_can_share_one(tmp_path):
    tokenizer = load(tmp_path)
    texts = [f"Red kite {number} 語" * 50 for number in range(200)]
    with ThreadPoolExecutor(8) as pool:
        again = pool.map(lambda text: tokenizer.decode(tokenizer.encode(text, False)), texts)
        assert list(again) == texts


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", b"version https://git-lfs"),
        ("tokenizer.json", b"{}"),
        ("tokenizer.json", b"\xff"),
        ("tokenizer_config.json", b"{"),
        ("tokenizer_config.json", b"[]"),
        ("config.json", b""),
    ],
)
def test_a_broken_file_is_named(tmp_path, name, content):
    (write_tokenizer(tmp_path) / name).write_bytes(content)
    with pytest.raises(TokenizerUnavailable, match=name):
        Tokenizer.from_folder(tmp_path)


def test_a_folder_without_the_file_says_what_to_do(tmp_path):
    with pytest.raises(TokenizerUnavailable, match=r"has no tokenizer\.json\. Set"):
        Tokenizer.from_folder(tmp_path)
