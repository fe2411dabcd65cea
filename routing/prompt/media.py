"""Images, audio and video in a request: which content parts they are, and a digest for each."""

import json
from collections.abc import Mapping
from typing import Any

from xxhash import xxh3_64

# The key that holds a part's payload, which is also the part's `type` in the chat API.
_MODALITY_OF_KEY = {
    "image_url": "image",
    "image_embeds": "image",
    "video_url": "video",
    "video_embeds": "video",
    "audio_url": "audio",
    "audio_embeds": "audio",
    "input_audio": "audio",
}
_MODALITY_OF_TYPE = {
    **_MODALITY_OF_KEY,
    "input_image": "image",  # Responses
    "image": "image",  # Messages
    "prompt_embeds": "prompt_embeds",
}
# These tell caches and clients about the part; the model sees the same without them.
_NOT_PAYLOAD = frozenset({"type", "detail", "cache_control", "uuid"})


def modality(part: Mapping[str, Any]) -> str | None:
    """`image`, `audio`, `video` or `prompt_embeds`; None for a part that is not media."""
    kind = part.get("type")
    if kind is None:
        return next((name for key, name in _MODALITY_OF_KEY.items() if key in part), None)
    return _MODALITY_OF_TYPE.get(kind) if isinstance(kind, str) else None


def media_digest(part: Mapping[str, Any]) -> str:
    """16 hex digits for the part's payload, whatever its key order or the form of its URL.

    A client's `uuid` stands for the payload, as in vLLM, where the payload may then be left out.
    """
    digest = xxh3_64()
    stack: list[Any] = [part if part.get("uuid") is None else {"id": str(part["uuid"])}]
    while stack:
        value = stack.pop()
        if isinstance(value, Mapping):
            stack += (value[key] for key in sorted(value.keys() - _NOT_PAYLOAD))
        elif isinstance(value, list):
            stack += value
        elif value is not None:
            text = value if isinstance(value, str) else json.dumps(value)
            digest.update(b"%d:" % len(text))
            digest.update(text.encode(errors="surrogatepass"))
    return digest.hexdigest()
