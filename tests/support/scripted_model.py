"""Runs inside vLLM, and makes its model write the text in a request's `vllm_xargs.script`."""

from collections import deque

from tokenizers import Tokenizer
from vllm.v1.engine import async_llm
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor


class _StepByStep(async_llm.RequestOutputCollector):
    """Hands on each step's output by itself, however busy the machine is.

    vLLM joins the outputs that it has fallen behind with, and its parsers can lose text that
    arrives together with the end of a marker. What a script gives would then depend on the load.
    """

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._later = deque()

    def put(self, output):
        self._later.append(output)
        self._offer()

    async def get(self):
        output = await super().get()
        self._offer()
        return output

    def get_nowait(self):
        output = super().get_nowait()
        self._offer()
        return output

    def _offer(self):
        if self.output is None and self._later:
            super().put(self._later.popleft())


async_llm.RequestOutputCollector = _StepByStep


class Scripted(AdapterLogitsProcessor):
    def __init__(self, vllm_config, device, is_pin_memory):
        super().__init__(vllm_config, device, is_pin_memory)
        self._tokenizer = Tokenizer.from_file(
            f"{vllm_config.model_config.tokenizer}/tokenizer.json"
        )
        self._turn, self._end = self._encode("<|im_start|>assistant\n"), self._encode("<|im_end|>")

    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        if (script := (params.extra_args or {}).get("script")) is None:
            return None

        planned = self._spell(self._encode(script))

        def force(prompt, output, logits):
            logits.fill_(float("-inf"))
            logits[self._next(planned, prompt + output)] = 0
            return logits

        return force

    def _next(self, planned, ids):
        """Like a real model, it goes by the ids alone, wherever the prompt happened to end."""
        turn = len(ids) - 1 - ids[::-1].index(self._turn[0])
        said = "".join(self._spell(ids[turn + len(self._turn) :]))
        for token in planned:
            if not said.startswith(token):
                rest = token.removeprefix(said) if token.startswith(said) else ""
                starts = (
                    self._tokenizer.token_to_id(rest[:end]) for end in range(len(rest), 0, -1)
                )
                return next((id_ for id_ in starts if id_ is not None), self._end[0])
            said = said.removeprefix(token)
        return self._end[0]

    def _spell(self, ids):
        """With one character for each byte."""
        return list(map(self._tokenizer.id_to_token, ids))

    def _encode(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False).ids
