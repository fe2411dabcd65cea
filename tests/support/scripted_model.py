"""Runs inside vLLM, and makes its model write the text in a request's `vllm_xargs.script`."""

from tokenizers import Tokenizer
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor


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

        def force(prompt, output, logits):
            logits.fill_(float("-inf"))
            logits[self._next(script, prompt + output)] = 0
            return logits

        return force

    def _next(self, script, ids):
        """Like a real model, it goes by the ids alone, wherever the prompt happened to end."""
        said = ids[len(ids) - 1 - ids[::-1].index(self._turn[0]) + len(self._turn) :]
        planned = self._encode(script)
        if planned[: len(said)] == said:
            rest = planned[len(said) :]
        else:
            text = self._tokenizer.decode(said, skip_special_tokens=False)
            whole = text.rstrip("\ufffd")
            if not script.startswith(whole):
                return self._end[0]
            rest = self._encode(script[len(whole) :])
            rest = rest[len(said) - self._length_of(whole, said) :]
        return (rest or self._end)[0]

    def _length_of(self, text, ids):
        """In ids: those after it are the start of a character."""
        decode = self._tokenizer.decode
        return next(n for n in range(len(ids), -1, -1) if decode(ids[:n], False) == text)

    def _encode(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False).ids
