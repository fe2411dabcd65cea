"""What an engine does that its replies do not show. Each is asked once, when it first matters."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import wraps
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import asdict

from prefixgate.gateway.body import dumps
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import Declined, Unsupported
from prefixgate.gateway.routes import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Route

_T = TypeVar("_T")
_Question = Callable[[Endpoint], Awaitable[_T]]

UNKNOWN_RESPONSE = "resp_prefixgate_probe"

_ASKING_S = 30
_PROBE_WORDS = 60  # A first turn of this many words is longer than all that follows it in a probe.
_IDS = [3, 2, 1]  # No chat template gives these.
# A repetition penalty counts the prompt's tokens too, so it does not mind where the output began.
PENALTIES = ("presence_penalty", "frequency_penalty")


class _Answer(Struct):
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    sampling_params: dict[str, Any] | None = None


class _Response(Struct):
    presence_penalty: float
    frequency_penalty: float


def _once(ask: _Question[_T]) -> _Question[_T]:
    """Keep the answer until the replica restarts."""

    @wraps(ask)
    async def remembered(endpoint: Endpoint) -> _T:
        traits = endpoint.traits
        if ask not in traits:
            traits[ask] = await ask(endpoint)
        answer: _T = traits[ask]
        return answer

    return remembered


@_once
async def takes_prompt_ids(endpoint: Endpoint) -> bool:
    """Whether ids can replace a conversation. vLLM 0.36 ignores them without a flag."""
    chat = {
        "model": endpoint.served_name,
        "messages": [{"role": "user", "content": "a"}],
        "max_tokens": 1,
        "return_token_ids": True,
        "kv_transfer_params": {"prompt_token_ids": _IDS},
    }
    for path in (f"{CHAT.path}/render", CHAT.path):
        with suppress(Declined):
            answer: _Answer = await endpoint.post(path, dumps(chat), _Answer, _ASKING_S)
            return _IDS in (answer.token_ids, answer.prompt_token_ids)
    return False


@_once
async def first_ids_of_responses(endpoint: Endpoint) -> list[int]:
    """Return the first two ids that the engine gives a prompt of /v1/responses."""
    body = dumps({"model": endpoint.served_name, "input": "a"})
    with suppress(Declined):
        answer: _Answer = await endpoint.post(f"{RESPONSES.path}/render", body, _Answer, _ASKING_S)
        return (answer.token_ids or [])[:2]
    return []


@_once
async def default_penalties(endpoint: Endpoint) -> list[str]:
    """Return the penalties that the model's generation config may set.

    /render shows them, and so does a response. If the engine offers neither, any may be set.
    """
    body = dumps({"model": endpoint.served_name, "prompt": _IDS, "max_tokens": 1})
    with suppress(Declined):
        for answer in await endpoint.post(
            f"{COMPLETIONS.path}/render", body, list[_Answer], _ASKING_S
        ):
            return list(filter((answer.sampling_params or {}).get, PENALTIES))
    fields = {"input": "a", "max_output_tokens": 1, "store": False}
    with suppress(Declined):
        body = dumps({"model": endpoint.served_name, **fields})
        response = await endpoint.post(RESPONSES.path, body, _Response, _ASKING_S)
        return list(filter(asdict(response).get, PENALTIES))
    return list(PENALTIES)


@_once
async def constrains_calls(endpoint: Endpoint) -> bool:
    """Whether a grammar may hold even the calls of tools that are not strict.

    `--tool-strict-level` asks for that, and some tool parsers do so by default, such as GLM's.
    """
    tool = {"name": "a", "parameters": {"type": "object", "properties": {}}}
    chat = {
        "model": endpoint.served_name,
        "messages": [{"role": "user", "content": "a"}],
        "tools": [{"type": "function", "function": tool}],
        "max_tokens": 1,
    }
    with suppress(Declined):
        answer: _Answer = await endpoint.post(
            f"{CHAT.path}/render", dumps(chat), _Answer, _ASKING_S
        )
        return bool((answer.sampling_params or {}).get("structured_outputs"))
    return True


@_once
async def stores_responses(endpoint: Endpoint) -> bool:
    """An engine with no store refuses `background`. One with a store looks for the unknown id."""
    fields = {"input": "a", "background": True, "previous_response_id": UNKNOWN_RESPONSE}
    reply = await endpoint.call(
        RESPONSES.path, dumps({"model": endpoint.served_name, **fields}), _ASKING_S
    )
    return reply.status == 404 and UNKNOWN_RESPONSE.encode() in reply.body


@_once
async def serves_chats(endpoint: Endpoint) -> bool:
    """A model that only pools has no route for them."""
    return await has_route(endpoint, CHAT.path)


@_once
async def gives_weight_spans(endpoint: Endpoint) -> bool:
    """Whether a chat can say which weights made each token, as it can since vLLM 0.35.

    An engine that knows the field which asks for that refuses a wrong value for it.
    """
    chat = {
        "model": endpoint.served_name,
        "messages": [{"role": "user", "content": "a"}],
        "return_weight_versions": "wrong",
    }
    reply = await endpoint.call(f"{CHAT.path}/render", dumps(chat), _ASKING_S)
    return reply.status == 400 and b"return_weight_versions" in reply.body


async def has_route(endpoint: Endpoint, path: str) -> bool:
    """An engine that has the route refuses this body as incomplete."""
    try:
        await endpoint.post(path, b"{}", object, _ASKING_S)
    except Declined as refusal:
        return not isinstance(refusal, Unsupported)
    return True


@_once
async def roles_moved_to_top(endpoint: Endpoint) -> dict[Route, list[str]]:
    """Return, for each API, the roles whose late messages end up at the top of the prompt."""
    probes = {MESSAGES: ["system"], RESPONSES: ["system", "developer"]}
    return {
        route: [role for role in roles if await _moves(endpoint, route, role)]
        for route, roles in probes.items()
    }


async def _moves(endpoint: Endpoint, route: Route, role: str) -> bool:
    """Add one late message to a conversation, and see whether its first turn keeps its place."""
    first = {"role": "user", "content": " ".join(map(str, range(_PROBE_WORDS)))}
    history = [first, {"role": "assistant", "content": "b"}, {"role": "user", "content": "c"}]
    try:
        before = await _ids_of(endpoint, route, history)
    except Declined:
        return False
    try:
        after = await _ids_of(endpoint, route, [*history, {"role": role, "content": "d"}])
    except Declined:
        # The template refuses it there. On this API alone, vLLM then moves it.
        return route is MESSAGES
    kept = len(before) - _PROBE_WORDS  # This place lies inside the first turn.
    return before[:kept] != after[:kept]


async def _ids_of(endpoint: Endpoint, route: Route, turns: list[dict[str, str]]) -> list[int]:
    """Render a conversation on this API or, if the engine has no route for that, as a chat."""
    fields = {"instructions": "a", "input": turns}
    if route is MESSAGES:
        fields = {"system": "a", "messages": turns}
    body = dumps({"model": endpoint.served_name, "max_tokens": 1, **fields})
    with suppress(Unsupported):
        answer: _Answer = await endpoint.post(f"{route.path}/render", body, _Answer, _ASKING_S)
        return answer.token_ids or []
    chat = [{"role": "system", "content": "a"}, *turns]
    return (await endpoint.tokenize({"messages": chat}, _ASKING_S)).tokens
