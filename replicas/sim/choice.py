"""One sequence of a reply: its tokens, their text, its block keys, and why it ended."""

from collections.abc import Callable, Iterator
from itertools import chain

from prefixgate.replicas.sim.flags import Flags
from prefixgate.replicas.sim.model import Model
from prefixgate.replicas.sim.params import Params
from prefixgate.replicas.sim.prompts import Prompt
from prefixgate.replicas.sim.script import NO_SCRIPT, Script
from prefixgate.replicas.sim.work import Request
from prefixgate.routing.hashing import block_keys, root_key
from prefixgate.routing.tokens.detokenizer import Detokenizer

_BROKEN = "\ufffd"
_CHARACTER_IDS = 4


class Choice:
    # Its reply is told of each token, and when the tokens that are due have all come.
    on_token: Callable[["Choice"], None]
    flush: Callable[[], None]

    def __init__(
        self,
        index: int,
        prompt: Prompt,
        params: Params,
        model: Model,
        flags: Flags,
        script: Script = NO_SCRIPT,
    ) -> None:
        self.index = index
        self.prompt = prompt
        self.ids = prompt.ids.copy()  # The output is appended.
        self.new_text = ""  # Of the last token.
        self.text_length = 0  # Of the output before that.
        self.pieces: list[str] = []
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self.remote_hit: int | None = None  # That of the engine which computed its prompt.
        self._model = model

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
        self.request = Request(keys, size, output_limit(params, flags, size), self, hit_limit)

    @property
    def output_ids(self) -> list[int]:
        return self.ids[len(self.prompt.ids) :]

    @property
    def output_tokens(self) -> int:
        return len(self.ids) - len(self.prompt.ids)

    @property
    def cached_tokens(self) -> int:
        """As its reply tells them."""
        return self.request.cached_tokens if self.remote_hit is None else self.remote_hit

    def derail(self) -> None:
        """It has been given blocks that are not its prompt's."""
        self._tokens = self._model.tokens(self.ids, 1 << 20, None)

    def take_token(self) -> None:
        token = next(self._tokens)
        stopped = token == self._eos_id
        if token in self._stop_ids and not stopped and len(self.ids) >= self._stops_from:
            stopped, self.stop_reason = True, token
        self.ids.append(token)
        if stopped:
            self.finish_reason = "stop"
        elif self.request.generated == self.request.output_tokens:
            self.finish_reason = "length"
        if self._detokenizer:
            self._detokenize(self._detokenizer, token, stopped)
        self._block.append(token)
        if len(self._block) == self._block_size:
            keys = self.request.keys
            keys += block_keys(self._block, self._block_size, keys[-1] if keys else self._root)
            self._block = []

    def abort(self) -> None:
        self.text_length += len(self.new_text)
        self.new_text, self.finish_reason = "", "abort"

    def _detokenize(self, detokenizer: Detokenizer, token: int, stopped: bool) -> None:
        text = detokenizer.push((token,), stopped)
        if detokenizer.matched_stop is not None:
            self.finish_reason, self.stop_reason = "stop", detokenizer.matched_stop
        elif self.finish_reason:
            text += detokenizer.finish()
        if text and self._leak:
            text, self._leak = self._leak + text, ""
        self.text_length += len(self.new_text)
        self.new_text = text
        self.pieces.append(text)

    def _primed(self, model: Model, params: Params) -> Detokenizer:
        tokenizer, ids, skip = model.tokenizer, self.prompt.ids, params.skip_special_tokens
        # vLLM's detokeniser sends a prompt that ends inside a character along with the first text.
        if tokenizer.decode(ids[-_CHARACTER_IDS:], skip).endswith(_BROKEN):
            self._leak = tokenizer.decode(ids, skip).rstrip(_BROKEN)
        include_stop = params.include_stop_str_in_output
        return Detokenizer(tokenizer, ids, params.stops, include_stop, skip, params.min_tokens)


def output_limit(params: Params, flags: Flags, prompt_tokens: int) -> int:
    cap = flags.override_generation_config.get("max_new_tokens")
    return min(filter(None, (params.output_limit, cap, flags.context_tokens - prompt_tokens)))
