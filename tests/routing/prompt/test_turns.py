"""Tokenising a conversation turn by turn gives what tokenising all of it does."""

import json
import random

import pytest

from prefixgate.routing.prompt.hashing import token_prefix
from prefixgate.routing.prompt.renderer import Renderer
from prefixgate.routing.prompt.turns import Turns
from tests.support.small_tokenizers import KINDS, wrapping, write_tokenizer

TEMPLATE = "{% for m in messages %}<s>{{ m.role }} {{ m.content }}</s>\n{% endfor %}"
BITS = ["Red", " kite", " ", "  ", "\n", "é", " 日本", "😀", "<s>", "</s>", "<s", "s>", "<", ""]
FIRST = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}


def renderer_of(folder, kind="byte_level", definition=None, **config):
    config = {"chat_template": TEMPLATE, **config}
    return Renderer.from_folder(write_tokenizer(folder, kind, definition, **config))


def declared(id_, content, **flags):
    return {"added_tokens_decoder": {str(id_): {"content": content, "special": True, **flags}}}


@pytest.mark.parametrize("max_bytes", [1 << 20, 3000])
@pytest.mark.parametrize(
    ("kind", "definition", "config"),
    [
        *((kind, None, {}) for kind in KINDS),
        ("byte_fallback", {"normalizer": None, "pre_tokenizer": FIRST}, {}),
        ("byte_level", {"post_processor": wrapping(after=["</s>"])}, {}),
        ("byte_level", None, declared(1, "<s>", rstrip=True, normalized=False)),
    ],
)
def test_ids_and_keys_are_those_of_the_whole_text(tmp_path, kind, definition, config, max_bytes):
    rng, renderer = random.Random(1), renderer_of(tmp_path, kind, definition, **config)
    turns, texts = Turns(renderer, "<s>", 4, max_bytes), [""]
    assert "<s>" in renderer.tokenizer.clean_cuts("<s>")
    for _ in range(300):
        start = rng.choice(texts)[: rng.randrange(400)]
        texts.append(start + "".join(rng.choices(BITS, k=rng.randrange(30))))
        special, root = rng.random() < 0.5, rng.randrange(2)
        prefix, ids = turns.finish(turns.begin(texts[-1], special, root))
        whole = renderer.encode(texts[-1], special)
        assert (ids, len(ids), json.loads(ids.json())) == (whole, len(whole), whole)
        expected = token_prefix(whole, 4, root)
        assert (prefix.keys, prefix.size) == (expected.keys, expected.size)


def test_only_the_new_turn_is_tokenised_and_roots_share_nothing(tmp_path):
    renderer = renderer_of(tmp_path)
    turns, talk = Turns.of(renderer, 16), [{"role": "user", "content": "Red kite " * 500}] * 3

    def work(root, *more):
        return turns.begin(*renderer.plain_text({"messages": [*talk, *more]}, chat=True), root)

    turns.finish(work(1))
    assert 0 < work(1, {"role": "assistant", "content": "stop"}).new_bytes < 1000
    assert work(2).new_bytes > 3 * 4500


@pytest.mark.parametrize(
    "config",
    [
        {"split_special_tokens": True},
        declared(1, "<s>", lstrip=True),
        declared(1, "<s>", normalized=True),
        declared(900, "end", single_word=True),
        declared(900, "x<s"),
        declared(900, "x<s>y"),
    ],
)
def test_a_text_is_not_cut_where_that_could_change_its_ids(tmp_path, config):
    template = "{% for m in messages %}<s>{{ m.content }}{% endfor %}"
    assert Turns.of(renderer_of(tmp_path / "a", chat_template=template), 16)
    assert not Turns.of(renderer_of(tmp_path / "b", chat_template=template, **config), 16)


@pytest.mark.parametrize(
    "more",
    [
        {"truncate_prompt_tokens": 2},
        {"kv_transfer_params": {"prompt_token_ids": [1]}},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "data:"}]}]},
    ],
)
def test_a_request_whose_ids_are_not_just_its_text_has_no_plain_text(tmp_path, more):
    renderer, body = renderer_of(tmp_path), {"messages": [{"role": "user", "content": "Red"}]}
    assert renderer.encode(*renderer.plain_text(body, chat=True)) == renderer.chat(body).ids
    assert renderer.plain_text(body | more, chat=True) is None
