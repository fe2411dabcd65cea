"""Which other model may serve a request in its own model's place: a canary, or a fallback."""

from collections.abc import Iterator
from contextlib import suppress
from math import inf

from xxhash import xxh3_64_intdigest

from prefixgate.config.models import CanarySettings
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.link.messages import Fallback
from prefixgate.gateway.relay.models.catalog import Catalog, Target
from prefixgate.gateway.relay.models.model import Model
from prefixgate.gateway.relay.request import Request
from prefixgate.gateway.routes import CHAT, COMPLETIONS
from prefixgate.routing.prompt.reading import split_prompts

# These fields hold ids or embeddings of one model's vocabulary, or ask for such ids.
_OF_ONE_MODEL = (
    *("logit_bias", "allowed_token_ids", "stop_token_ids", "logprob_token_ids", "prompt_embeds"),
    *("return_token_ids", "return_tokens_as_token_ids", "previous_input_messages"),
)


def may_cross(request: Request, target: Target) -> bool:
    """Say whether the request would mean the same to another model.

    Vectors and scores of two models cannot be compared, so only generated text qualifies. A batch
    can wait, and its results should all come from one model.
    """
    fields, route = request.body.fields, request.route
    if not route.renders or request.path != route.path or request.background:
        return False
    if target.adapter or request.previous_response or any(map(fields.get, _OF_ONE_MODEL)):
        return False
    if fields.get("prompt_logprobs") is not None:  # They come by token id.
        return False
    prompts = split_prompts(fields.get("prompt")) if route is COMPLETIONS else ()
    return all(isinstance(prompt, str) for prompt in prompts)


def stand_in(models: Catalog, name: str, request: Request) -> Model | None:
    """Return the model of that name, if the request's key may use it and it has the route."""
    with suppress(ApiError):
        model = models.resolve(name, request.client).model
        if model.name == name and (request.route is COMPLETIONS or not model.settings.tokens_only):
            return model
    return None


def fallback_of(
    models: Catalog, model: Model, request: Request, asked: Model | None = None
) -> Fallback | None:
    """A canary with no fallback of its own gives way to the `asked` model, if it has no replica."""
    settings = model.settings.fallback
    if settings and stand_in(models, settings.model, request):
        return Fallback(model=settings.model, after_s=settings.after_s)
    return Fallback(model=asked.name, after_s=inf) if asked else None


def lacks_route(model: Model, request: Request, status: int) -> bool:
    """Every OpenAI server has chats, but many have none of the other routes."""
    return model.openai and status in (404, 405, 501) and request.route is not CHAT


def in_canary(canary: CanarySettings, request: Request, session: str | None) -> bool:
    """Each session has a fixed place between 0 and 1, so a new share moves only those it must."""
    name = "\n".join((canary.model, request.key_name, session or request.request_id))
    return xxh3_64_intdigest(name.encode(errors="replace")) < canary.share * 2**64


def holding(models: Catalog, model: Model, replica: str, request: Request) -> Model | None:
    """Return the stand-in to which a replica belongs, since its stored responses stay there."""
    others = (
        other
        for first in _stand_ins(models, model, request)
        for other in (first, *_stand_ins(models, first, request))
    )
    return next((it for it in others if it is not model and replica in it.endpoints), None)


def _stand_ins(models: Catalog, model: Model, request: Request) -> Iterator[Model]:
    names = model.settings.stand_ins.values()
    return filter(None, (stand_in(models, name, request) for name in names))
