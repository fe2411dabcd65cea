"""What chat and completion replies have in common. Keys are in vLLM's order, nulls included."""

import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, TypeVar

from msgspec.json import encode

from prefixgate.replicas.sim.choice import Choice
from prefixgate.replicas.sim.errors import ApiError
from prefixgate.replicas.sim.flags import Flags
from prefixgate.replicas.sim.logprobs import Logprobs
from prefixgate.replicas.sim.model import Model
from prefixgate.replicas.sim.params import Params, StreamOptions
from prefixgate.replicas.sim.prompts import IMAGE_TOKENS
from prefixgate.replicas.sim.transfer import hand_over

Json = dict[str, Any]
P = TypeVar("P", bound=Params)

# The vLLM whose form these replies have.
VERSION = "0.35.0+simulated"


class Wire(ABC, Generic[P]):
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]
    ENDING: ClassVar[bytes] = b"data: [DONE]\n\n"

    def __init__(
        self, reply_id: str, params: P, choices: list[Choice], model: Model, flags: Flags
    ) -> None:
        self.params = params
        self.choices = choices
        self._flags = flags
        self._tokenizer = model.tokenizer
        as_ids = bool(params.return_tokens_as_token_ids)
        self._logprobs = Logprobs(model.tokenizer, model.words, as_ids)
        name = choices[0].prompt.adapter or flags.served_model_name[0]
        self._head = {"id": reply_id, "object": self.CHUNK, "created": int(time.time())}
        self._head["model"] = name
        self._fingerprint = None if flags.fingerprint_mode == "none" else f"vllm-{VERSION}"
        options = params.stream_options or StreamOptions()
        if flags.enable_force_include_usage:
            options = StreamOptions(include_usage=True, continuous_usage_stats=True)
        self._ends_with_usage = options.include_usage
        self._always_usage = options.include_usage and options.continuous_usage_stats
        self._set_up()

    def _set_up(self) -> None:
        """Sets up what a subclass adds."""

    def first_chunks(self) -> list[Json]:
        """Those that come before the prefill."""
        return []

    def event(self, chunk: Json) -> bytes:
        return b"data: %b\n\n" % encode(chunk)

    def failure(self, error: ApiError) -> bytes:
        """Inside a stream."""
        return b"data: %b\n\n" % error.event()

    def refusal(self, error: ApiError) -> bytes:
        """In place of a reply."""
        return error.body()

    @abstractmethod
    def chunks(self, choice: Choice, ids: list[int]) -> list[Json]:
        """The events that tell of a choice's new `ids`, and of its end."""

    def last_chunks(self) -> list[Json]:
        if not self._ends_with_usage:
            return []
        chunk = {
            **self._head,
            "choices": [],
            "usage": self._usage(),
            "system_fingerprint": self._fingerprint,
            "metrics": self._metrics(),
        }
        return [_without_nulls(chunk)]

    def whole(self) -> Json:
        return {
            **self._head,
            "object": self.WHOLE,
            "choices": [self._whole_choice(choice) for choice in self.choices],
            "service_tier": None,
            "system_fingerprint": self._fingerprint,
            "usage": self._usage(),
            **self._about_prompt(),
            "kv_transfer_params": None,
            "ec_transfer_params": None,
            "metrics": self._metrics(),
        }

    def handover(self) -> Json:
        """What a first leg adds to its whole reply."""
        params = hand_over(self.params, self.choices[0], self._flags)
        return {"kv_transfer_params": params} if params else {}

    @abstractmethod
    def _whole_choice(self, choice: Choice) -> Json: ...

    def _about_prompt(self) -> Json:
        return {}

    def _created_cache_tokens(self) -> int | None:
        return None

    def _output_details(self) -> Json | None:
        return None

    def _running_usage(self, choice: Choice, output: int) -> Json:
        return _counts(len(choice.prompt.ids), output)

    def _chunk(self, choice: Choice, entry: Json) -> Json:
        chunk = {**self._head, "choices": [entry]}
        if self._always_usage:
            chunk["usage"] = self._running_usage(choice, choice.output_tokens)
        elif choice.finish_reason and self._fingerprint and not self._ends_with_usage:
            chunk["system_fingerprint"] = self._fingerprint
        chunk["kv_transfer_params"] = None
        return chunk

    def _usage(self) -> Json:
        firsts = self.choices[:: self.params.choices]
        images = sum(len(choice.prompt.images) for choice in firsts)
        details = {
            "cached_tokens": firsts[-1].cached_tokens,
            "created_cache_tokens": self._created_cache_tokens(),
            "multimodal_tokens": {"image": images * IMAGE_TOKENS} if images else None,
        }
        output = sum(choice.output_tokens for choice in self.choices)
        return {
            **_counts(sum(len(choice.prompt.ids) for choice in firsts), output),
            "prompt_tokens_details": details if self._flags.enable_prompt_tokens_details else None,
            "completion_tokens_details": self._output_details(),
        }

    def _metrics(self) -> Json | None:
        request, tokens = self.choices[0].request, self.choices[0].output_tokens
        scheduled, first, last = request.scheduled_at, request.first_token_at, request.finished_at
        if not self._flags.enable_per_request_metrics or len(self.choices) > 1:
            return None
        if scheduled is None or first is None or last is None:
            return None
        return {
            "time_to_first_token_ms": 1000 * (first - scheduled),
            "generation_time_ms": 1000 * (last - first),
            "queue_time_ms": 1000 * (scheduled - request.arrived_at),
            "mean_itl_ms": 1000 * (last - first) / (tokens - 1) if tokens > 1 else None,
            "tokens_per_second": tokens / (last - scheduled) if last > scheduled else None,
            "speculative_decoding": None,
        }


def _counts(prompt: int, output: int) -> Json:
    return {"prompt_tokens": prompt, "total_tokens": prompt + output, "completion_tokens": output}


def _without_nulls(fields: Json) -> Json:
    return {
        key: _without_nulls(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if value is not None
    }
