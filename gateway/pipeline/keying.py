"""From a request's prompt to its prefix keys, in either hashing mode.

Routing never fails a request: a prompt that yields no keys is placed by load, with a warning.
"""

import asyncio
from typing import TYPE_CHECKING

from prefixgate.config.routing import RoutingSettings
from prefixgate.gateway.pipeline.call import Call
from prefixgate.gateway.pipeline.pool import Pool
from prefixgate.gateway.pipeline.tokenising import ask_engine, render_here
from prefixgate.gateway.relay.failures import UpstreamError
from prefixgate.routing.hashing import Prefix, Unit, root_key, string_prefix, token_prefix
from prefixgate.routing.prompt import UNREADABLE
from prefixgate.routing.tokens.errors import RenderError

if TYPE_CHECKING:
    from prefixgate.routing.tokens.renderer import Renderer

_INLINE_BYTES = 4096  # Tokenising this much takes about as long as the way to a thread.


async def find_prefix(call: Call, pool: Pool, settings: RoutingSettings) -> Prefix:
    """Of several prompts, the first decides."""
    salt = call.body.fields.get("cache_salt")
    root = root_key(call.adapter or pool.name, salt if isinstance(salt, str) else None)
    prompt = call.prompts[0]
    try:
        if prompt.ids is not None:
            return token_prefix(prompt.ids, settings.block_tokens, root)
        if call.route.utility:
            return Prefix((), 0, Unit.BYTES, root, exact=False)
        if prompt is UNREADABLE:
            call.warnings["unreadable_prompt"] = None
        elif settings.hashing == "string" or not _has_ids_to_hash(call, pool):
            return string_prefix(prompt.text, settings.chunk_bytes, root, prompt.options)
        else:
            return await _from_tokens(call, pool, settings.block_tokens, root)
    except (RenderError, UpstreamError, OverflowError) as error:
        call.warnings["not_tokenized"] = {"reason": str(error)[:300]}
    return Prefix((), len(call.body.raw), Unit.BYTES, root, exact=False)


def _has_ids_to_hash(call: Call, pool: Pool) -> bool:
    if call.route.pooling or call.previous_response:
        return False
    # The engine's ids are the same for any image of one size, so they cannot serve.
    return not call.prompts[0].media or (pool.tokenises_here and call.route.returns_ids)


async def _from_tokens(call: Call, pool: Pool, block_tokens: int, root: int) -> Prefix:
    if call.ids is not None:
        return token_prefix(call.ids[0], block_tokens, root)
    if pool.renderer is not None and pool.tokenises_here and call.route.returns_ids:
        if len(call.body.raw) <= _INLINE_BYTES:
            return _tokenise(call, pool.renderer, block_tokens, root)
        return await asyncio.to_thread(_tokenise, call, pool.renderer, block_tokens, root)
    member = pool.least_busy(call.only)
    if member is None:
        raise RenderError("no replica was ready to tokenise the prompt")
    ids, exact = await ask_engine(member, call.route, call.body)
    if exact and len(ids) == len(call.prompts):
        call.ids, call.ids_from_engine = ids, True
    return token_prefix(ids[0] if ids else (), block_tokens, root)


def _tokenise(call: Call, renderer: "Renderer", block_tokens: int, root: int) -> Prefix:
    rendered = render_here(renderer, call.route, call.body)
    if all(prompt.exact for prompt in rendered):
        call.ids = [prompt.ids for prompt in rendered]
    return token_prefix(rendered[0].ids, block_tokens, root, exact=rendered[0].exact)
