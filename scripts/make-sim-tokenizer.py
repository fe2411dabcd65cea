"""Write the simulated engine's tokenizer: a byte-level BPE learned from the word list beside this.

Run it from anywhere, with no arguments. The same word list always gives the same files.
"""

import json
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path

HERE = Path(__file__).resolve().parent
FOLDER = HERE.parent / "replicas" / "sim" / "tokenizer"
VOCABULARY = 4096
PAD, BOS, EOS = "<|pad|>", "<|bos|>", "<|end|>"
SPECIAL = [PAD, BOS, EOS, "<|start|>", "<|image|>"]
PUNCTUATION = ['":', '",', ' "', '{"', ' {"', '"}', "},", "}}", "\n\n", "  ", "    ", "'s", "()"]

TEMPLATE = r"""{{- bos_token }}
{%- if tools %}
    {{- '<|start|>tools\n' }}
    {%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
    {{- '<|end|>\n' }}
{%- endif %}
{%- if tone is defined %}{{ '<|start|>tone\n' ~ tone ~ '<|end|>\n' }}{% endif %}
{%- for message in messages %}
    {{- '<|start|>' ~ message.role ~ '\n' ~ (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>{"name": ' ~ (call.function.name | tojson) }}
        {{- ', "arguments": ' ~ (call.function.arguments | tojson) ~ '}</tool_call>' }}
    {%- endfor %}
    {{- '<|end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"""


def alphabet():
    """The character that stands for each byte: itself if it prints, else one above U+00FF."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {b: chr(b) for b in printable} | {b: chr(256 + i) for i, b in enumerate(others)}


def corpus():
    """Each word in its usual forms, the earlier in the list the more frequent."""
    counts = Counter(dict.fromkeys(PUNCTUATION, 5000))
    counts.update(f"{number:02}" for number in range(100) for _ in range(300))
    for rank, word in enumerate((HERE / "sim-tokenizer-words.txt").read_text().split()):
        weight = 1_000_000 // (rank + 10)
        stem = word.removesuffix("e")
        counts.update({f" {word}": weight, word: weight // 6})
        counts.update({f" {word.title()}": weight // 20, word.title(): weight // 20})
        if len(word) > 3 and rank > 130:
            counts.update({f" {word}s": weight // 12, f"{stem}ed": 20, f"{stem}ing": 20})
    return counts


def joined(pieces, pair):
    out = []
    for piece in pieces:
        if out and (out[-1], piece) == pair:
            out[-1] += piece
        else:
            out.append(piece)
    return out


def learn(counts, letters):
    """Yield merges, the most frequent pair first."""
    words = {word: [letters[byte] for byte in word.encode()] for word in counts}
    pairs, holders = Counter(), defaultdict(dict)

    def tally(word, sign):
        for pair in pairwise(words[word]):
            pairs[pair] += sign * counts[word]
            holders[pair][word] = None

    for word in words:
        tally(word, 1)
    while True:
        best = max(pairs, key=pairs.get)
        yield best
        for word in list(holders[best]):
            tally(word, -1)
            words[word] = joined(words[word], best)
            tally(word, 1)
        del pairs[best]


def tokenizer():
    letters = alphabet()
    vocab = {token: i for i, token in enumerate([*SPECIAL, *letters.values()])}
    merges = []
    for left, right in learn(corpus(), letters):
        merges.append(f"{left} {right}")
        vocab.setdefault(left + right, len(vocab))
        if len(vocab) == VOCABULARY:
            break
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    bos = {"SpecialToken": {"id": BOS, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [{"id": vocab[t], "content": t, **flags, "special": True} for t in SPECIAL],
        "normalizer": None,
        "pre_tokenizer": {**byte_level, "use_regex": True},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, first],
            "pair": [bos, first, bos, second],
            "special_tokens": {BOS: {"id": BOS, "ids": [vocab[BOS]], "tokens": [BOS]}},
        },
        "decoder": {**byte_level, "use_regex": True},
        "model": {"type": "BPE", "byte_fallback": False, "vocab": vocab, "merges": merges},
    }


def main():
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": BOS,
        "eos_token": EOS,
        "pad_token": PAD,
        "clean_up_tokenization_spaces": False,
        "chat_template": TEMPLATE,
    }
    compact = json.dumps(tokenizer(), ensure_ascii=False, separators=(",", ":"))
    (FOLDER / "tokenizer.json").write_text(compact + "\n", encoding="utf-8")
    (FOLDER / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")


if __name__ == "__main__":
    main()
