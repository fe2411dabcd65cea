"""From a request's prompt to its prefix keys, in either hashing mode.

Routing never fails a request: a prompt that yields no keys is placed by load, with a warning.
"""

import asyncio
from typing import TYPE_CHECKING

from prefixgate.config.routing import RoutingSettings
from prefixgate.gateway.relay.models.model import Model
from prefixgate.gateway.relay.models.tokenizing import ask_engine, render_here
from prefixgate.gateway.relay.request import Call
from prefixgate.gateway.relay.upstream.errors import UpstreamError
from prefixgate.routing.prompt.hashing import Prefix, Unit, root_key, token_prefix
from prefixgate.routing.prompt.options import RenderError
from prefixgate.routing.prompt.reading import UNREADABLE

if TYPE_CHECKING:
    from prefixgate.routing.prompt.renderer import Renderer
    from prefixgate.routing.prompt.turns import Turns, Work

_INLINE_BYTES = 4096  # Tokenising this much takes about as long as the way to a thread.
_INLINE_RENDER_BYTES, _INLINE_MESSAGES = 128 << 10, 64  # And so does rendering this much.


async def find_prefix(call: Call, model: Model, settings: RoutingSettings) -> Prefix:
    """Of several prompts, the first decides. One that no cache can help has no keys."""
    prefix = await _with_keys(call, model, settings)
    if call.wants_prompt_logprobs:
        return Prefix(b"", prefix.size, prefix.unit, exact=False)
    return prefix


async def _with_keys(call: Call, model: Model, settings: RoutingSettings) -> Prefix:
    salt = call.body.fields.get("cache_salt")
    root = root_key(call.adapter or model.name, salt if isinstance(salt, str) else None)
    prompt = call.prompts[0]
    try:
        if prompt.ids is not None:
            return token_prefix(prompt.ids, settings.block_tokens, root)
        if call.route.utility:
            return Prefix(b"", 0, Unit.BYTES, exact=False)
        if prompt is UNREADABLE:
            call.warnings["unreadable_prompt"] = None
        elif settings.hashing == "string" or not _has_ids_to_hash(call, model):
            return model.pages.string_prefix(prompt.text, root, prompt.options)
        else:
            return await _from_tokens(call, model, settings.block_tokens, root)
    except (RenderError, UpstreamError, OverflowError) as error:
        call.warnings["not_tokenized"] = {"reason": str(error)[:300]}
    return Prefix(b"", len(call.body.raw), Unit.BYTES, exact=False)


def _has_ids_to_hash(call: Call, model: Model) -> bool:
    if not call.route.renders or call.previous_response:
        return False
    # The engine's ids are the same for any image of one size, so they cannot serve.
    return not call.prompts[0].media or (model.tokenises_here and call.route.returns_ids)


async def _from_tokens(call: Call, model: Model, block_tokens: int, root: int) -> Prefix:
    if call.ids is not None:
        return token_prefix(call.ids[0], block_tokens, root)
    if model.renderer is not None and model.tokenises_here and call.route.returns_ids:
        if len(call.body.raw) <= _INLINE_BYTES:
            return _tokenise(call, model.renderer, block_tokens, root)
        if model.turns and (prefix := await _from_turns(call, model.renderer, model.turns, root)):
            return prefix
        return await asyncio.to_thread(_tokenise, call, model.renderer, block_tokens, root)
    endpoint = model.least_busy(call.only)
    if endpoint is None:
        raise RenderError("no replica was ready to tokenise the prompt")
    ids, exact = await ask_engine(endpoint, call.route, call.body)
    if exact and len(ids) == len(call.prompts):
        call.ids, call.ids_from_engine = ids, True
    return token_prefix(ids[0] if ids else (), block_tokens, root)


async def _from_turns(call: Call, renderer: "Renderer", turns: "Turns", root: int) -> Prefix | None:
    """None if the prompt must be tokenised whole."""

    def begin() -> "Work | None":
        plain = renderer.plain_text(call.body.fields, chat=call.route.chat)
        try:
            return plain and turns.begin(*plain, root)
        except UnicodeEncodeError:
            return None

    def finish(work: "Work | None") -> Prefix | None:
        if work is None:
            return None
        prefix, ids = turns.finish(work)
        call.ids = [ids]
        return prefix

    messages = call.body.fields.get("messages")
    many = isinstance(messages, list) and len(messages) > _INLINE_MESSAGES
    if many or len(call.body.raw) > _INLINE_RENDER_BYTES:
        return await asyncio.to_thread(lambda: finish(begin()))
    work = begin()
    if work is None or work.new_bytes <= _INLINE_BYTES * renderer.tokenizer.speed:
        return finish(work)
    return await asyncio.to_thread(finish, work)


def _tokenise(call: Call, renderer: "Renderer", block_tokens: int, root: int) -> Prefix:
    rendered = render_here(renderer, call.route, call.body)
    if all(prompt.exact for prompt in rendered):
        call.ids = [prompt.ids for prompt in rendered]
    return token_prefix(rendered[0].ids, block_tokens, root, exact=rendered[0].exact)
