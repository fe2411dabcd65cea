"""A prompt's true ids, made cheap by remembering those of each message."""

import json
import shutil
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from prefixgate.replicas.tokenizer_files import tokenizer_folder
from prefixgate.routing.prompt.renderer import Renderer

_FILLER = 1000
_REMEMBERED = 16384


@dataclass(slots=True, frozen=True, eq=False)
class Piece:
    """Consecutive ids of a prompt."""

    ids: list[int]
    json: bytes  # Without the brackets.
    digest: int


def write_tokenizer(folder: Path) -> None:
    """The simulated engine's, with ids of four digits: a large vocabulary's are about as long."""
    shutil.copytree(tokenizer_folder("sim"), folder)
    file = folder / "tokenizer.json"
    definition = json.loads(file.read_text())
    vocab, special = definition["model"]["vocab"], len(definition["added_tokens"])
    vocab.update({token: id_ + _FILLER for token, id_ in vocab.items() if id_ >= special})
    vocab.update({f"<unused{id_}>": id_ for id_ in range(special, special + _FILLER)})
    file.write_text(json.dumps(definition))


class Prompts:
    def __init__(self, folder: Path) -> None:
        self._renderer = Renderer.from_folder(folder)
        self._encoded = lru_cache(_REMEMBERED)(self._encode)

    def pieces(self, request: dict[str, Any]) -> list[Piece]:
        messages = request.get("messages")
        if messages is None:
            return [_piece(self._renderer.completion(request)[0].ids)]
        if request.get("tools") or not all(isinstance(m["content"], str) for m in messages):
            return [_piece(self._renderer.chat(request).ids)]
        # The template puts special tokens between messages, and no token spans those.
        texts = [f"<|start|>{m['role']}\n{m['content']}<|end|>\n" for m in messages]
        texts[0] = "<|bos|>" + texts[0]
        texts[-1] += "<|start|>assistant\n"
        return list(map(self._encoded, texts))

    def _encode(self, text: str) -> Piece:
        return _piece(self._renderer.tokenizer.encode(text, False))


def array_of(pieces: list[Piece]) -> bytes:
    return b"[%b]" % b",".join([piece.json for piece in pieces])


def _piece(ids: list[int]) -> Piece:
    text = msgspec.json.encode(ids)[1:-1]
    return Piece(ids, text, hash(text))
