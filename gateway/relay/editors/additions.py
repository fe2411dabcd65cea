"""What the gateway adds to a chat or completion request, to learn its ids and cached tokens."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct


class Additions(Struct, frozen=True):
    fields: dict[str, Any]
    ids: bool  # We asked for ids and the client did not, so they come out of the reply.
    usage: bool  # The same, for a stream's usage chunk.
    client_usage: bool  # The client asked for that chunk itself.


NOTHING_ADDED = Additions({}, ids=False, usage=False, client_usage=False)


def plan_additions(fields: Mapping[str, Any], *, chat: bool, choices: int) -> Additions:
    """A value that is neither absent nor false is left for the engine to read or refuse."""
    added: dict[str, Any] = {}
    # Asking a completion for ids empties the text that it echoes.
    if _unset(fields.get("return_token_ids")) and (chat or _unset(fields.get("echo"))):
        added["return_token_ids"] = True

    # Asking for usage moves the fingerprint from each finish chunk to the usage chunk. Putting it
    # back means holding a finish chunk until then, which only the last choice can afford.
    options = fields.get("stream_options")
    options = {} if options is None else options
    single_stream = fields.get("stream") is True and choices == 1
    if single_stream and isinstance(options, dict) and _unset(options.get("include_usage")):
        added["stream_options"] = {**options, "include_usage": True}
        added["stream_options"].pop("continuous_usage_stats", None)  # Idle until now.
    asked = isinstance(options, dict) and bool(options.get("include_usage"))
    return Additions(added, "return_token_ids" in added, "stream_options" in added, asked)


def _unset(value: Any) -> bool:
    return value is None or value is False
