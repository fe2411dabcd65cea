"""One sequence of a reply: its tokens, their text, its block keys, and why it ended."""

import json
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from random import Random
from typing import Any

from xxhash import xxh3_64

from prefixgate.replicas.sim.errors import EngineError
from prefixgate.replicas.sim.flags import Flags, ScriptedReply
from prefixgate.replicas.sim.params import ChatParams, Params
from prefixgate.replicas.sim.prompts import SimPrompt
from prefixgate.replicas.sim.work import SimRequest
from prefixgate.routing.prompt.detokenizer import Detokenizer
from prefixgate.routing.prompt.hashing import block_keys, root_key
from prefixgate.routing.prompt.tokenizer import Tokenizer

_WORDS = (
    "river mountain forest stone garden rain snow wind moon cloud summer winter bird fox kite "
    "island bridge harbor valley village ship seed flower grass leaf ocean shadow lantern meadow "
    "quiet warm bright green golden silver gentle narrow ancient hidden walk carry follow watch"
)
_EMOJI = "🦊🌊🪁🌙"
_EMOJI_ODDS = 24  # One word in this many.
_SENTENCE_ODDS = 10
_CHARACTER_IDS = 5  # Four bytes, after the space that some tokenizers put first.

_EXAMPLES = {"integer": 1, "number": 1.5, "boolean": True, "array": [], "object": {}, "null": None}
_THOUGHTS = "perhaps first then check the answer again so yes no wait"
_THOUGHT_WORDS = 8

_BROKEN = "\ufffd"
_IDS_PER_CHARACTER = 4


# The simulated model picks each word by a hash of all the ids so far. Besides its weights, nothing
# else decides the next token, so a reply resumed from the prompt's ids and part of the output goes
# on as it would have, on any replica.


class SimModel:
    def __init__(self, tokenizer: Tokenizer, reply_tokens: int) -> None:
        def encode(text: str) -> list[int]:
            return tokenizer.encode(text, False)

        self.tokenizer = tokenizer
        self.weights = 0  # Others give other words.
        self.version = "default"  # The name that they have been given.
        self.eos_id = tokenizer.eos_id
        self.words = sorted({encode(f" {word}")[-1] for word in _WORDS.split()})
        self._reply_tokens = reply_tokens
        self._full_stop = encode("river.")[-1]
        emoji = [encode(each) for each in _EMOJI if each in tokenizer.decode(encode(each))]
        self._emoji_starts = [ids[0] for ids in emoji]
        self._unfinished: dict[tuple[int, ...], list[int]] = {}  # What may follow part of an emoji.
        for ids in emoji:
            for cut in range(1, len(ids)):
                self._unfinished.setdefault(tuple(ids[:cut]), []).append(ids[cut])
        self._inside_emoji = {start[-1] for start in self._unfinished}
        self._own = {*self.words, self._full_stop, *(id_ for ids in emoji for id_ in ids)}

    def tokens(self, ids: Sequence[int], variant: int, eos_from: int | None) -> Iterator[int]:
        """Yield the id that follows `ids`, to which the caller must append it.

        The EOS is held back until `ids` are `eos_from` long, or for ever if that is None.
        """
        state = xxh3_64(array("I", ids), seed=variant)
        # The length of the reply so far, as far as ids alone can tell.
        recent = islice(reversed(ids), self._reply_tokens)
        written = len(list(takewhile(self._own.__contains__, recent)))
        while True:
            ends = written >= self._reply_tokens and ids[-1] == self._full_stop
            if ends and self.eos_id is not None and eos_from is not None and len(ids) >= eos_from:
                token = self.eos_id
            else:
                token = self._pick(ids, state.intdigest() ^ self.weights)
            yield token
            state.update(array("I", (token,)))
            written += 1

    def _pick(self, ids: Sequence[int], chance: int) -> int:
        last = ids[-1]
        if last in self._inside_emoji:
            for length in range(_CHARACTER_IDS - 1, 0, -1):
                if options := self._unfinished.get(tuple(ids[-length:])):
                    return options[chance % len(options)]
        chance, kind = divmod(chance, _EMOJI_ODDS * _SENTENCE_ODDS)
        if last in self._own and last != self._full_stop:
            if kind < _EMOJI_ODDS:
                return self._full_stop
            if kind < _EMOJI_ODDS + _SENTENCE_ODDS and self._emoji_starts:
                return self._emoji_starts[chance % len(self._emoji_starts)]
        return self.words[chance % len(self.words)]


# A script is what the model means to write before it falls back on words: thoughts and calls.


@dataclass(frozen=True, slots=True)
class Script:
    ids: list[int]
    ends: bool  # The reply ends with it. Otherwise words follow.


NO_SCRIPT = Script([], ends=False)


@dataclass(frozen=True, slots=True)
class ScriptPlan:
    text: str
    ends: bool

    def after(self, said: list[int], tokenizer: Tokenizer) -> Script:
        """What is left, if the prompt already holds `said`: as ids, or tokenised from its text."""
        ids = tokenizer.encode(self.text, False)
        if ids[: len(said)] == said:
            return Script(ids[len(said) :], self.ends)
        for whole in range(len(said), max(len(said) - 4, -1), -1):  # It may end in a character.
            if self.text.startswith(text := tokenizer.decode(said[:whole])):
                rest = tokenizer.encode(self.text[len(text) :], False)
                begun = len(said) - whole
                return (
                    Script(rest[begun:], self.ends) if rest[:begun] == said[whole:] else NO_SCRIPT
                )
        return NO_SCRIPT


def plan_of(
    params: ChatParams, replies: Sequence[ScriptedReply], *, reasons: bool
) -> ScriptPlan | None:
    function = _function_to_call(params)
    if isinstance(script := (params.vllm_xargs or {}).get("script"), str):
        return ScriptPlan(script, ends=True)
    if replies:
        new = takewhile(lambda message: message.get("role") != "assistant", params.messages[::-1])
        said = "\n".join(map(_text_in, new))
        if scripted := next((each for each in replies if each.when in said), None):
            return ScriptPlan(scripted.reply, ends=True)
    text = ""
    if reasons and params.thinks:
        asked = next((m for m in reversed(params.messages) if m.get("role") != "assistant"), None)
        words = Random(ascii(asked)).choices(_THOUGHTS.split(), k=_THOUGHT_WORDS)
        text = f"<think>{' '.join(words)}</think>"
    if function:
        text += call_text(function["name"], _example_arguments(function))
    return ScriptPlan(text, ends=function is not None) if text else None


def _text_in(message: dict[str, Any]) -> str:
    content = message.get("content")
    parts = content if isinstance(content, list) else [content]
    return "\n".join(str(it.get("text", "") if isinstance(it, dict) else it) for it in parts)


def call_text(name: str, arguments: dict[str, Any]) -> str:
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>{call}</tool_call>"


def _function_to_call(params: ChatParams) -> dict[str, Any] | None:
    """The named tool or the first one. Left free, the model answers a tool's result in words."""
    choice = params.tool_choice or "auto"
    if not params.tools or choice == "none":
        return None
    functions: list[dict[str, Any]] = [tool["function"] for tool in params.tools]
    if isinstance(choice, dict):
        named = choice.get("function")
        name = named.get("name") if isinstance(named, dict) else None
        functions = [function for function in functions if function["name"] == name]
        if not functions:
            raise EngineError("`tool_choice` names no function in `tools`.", "tool_choice")
    answered = choice == "auto" and params.messages[-1].get("role") == "tool"
    return None if answered else functions[0]


def _example_arguments(function: dict[str, Any]) -> dict[str, Any]:
    properties = (function.get("parameters") or {}).get("properties")
    schemas = properties if isinstance(properties, dict) else {}
    return {name: _example(each) for name, each in schemas.items()}


def _example(schema: object) -> object:
    if not isinstance(schema, dict):
        return None
    if isinstance(options := schema.get("enum"), list) and options:
        return options[0]
    return _EXAMPLES.get(str(schema.get("type")), "simulated")


class SimChoice:
    # Its reply is told of each token, and when the tokens that are due have all come.
    on_token: Callable[["SimChoice"], None]
    flush: Callable[[], None]

    def __init__(
        self,
        index: int,
        prompt: SimPrompt,
        params: Params,
        model: SimModel,
        flags: Flags,
        script: Script = NO_SCRIPT,
    ) -> None:
        self.index = index
        self.prompt = prompt
        self.ids = prompt.ids.copy()  # The output is appended.
        self.new_ids: list[int] = []  # These two are from the last step.
        self.new_text = ""
        self.text_length = 0  # Of the output before that.
        self.pieces: list[str] = []
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self.remote_hit: int | None = None  # That of the engine which computed its prompt.
        self._model = model
        self._versions: list[tuple[str, int]] = []  # Each has the position of its first token.

        size = len(prompt.ids)
        self._eos_id = None if params.ignore_eos else model.eos_id
        self._stop_ids = params.stop_token_ids or ()
        self._stops_from = size + params.min_tokens
        eos_from = None if params.ignore_eos else self._stops_from
        variant = index % params.choices
        if prompt.adapter:
            variant ^= root_key(dict(flags.lora_modules)[prompt.adapter])
        self._tokens: Iterator[int] = model.tokens(self.ids, variant, eos_from)
        if script is not NO_SCRIPT:
            ends = script.ends and self._eos_id is not None and len(script.ids) >= params.min_tokens
            self._tokens = chain(script.ids, [model.eos_id or 0] * ends, self._tokens)

        self._leak = ""
        self._detokenizer = None if flags.skip_tokenizer_init else self._primed(model, params)

        self._block_size = flags.engine.block_size
        # Not the gateway's own seed, so that nothing can come to rely on what these keys are.
        self._root = root_key(f"simulated {prompt.adapter or ''}", prompt.salt)
        hashed = prompt.hashed_ids() if prompt.images else prompt.ids
        keys = block_keys(hashed, self._block_size, self._root)
        self._block = hashed[len(keys) * self._block_size :]
        hit_limit = None if params.prompt_top is None else 0
        self.request = SimRequest(keys, size, output_limit(params, flags, size), self, hit_limit)
        if type(most := (params.kv_transfer_params or {}).get("max_offload_tokens")) is int:
            self.request.max_offload_tokens = most

    @property
    def output_ids(self) -> list[int]:
        return self.ids[len(self.prompt.ids) :]

    @property
    def output_tokens(self) -> int:
        return len(self.ids) - len(self.prompt.ids)

    @property
    def cached_tokens(self) -> int:
        """The number of cached tokens that its reply reports."""
        return self.request.cached_tokens if self.remote_hit is None else self.remote_hit

    def weight_versions(self) -> list[dict[str, Any]] | None:
        """Return the span of the output that each version made, once the output has ended."""
        if not self.finish_reason:
            return None
        ends = [*(start for _, start in self._versions[1:]), self.output_tokens]
        spans = zip(self._versions, ends, strict=False)
        return [{"version": name, "start": start, "end": end} for (name, start), end in spans]

    def derail(self) -> None:
        """It has been given blocks that are not its prompt's."""
        self._tokens = self._model.tokens(self.ids, 1 << 20, None)

    def take_step(self) -> None:
        """Take the tokens that the engine's last step made, up to the first that ends the reply."""
        self.text_length += len(self.new_text)
        self.new_ids, self.new_text = [], ""
        while self.output_tokens < self.request.generated and not self.finish_reason:
            self._take_token()

    def _take_token(self) -> None:
        token = next(self._tokens)
        if not self._versions or self._versions[-1][0] != self._model.version:
            self._versions.append((self._model.version, self.output_tokens))
        stopped = token == self._eos_id
        if token in self._stop_ids and not stopped and len(self.ids) >= self._stops_from:
            stopped, self.stop_reason = True, token
        self.ids.append(token)
        self.new_ids.append(token)
        if stopped:
            self.finish_reason = "stop"
        elif self.output_tokens == self.request.output_tokens:
            self.finish_reason = "length"
        if self._detokenizer:
            self._detokenize(self._detokenizer, token, stopped)
        self._block.append(token)
        if len(self._block) == self._block_size:
            keys = self.request.keys
            keys += block_keys(self._block, self._block_size, keys[-1] if keys else self._root)
            self._block = []

    def abort(self) -> None:
        """As in vLLM, text that was held back for a possible stop string is given out."""
        self.text_length += len(self.new_text)
        self.new_text = self._detokenizer.finish() if self._detokenizer else ""
        self.pieces.append(self.new_text)
        self.finish_reason = "abort"

    def _detokenize(self, detokenizer: Detokenizer, token: int, stopped: bool) -> None:
        text = detokenizer.push((token,), stopped)
        if detokenizer.matched_stop is not None:
            self.finish_reason, self.stop_reason = "stop", detokenizer.matched_stop
        elif self.finish_reason:
            text += detokenizer.finish()
        if text and self._leak:
            text, self._leak = self._leak + text, ""
        self.new_text += text
        self.pieces.append(text)

    def _primed(self, model: SimModel, params: Params) -> Detokenizer:
        tokenizer, ids, skip = model.tokenizer, self.prompt.ids, params.skip_special_tokens
        # vLLM's detokeniser sends a prompt that ends inside a character along with the first text.
        if tokenizer.decode(ids[-_IDS_PER_CHARACTER:], skip).endswith(_BROKEN):
            self._leak = tokenizer.decode(ids, skip).rstrip(_BROKEN)
        include_stop = params.include_stop_str_in_output
        return Detokenizer(tokenizer, ids, params.stops, include_stop, skip, params.min_tokens)


def output_limit(params: Params, flags: Flags, prompt_tokens: int) -> int:
    cap = flags.override_generation_config.get("max_new_tokens")
    return min(filter(None, (params.output_limit, cap, flags.context_tokens - prompt_tokens)))
