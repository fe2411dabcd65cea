"""A chat reply, field for field as vLLM writes it."""

import os
import time
from typing import Any

from benchmarks.overhead.engine.tokens import Piece, array_of

MODEL = "bench/model-8B-instruct"
_OUTPUT_ID = b"1234"
_FINGERPRINT = b'"system_fingerprint":"vllm-0.35.0-00000000"'
_TIMINGS = (
    b'"metrics":{"time_to_first_token_ms":0.05,"generation_time_ms":%g,"queue_time_ms":0.01,'
    b'"mean_itl_ms":%g,"tokens_per_second":100.0}'
)


class Reply:
    def __init__(self, request: dict[str, Any], pieces: list[Piece], cached: int) -> None:
        self.tokens: int = request.get("max_tokens") or request["max_completion_tokens"]
        self.gap_ms: float = request.get("gap_ms", 0)  # The benchmark's own fields.
        self.prefill_ms: float = request.get("prefill_ms", 0)
        self._ids = bool(request.get("return_token_ids"))
        self._wants_usage = (request.get("stream_options") or {}).get("include_usage")
        self._prompt_ids = array_of(pieces) if self._ids else b"null"
        kind = b"chat.completion.chunk" if request.get("stream") else b"chat.completion"
        self._start = b'{"id":"chatcmpl-%b","object":"%b","created":%d,"model":"%b"' % (
            *(os.urandom(8).hex().encode(), kind, int(time.time()), MODEL.encode()),
        )
        prompt = sum([len(piece.ids) for piece in pieces])
        self._usage = (
            b'"usage":{"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":%d,'
            b'"prompt_tokens_details":{"cached_tokens":%d}}'
        ) % (prompt, prompt + self.tokens, self.tokens, cached)
        self._timings = _TIMINGS % (self.gap_ms * self.tokens, self.gap_ms)

    def whole(self) -> bytes:
        return (
            b'%b,"choices":[{"index":0,"message":{"role":"assistant","content":"%b","refusal":null,'
            b'"annotations":null,"audio":null,"function_call":null,"reasoning":null},'
            b'"logprobs":null,"finish_reason":"length","stop_reason":null,"token_ids":%b,'
            b'"routed_experts":null,"weight_versions":null}],"service_tier":null,%b,%b,'
            b'"prompt_logprobs":null,'
            b'"prompt_token_ids":%b,"prompt_text":null,"kv_transfer_params":null,%b}'
        ) % (
            *(self._start, b" word" * self.tokens, self._output(self.tokens)),
            *(_FINGERPRINT, self._usage, self._prompt_ids, self._timings),
        )

    def opening(self) -> bytes:
        return (
            b'data: %b,"choices":[{"index":0,"delta":{"role":"assistant","content":""},'
            b'"logprobs":null,"finish_reason":null}],"prompt_token_ids":%b,"prompt_text":null}\n\n'
        ) % (self._start, self._prompt_ids)

    def delta(self) -> bytes:
        """Its text is the time of sending, in microseconds."""
        return (
            b'data: %b,"choices":[{"index":0,"delta":{"content":"@%d"},"logprobs":null,'
            b'"finish_reason":null,"token_ids":%b}],"kv_transfer_params":null}\n\n'
        ) % (self._start, time.monotonic_ns() // 1000, self._output(1))

    def ending(self) -> list[bytes]:
        """The last token, and the events that follow it."""
        finish = (
            b'data: %b,"choices":[{"index":0,"delta":{"content":" word"},"logprobs":null,'
            b'"finish_reason":"length","stop_reason":null,"token_ids":%b,"weight_versions":null}],'
            b'"kv_transfer_params":null'
        ) % (self._start, self._output(1))
        if not self._wants_usage:
            return [b"%b,%b}\n\n" % (finish, _FINGERPRINT), b"data: [DONE]\n\n"]
        rest = b",".join((self._start, b'"choices":[]', self._usage, _FINGERPRINT, self._timings))
        return [finish + b"}\n\n", b"data: %b}\n\n" % rest, b"data: [DONE]\n\n"]

    def _output(self, tokens: int) -> bytes:
        return b"[%b]" % b",".join([_OUTPUT_ID] * tokens) if self._ids else b"null"
