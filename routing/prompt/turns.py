"""Tokenises and keys only the turns of a conversation that have not been seen before.

A tokenizer cuts a text at its special tokens before it does anything else, so the text from one
of them to the next has the same ids alone as in the whole.
"""

from array import array
from typing import NamedTuple, Self

import msgspec
from xxhash import xxh3_64_intdigest

from prefixgate.routing.prompt.hashing import LazyIds, Memo, Prefix, Unit, chain
from prefixgate.routing.prompt.options import RenderError
from prefixgate.routing.prompt.renderer import Renderer

_MAX_BYTES = 64 << 20  # About ten million tokens.
_MAX_CUTS = 4096
_CALL_BYTES = 200  # A piece costs as much as this many bytes more of its text.
_ID_BYTES = 4
_PROBE = {"messages": [{"role": role, "content": "a"} for role in ("user", "assistant") * 3][:-1]}


class _Turn(msgspec.Struct, gc=False):
    """What a piece of text adds to all that precedes it."""

    json: bytes  # A comma before each id.
    keys: bytes  # Of the blocks that end in it.
    tokens: int  # This and the next two cover the prompt up to its end.
    last_key: int
    rest: bytes  # The packed ids after that key.


class Turns:
    """Remembers one model's tokenised turns.

    Roots share none, so timing reveals no other tenant.
    """

    def __init__(
        self, renderer: Renderer, separator: str, block_tokens: int, max_bytes: int = _MAX_BYTES
    ) -> None:
        self._renderer = renderer
        self._separator = separator
        self._width = block_tokens * _ID_BYTES
        self._memo = Memo[_Turn](max_bytes)

    @classmethod
    def of(cls, renderer: Renderer, block_tokens: int) -> Self | None:
        """Return None unless the template puts a token between turns at which text may be cut."""
        try:
            text = renderer.chat(_PROBE).text
        except RenderError:
            return None
        repeated = [token for token in renderer.tokenizer.clean_cuts(text) if text.count(token) > 1]
        if not repeated:
            return None
        # Best is the one that opens a turn: the prompt's last turn then has its final form.
        separator = max(repeated, key=lambda token: (text.count(token), text.rindex(token)))
        return cls(renderer, separator, block_tokens)

    def begin(self, text: str, add_special_tokens: bool, root: int) -> "Work":
        """Looks up what is known. Raises UnicodeEncodeError for a lone surrogate."""
        pieces = text.encode().split(self._separator.encode(), _MAX_CUTS)
        seeds = [xxh3_64_intdigest(b"special" if add_special_tokens else b"bare", root)]
        for piece in pieces:
            seeds.append(xxh3_64_intdigest(piece, seeds[-1]))
        del seeds[0]
        return Work(pieces, seeds, [*map(self._memo.get, seeds)], add_special_tokens, root)

    def finish(self, work: "Work") -> tuple[Prefix, LazyIds]:
        """Tokenise what is new. This blocks. Raises RenderError."""
        tokenizer = self._renderer.tokenizer
        turns = [_Turn(b"", b"", 0, work.root, b"")]
        if work.special:
            turns.append(self._follow(turns[0], list(tokenizer.added_before)))
        for index, turn in enumerate(work.known):
            if turn is None:
                text = (self._separator if index else "") + work.pieces[index].decode()
                turn = self._follow(turns[-1], self._renderer.encode(text, False))
                self._memo.put(work.names[index], turn, len(turn.json) + len(turn.keys))
            turns.append(turn)
        if work.special:
            turns.append(self._follow(turns[-1], list(tokenizer.added_after)))
        keys, size = b"".join([turn.keys for turn in turns]), turns[-1].tokens
        prefix = Prefix(keys, size, Unit.TOKENS, exact=True)
        return prefix, LazyIds([turn.json for turn in turns], size)

    def _follow(self, before: _Turn, ids: list[int]) -> _Turn:
        packed = array("I", before.rest)
        packed.fromlist(ids)
        data = packed.tobytes()
        keys = chain(data, self._width, before.last_key)
        return _Turn(
            b"," + msgspec.json.encode(ids)[1:-1] if ids else b"",
            array("Q", keys).tobytes(),
            before.tokens + len(ids),
            keys[-1] if keys else before.last_key,
            data[len(keys) * self._width :],
        )


class Work(NamedTuple):
    """A prompt between `Turns.begin` and `Turns.finish`."""

    pieces: list[bytes]
    names: list[int]  # Each covers its piece and all before it.
    known: list[_Turn | None]
    special: bool
    root: int

    @property
    def new_bytes(self) -> int:
        new = [self.pieces[at] for at, turn in enumerate(self.known) if turn is None]
        return sum(map(len, new)) + _CALL_BYTES * len(new)
