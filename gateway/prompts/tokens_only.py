"""Requests for replicas that have no tokenizer: the gateway tokenises once, and detokenises."""

import asyncio
from math import inf

from prefixgate.gateway.body import REMOVE
from prefixgate.gateway.call import Call
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.prompts.model import Model
from prefixgate.gateway.relay.detokenizing import DetokenizingSink
from prefixgate.gateway.relay.sink import Sink
from prefixgate.gateway.routes import COMPLETIONS
from prefixgate.routing.prompt import split_prompts
from prefixgate.routing.tokens.errors import RenderError

_NEED_THE_ENGINES_TOKENIZER = ("bad_words", "structured_outputs", "suffix", "use_beam_search")


async def tokenise(call: Call, model: Model) -> None:
    """Refuses what cannot be done without the engine's tokenizer, and sets `call.ids` for text."""
    _refuse_the_impossible(call, model)
    if all(prompt.ids for prompt in call.prompts):
        _refuse_unknown_ids(call, model)
        return
    if model.renderer is None:
        raise _no_tokenizer(model, "a prompt that is not token ids", "prompt")
    try:
        rendered = await asyncio.to_thread(model.renderer.completion, call.body.fields)
    except RenderError as error:
        raise ApiError(400, f"The prompt cannot be tokenised: {error}.", param="prompt") from None
    call.ids = [prompt.ids for prompt in rendered]


def ask_for_ids(call: Call, model: Model, client: Sink) -> Sink:
    """Rewrites the request for the engine, and returns the sink that restores the reply."""
    body, asked = call.body, dict(call.body.fields)
    body.set("return_token_ids", True)
    if asked.get("logprobs") is not None:
        body.set("return_tokens_as_token_ids", True)
    if model.renderer is None:
        return client

    tokenizer, prompts = model.renderer.tokenizer, split_prompts(asked["prompt"])
    echoes = [""] * len(prompts)
    if asked.get("echo"):
        body.set("echo", REMOVE)
        echoes = [text if isinstance(text, str) else tokenizer.decode(text) for text in prompts]
    if call.ids:
        body.set("prompt", call.ids if isinstance(asked["prompt"], list) else call.ids[0])
    if asked.get("stop"):
        body.set("stop", REMOVE)
        if not asked.get("stream"):
            body.set("stream", True)
            body.set("stream_options", {"include_usage": True})
    return DetokenizingSink(client, tokenizer, asked, echoes, call.n, lambda: call.notes)


def _refuse_the_impossible(call: Call, model: Model) -> None:
    fields = call.body.fields
    needing = [name for name in _NEED_THE_ENGINES_TOKENIZER if fields.get(name)]
    if fields.get("response_format") not in (None, {"type": "text"}):
        needing.append("response_format")
    if fields.get("echo") and (fields.get("logprobs") is not None or fields.get("max_tokens") == 0):
        needing.append("echo")
    if call.route is not COMPLETIONS or needing:
        raise ApiError(
            400,
            f"{f'`{needing[0]}`' if call.route is COMPLETIONS else call.path} needs the engine's "
            f"tokenizer, and the replicas of {model.name} have none (`tokens_only`). Use "
            f"/v1/completions or /generate{', without it' if needing else ''}.",
            param=needing[0] if needing else None,
        )
    for name in ("stop", "echo"):
        if model.renderer is None and fields.get(name):
            raise _no_tokenizer(model, f"`{name}`", name)
    # The engine never sees these two as they were sent, so it cannot give its verdict on them.
    stop = fields.get("stop") or []
    if not all(isinstance(s, str) and s for s in (stop if isinstance(stop, list) else [stop])):
        raise ApiError(400, "`stop` must be a string or a list of them, none empty.", param="stop")
    if fields.get("n") not in (None, call.n):
        raise ApiError(400, "`n` must be a whole number above 0.", param="n")


def _refuse_unknown_ids(call: Call, model: Model) -> None:
    """With no tokenizer, vLLM 0.32 does not check them, and one such id kills its engine core."""
    for prompt in call.prompts:
        for id_ in (min(prompt.ids or ()), max(prompt.ids or ())):
            if id_ < 0 or id_ >= (model.vocabulary or inf):
                raise ApiError(400, f"Token id {id_} is out of vocabulary.", param="prompt")


def _no_tokenizer(model: Model, what: str, param: str) -> ApiError:
    message = (
        f"{model.name} has `tokenizer: none`, so only ids go in and out. It cannot take {what}."
    )
    return ApiError(400, message, param=param)
