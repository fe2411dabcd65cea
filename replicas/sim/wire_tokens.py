"""The replies of /inference/v1/generate, which takes ids and gives ids."""

import time

from prefixgate.replicas.sim.choice import SimChoice
from prefixgate.replicas.sim.errors import EngineError
from prefixgate.replicas.sim.params import Body, CompletionParams
from prefixgate.replicas.sim.wire import Json, Wire


def as_completion(body: Body, context_tokens: int) -> Body:
    """Return the completion request that generates the same. Raises EngineError."""
    ids, sampling = body.get("token_ids"), body.get("sampling_params")
    if not (isinstance(ids, list) and ids and isinstance(sampling, dict)):
        raise EngineError("Send `token_ids` and `sampling_params`.", "body", kind="Bad Request")
    limit = sampling.get("max_tokens")
    limit = max(context_tokens - len(ids), 1) if limit is None else limit
    return {**sampling, **body, "prompt": ids, "max_tokens": limit}


class TokensWire(Wire[CompletionParams]):
    WHOLE = CHUNK = ""  # Its replies do not say what kind of object they are.

    def _set_up(self) -> None:
        self._model_name = self._head["model"]
        self._head = {"request_id": self._head["id"]}
        self._fingerprint = None
        self._owes_prompt = bool(self.params.return_token_ids)

    def chunks(self, choice: SimChoice, ids: list[int]) -> list[Json]:
        usage = self._running_usage(choice, choice.output_tokens) if self._always_usage else None
        prompt = {"prompt_token_ids": choice.prompt.ids} if self._owes_prompt else {}
        self._owes_prompt = False
        return [{**self._head, "usage": usage, **prompt, "choices": [self._entry(choice, ids)]}]

    def whole(self) -> Json:
        prompt = self.choices[0].prompt.ids
        return {
            **self._head,
            "model": self._model_name,
            "created": int(time.time()),
            "usage": self._usage(),
            "prompt_logprobs": self._logprobs.for_prompt(prompt, self.params.prompt_top),
            "prompt_token_ids": prompt if self._owes_prompt else None,
            "kv_transfer_params": None,
            "choices": [self._whole_choice(choice) for choice in self.choices],
        }

    def _whole_choice(self, choice: SimChoice) -> Json:
        return self._entry(choice, choice.output_ids)

    def _entry(self, choice: SimChoice, ids: list[int]) -> Json:
        top = self.params.top
        return {
            "index": choice.index,
            "finish_reason": choice.finish_reason,
            "stop_reason": choice.stop_reason,
            "token_ids": ids,
            "routed_experts": None,
            "sampling_mask": None,
            "weight_versions": choice.weight_versions(),
            "logprobs": None if top is None else self._logprobs.for_ids(ids, top),
        }
