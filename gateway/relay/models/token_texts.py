"""Shows a recorded prompt for the status page: its ids, and their texts if there is a tokenizer."""

import asyncio
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from prefixgate.gateway.records.record import Record, TokenizerName, unpack_ids
from prefixgate.gateway.relay.models.model import Model
from prefixgate.replicas.tokenizer_files import tokenizer_folder
from prefixgate.routing.prompt.detokenizer import marked_pieces
from prefixgate.routing.prompt.options import TokenizerUnavailable

if TYPE_CHECKING:
    from prefixgate.routing.prompt.tokenizer import Tokenizer

_CONTEXT = 1000  # Tokens shown at each end of a long prompt, and on each side of the cache's edge.


async def show_prompt(record: Record, model: Model | None) -> dict[str, Any] | None:
    """Return stretches of the prompt, each with its ids and, where they can be had, their texts."""
    ids = unpack_ids(record.prompt_token_ids)
    if ids is None:
        return None
    spans = _shown(len(ids), record.cached_tokens or 0)
    stretches = [ids[start:end].tolist() for start, end in spans]
    texts = await asyncio.to_thread(_texts, stretches, record, model)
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


def _texts(
    stretches: list[list[int]], record: Record, model: Model | None
) -> list[list[str]] | None:
    if model and model.renderer:
        tokenizer = model.renderer.tokenizer
    elif record.tokenizer:
        try:
            tokenizer = _load(record.tokenizer)
        except TokenizerUnavailable:
            return None
    else:
        return None
    return [marked_pieces(tokenizer, stretch) for stretch in stretches]


@lru_cache(maxsize=1)  # A tokenizer is large.
def _load(name: TokenizerName) -> "Tokenizer":
    from prefixgate.routing.prompt.tokenizer import Tokenizer  # String hashing does not load it.

    return Tokenizer.from_folder(tokenizer_folder(name.source, name.revision, download=False))
