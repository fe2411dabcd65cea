"""The headers and fields by which clients name their sessions, and the form that an id takes."""

import re
from collections.abc import Mapping
from typing import Any

from xxhash import xxh3_128_hexdigest

SESSION_HEADER = "x-prefixgate-session"

# Each header that names a session comes with the one that names a subagent within it, if any. A
# subagent has a context of its own, so it is a session of its own. The first that is there counts.
_HEADERS = {
    SESSION_HEADER: None,
    "x-claude-code-session-id": "x-claude-code-agent-id",
    "session-id": "thread-id",  # Codex
    "x-session-id": None,  # opencode, SkyRL, prime-rl and vLLM itself
    "x-session-affinity": None,
    "x-smg-routing-key": None,  # slime and miles
}
_FIELDS = ("session_id", "prompt_cache_key")
_PLAIN = re.compile(r"[\w.:/][\w.:@/+=-]{0,199}", re.ASCII)


def session_named_in(fields: Mapping[str, Any], headers: Mapping[str, str]) -> str | None:
    """Return the id of the session that a request names, or None."""
    for header in filter(headers.get, _HEADERS):
        name, subagent_header = headers[header], _HEADERS[header]
        subagent = headers.get(subagent_header) if subagent_header else None
        return session_id(f"{name}/{subagent}" if subagent and subagent != name else name)
    for name in filter(None, map(fields.get, _FIELDS)):
        if isinstance(name, str):
            return session_id(name)
    return None


def session_id(name: str) -> str:
    """Keep a name that is short and safe in a header, and replace any other by a hash."""
    if _PLAIN.fullmatch(name):
        return name
    return "h-" + xxh3_128_hexdigest(name.encode(errors="surrogatepass"))
