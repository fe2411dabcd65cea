"""Continues a broken stream of /inference/v1/generate, whose prompt and output are both ids."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from prefixgate.gateway.body import dumps
from prefixgate.gateway.relay.editors.completion import CompletionEditor
from prefixgate.gateway.relay.editors.sent import Checkpoint, stop_strings
from prefixgate.gateway.relay.resume.already_sent import Json
from prefixgate.gateway.relay.resume.completion import ChunkSplice
from prefixgate.gateway.relay.resume.stream import (
    HELP_S,
    UNFINISHED,
    Diverged,
    RenderedRequest,
    Splice,
    Stream,
    less,
    may_begin_stop,
    stateful_field,
)
from prefixgate.gateway.relay.upstream.errors import Declined
from prefixgate.gateway.routes import CHAT


def can_continue(fields: Mapping[str, Any]) -> bool:
    """Whether the ids so far are all that a new request needs to go on with this one."""
    sampling = fields.get("sampling_params")
    if fields.get("output_mode", "tokens") != "tokens" or fields.get("content_parts"):
        return False
    return isinstance(sampling, dict) and not stateful_field(sampling, called=False)


async def continue_tokens(
    editor: CompletionEditor, point: Checkpoint, stream: Stream
) -> Splice | None:
    """Prepare the request that continues a choice, unless its budget is used up."""
    prompt, sampling = stream.fields["token_ids"], dict(stream.fields["sampling_params"])
    kept = point.ids
    if kept and (stops := stop_strings(sampling)):
        text = await stream.text_of(kept, after=prompt)
        if text.endswith(UNFINISHED) or may_begin_stop(text, stops):
            raise Diverged("The output so far may end in the start of a stop string.")
    if limit := sampling.get("max_tokens") or await _default_limit(stream, prompt):
        sampling["max_tokens"] = less(limit, len(kept))
        if sampling["max_tokens"] <= 0:
            await stream.emit(editor.out_of_tokens(point.index, ""))
            return None
    if minimum := sampling.get("min_tokens"):
        sampling["min_tokens"] = max(less(minimum, len(kept)), 0)
    changes = {"token_ids": prompt + kept, "sampling_params": sampling | {"n": 1}}
    return _TokensSplice(stream, editor, changes, point)


async def _default_limit(stream: Stream, prompt: list[int]) -> int | None:
    """The model's generation config may limit the output, which only rendering a chat shows."""
    chat = {
        "model": stream.endpoint.served_name,
        "messages": [{"role": "user", "content": "a"}],
        "kv_transfer_params": {"prompt_token_ids": prompt},
    }
    with suppress(Declined):
        rendered = await stream.endpoint.post(
            f"{CHAT.path}/render", dumps(chat), RenderedRequest, HELP_S
        )
        return rendered.limit if rendered.token_ids == prompt else None
    return None


class _TokensSplice(ChunkSplice):
    def __init__(
        self, stream: Stream, editor: CompletionEditor, changes: dict[str, Any], point: Checkpoint
    ) -> None:
        super().__init__(stream, editor, changes)
        self._index, self._kept = point.index, len(point.ids)

    @property
    def finished(self) -> bool:
        return self._index in self._editor.reply_state.finish_reasons

    async def _join(self, chunks: list[Json]) -> None:
        for chunk in chunks:
            chunk.pop("prompt_token_ids", None)  # The client has had them with its first chunk.
            chunk["choices"][0]["index"] = self._index
            self._stream.extend_weight_spans(chunk["choices"][0], self._kept)
        await self._send(chunks)

    def _correct(self, usage: Json, *, last: bool) -> None:
        prompt = len(self._stream.fields["token_ids"])
        output = usage["completion_tokens"] + self._kept
        if last:
            output = self._editor.usage()["completion_tokens"]
        usage |= {
            "prompt_tokens": prompt,
            "total_tokens": prompt + output,
            "completion_tokens": output,
        }
        if cached := (usage.get("prompt_tokens_details") or {}).get("cached_tokens"):
            usage["prompt_tokens_details"]["cached_tokens"] = min(cached, prompt)
