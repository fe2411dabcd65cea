"""The replies of /v1/completions."""

from prefixgate.replicas.sim.choice import Choice
from prefixgate.replicas.sim.params import CompletionParams
from prefixgate.replicas.sim.wire import Json, Wire


class CompletionWire(Wire[CompletionParams]):
    WHOLE = CHUNK = "text_completion"

    def chunks(self, choice: Choice, ids: list[int]) -> list[Json]:
        params, first = self.params, choice.output_tokens == len(ids)
        tells_prompt = first and (params.return_token_ids or params.echo)
        entry = self._entry(choice, choice.new_text, ids, first)
        entry["prompt_token_ids"] = choice.prompt.ids if tells_prompt else None
        entry["token_ids"] = ids if params.return_token_ids else None
        entry["weight_versions"] = None
        return [self._chunk(choice, entry)]

    def _whole_choice(self, choice: Choice) -> Json:
        params, ids = self.params, choice.output_ids
        return {
            **self._entry(choice, "".join(choice.pieces), ids, first=True),
            "token_ids": ids if params.return_token_ids else None,
            "prompt_logprobs": self._logprobs.for_prompt(choice.prompt.ids, params.prompt_top),
            "prompt_token_ids": choice.prompt.ids if params.return_token_ids else None,
            "routed_experts": None,
            "weight_versions": None,
        }

    def _entry(self, choice: Choice, text: str, ids: list[int], first: bool) -> Json:
        params, logprobs = self.params, None
        echoes = first and bool(params.echo)
        if echoes:
            text, ids = ("", []) if params.only_echoes else (text, ids)
            text, ids = self._echo(choice) + text, choice.prompt.ids + ids
        if params.logprobs is not None:
            offset = 0 if first else len(self._echo(choice)) + choice.text_length
            logprobs = self._logprobs.for_completion(
                ids, params.logprobs, offset, from_start=echoes
            )
        return {
            "index": choice.index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": choice.finish_reason,
            "stop_reason": choice.stop_reason,
        }

    def _echo(self, choice: Choice) -> str:
        """vLLM echoes no text when it returns ids."""
        if not self.params.echo or self.params.return_token_ids:
            return ""
        return choice.prompt.text or self._tokenizer.decode(choice.prompt.ids)
