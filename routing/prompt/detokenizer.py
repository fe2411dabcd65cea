"""Turns generated ids into text as they arrive, giving the text that vLLM gives."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache, partial
from itertools import groupby, islice
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from prefixgate.routing.prompt.tokenizer import Tokenizer

_BROKEN = "\ufffd"  # What the bytes of an unfinished or invalid character decode to.
_CHARACTER_IDS = 4  # The most ids that one character can span.
_CONTEXT_IDS = 8  # Of the prompt; decoders treat the start of a text specially.
_LONG_WAIT_IDS = 16
_BYTE = re.compile("<0x[0-9A-F]{2}>")
_CONTINUATION_BYTE = re.compile("<0x[89AB][0-9A-F]>")

_OPEN, _CLOSE = "⟦", "⟧"
# Controls, format characters (bidirectional overrides among them), surrogates and line separators.
_HIDDEN_CATEGORIES = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})


class Detokenizer:
    """The text of one sequence, cut at its first stop string."""

    def __init__(
        self,
        tokenizer: "Tokenizer",
        prompt_ids: Sequence[int],
        stop: Sequence[str] = (),
        include_stop: bool = False,
        skip_special_tokens: bool = True,
        min_tokens: int = 0,
    ) -> None:
        self.matched_stop: str | None = None
        self.token_count = 0  # Ids taken; none is after the one that completed a stop string.
        self._stream = _Stream(tokenizer, prompt_ids, skip_special_tokens)
        self._stop = [text for text in ([stop] if isinstance(stop, str) else stop) if text]
        self._include_stop = include_stop
        self._min_tokens = min_tokens
        # The end of the text, in which a stop string may have begun. It has not been returned
        # yet, unless stop strings are included.
        self._tail = ""
        self._tail_length = max(map(len, self._stop), default=1) - 1

    def push(self, ids: Iterable[int], ends_with_stop_id: bool = False) -> str:
        """The new text. Say if the last id is the EOS or stop id that ended the sequence."""
        ids, pieces = list(ids), []
        silent = len(ids) - 1 if ends_with_stop_id and not self._include_stop else None
        for index, id_ in enumerate(ids):
            if self.matched_stop is not None:
                break
            self.token_count += 1
            if index != silent:
                pieces.append(self._release(self._stream.step(id_)))
        return "".join(pieces)

    def finish(self) -> str:
        """The text that was held back. An unfinished last character is dropped, as in vLLM."""
        if self.matched_stop is not None:
            return ""
        text = self._release(self._stream.flush())
        held, self._tail = self._tail, ""
        return text if self._include_stop else text + held

    def _release(self, new: str) -> str:
        if not new:
            return ""
        text, old = self._tail + new, len(self._tail)
        if found := self._first_stop(text, old):
            end, self.matched_stop = found
            self._tail = ""
            return text[old:end] if self._include_stop else text[: end - len(self.matched_stop)]
        cut = max(len(text) - self._tail_length, 0)
        self._tail = text[cut:]
        return new if self._include_stop else text[:cut]

    def _first_stop(self, text: str, old: int) -> tuple[int, str] | None:
        """The stop string that ends first after `text[:old]`, and where it ends."""
        if self.token_count <= self._min_tokens:
            return None
        starts = ((text.find(stop, max(old - len(stop) + 1, 0)), stop) for stop in self._stop)
        ends = [(start + len(stop), stop) for start, stop in starts if start >= 0]
        return min(ends, key=lambda found: found[0], default=None)


class _Stream:
    """Decodes waiting ids after a few ids of context, and returns what they add to its text."""

    def __init__(
        self, tokenizer: "Tokenizer", prompt_ids: Sequence[int], skip_special: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special else frozenset()
        self._waiting: list[int] = []
        self._context = self._prompt_tail(prompt_ids)
        # What the context reads as, longest first. A prompt that ends inside a character has
        # several readings, until the next ids finish the character or fail to.
        self._readings = [text := tokenizer.decode(self._context)]
        if text.endswith(_BROKEN):
            shorter = (tokenizer.decode(self._context[:-n]) for n in range(1, _CHARACTER_IDS))
            self._readings = sorted([text, text[:-1], *shorter], key=len, reverse=True)

    def step(self, id_: int) -> str:
        if not self._has_text(id_):
            return ""
        self._waiting.append(id_)
        if len(self._waiting) > _LONG_WAIT_IDS and self._still_broken():
            return ""
        return self.flush()

    def flush(self) -> str:
        """The text of the waiting ids, unless it ends inside a character."""
        if not self._waiting:
            return ""
        window = self._context + self._waiting
        text = self._tokenizer.decode(window)
        if text.endswith(_BROKEN) or text == self._readings[0]:
            return ""
        known = next(filter(text.startswith, self._readings), None)
        if known is None:
            # A stray byte has spoiled a run of byte tokens whose start was already returned.
            # vLLM then starts afresh from the last id.
            self._context, self._readings, self._waiting = [], [""], self._waiting[-1:]
            return self.flush()
        self._context = self._waiting if len(self._readings) == 1 else window
        self._readings, self._waiting = [self._tokenizer.decode(self._context)], []
        return text[len(known) :]

    def _has_text(self, id_: int) -> bool:
        return id_ not in self._skipped and bool(self._tokenizer.token(id_))

    def _still_broken(self) -> bool:
        """Judged from the last ids alone, which keeps a long run of invalid bytes linear."""
        if _BYTE.fullmatch(self._tokenizer.token(self._waiting[-1])):
            return True  # A run of byte tokens is valid or invalid as a whole.
        return self._tokenizer.decode(self._waiting[-_CHARACTER_IDS:]).endswith(_BROKEN)

    def _prompt_tail(self, prompt_ids: Sequence[int]) -> list[int]:
        """It starts at a character's first byte token, or the whole run would read as invalid."""
        earlier = filter(self._has_text, reversed(prompt_ids))
        tail = list(islice(earlier, _CONTEXT_IDS))
        for id_ in islice(earlier, _CHARACTER_IDS - 1):
            if _CONTINUATION_BYTE.fullmatch(self._tokenizer.token(tail[-1])):
                tail.append(id_)
        return tail[::-1]


def printable(text: str, keep_newlines: bool = True) -> str:
    """Escape, as in `\\x1b`, what a terminal would act on or hide, and our own brackets."""
    escapes = {
        ord(char): char.encode("unicode_escape").decode()
        for char in set(text)
        if unicodedata.category(char) in _HIDDEN_CATEGORIES or char in (_OPEN, _CLOSE)
    }
    if keep_newlines:
        escapes.pop(ord("\n"), None)
    return text.translate(escapes)


def pieces(tokenizer: "Tokenizer", ids: Sequence[int]) -> list[str]:
    """Return each id's share of the text, unescaped. A split character goes to its last id.

    Most ids have the same text wherever they stand, so each is decoded only once. If those texts
    do not add up to the whole, the ids are decoded one after another.
    """
    fixed = {id_: _fixed_text(tokenizer, id_) for id_ in set(ids)}
    stepwise = cache(partial(_pieces_stepwise, tokenizer))
    shares: list[str] = []
    for whole, group in groupby(ids, lambda id_: bool(fixed[id_])):
        run = tuple(group)
        shares += map(fixed.__getitem__, run) if whole else stepwise(run)
    if shares and fixed[ids[0]]:  # A decoder may drop the space at the start of a text.
        shares[0] = tokenizer.decode(ids[:1])
    return shares if "".join(shares) == tokenizer.decode(ids) else stepwise(tuple(ids))


def _fixed_text(tokenizer: "Tokenizer", id_: int) -> str:
    """Return the id's text in the middle of a text, or nothing if it splits a character."""
    text = tokenizer.decode([id_, id_]).removeprefix(tokenizer.decode([id_]))
    return "" if _BROKEN in text else text


def _pieces_stepwise(tokenizer: "Tokenizer", ids: Sequence[int]) -> list[str]:
    stream = Detokenizer(tokenizer, (), skip_special_tokens=False)
    shares = [stream.push([id_]) for id_ in ids]
    done = max((index + 1 for index, share in enumerate(shares) if share), default=0)
    if done < len(ids):  # The ids end inside a character, which a stream would drop.
        shares[-1] = tokenizer.decode(ids[done:])
    return shares


def marked_pieces(
    tokenizer: "Tokenizer", ids: Sequence[int], keep_newlines: bool = True
) -> list[str]:
    """Return a printable piece for each id: `⟦<s>⟧` if special, `⟦id 7⟧` if it is unknown."""

    @cache
    def marked(id_: int, piece: str) -> str:
        token = tokenizer.token(id_)
        if not token:
            return f"{_OPEN}id {id_}{_CLOSE}"
        if id_ not in tokenizer.special_ids:
            return printable(piece, keep_newlines)
        before = piece.removesuffix(token) if piece.endswith(token) else ""
        name = printable(token, keep_newlines=False)
        return f"{printable(before, keep_newlines)}{_OPEN}{name}{_CLOSE}"

    return list(map(marked, ids, pieces(tokenizer, ids)))


def marked_text(tokenizer: "Tokenizer", ids: Sequence[int], keep_newlines: bool = True) -> str:
    return "".join(marked_pieces(tokenizer, ids, keep_newlines))
