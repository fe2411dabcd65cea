"""Made-up log probabilities, in the three shapes that vLLM gives them."""

from collections.abc import Sequence
from itertools import accumulate, islice
from typing import Any

from prefixgate.routing.tokens.tokenizer import Tokenizer


class Logprobs:
    def __init__(self, tokenizer: Tokenizer, rivals: Sequence[int], as_ids: bool) -> None:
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
        return [(id_, best - rank) for rank, id_ in enumerate([chosen, *rivals])]

    def _text(self, id_: int) -> str:
        return f"token_id:{id_}" if self._as_ids else self._tokenizer.decode([id_])
