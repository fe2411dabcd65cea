"""Turns a /generate request into one completion request for each of its prompts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from prefixgate.gateway.errors import ApiError, quoted
from prefixgate.routing.prompt import is_ids, split_prompts

_DEFAULT_NEW_TOKENS = 128  # SGLang's.
_SAME_NAME = (
    "frequency_penalty",
    "ignore_eos",
    "logit_bias",
    "min_p",
    "n",
    "presence_penalty",
    "repetition_penalty",
    "seed",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "stop",
    "stop_token_ids",
    "temperature",
    "top_k",
    "top_p",
)
_SAMPLING = {
    **{name: name for name in _SAME_NAME},
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "no_stop_trim": "include_stop_str_in_output",
    "sampling_seed": "seed",
}
_GRAMMARS = {
    "json_schema": "json",
    "regex": "regex",
    "ebnf": "grammar",
    "structural_tag": "structural_tag",
}
_PASSED_ON = ("model", "add_special_tokens", "cache_salt", "priority", "prompt_cache_key")
# In a batch, each of these may be a list with one value for each prompt.
_PER_PROMPT: dict[str, type] = {
    "sampling_params": dict,
    "rid": str,
    "lora_path": str,
    "return_logprob": bool,
    "logprob_start_len": int,
    "top_logprobs_num": int,
}
_SWITCHES = ("stream", "accumulate", "return_token_ids", "log_metrics")
_KNOWN = {"text", "input_ids", *_PASSED_ON, *_PER_PROMPT, *_SWITCHES}
_KINDS = {dict: "an object", str: "a string", bool: "true or false", int: "a whole number"}


@dataclass(slots=True, frozen=True)
class Item:
    """One prompt."""

    completion: dict[str, Any]
    rid: str | None
    logprobs: bool
    top_logprobs: int
    logprobs_from: int | None  # The first position of the prompt whose logprob is wanted.

    @property
    def scores_only(self) -> bool:
        return bool(self.completion["max_tokens"] == 0)

    def for_engine(self, context_tokens: object) -> dict[str, Any]:
        """vLLM generates at least one token, and reads a null limit as 16."""
        limit = 1 if self.scores_only else self.completion["max_tokens"] or context_tokens
        if not isinstance(limit, int):
            path = "sampling_params.max_new_tokens"
            raise ApiError(400, f"`{path}` cannot be null: no context size is known.", param=path)
        return {**self.completion, "max_tokens": limit}

    @property
    def n(self) -> int:
        n: int = self.completion.get("n", 1)
        return n


@dataclass(slots=True, frozen=True)
class GenerateRequest:
    items: list[Item]
    as_list: bool
    stream: bool
    accumulate: bool
    input_ids_wanted: bool


def read_request(fields: Mapping[str, Any]) -> GenerateRequest:
    for name in fields.keys() - _KNOWN:
        _refuse_if_set(name, fields[name])
    switches = {name: _typed(name, fields.get(name), bool) for name in _SWITCHES}
    prompts, batched = _prompts(fields)
    columns = {name: _column(name, fields.get(name), len(prompts)) for name in _PER_PROMPT}
    shared = {name: fields[name] for name in _PASSED_ON if fields.get(name) is not None}
    shared["return_token_ids"] = True
    if switches["stream"]:
        shared |= {"stream": True, "stream_options": {"include_usage": True}}
    items = [
        _item({**shared, "prompt": prompt}, {name: column[i] for name, column in columns.items()})
        for i, prompt in enumerate(prompts)
    ]
    return GenerateRequest(
        items,
        as_list=batched or items[0].n > 1,
        stream=bool(switches["stream"]),
        accumulate=switches["accumulate"] is not False,
        input_ids_wanted=bool(switches["return_token_ids"]),
    )


def _prompts(fields: Mapping[str, Any]) -> tuple[list[Any], bool]:
    text, ids = fields.get("text"), fields.get("input_ids")
    if (text is None) == (ids is None):
        message = "Send exactly one of `text` and `input_ids`."
        raise ApiError(400, message, param="text" if text is None else "input_ids")
    given = ids if text is None else text
    prompts = split_prompts(given)
    if ids is None and not all(isinstance(prompt, str) for prompt in prompts):
        raise ApiError(400, "`text` must be a string, or a list of strings.", param="text")
    if text is None:
        if not all(map(is_ids, prompts)):
            message = "`input_ids` must be a list of whole numbers, or a list of such lists."
            raise ApiError(400, message, param="input_ids")
        for id_ in (min(map(min, prompts)), max(map(max, prompts))):
            if not 0 <= id_ < 1 << 31:
                message = f"`input_ids` holds {id_}, which is out of the vocabulary."
                raise ApiError(400, message, param="input_ids")
    return prompts, prompts is given


def _column(name: str, value: Any, count: int) -> list[Any]:
    if isinstance(value, list) and len(value) != count:
        message = f"`{name}` has {len(value)} values for {count} prompts. Send one, or one each."
        raise ApiError(400, message, param=name)
    values = value if isinstance(value, list) else [value] * count
    return [_typed(name, each, _PER_PROMPT[name]) for each in values]


def _item(completion: dict[str, Any], own: Mapping[str, Any]) -> Item:
    completion |= _sampling(own["sampling_params"] or {})
    if own["lora_path"]:
        completion["model"] = own["lora_path"]
    if not own["return_logprob"]:
        return Item(completion, own["rid"], False, 0, None)
    top, start = own["top_logprobs_num"] or 0, own["logprob_start_len"]
    completion |= {"logprobs": top, "return_tokens_as_token_ids": True}
    if start is None or start < 0:
        return Item(completion, own["rid"], True, top, None)
    if completion.get("stream"):
        message = "`logprob_start_len` cannot be honoured in a stream. Leave one of the two out."
        raise ApiError(400, message, param="logprob_start_len")
    return Item({**completion, "prompt_logprobs": top}, own["rid"], True, top, start)


def _sampling(params: Mapping[str, Any]) -> dict[str, Any]:
    fields = {"max_tokens": params.get("max_new_tokens", _DEFAULT_NEW_TOKENS)}
    for name, value in params.items():
        if name in _SAMPLING:
            fields |= {} if value is None else {_SAMPLING[name]: value}
        elif name in _GRAMMARS and value:
            fields.setdefault("structured_outputs", {})[_GRAMMARS[name]] = value
        else:
            _refuse_if_set(f"sampling_params.{name}", value)
    for name, least in (("max_new_tokens", 0), ("n", 1)):
        path = f"sampling_params.{name}"
        if (value := _typed(path, params.get(name), int)) is not None and value < least:
            raise ApiError(400, f"`{path}` must be at least {least}.", param=path)
    return fields


def _typed(name: str, value: Any, kind: type) -> Any:
    if value is not None and type(value) is not kind:
        raise ApiError(400, f"`{name}` must be {_KINDS[kind]}.", param=name)
    return value


def _refuse_if_set(name: str, value: Any) -> None:
    """Clients send their defaults for features that they do not use."""
    if any(value) if isinstance(value, list) else value:
        message = f"The field {quoted(name)} cannot be honoured by these engines. Leave it out."
        raise ApiError(400, message, param=name[:120])
