"""Turns a request's prompt into the keys that it is routed by, in either hashing mode.

Routing never fails a request: a prompt that yields no keys is placed by load, with a warning.
"""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from xxhash import xxh3_64_intdigest

from prefixgate.config.routing import RoutingSettings
from prefixgate.gateway.records.record import Warn
from prefixgate.gateway.relay.models.catalog import Target
from prefixgate.gateway.relay.models.model import Model
from prefixgate.gateway.relay.models.tokenizing import ask_engine, render_here
from prefixgate.gateway.relay.request import PromptKeys, Request
from prefixgate.gateway.relay.upstream.errors import UpstreamError
from prefixgate.routing.prompt.hashing import Prefix, Unit, root_key, token_prefix
from prefixgate.routing.prompt.options import RenderError
from prefixgate.routing.prompt.reading import UNREADABLE, Prompt, lineage_of

if TYPE_CHECKING:
    from prefixgate.routing.prompt.renderer import Renderer
    from prefixgate.routing.prompt.turns import Turns, Work

_INLINE_BYTES = 4096  # Tokenising this much takes about as long as the way to a thread.
_INLINE_RENDER_BYTES, _INLINE_MESSAGES = 128 << 10, 64  # And so does rendering this much.

Ids = Sequence[Sequence[int]]  # One sequence for each prompt.


class _Tokenised(NamedTuple):
    prefix: Prefix
    ids: Ids | None  # None unless they are exactly what the engine will see.
    from_engine: bool = False


async def find_keys(
    request: Request,
    prompts: Sequence[Prompt],
    ids: Ids | None,
    target: Target,
    settings: RoutingSettings,
) -> PromptKeys:
    """Hash the first of the prompts. `ids` are the prompts' ids, if an earlier step found them."""
    model, prompt = target.model, prompts[0]
    salt = request.body.fields.get("cache_salt")
    name = (target.adapter and model.engine_name(target.adapter)) or model.name
    root = root_key(name, salt if isinstance(salt, str) else None)
    from_engine = ids is not None and not model.settings.tokens_only
    prefix: Prefix | None = None
    problem: tuple[Warn, Any] | None = None
    try:
        if prompt.ids is not None:
            prefix = token_prefix(prompt.ids, settings.block_tokens, root)
        elif request.route.utility:
            prefix = Prefix(b"", 0, Unit.BYTES, exact=False)
        elif prompt is UNREADABLE:
            problem = Warn.UNREADABLE_PROMPT, None
        elif settings.hashing == "string" or not _has_ids_to_hash(request, prompt, model):
            prefix = model.pages.string_prefix(prompt.text, root, prompt.options)
        elif ids is not None:
            prefix = token_prefix(ids[0], settings.block_tokens, root)
        else:
            prefix, ids, from_engine = await _tokenise(request, target, settings.block_tokens, root)
    except (RenderError, UpstreamError, OverflowError) as error:
        problem = Warn.NOT_TOKENIZED, {"reason": str(error)[:300]}
    if prefix is None:
        prefix = Prefix(b"", len(request.body.raw), Unit.BYTES, exact=False)
    if request.wants_prompt_logprobs:  # No cache can help it.
        prefix = Prefix(b"", prefix.size, prefix.unit, exact=False)
    if from_engine and len(ids or ()) != len(prompts):
        ids, from_engine = None, False
    return PromptKeys(
        prefix=prefix,
        other_size=_other_size(prompts, prefix) if len(prompts) > 1 else 0,
        digest=xxh3_64_intdigest(request.body.raw),
        ids=ids,
        ids_from_engine=from_engine,
        problem=problem,
        lineage=None if request.session else lineage_of(prompt),
    )


def _other_size(prompts: Sequence[Prompt], prefix: Prefix) -> int:
    """Estimate the size of the prompts after the first, in the unit of the first."""
    first, *others = (len(prompt.ids or prompt.text) for prompt in prompts)
    return sum(others) if prefix.unit is Unit.BYTES else sum(others) * prefix.size // max(first, 1)


def _has_ids_to_hash(request: Request, prompt: Prompt, model: Model) -> bool:
    if not request.route.renders or request.previous_response:
        return False
    if model.openai:  # It cannot be asked for them.
        return model.tokenises_here and request.route.returns_ids
    # The engine's ids are the same for any image of one size, so they cannot serve.
    return not prompt.media or (model.tokenises_here and request.route.returns_ids)


async def _tokenise(request: Request, target: Target, block_tokens: int, root: int) -> _Tokenised:
    """Use the gateway's own tokenizer where it agrees with the engine, and else ask the engine."""
    model, renderer = target.model, target.model.renderer
    if renderer is not None and model.tokenises_here and request.route.returns_ids:
        if len(request.body.raw) <= _INLINE_BYTES:
            return _whole(request, renderer, block_tokens, root)
        if model.turns and (found := await _by_turns(request, renderer, model.turns, root)):
            return found
        return await asyncio.to_thread(_whole, request, renderer, block_tokens, root)
    endpoint = model.least_busy(target.only)
    if endpoint is None:
        raise RenderError("no replica was ready to tokenise the prompt")
    ids, exact = await ask_engine(endpoint, request.route, request.body)
    prefix = token_prefix(ids[0] if ids else (), block_tokens, root)
    return _Tokenised(prefix, ids if exact else None, from_engine=exact)


async def _by_turns(
    request: Request, renderer: "Renderer", turns: "Turns", root: int
) -> _Tokenised | None:
    """Tokenise only the turns that are new. Return None if the prompt must be tokenised whole."""

    def begin() -> "Work | None":
        plain = renderer.plain_text(request.body.fields, chat=request.route.chat)
        try:
            return plain and turns.begin(*plain, root)
        except UnicodeEncodeError:
            return None

    def finish(work: "Work | None") -> _Tokenised | None:
        if work is None:
            return None
        prefix, ids = turns.finish(work)
        return _Tokenised(prefix, [ids])

    messages = request.body.fields.get("messages")
    many = isinstance(messages, list) and len(messages) > _INLINE_MESSAGES
    if many or len(request.body.raw) > _INLINE_RENDER_BYTES:
        return await asyncio.to_thread(lambda: finish(begin()))
    work = begin()
    if work is None or work.new_bytes <= _INLINE_BYTES * renderer.tokenizer.speed:
        return finish(work)
    return await asyncio.to_thread(finish, work)


def _whole(request: Request, renderer: "Renderer", block_tokens: int, root: int) -> _Tokenised:
    rendered = render_here(renderer, request.route, request.body)
    prefix = token_prefix(rendered[0].ids, block_tokens, root, exact=rendered[0].exact)
    exact = all(prompt.exact for prompt in rendered)
    return _Tokenised(prefix, [prompt.ids for prompt in rendered] if exact else None)
