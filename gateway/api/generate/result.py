"""One sequence's completion chunks, in SGLang's shape."""

from time import monotonic
from typing import Any

from prefixgate.gateway.api.generate.request import GenerateRequest, Item

Json = dict[str, Any]


class Result:
    def __init__(self, request: GenerateRequest, item: Item, id_: str, arrived: float) -> None:
        self.finish_reason: Json | None = None
        self._request = request
        self._item = item
        self._id = id_
        self._arrived = arrived
        self._prompt: list[int] = []
        self._generated = 0
        self._last_id: int | None = None
        # What the next `show` gives: all so far, or with deltas what is new.
        self._text = ""
        self._ids: list[int] = []
        self._logprobs: dict[str, list[Any]] = {}

    def add(self, choice: Json) -> None:
        if self._item.scores_only:
            ended = choice.get("finish_reason") and "length"
            choice = choice | {"text": "", "token_ids": [], "logprobs": {}, "finish_reason": ended}
        ids = choice.get("token_ids") or []
        self._prompt = choice.get("prompt_token_ids") or self._prompt
        self._text += choice.get("text") or ""
        self._ids += ids
        self._generated += len(ids)
        self._last_id = ids[-1] if ids else self._last_id
        if self._item.logprobs:
            self._add_logprobs(choice, ids)
        if (reason := choice.get("finish_reason")) == "length":
            self.finish_reason = {"type": reason, "length": self._generated}
        elif reason:
            matched = choice.get("stop_reason")
            matched = self._last_id if matched is None else matched
            self.finish_reason = {"type": "stop", "matched": matched}

    def show(self, cached_tokens: int | None) -> Json:
        """Must be encoded before the next `add`."""
        meta: Json = {
            "id": self._id,
            "finish_reason": self.finish_reason,
            "prompt_tokens": len(self._prompt),
            "completion_tokens": self._generated,
            "cached_tokens": cached_tokens,
            **self._logprobs,
        }
        if self.finish_reason:
            meta["e2e_latency"] = round(monotonic() - self._arrived, 6)
        shown = {"text": self._text, "output_ids": self._ids, "meta_info": meta}
        first = len(self._ids) == self._generated
        if self._request.input_ids_wanted and first:
            shown["input_ids"] = self._prompt
        if not self._request.accumulate:
            self._text, self._ids, self._logprobs = "", [], {}
        return shown

    def _add_logprobs(self, choice: Json, ids: list[int]) -> None:
        """Each entry is [logprob, id, null]; SGLang has the token's text last, if asked."""
        logprobs, top = choice.get("logprobs") or {}, self._item.top_logprobs
        chosen = zip(logprobs.get("token_logprobs") or (), ids, strict=False)
        self._extend("output_token_logprobs", [[value, id_, None] for value, id_ in chosen])
        if top:
            steps = logprobs.get("top_logprobs") or ()
            self._extend("output_top_logprobs", [_best(step, top) for step in steps])
        if (start := self._item.logprobs_from) is not None:
            steps = [_plain(step) for step in (choice.get("prompt_logprobs") or [])[start:]]
            given = zip(steps, self._prompt[start:], strict=False)
            self._extend("input_token_logprobs", [[s.get(str(i)), i, None] for s, i in given])
            if top:
                self._extend("input_top_logprobs", [_best(step, top) for step in steps])

    def _extend(self, name: str, entries: list[Any]) -> None:
        self._logprobs.setdefault(name, []).extend(entries)


def _plain(step: Json | None) -> dict[str, float]:
    return {id_: entry["logprob"] for id_, entry in (step or {}).items()}


def _best(step: dict[str, float] | None, count: int) -> list[list[Any]] | None:
    ranked = sorted((step or {}).items(), key=lambda entry: -entry[1])[:count]
    return [[value, int(key.removeprefix("token_id:")), None] for key, value in ranked] or None
