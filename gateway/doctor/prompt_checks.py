"""Checks of how a request becomes ids: /render, the chat template and the BOS."""

import asyncio
from typing import TYPE_CHECKING

from prefixgate.gateway.body import dumps
from prefixgate.gateway.doctor.engine import ExaminedEngine
from prefixgate.gateway.doctor.findings import Finding, Level
from prefixgate.gateway.records.record import Warn
from prefixgate.gateway.relay.models.bos import BosGuard
from prefixgate.gateway.relay.models.tokenizing import (
    agrees,
    ask_engine,
    first_difference,
    render_here,
)
from prefixgate.gateway.relay.upstream.errors import Declined, Unsupported
from prefixgate.gateway.relay.upstream.traits import takes_prompt_ids
from prefixgate.gateway.routes import CHAT, RESPONSES, Route
from prefixgate.replicas.tokenizer_files import load_renderer, tokenizer_source
from prefixgate.routing.prompt.options import RenderError, TokenizerUnavailable

if TYPE_CHECKING:
    from prefixgate.routing.prompt.renderer import Renderer

_SAME_FILES = (
    "Set the model's `tokenizer` to the engine's, and repeat its --chat-template and "
    "--default-chat-template-kwargs in `args`."
)
_TWO_BOS = "The model sees a start that it was not trained on"


async def render(engine: ExaminedEngine) -> Finding:
    for route, answer in engine.latest.items():
        try:
            ids, exact = await ask_engine(
                engine.endpoint, route, engine.body(engine.question(route))
            )
        except Unsupported:
            ids, exact = [], False
        if not exact:
            return Finding(
                "render",
                Level.WARNING,
                f"It has no {route.path}/render",
                "The token log lacks the ids of /v1/messages, /v1/responses and failed requests.",
                "Start it with --enable-scale-out.",
            )
        if answer.prompt_ids and ids != [answer.prompt_ids]:
            return Finding(
                "render",
                Level.WARNING,
                f"{route.path}/render gives other ids than the route itself uses",
                "Ids in the token log that come from /render are not those that the model saw.",
                "Look for a template that varies from call to call, or a proxy that edits prompts.",
            )
    return Finding("render", Level.OK, "/render gives a prompt's ids")


async def template(engine: ExaminedEngine) -> Finding:
    model = engine.model
    used = engine.routing.hashing == "token" and engine.routing.tokenize != "engine"
    # A served name is no reason to download files that the gateway would never load.
    named = used or model.tokens_only or model.tokenizer or engine.replica.launched
    if not named or (tokenizer_source(model) is None and (model.tokens_only or not used)):
        seen = "The gateway loads no tokenizer with these settings. To compare one, set `tokenizer`"
        return Finding("template", Level.SKIPPED, seen)
    try:
        renderer = await asyncio.to_thread(load_renderer, model)
    except TokenizerUnavailable as error:
        seen = f"The gateway has no tokenizer: {' '.join(str(error).split())}"
        if model.tokens_only or (used and engine.routing.tokenize == "local"):
            return Finding("template", Level.BROKEN, seen, "It will not start.", _SAME_FILES)
        return _disagreement(engine, seen)
    if model.tokens_only:
        return Finding("template", Level.OK, "The gateway's tokenizer loads")
    return await _compare(engine, renderer)


async def _compare(engine: ExaminedEngine, renderer: "Renderer") -> Finding:
    for route in engine.latest:
        body, theirs = engine.body(engine.question(route)), await _prompt_ids(engine, route)
        try:
            ours = (await asyncio.to_thread(render_here, renderer, route, body))[0].ids
        except RenderError as error:
            return _disagreement(engine, f"The gateway cannot render {route.path}: {error}")
        if (position := first_difference(ours, theirs)) is not None:
            seen = f"The gateway's ids for {route.path} differ from its own at token {position}"
            return _disagreement(engine, seen)
    if not await agrees(renderer, engine.endpoint):
        return _disagreement(engine, "The gateway's ids differ for turns, tools or unusual text")
    return Finding("template", Level.OK, "The gateway makes the same ids as the engine")


def _disagreement(engine: ExaminedEngine, seen: str) -> Finding:
    routing = engine.routing
    if routing.hashing == "string" or routing.tokenize == "engine":
        cost = "Routing is not affected, but `prefixgate tokens` cannot show what the model sees."
    elif routing.tokenize == "auto":
        cost = "Each request waits for one more call, which asks the engine for its ids."
    else:
        cost = "Prompts are routed by ids that the engine never sees, and miss its cache."
    return Finding("template", Level.WARNING, seen, cost, _SAME_FILES)


async def bos(engine: ExaminedEngine) -> Finding:
    guard = await _bos_guard(engine)
    if (token := guard.bos) is None:
        return Finding("bos", Level.OK, "Its tokenizer adds no BOS")
    verdict = guard.verdict(dumps(await _prompt_ids(engine, CHAT))) if CHAT in engine.latest else ""
    if verdict == "double_bos":
        seen, change = "A chat starts with two BOS tokens", "Make its chat template write one."
        return Finding("bos", Level.WARNING, seen, f"{_TWO_BOS}.", change)
    if verdict == "missing_bos":
        return Finding(
            "bos",
            Level.WARNING,
            f"A chat lacks the BOS (id {token.id}) that its tokenizer adds to text",
            "A model that was trained with one answers worse.",
            "Start its chat template with {{ bos_token }}.",
        )
    policy = engine.settings.tokens.double_bos
    if token.in_template and policy != "reject" and (policy == "warn" or not token.alone):
        return Finding(
            "bos",
            Level.WARNING,
            "Templated text that is sent to /v1/completions gets a second BOS",
            f"{_TWO_BOS}, and shares no cache with chat.",
            "Set `tokens.double_bos: fix`." if token.alone else "Send add_special_tokens: false.",
        )
    return Finding("bos", Level.OK, f"Its BOS is id {token.id}, and prompts are kept to one")


async def responses_bos(engine: ExaminedEngine) -> Finding:
    guard = await _bos_guard(engine)
    if guard.bos is None:
        return Finding("responses_bos", Level.OK, "Its tokenizer adds no BOS")
    try:
        rendered = await engine.endpoint.render(RESPONSES, engine.body({"input": "Hello."}))
    except Declined as error:
        return Finding("responses_bos", Level.SKIPPED, str(error))
    if not any(guard.verdict(ids) is Warn.DOUBLE_BOS for ids in rendered):
        return Finding("responses_bos", Level.OK, "It does not double the BOS on /v1/responses")
    seen = "It doubles the BOS on /v1/responses"
    if engine.settings.tokens.double_bos == "warn":
        change = "Set `tokens.double_bos: fix`."
    elif not await takes_prompt_ids(engine.endpoint):
        change = "Start it with --enable-prompt-token-ids, so that the gateway can take one out."
    else:
        return Finding("responses_bos", Level.OK, f"{seen}, and the gateway takes one out")
    cost = f"{_TWO_BOS}, and that route shares no cache with chat."
    return Finding("responses_bos", Level.WARNING, seen, cost, change)


async def _bos_guard(engine: ExaminedEngine) -> BosGuard:
    await engine.endpoint.tokenize({"prompt": "a"})  # The guard takes a refusal for "no BOS".
    guard = BosGuard()
    await guard.start_asking(engine.endpoint)
    return guard


async def _prompt_ids(engine: ExaminedEngine, route: Route) -> list[int]:
    if ids := engine.latest[route].prompt_ids:
        return ids
    prompts, _ = await ask_engine(engine.endpoint, route, engine.body(engine.question(route)))
    return prompts[0] if prompts else []


def agreement(engine: ExaminedEngine, first: ExaminedEngine) -> Finding:
    """Check that two replicas of one model make the same ids of a prompt."""
    pairs = [
        (answer.prompt_ids, first.latest[route].prompt_ids)
        for route, answer in engine.latest.items()
        if route in first.latest and answer.prompt_ids and first.latest[route].prompt_ids
    ]
    if not pairs:
        return Finding("agreement", Level.SKIPPED, f"No ids to compare with {first.replica.url}")
    if all(ours == theirs for ours, theirs in pairs):
        return Finding("agreement", Level.OK, f"It makes the same ids as {first.replica.url}")
    return Finding(
        "agreement",
        Level.WARNING,
        f"It makes other ids of one prompt than {first.replica.url} does",
        "What the model sees depends on the replica that a request happens to reach.",
        "Start all replicas of a model with the same tokenizer and chat template.",
    )
