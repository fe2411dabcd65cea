"""The smaller routes of vLLM that the main port answers for the whole fleet."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from aiohttp import web

from prefixgate.gateway.body import Body, dumps
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.keys import Client
from prefixgate.gateway.link import messages as m
from prefixgate.gateway.link.rpc import NoAnswer
from prefixgate.gateway.relay.guards import MAX_PROMPTS
from prefixgate.gateway.relay.relay import Relay
from prefixgate.gateway.relay.upstream.errors import JSON_TYPE, Reply, UpstreamError
from prefixgate.gateway.relay.upstream.exchange import fetch
from prefixgate.gateway.relay.upstream.traits import serves_chats
from prefixgate.gateway.routes import CHAT, COMPLETIONS, POOLED_INVOCATION, SCORED_INVOCATION, Route
from prefixgate.gateway.session_ids import session_id
from prefixgate.routing.prompt.reading import PAIR_FIELDS

_ADAPTER_HEADER = "X-Amzn-SageMaker-Adapter-Identifier"
_ASKING_S = 10


async def read_invocation(
    relay: Relay, http: web.BaseRequest, body: Body, client: Client | None
) -> tuple[Route, Body]:
    """Return the route that a body sent to /invocations is meant for, and the body for it."""
    if adapter := http.headers.get(_ADAPTER_HEADER):
        body = body.edited({"model": adapter})
    fields = body.fields
    if "messages" in fields:  # A model that only pools takes conversations too.
        target = await relay.handler.find(fields.get("model"), client)
        with suppress(UpstreamError):
            if (endpoint := target.model.answering()) and not await serves_chats(endpoint):
                return POOLED_INVOCATION, body
        return CHAT, body
    if "prompt" in fields or "prompt_embeds" in fields:
        return COMPLETIONS, body
    has_pairs = not fields.keys().isdisjoint(PAIR_FIELDS[0])
    return (SCORED_INVOCATION if has_pairs else POOLED_INVOCATION), body


async def describe_model(relay: Relay, path: str, name: str | None, client: Client | None) -> Reply:
    """Pass on a GET that any of a model's replicas answers alike. Raises ApiError."""
    usable = {target.model.name for target in relay.models.open_to(client).values()}
    if name is None and len(usable) != 1:
        message = f"Add `?model=` to the URL, with one of: {', '.join(sorted(usable))}."
        raise ApiError(400, message, param="model")
    target = await relay.handler.find(name or next(iter(relay.models.open_to(client))), client)
    tried: frozenset[str] = frozenset()
    while (endpoint := target.model.answering(avoid=tried)) and endpoint.replica.id not in tried:
        tried |= {endpoint.replica.id}
        with suppress(UpstreamError, TimeoutError):
            return await fetch(endpoint.connections, path, None, _ASKING_S)
    message = f"No replica of {target.model.name} can answer {path}. Try again later."
    raise ApiError(503, message, retry_after_s=2)


async def server_load(relay: Relay, client: Client | None) -> Reply:
    """Count the requests that are queued or running, for the models that the key may use."""
    models = sorted({target.model.name for target in relay.models.open_to(client).values()})
    try:
        load = await relay.core.ask(m.CountRequests(models), int)
    except NoAnswer:
        load = relay.handler.open_calls
    return Reply(200, [JSON_TYPE], dumps({"server_load": load}))


async def abort_own_requests(relay: Relay, body: Body, client: Client | None) -> int:
    """Abort the requests with these ids under the caller's key name, and count them."""
    ids = body.fields.get("request_ids")
    if not (
        isinstance(ids, list) and all(isinstance(id_, str) and id_.isprintable() for id_ in ids)
    ):
        raise ApiError(400, "`request_ids` must be a list of request ids.", param="request_ids")
    if len(ids) > MAX_PROMPTS:
        message = f"`request_ids` holds over {MAX_PROMPTS:,} ids. Split the request up."
        raise ApiError(413, message, param="request_ids")
    order = m.AbortRequests(ids=ids, key=client.name if client else "")
    try:
        return int(await relay.core.ask(order, int))
    except NoAnswer:
        await relay.handler.abort(order)
        message = (
            "The gateway's core is being replaced, so some of these requests may still be "
            "running. Repeat the call."
        )
        raise ApiError(503, message, retry_after_s=1) from None


async def finish_session(relay: Relay, name: str | None, client: Client | None) -> Reply:
    """SkyRL says when a session is over, so that it need not go quiet to give up its place."""
    if not name:
        raise ApiError(400, "Name the session with `?session_id=`.", param="session_id")
    with suppress(NoAnswer):
        await relay.core.ask(m.FinishSession(client.name if client else "", session_id(name)), Any)
    return Reply(200, [JSON_TYPE], dumps({"status": "ok"}))


async def for_trained_model(relay: Relay, body: Body, trained: Sequence[str]) -> Body:
    """Return a body that came to the admin port, with its model named. Raises ApiError."""
    if not body.fields.get("model") and len(trained) == 1:
        body = body.edited({"model": trained[0]})
    if (await relay.handler.find(body.fields.get("model"), None)).model.name not in trained:
        message = f"The admin port generates only for a model with `control`: {', '.join(trained)}."
        raise ApiError(404, message, param="model", cause="unknown_model")
    return body
