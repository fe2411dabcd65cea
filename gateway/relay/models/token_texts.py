"""A prompt's tokens as text: from the gateway's tokenizer if it has one, else from a replica."""

import asyncio
import codecs
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from prefixgate.gateway.records.record import Record, unpack_ids
from prefixgate.gateway.relay.models.model import Model
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import UpstreamError
from prefixgate.replicas.tasks import cancel
from prefixgate.routing.prompt.detokenizer import marked_pieces, printable

_CONTEXT = 1000  # Tokens shown at each end of a long prompt, and on each side of the cache's edge.
_MAX_SINGLE_CALLS = 32
_MAX_ASKED = 8
_HEAD_START_S, _TIMEOUT_S = 0.3, 5

# Byte-level vocabularies spell a printable byte as itself, and number the others from U+0100.
_PLAIN_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PLAIN_BYTES} | {
    chr(0x100 + n): byte for n, byte in enumerate(sorted({*range(256)} - {*_PLAIN_BYTES}))
}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


async def show_prompt(record: Record, model: Model | None) -> dict[str, Any] | None:
    """Stretches of the prompt, each with its ids and, where they can be had, their texts."""
    ids = unpack_ids(record.prompt_token_ids)
    if ids is None:
        return None
    spans = _shown(len(ids), record.cached_tokens or 0)
    stretches = [ids[start:end].tolist() for start, end in spans]
    texts = await _texts(stretches, model) if model else None
    return {
        "length": len(ids),
        "parts": [
            {"start": start, "ids": stretches[n], "texts": texts and texts[n]}
            for n, (start, _) in enumerate(spans)
        ],
    }


def _shown(length: int, edge: int) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    for middle in (0, min(max(edge, 0), length), length):
        start, end = max(middle - _CONTEXT, 0), min(middle + _CONTEXT, length)
        if spans and start <= spans[-1][1]:
            start = spans.pop()[0]
        spans.append((start, end))
    return spans


async def _texts(stretches: list[list[int]], model: Model) -> list[list[str]] | None:
    if renderer := model.renderer:
        tokenizer = renderer.tokenizer
        return await asyncio.to_thread(lambda: [marked_pieces(tokenizer, s) for s in stretches])
    ids = [id_ for stretch in stretches for id_ in stretch]
    endpoints = sorted(model.routable(), key=lambda endpoint: endpoint.open_attempts)
    spellings = await _first_answer(endpoints[:_MAX_ASKED], ids)
    return None if spellings is None else [_pieces(stretch, spellings) for stretch in stretches]


async def _first_answer(endpoints: list[Endpoint], ids: list[int]) -> dict[int, bytes] | None:
    """One that is frozen looks the idlest, so the next is asked too after a moment."""

    async def ask(turn: int, endpoint: Endpoint) -> dict[int, bytes] | None:
        await asyncio.sleep(turn * _HEAD_START_S)
        with suppress(UpstreamError):
            return await _spellings(endpoint, ids)
        return None

    tasks = [asyncio.create_task(ask(*each)) for each in enumerate(endpoints)]
    try:
        with suppress(TimeoutError):
            for answer in asyncio.as_completed(tasks, timeout=_TIMEOUT_S):
                if (spellings := await answer) is not None:
                    return spellings
        return None
    finally:
        await cancel(*tasks)


async def _spellings(endpoint: Endpoint, ids: list[int]) -> dict[int, bytes]:
    """vLLM names tokens only when it tokenises, so the ids go there and back.

    Ids that were not made by the tokenizer may not come back, and are asked for one by one.
    """
    text = await endpoint.detokenize(ids)
    fields = {"prompt": text, "add_special_tokens": False, "return_token_strs": True}
    again = await endpoint.tokenize(fields)
    names = again.token_strs or []
    spell = _spelling_of(names, text)
    spellings = {id_: spell(name) for id_, name in zip(again.tokens, names, strict=False)}
    missing = [id_ for id_ in dict.fromkeys(ids) if id_ not in spellings]
    for id_ in missing[:_MAX_SINGLE_CALLS]:
        if alone := await endpoint.detokenize([id_]):
            spellings[id_] = alone.encode()
    return spellings


def _spelling_of(names: list[str], text: str) -> Callable[[str], bytes]:
    """The way of reading the vocabulary's names that gives the text back."""
    as_bytes = b"".join(map(_byte_level, names))
    fits = as_bytes.replace(b" ", b"") == text.encode().replace(b" ", b"")
    return _byte_level if fits else _sentence_piece


def _byte_level(name: str) -> bytes:
    """An added token is spelled as it is."""
    return bytes(map(_BYTE_OF.__getitem__, name)) if _BYTE_OF.keys() >= {*name} else name.encode()


def _sentence_piece(name: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(name)
    return bytes.fromhex(byte[1]) if byte else name.replace("▁", " ").encode()


def _pieces(ids: Iterable[int], spellings: dict[int, bytes]) -> list[str]:
    """A character that is split over several ids goes to the last."""
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    return [printable(decode(spellings[id_])) if id_ in spellings else f"⟦id {id_}⟧" for id_ in ids]
