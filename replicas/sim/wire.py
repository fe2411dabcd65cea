"""What chat and completion replies have in common. Keys are in vLLM's order, nulls included."""

import time
from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from itertools import accumulate, islice
from typing import Any, ClassVar, Generic, TypeVar

from msgspec.json import encode
from xxhash import xxh3_64_hexdigest

from prefixgate.replicas.sim.choice import SimChoice, SimModel
from prefixgate.replicas.sim.errors import EngineError
from prefixgate.replicas.sim.flags import Flags
from prefixgate.replicas.sim.params import Params, StreamOptions
from prefixgate.replicas.sim.prompts import IMAGE_TOKENS
from prefixgate.replicas.sim.tiers import PULL_TOKEN_S
from prefixgate.routing.prompt.tokenizer import Tokenizer

_LEASE_ENDS = "sim_lease_ends"

Json = dict[str, Any]
P = TypeVar("P", bound=Params)

# The vLLM whose form these replies have.
VERSION = "0.35.0+simulated"


class Logprobs:
    """Made-up log probabilities, in the shapes that vLLM gives them."""

    def __init__(
        self, tokenizer: Tokenizer, rivals: Sequence[int], as_ids: bool, rounded: bool
    ) -> None:
        """With `rounded` they are a little off, as with a KV cache in FP8."""
        self._rounded = rounded
        self._tokenizer = tokenizer
        self._rivals = rivals
        self._as_ids = as_ids

    def for_chat(self, ids: Sequence[int], top: int) -> dict[str, Any]:
        def entry(id_: int, logprob: float) -> dict[str, Any]:
            spelled = list(self._tokenizer.decode([id_]).encode())
            return {"token": self._text(id_), "logprob": logprob, "bytes": spelled}

        rankings = (self._ranked(id_, top) for id_ in ids)
        content = [
            entry(*ranked[0]) | {"top_logprobs": [entry(*each) for each in ranked[:top]]}
            for ranked in rankings
        ]
        return {"content": content}

    def for_completion(
        self, ids: Sequence[int], top: int, offset: int, *, from_start: bool
    ) -> dict[str, Any]:
        """A prompt's first token, which `from_start` says that `ids` begin with, has no figure."""
        tokens = [self._text(id_) for id_ in ids]
        blank = [None] * from_start
        rankings = [self._ranked(id_, top) for id_ in ids[from_start:]]
        tops = [{self._text(id_): logprob for id_, logprob in ranked} for ranked in rankings]
        return {
            "text_offset": list(accumulate(map(len, tokens), initial=offset))[:-1],
            "token_logprobs": [*blank, *(ranked[0][1] for ranked in rankings)],
            "tokens": tokens,
            "top_logprobs": [*blank, *tops],
        }

    def for_ids(self, ids: Sequence[int], top: int) -> dict[str, Any]:
        def entries(chosen: int) -> list[dict[str, Any]]:
            ranked = enumerate(self._ranked(chosen, top), 1)
            return [{"token_id": id_, "logprob": value, "rank": n} for n, (id_, value) in ranked]

        return {"content": [each[0] | {"top_logprobs": each} for each in map(entries, ids)]}

    def for_prompt(self, ids: Sequence[int], top: int | None) -> list[Any] | None:
        def entries(token: int, count: int) -> dict[int, Any]:
            return {
                id_: {"logprob": logprob, "rank": rank, "decoded_token": decode([id_])}
                for rank, (id_, logprob) in enumerate(self._ranked(token, count), 1)
            }

        decode = self._tokenizer.decode
        return None if top is None else [None, *(entries(id_, top) for id_ in ids[1:])]

    def _ranked(self, chosen: int, top: int) -> list[tuple[int, float]]:
        rivals = islice((id_ for id_ in self._rivals if id_ != chosen), max(0, top - 1))
        best = -0.5 - chosen % 16 / 32
        best = round(best, 1) if self._rounded else best
        return [(id_, best - rank) for rank, id_ in enumerate([chosen, *rivals])]

    def _text(self, id_: int) -> str:
        return f"token_id:{id_}" if self._as_ids else self._tokenizer.decode([id_])


# The next two functions are the legs of `NixlConnector`. No block moves: the parameters say what
# the blocks hold.


def hand_over(params: Params, choice: SimChoice, flags: Flags) -> dict[str, Any] | None:
    """The `kv_transfer_params` of a whole reply."""
    nixl = flags.kv_transfer_config.part("NixlConnector")
    if not (nixl and (params.kv_transfer_params or {}).get("do_remote_decode")):
        return None
    ends = time.time() + nixl.extra.kv_lease_duration
    return {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_block_ids": [list(range(len(choice.prompt.ids) // flags.engine.block_size + 1))],
        "remote_engine_id": flags.kv_transfer_config.engine_id,
        "remote_request_id": _digest(choice),
        "remote_num_tokens": len(choice.prompt.ids),
        "remote_blocks_expiry_time": None if flags.sim_reads_expired else ends,
        "remote_prefill_cached_tokens": choice.request.cached_tokens,
        _LEASE_ENDS: ends,
    }


def take_over(params: Params, choice: SimChoice, flags: Flags) -> None:
    """Blocks of another prompt give wrong text, and before vLLM 0.35 so do expired ones."""
    given = params.kv_transfer_params or {}
    if not (given.get("do_remote_prefill") and flags.kv_transfer_config.part("NixlConnector")):
        return
    ends = given.get(_LEASE_ENDS)
    expired = isinstance(ends, float) and time.time() > ends
    if expired and not flags.sim_reads_expired:
        return
    choice.request.pull_token_s = PULL_TOKEN_S / flags.sim_speed / flags.sim_transfer_speed
    if isinstance(cached := given.get("remote_prefill_cached_tokens"), int):
        choice.remote_hit = cached
    if expired or given.get("remote_request_id") != _digest(choice):
        choice.derail()


def _digest(choice: SimChoice) -> str:
    return xxh3_64_hexdigest(array("I", choice.prompt.ids))


class Wire(ABC, Generic[P]):
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]
    ENDING: ClassVar[bytes] = b"data: [DONE]\n\n"

    def __init__(
        self, reply_id: str, params: P, choices: list[SimChoice], model: SimModel, flags: Flags
    ) -> None:
        self.params = params
        self.choices = choices
        self._flags = flags
        self._tokenizer = model.tokenizer
        as_ids = bool(params.return_tokens_as_token_ids)
        self._logprobs = Logprobs(model.tokenizer, model.words, as_ids, flags.kv_packing > 1)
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
        """Return the chunks that come before the prefill."""
        return []

    def event(self, chunk: Json) -> bytes:
        return b"data: %b\n\n" % encode(chunk)

    def failure(self, error: EngineError) -> bytes:
        """Return an error as an event inside a stream."""
        return b"data: %b\n\n" % error.event()

    def refusal(self, error: EngineError) -> bytes:
        """Return an error as the body that takes the place of a reply."""
        return error.body()

    @abstractmethod
    def chunks(self, choice: SimChoice, ids: list[int]) -> list[Json]:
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
    def _whole_choice(self, choice: SimChoice) -> Json: ...

    @property
    def engine_ids(self) -> set[str]:
        """The ids by which its requests can be aborted."""
        return {str(self._head.get("id") or self._head["request_id"])}

    def _weight_versions(self, choice: SimChoice) -> list[Json] | None:
        return choice.weight_versions() if self.params.return_weight_versions else None

    def _about_prompt(self) -> Json:
        return {}

    def _created_cache_tokens(self) -> int | None:
        return None

    def _output_details(self) -> Json | None:
        return None

    def _running_usage(self, choice: SimChoice, output: int) -> Json:
        return _counts(len(choice.prompt.ids), output)

    def _chunk(self, choice: SimChoice, entry: Json) -> Json:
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
            "speculative_decoding": {"num_accepted_draft_tokens": max(0, tokens - request.steps)}
            if self._flags.per_request_spec_decode_metrics != "none"
            else None,
        }


def _counts(prompt: int, output: int) -> Json:
    return {"prompt_tokens": prompt, "total_tokens": prompt + output, "completion_tokens": output}


def _without_nulls(fields: Json) -> Json:
    return {
        key: _without_nulls(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if value is not None
    }
