"""Tiny tokenizers of each family, written as files, so that tests need no download."""

import json
import string
from pathlib import Path

UNK, BOS, EOS = 0, 1, 2
SPECIAL = ["<unk>", "<s>", "</s>"]
TOOLS_TEMPLATE = Path(__file__).with_name("tools_template.jinja").read_text()
_WORDS = ["Red", " kite", " flies", " the", "  ", "stop", " end", "é", " 日本"]


def _byte_letters():
    """The letter by which byte-level vocabularies spell each byte."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {b: chr(b) for b in visible} | {b: chr(256 + i) for i, b in enumerate(hidden)}


BYTE_LETTERS = _byte_letters()


def _bpe(alphabet, words, **options):
    merges = list(dict.fromkeys((w[:i], w[i]) for w in words for i in range(1, len(w))))
    tokens = dict.fromkeys([*SPECIAL, *alphabet, *"".join(words), *(a + b for a, b in merges)])
    vocab = {token: id_ for id_, token in enumerate(tokens)}
    return {"type": "BPE", "vocab": vocab, "merges": merges, **options}


def _byte_level():
    """Like GPT-2's. Some of its tokens end or begin inside a character."""
    raw = [*(word.encode() for word in _WORDS), " 😀".encode()[:3], "語語".encode()[2:5]]
    words = ["".join(BYTE_LETTERS[byte] for byte in word) for word in raw]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return {"model": _bpe(BYTE_LETTERS.values(), words), "pre_tokenizer": level, "decoder": level}


def _byte_fallback():
    """Like Llama 2's."""
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), *string.ascii_letters]
    words = [word.replace(" ", "▁") for word in _WORDS]
    mark = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    return {
        "model": _bpe(alphabet, words, byte_fallback=True, unk_token="<unk>", fuse_unk=True),
        "normalizer": {
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": "▁"}, mark],
        },
        "decoder": {"type": "Sequence", "decoders": steps},
    }


def _sentencepiece():
    """Like T5's: it marks spaces, and has no token for most of Unicode."""
    words = [word.replace(" ", "▁") for word in _WORDS if word.strip()]
    tokens = dict.fromkeys([*SPECIAL, *"▁\n.語😀", *string.ascii_letters, *words])
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    model = {"type": "Unigram", "unk_id": UNK, "vocab": [[token, -1.0] for token in tokens]}
    return {"model": model, "pre_tokenizer": spaces, "decoder": spaces}


KINDS = {
    "byte_level": _byte_level,
    "byte_fallback": _byte_fallback,
    "sentencepiece": _sentencepiece,
}


def wrapping(before=("<s>",), after=()):
    """A post-processor that puts these special tokens around a text."""
    start, end = ([{"SpecialToken": {"id": t, "type_id": 0}} for t in ts] for ts in (before, after))
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [*start, first, *end],
        "pair": [*start, first, second, *end],
        "special_tokens": {t: {"id": t, "ids": [i], "tokens": [t]} for i, t in enumerate(SPECIAL)},
    }


def write_tokenizer(folder, kind="byte_level", definition=None, **config):
    """It adds a BOS. `definition` changes tokenizer.json, and the rest tokenizer_config.json."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    whole = {
        "version": "1.0",
        **dict.fromkeys(("truncation", "padding", "normalizer", "pre_tokenizer")),
        "added_tokens": [
            {"id": id_, "content": text, "special": True, **flags}
            for id_, text in enumerate(SPECIAL)
        ],
        "post_processor": wrapping(),
        **KINDS[kind](),
        **(definition or {}),
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(whole))
    config = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
