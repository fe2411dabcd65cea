"""What a client may ask of an engine, and the fields that its key decides for it."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from operator import itemgetter
from typing import Any

from prefixgate.config.server import ApiKey
from prefixgate.gateway.body import Body, dumps
from prefixgate.gateway.errors import ApiError, quoted
from prefixgate.routing.prompt.reading import PAIR_FIELDS, split_prompts

# These can replace the prompt, fake cache hits, name other hosts or corrupt the KV events.
_INTERNAL = ("kv_transfer_params", "ec_transfer_params")
_INTERNAL_XARGS = (*_INTERNAL, "kv_cache_report_mode")
_STEERING = frozenset({*_INTERNAL, "vllm_xargs", "sampling_params", "features"})

_MEDIA_HOLDERS = (
    "messages",
    "input",
    "system",
    "content",
    "output",
    "source",
    "inputs",
    "content_parts",
)
_MEDIA_FIELDS = {*_MEDIA_HOLDERS, "previous_input_messages", *PAIR_FIELDS[0], *PAIR_FIELDS[1]}
_CHAT_MEDIA_FIELDS = _MEDIA_FIELDS - {"documents"}
_ONLY_MESSAGES = {"messages"}
_PLAIN_MESSAGE = {"role", "content"}
_content = itemgetter("content")
_MEDIA_URLS = ("image_url", "audio_url", "video_url", "file_url", "url")
_NESTING = {*_MEDIA_HOLDERS, *_MEDIA_URLS}
_EMBEDDINGS = ("image_embeds", "audio_embeds", "video_embeds")
# Plain enough that every URL parser finds the same host in it.
_PLAIN_URL = re.compile(r"https?://([a-z0-9.-]+)(?::\d+)?(?:[/?#]|\Z)", re.IGNORECASE)

MAX_PROMPTS = 10_000
_PROMPT_FIELDS = {"prompt", "text", "input", "input_ids", "texts", *PAIR_FIELDS[1]}
PRIORITY_HEADER = "x-prefixgate-priority"
_PRIORITY_RANGE = 1000


def refuse_internals(fields: Mapping[str, Any]) -> None:
    if _STEERING.isdisjoint(fields):
        return
    found = [name for name in _INTERNAL if fields.get(name)]
    if isinstance(extra := fields.get("vllm_xargs"), dict):
        found += [f"vllm_xargs.{name}" for name in _INTERNAL_XARGS if name in extra]
    if isinstance(params := fields.get("sampling_params"), dict):
        extra = params.get("extra_args")
        given = extra if isinstance(extra, dict) else {}
        found += [f"sampling_params.extra_args.{name}" for name in _INTERNAL_XARGS if name in given]
    # Its hashes name entries of caches that all clients share, and its tensors go unchecked.
    if "token_ids" in fields and fields.get("features"):
        found.append("features")
    if found:
        message = f"`{found[0]}` steers the engine's internals and is not accepted. Leave it out."
        raise ApiError(400, message, param=found[0])


def refuse_too_many_prompts(fields: Mapping[str, Any]) -> None:
    """Each prompt costs a record, even if the engine refuses them all."""
    for name in _PROMPT_FIELDS.intersection(fields):
        given = fields[name]
        prompts = given if name in PAIR_FIELDS[1] else split_prompts(given)
        if isinstance(prompts, list) and len(prompts) > MAX_PROMPTS:
            message = f"`{name}` holds over {MAX_PROMPTS:,} prompts. Split the request up."
            raise ApiError(413, message, param=name)


def refuse_too_many_chats(fields: Mapping[str, Any]) -> None:
    if isinstance(chats := fields.get("messages"), list) and len(chats) > MAX_PROMPTS:
        message = f"`messages` holds over {MAX_PROMPTS:,} chats. Split the request up."
        raise ApiError(413, message, param="messages")


def refuse_foreign_media(fields: Mapping[str, Any], domains: tuple[str, ...]) -> None:
    """The engine fetches whatever a media URL names, from inside the operator's network."""
    for url in _media_urls(fields):
        plain = _PLAIN_URL.match(url)
        listed = plain and plain[1].lower() in map(str.lower, domains)
        if not listed and url[:5].lower() != "data:":
            raise ApiError(
                400,
                f"The media URL {quoted(url)} is not allowed. Send it as a data: URL, or ask the "
                "operator to list its host in `server.media_domains`.",
            )


def refuse_embeddings(fields: Mapping[str, Any]) -> None:
    """A cache tier makes vLLM accept media as tensors, which is safe only from trusted users."""
    if fields.keys() & _MEDIA_FIELDS == _ONLY_MESSAGES and _are_plain_messages(fields["messages"]):
        return
    for part in _parts(fields):
        for name in _EMBEDDINGS:
            if name in part or part.get("type") == name:
                raise ApiError(
                    400,
                    f"A part of type `{name}` is not accepted. Send the media itself, or ask the "
                    "operator to put --enable-mm-embeds in the model's `args`.",
                    param=name,
                )


def salt_for_tenant(body: Body, tenant: str | None) -> Body:
    """A key with no tenant gets a salt too, or it could send a tenant's as its own."""
    theirs = body.fields.get("cache_salt")
    if theirs is None or (isinstance(theirs, str) and theirs):  # Else the engine will refuse it.
        return body.edited({"cache_salt": hashlib.sha256(dumps([tenant, theirs])).hexdigest()[:32]})
    return body


def cap_priority(body: Body, headers: Mapping[str, str], key: ApiKey | None) -> tuple[Body, int]:
    """Return the body and the request's priority, both held to the key's cap.

    The priority comes from the header, or else from vLLM's own field.
    """
    best = key.best_priority if key else -_PRIORITY_RANGE
    asked = 0
    if (field := body.fields.get("priority")) is not None:
        asked = _whole(field, "priority")
        if asked < best:
            body = body.edited({"priority": best})
    if (header := headers.get(PRIORITY_HEADER)) is not None:
        asked = _whole(header, PRIORITY_HEADER)
    return body, min(max(asked, best), _PRIORITY_RANGE)


def _whole(value: Any, name: str) -> int:
    try:
        return int(value)
    except (TypeError, ValueError, OverflowError):
        message = f"`{name}` must be a whole number; lower goes first."
        raise ApiError(400, message, param=name) from None


def _media_urls(fields: Mapping[str, Any]) -> Iterator[str]:
    if isinstance(images := fields.get("images"), list):  # This is a field of /v2/embed.
        yield from (image for image in images if isinstance(image, str))
    for part in _parts(fields):
        yield from (url for url in map(part.get, _MEDIA_URLS) if isinstance(url, str))


def _parts(fields: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield every object in which an engine may look for media, at any depth."""
    # A chat's documents are only text. With a query it may be a rerank, which ignores `messages`.
    chat = "messages" in fields and fields.keys().isdisjoint(PAIR_FIELDS[0])
    holders = _CHAT_MEDIA_FIELDS if chat else _MEDIA_FIELDS
    pending = [value for name, value in fields.items() if name in holders]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += () if _are_plain_messages(value) else value
        elif isinstance(value, dict) and value.get("type") != "tool_use":
            yield value
            pending += [inner for name, inner in value.items() if name in _NESTING]


def _are_plain_messages(items: Any) -> bool:
    """Whether each is only a role and a text. A long chat has hundreds, so this has no loop."""
    try:
        return {*map(type, map(_content, items))} == {str} and set().union(*items) <= _PLAIN_MESSAGE
    except (KeyError, TypeError):
        return False
