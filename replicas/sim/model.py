"""The stand-in for a language model: words picked by a hash of all the ids so far.

Besides its weights, nothing else decides the next token, so a reply resumed from the prompt's
ids and part of the output goes on as it would have, on any replica.
"""

from array import array
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile

from xxhash import xxh3_64

from prefixgate.routing.tokens.tokenizer import Tokenizer

_WORDS = (
    "river mountain forest stone garden rain snow wind moon cloud summer winter bird fox kite "
    "island bridge harbor valley village ship seed flower grass leaf ocean shadow lantern meadow "
    "quiet warm bright green golden silver gentle narrow ancient hidden walk carry follow watch"
)
_EMOJI = "🦊🌊🪁🌙"
_EMOJI_ODDS = 24  # One word in this many.
_SENTENCE_ODDS = 10
_CHARACTER_IDS = 5  # Four bytes, after the space that some tokenizers put first.


class Model:
    def __init__(self, tokenizer: Tokenizer, reply_tokens: int) -> None:
        def encode(text: str) -> list[int]:
            return tokenizer.encode(text, False)

        self.tokenizer = tokenizer
        self.weights = 0  # Others give other words.
        self.eos_id = tokenizer.eos_id
        self.words = sorted({encode(f" {word}")[-1] for word in _WORDS.split()})
        self._reply_tokens = reply_tokens
        self._full_stop = encode("river.")[-1]
        emoji = [encode(each) for each in _EMOJI if each in tokenizer.decode(encode(each))]
        self._emoji_starts = [ids[0] for ids in emoji]
        self._unfinished: dict[tuple[int, ...], list[int]] = {}  # What may follow part of an emoji.
        for ids in emoji:
            for cut in range(1, len(ids)):
                self._unfinished.setdefault(tuple(ids[:cut]), []).append(ids[cut])
        self._inside_emoji = {start[-1] for start in self._unfinished}
        self._own = {*self.words, self._full_stop, *(id_ for ids in emoji for id_ in ids)}

    def tokens(self, ids: Sequence[int], variant: int, eos_from: int | None) -> Iterator[int]:
        """Yield the id that follows `ids`, to which the caller must append it.

        The EOS is held back until `ids` are `eos_from` long, or for ever if that is None.
        """
        state = xxh3_64(array("I", ids), seed=variant)
        # The length of the reply so far, as far as ids alone can tell.
        recent = islice(reversed(ids), self._reply_tokens)
        written = len(list(takewhile(self._own.__contains__, recent)))
        while True:
            ends = written >= self._reply_tokens and ids[-1] == self._full_stop
            if ends and self.eos_id is not None and eos_from is not None and len(ids) >= eos_from:
                token = self.eos_id
            else:
                token = self._pick(ids, state.intdigest() ^ self.weights)
            yield token
            state.update(array("I", (token,)))
            written += 1

    def _pick(self, ids: Sequence[int], chance: int) -> int:
        last = ids[-1]
        if last in self._inside_emoji:
            for length in range(_CHARACTER_IDS - 1, 0, -1):
                if options := self._unfinished.get(tuple(ids[-length:])):
                    return options[chance % len(options)]
        chance, kind = divmod(chance, _EMOJI_ODDS * _SENTENCE_ODDS)
        if last in self._own and last != self._full_stop:
            if kind < _EMOJI_ODDS:
                return self._full_stop
            if kind < _EMOJI_ODDS + _SENTENCE_ODDS and self._emoji_starts:
                return self._emoji_starts[chance % len(self._emoji_starts)]
        return self.words[chance % len(self.words)]
