"""Checks of a server that has only OpenAI's routes, and the advice to treat one as such."""

from msgspec.structs import replace

from prefixgate.gateway.doctor.engine import ExaminedEngine, json_of
from prefixgate.gateway.doctor.findings import Finding, Level
from prefixgate.gateway.relay.editors.completion import NOTHING_ADDED, CompletionEditor
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import Declined, Unsupported, UpstreamError
from prefixgate.gateway.routes import CHAT, COMPLETIONS, Route

_OUTPUT_TOKENS = 16
_SIGNS = ("/health with 404", "/health with 405", "return_token_ids", "with 400", "with 422")


async def check_server(engine: ExaminedEngine) -> list[Finding]:
    """Run the checks of a model that has `engine: openai`."""
    findings = [await _check_route(engine, route) for route in (CHAT, COMPLETIONS)]
    if all(finding.level is Level.SKIPPED for finding in findings):
        seen = f"It serves {engine.endpoint.served_name} as neither a chat nor a completion"
        change = "Unless it only embeds, give the server's own name for the model as `source`."
        findings.append(Finding("model", Level.WARNING, seen, "Such requests fail.", change))
    return findings


async def with_suggestion(engine: ExaminedEngine, findings: list[Finding]) -> list[Finding]:
    """Add the advice to set `engine: openai`, if the server refuses only what vLLM would take."""
    broken = " ".join(
        finding.seen
        for finding in findings
        if finding.level is Level.BROKEN and finding.check in ("reach", "completions", "chat")
    )
    lacks_completions = f"{COMPLETIONS.path} with 404" in broken
    suspect = lacks_completions or any(sign in broken for sign in _SIGNS)
    if not suspect or engine.model.engine == "openai" or engine.replica.launched:
        return findings
    await _learn_name(engine)
    try:
        await _ask(engine, CHAT, stream=False)
    except UpstreamError:
        return findings
    suggestion = Finding(
        "engine",
        Level.BROKEN,
        "It answers a plain OpenAI chat, but lacks routes or fields that vLLM has",
        "The gateway treats it as vLLM, so requests fail.",
        "Set `engine: openai` on the model, or give --engine openai.",
    )
    return [*findings, suggestion]


async def _learn_name(engine: ExaminedEngine) -> None:
    """A replica that never passed a health check has not been asked what it serves."""
    try:
        listing = json_of(await engine.get("/v1/models"))
    except UpstreamError:
        return
    match listing:
        case {"data": [{"id": str()} as entry]}:
            engine.endpoint.connections.close()
            engine.endpoint = Endpoint(replace(engine.endpoint.replica, served=[entry]), {})


async def _check_route(engine: ExaminedEngine, route: Route) -> Finding:
    name = "chat" if route.chat else "completions"
    try:
        for stream in (False, True):
            await _ask(engine, route, stream=stream)
    except Unsupported as error:
        return Finding(name, Level.SKIPPED, str(error))
    except UpstreamError as error:
        change = "Check the model's `source` and `api_key`, and look in the server's output."
        level = Level.BROKEN if route.chat else Level.WARNING
        return Finding(name, level, str(error), f"Requests to {route.path} fail.", change)
    return Finding(name, Level.OK, f"It answers {route.path}, whole and streamed")


async def _ask(engine: ExaminedEngine, route: Route, *, stream: bool) -> None:
    """Raises UpstreamError unless a request with only OpenAI's fields gets a finished reply."""
    fields = engine.question(route) | {"stream": stream}
    try:
        reply = await engine.post(route.path, fields | {"max_tokens": _OUTPUT_TOKENS})
    except Declined as refusal:
        if "max_completion_tokens" not in str(refusal):  # OpenAI's newer models ask for that name.
            raise
        reply = await engine.post(route.path, fields | {"max_completion_tokens": _OUTPUT_TOKENS})
    editor = CompletionEditor(NOTHING_ADDED, chat=route.chat, prompts=1, n=1)
    if stream:
        editor.feed(reply.body)
        editor.flush()
    else:
        editor.whole(reply.body)
    if editor.failure or not editor.reply_state.finish_reasons:
        raise Declined(f"The server answered {route.path} with no finished completion.")
