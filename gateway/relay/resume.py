"""Continues a broken stream on another replica, from the prompt's ids and the ids already sent."""

from collections.abc import Awaitable, Callable, Mapping, Reversible
from typing import Any

from prefixgate.gateway.body import REMOVE, dumps
from prefixgate.gateway.relay.chunks import read_as
from prefixgate.gateway.relay.editors.completion import CompletionEditor
from prefixgate.gateway.relay.failures import Unsupported, UpstreamError
from prefixgate.gateway.relay.sse import chunks_in, data_of, event_of

Detokenize = Callable[[list[int]], Awaitable[str]]

# The engine keeps state for these that a new request would start afresh.
_STATEFUL = (
    "stop",
    "structured_outputs",
    "presence_penalty",
    "frequency_penalty",
    "bad_words",
    "repetition_detection",
    "use_beam_search",
    "echo",
    "return_prompt_text",
    "prompt_embeds",
)
_STATEFUL_EVEN_AT_ZERO = ("seed", "thinking_token_budget", "prompt_logprobs")
_COMPLETION_DEFAULT_TOKENS = 16
_TAIL_IDS = 8  # Enough to hold the whole of the last character.
_MAX_UNFINISHED_IDS = 32
_NO_BOUNDARY = "has no /detokenize to show where the broken stream's last character ended"


class Diverged(UpstreamError):
    """The new replica's stream cannot be joined to the old one."""


def obstacle(fields: Mapping[str, Any], editor: CompletionEditor, *, chat: bool) -> str | None:
    """Why this stream cannot be continued exactly, or None if it can."""
    used = [name for name in _STATEFUL if fields.get(name)]
    used += [name for name in _STATEFUL_EVEN_AT_ZERO if fields.get(name) is not None]
    if fields.get("response_format") not in (None, {"type": "text"}):
        used.append("response_format")
    if fields.get("tools") and fields.get("tool_choice") != "none":
        used.append("tools")
    if not chat and fields.get("logprobs") is not None:
        used.append("logprobs")
    if used:
        return f"it uses `{used[0]}`"
    if editor.choices > 1:
        return "it has several choices"
    if not editor.plain:
        return "its output passes through a parser"
    if 0 not in editor.notes.prompt_ids:
        return "the replica did not report its ids"
    return None


def tokens_left(fields: Mapping[str, Any], generated: int, *, chat: bool) -> dict[str, int]:
    """The request's limits on output, each less what has been generated."""
    limits = {} if chat else {"max_tokens": _COMPLETION_DEFAULT_TOKENS}  # For a null one too.
    names = ("max_completion_tokens", "max_tokens") if chat else ("max_tokens",)
    for name in names:
        if (limit := fields.get(name)) is not None:
            limits = {name: int(float(limit))}  # The engine has accepted it, perhaps as text.
            break
    return {name: limit - generated for name, limit in limits.items()}


async def resume(
    fields: Mapping[str, Any],
    editor: CompletionEditor,
    detokenize: Detokenize | None,
    *,
    chat: bool,
) -> dict[str, Any]:
    """Readies `editor` for the new replica's stream, and returns the changes to the request."""
    notes = editor.notes
    prompt = read_as(list[int], notes.prompt_ids[0])
    sent = read_as(list[int], notes.output_ids(0) or b"[]")
    if prompt is None or sent is None:
        raise Diverged("could not continue from ids that are not whole numbers")
    kept = sent[: len(sent) - editor.silent_ids]
    try:
        kept = await _whole_characters(kept, detokenize) if detokenize else kept
    except Unsupported:
        kept = sent[: len(sent) - _without_text(editor.latest)] if sent else sent
    # Ids that had no text yet are generated again. A client that saw them must not see them twice.
    seen = not editor.additions.ids or bool(fields.get("logprobs"))
    if not seen:
        notes.output.pop(0, None)
        notes.add_output(0, dumps(kept))
        editor.silent_ids = 0
        editor.latest.clear()
    owed = sent[len(kept) :] if seen else []
    editor.carry_on(_Continuation(editor, prompt, kept, owed).rewrite)

    changes: dict[str, Any] = dict.fromkeys(("truncate_prompt_tokens", "suffix"), REMOVE)
    changes |= tokens_left(fields, len(kept), chat=chat)
    if minimum := fields.get("min_tokens"):
        changes["min_tokens"] = max(int(float(minimum)) - len(kept), 0)
    if chat:
        return {**changes, "kv_transfer_params": {"prompt_token_ids": prompt + kept}}
    return {**changes, "prompt": prompt + kept}


async def _whole_characters(ids: list[int], detokenize: Detokenize) -> list[int]:
    """If a prompt ends inside a character, vLLM's first delta holds the whole prompt as text."""
    for end in range(len(ids), max(len(ids) - _MAX_UNFINISHED_IDS, -1), -1):
        if not end or not (await detokenize(ids[max(end - _TAIL_IDS, 0) : end])).endswith("\ufffd"):
            return ids[:end]
    raise Diverged("was given output that does not end in valid text")


def _without_text(events: Reversible[bytes]) -> int:
    """The ids since the last event in which a single id had text, and so ended a character."""
    count = 0
    for chunk in (chunk for event in reversed(events) for chunk in chunks_in(event)):
        for choice in chunk.get("choices") or ():
            ids, delta = choice.get("token_ids") or (), choice.get("delta") or {}
            if not (choice.get("text") or delta.get("content")):
                count += len(ids)
            elif len(ids) == 1:
                return count
            else:
                raise Diverged(_NO_BOUNDARY)
        if any(part.get("prompt_token_ids") for part in (chunk, *(chunk.get("choices") or ()))):
            return count
    raise Diverged(_NO_BOUNDARY)


class _Continuation:
    """Rewrites the new replica's events into those that the old one would have sent."""

    def __init__(
        self, editor: CompletionEditor, prompt: list[int], kept: list[int], owed: list[int]
    ) -> None:
        assert editor.first is not None
        self._identity = {"id": editor.first.id, "created": editor.first.created}
        self._expected: list[int] | None = prompt + kept
        self._prompt_tokens = len(prompt)
        self._kept = len(kept)
        self._owed = owed

    def rewrite(self, event: bytes) -> bytes:
        chunk = read_as(dict[str, Any], data_of(event) or b"")
        if chunk is None or "choices" not in chunk:  # `[DONE]`, an error or a comment.
            return event
        try:
            return self._rewritten(chunk)
        except (AttributeError, LookupError, TypeError, RecursionError):
            raise Diverged("sent a chunk in an unknown form") from None

    def _rewritten(self, chunk: dict[str, Any]) -> bytes:
        chunk |= {name: value for name, value in self._identity.items() if name in chunk}
        if usage := chunk.get("usage"):
            self._correct(usage)
        for choice in chunk["choices"]:
            if self._expected is not None and self._start(chunk, choice):
                return b""
            if self._owed and self._repay(choice):
                return b""
        return event_of(dumps(chunk))

    def _start(self, chunk: dict[str, Any], choice: dict[str, Any]) -> bool:
        """Checks the first chunk, and says whether it only repeats the role."""
        holder = chunk if "delta" in choice else choice
        if holder.get("prompt_token_ids") != self._expected:
            raise Diverged("did not take the ids to continue from")
        holder["prompt_token_ids"] = self._expected = None
        delta = choice.get("delta") or {}
        return bool(delta.pop("role", None)) and not (
            delta.get("content") or choice.get("finish_reason")
        )

    def _repay(self, choice: dict[str, Any]) -> bool:
        """Takes out ids that the client has had, and says whether nothing else is left."""
        ids = choice.get("token_ids") or []
        count = min(len(ids), len(self._owed))
        if ids[:count] != self._owed[:count]:
            raise Diverged("finished a half-sent character with other ids")
        del ids[:count], self._owed[:count]
        del ((choice.get("logprobs") or {}).get("content") or [])[:count]
        return not ids and not choice.get("finish_reason")

    def _correct(self, usage: dict[str, Any]) -> None:
        usage["prompt_tokens"] = self._prompt_tokens
        usage["completion_tokens"] = (usage.get("completion_tokens") or 0) + self._kept
        details = usage.get("prompt_tokens_details") or {}
        if cached := details.get("cached_tokens"):
            details["cached_tokens"] = min(cached, self._prompt_tokens)
