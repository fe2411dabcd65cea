"""Shows token ids to a person: as text that is safe on a terminal, with special tokens marked."""

import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING

from prefixgate.routing.tokens.detokenizer import Detokenizer

if TYPE_CHECKING:  # String mode must not load the library.
    from prefixgate.routing.tokens.tokenizer import Tokenizer

_OPEN, _CLOSE = "⟦", "⟧"
# Controls, format characters (bidirectional overrides among them), surrogates and line separators.
_HIDDEN_CATEGORIES = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})


def printable(text: str, keep_newlines: bool = True) -> str:
    """With escapes such as `\\x1b` for what a terminal would act on or hide, and for the marks."""
    escapes = {
        ord(char): char.encode("unicode_escape").decode()
        for char in set(text)
        if unicodedata.category(char) in _HIDDEN_CATEGORIES or char in (_OPEN, _CLOSE)
    }
    if keep_newlines:
        escapes.pop(ord("\n"), None)
    return text.translate(escapes)


def pieces(tokenizer: "Tokenizer", ids: Sequence[int]) -> list[str]:
    """Each id's share of the text, unescaped. A split character goes to its last id."""
    stream = Detokenizer(tokenizer, (), skip_special_tokens=False)
    shares = [stream.push([id_]) for id_ in ids]
    done = max((index + 1 for index, share in enumerate(shares) if share), default=0)
    if done < len(ids):  # The ids end inside a character, which a stream would drop.
        shares[-1] = tokenizer.decode(ids[done:])
    return shares


def marked_pieces(
    tokenizer: "Tokenizer", ids: Sequence[int], keep_newlines: bool = True
) -> list[str]:
    """One printable piece for each id: `⟦<s>⟧` if special, `⟦id 7⟧` if not in the vocabulary."""
    shown = []
    for id_, piece in zip(ids, pieces(tokenizer, ids), strict=True):
        token = tokenizer.token(id_)
        if not token:
            shown.append(f"{_OPEN}id {id_}{_CLOSE}")
        elif id_ in tokenizer.special_ids:
            before = piece.removesuffix(token) if piece.endswith(token) else ""
            name = printable(token, keep_newlines=False)
            shown.append(f"{printable(before, keep_newlines)}{_OPEN}{name}{_CLOSE}")
        else:
            shown.append(printable(piece, keep_newlines))
    return shown


def marked_text(tokenizer: "Tokenizer", ids: Sequence[int], keep_newlines: bool = True) -> str:
    return "".join(marked_pieces(tokenizer, ids, keep_newlines))
