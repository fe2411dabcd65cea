"""Checks of what the engine is, and of how it answers."""

from contextlib import suppress
from typing import Any

from prefixgate.gateway.doctor.engine import ExaminedEngine, json_of, unseen_prompt
from prefixgate.gateway.doctor.findings import Finding, Level
from prefixgate.gateway.relay.resume.strategy import DERENDER
from prefixgate.gateway.relay.resume.stream import IDS_IGNORED
from prefixgate.gateway.relay.upstream.errors import Declined, Unsupported, UpstreamError
from prefixgate.gateway.relay.upstream.traits import has_route
from prefixgate.gateway.routes import CHAT, COMPLETIONS, Route

_POOLING: dict[str, dict[str, Any]] = {
    "/v1/embeddings": {"input": "a"},
    "/pooling": {"input": "a"},
    "/v1/rerank": {"query": "a", "documents": ["b"]},
}
_NEWER = "Use a vLLM that has `return_token_ids`, with no proxy between that drops fields."


async def version(engine: ExaminedEngine) -> Finding:
    match json_of(await engine.get("/version")):
        case {"version": str(name)}:
            return Finding("version", Level.OK, f"It reports version {name}")
    return Finding("version", Level.SKIPPED, "It reports no version")


async def model(engine: ExaminedEngine) -> Finding:
    name, served = engine.model.name, engine.endpoint.served_name
    if not engine.replica.served:
        return Finding(
            "model",
            Level.WARNING,
            "It lists no models",
            "Its adapters are unknown, so requests for one may go to a replica that lacks it.",
            "Let the gateway reach /v1/models.",
        )
    if served != name:
        return Finding(
            "model",
            Level.WARNING,
            f"It serves {served}, not {name}",
            "The gateway renames each request, so clients may get another model than they name.",
            "Correct the model's `name` or `urls`, or the engine's --served-model-name.",
        )
    return Finding("model", Level.OK, f"It serves {name}")


async def dev_mode(engine: ExaminedEngine) -> Finding:
    match json_of(await engine.get("/is_sleeping")):  # The one such route that only reads a flag.
        case {"is_sleeping": _} if not engine.replica.launched:  # Else they ask for its key.
            return Finding(
                "dev_mode",
                Level.WARNING,
                "Its development routes are on",
                "Whoever reaches its port can empty its cache or put it to sleep, with no key.",
                "Start it without VLLM_SERVER_DEV_MODE.",
            )
    return Finding("dev_mode", Level.OK, "It shows no development routes")


async def completions(engine: ExaminedEngine) -> Finding:
    try:
        await _ask_both_ways(engine, COMPLETIONS)
    except UpstreamError as error:
        if isinstance(error, Unsupported) and (path := await _pooling_route(engine)):
            return Finding("completions", Level.SKIPPED, f"It does not generate, but serves {path}")
        change = "Look for the cause in the engine's output."
        if isinstance(error, Declined) and await _takes_only_ids(engine):
            change = "It does take ids. If it has no tokenizer, set `tokens_only: true`."
        return Finding("completions", Level.BROKEN, str(error), "Requests fail.", change)
    return Finding("completions", Level.OK, "It completes a prompt, whole and streamed")


async def chat(engine: ExaminedEngine) -> Finding:
    try:
        await _ask_both_ways(engine, CHAT)
    except UpstreamError as error:
        if isinstance(error, Unsupported) or "chat template" in str(error).lower():
            cost = "Only completions work, as is usual for a base model."
            change = "For chat, start it with --chat-template FILE."
            return Finding("chat", Level.WARNING, str(error), cost, change)
        change = "Check its chat template and parsers, and look in its output."
        return Finding("chat", Level.BROKEN, str(error), "Chat requests fail.", change)
    return Finding("chat", Level.OK, "It answers a chat, whole and streamed")


async def token_ids(engine: ExaminedEngine) -> Finding:
    lacking = [
        f"{'streamed' if streamed else 'whole'} {route.path}"
        for (route, streamed), answer in engine.answers.items()
        if not (answer.prompt_ids and answer.output_ids)
    ]
    if not lacking:
        return Finding("token_ids", Level.OK, "Replies carry the prompt's ids and the output's")
    seen = f"Prompt or output ids are missing from {', '.join(lacking)}"
    if engine.model.tokens_only and not all(a.output_ids for a in engine.answers.values()):
        return Finding("token_ids", Level.BROKEN, seen, "The gateway can make no text.", _NEWER)
    cost = "The token log needs one more call for each request, and no stream can be resumed."
    return Finding("token_ids", Level.WARNING, seen, cost, _NEWER)


async def timings(engine: ExaminedEngine) -> Finding:
    if engine.answers[COMPLETIONS, False].editor.reply_state.timings:
        return Finding("timings", Level.OK, "Replies carry the engine's own timings")
    return Finding(
        "timings",
        Level.WARNING,
        "Replies carry no timings",
        "The time to first token is unknown for a request that is not streamed.",
        "Start it with --enable-per-request-metrics, and without --disable-log-stats.",
    )


async def resume(engine: ExaminedEngine) -> Finding:
    routes = [route for route, streamed in engine.answers if streamed]
    for route in routes:
        if reason := await _why_not_resumable(engine, route):
            return Finding(
                "resume",
                Level.WARNING,
                f"A stream of {route.path} cannot be resumed. {reason}",
                "If a replica fails in mid-stream, the client gets an error and has to ask again.",
                "Start it with --enable-scale-out, and use a vLLM that returns ids, takes "
                "`kv_transfer_params.prompt_token_ids` and has /detokenize. vLLM 0.36 and later "
                "take those ids only with --enable-prompt-token-ids.",
            )
    paths = " and ".join(route.path for route in routes)
    return Finding("resume", Level.OK, f"It continues a stream from its ids on {paths}")


async def _why_not_resumable(engine: ExaminedEngine, route: Route) -> str | None:
    first = engine.answers[route, True]
    if not (first.prompt_ids and first.output_ids):
        return "The engine did not report its ids."
    ids = first.prompt_ids + first.output_ids[:1]
    sent = {"kv_transfer_params": {"prompt_token_ids": ids}} if route.chat else {"prompt": ids}
    try:
        if not engine.model.tokens_only:
            await engine.endpoint.detokenize(first.output_ids)
        second = await engine.generate(route, first.request | sent)
    except Declined as error:
        return str(error)
    if second.prompt_ids != ids:
        return IDS_IGNORED
    thinks = first.editor.checkpoint()[0].texts.keys() - {"content"}
    if thinks and not await has_route(engine.endpoint, DERENDER):
        return "Its output passes through a parser, and the engine has no /derender."
    return None


async def _ask_both_ways(engine: ExaminedEngine, route: Route) -> None:
    """Keeps both answers or neither."""
    question = engine.question(route)
    whole = await engine.generate(route, question)
    streamed = await engine.generate(route, {**question, "stream": True})
    engine.answers |= {(route, False): whole, (route, True): streamed}


async def _pooling_route(engine: ExaminedEngine) -> str | None:
    for path, fields in _POOLING.items():
        with suppress(UpstreamError):
            await engine.post(path, fields)
            return path
    return None


async def _takes_only_ids(engine: ExaminedEngine) -> bool:
    if engine.model.tokens_only:
        return False
    try:
        await engine.prefill(unseen_prompt(4))
    except UpstreamError:
        return False
    try:
        await engine.endpoint.tokenize({"prompt": "a"})
    except UpstreamError:
        return True
    return False
