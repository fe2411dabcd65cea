"""Compares the requests that a canary served with those that stayed on its model."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from prefixgate.gateway.records.reader import Selection
from prefixgate.gateway.records.record import Ending, Record, Warn, ending_of


@dataclass(slots=True)
class _Arm:
    """The requests that were drawn for one of the two models."""

    requests: int = 0
    failed: int = 0
    refused: int = 0
    fell_back: int = 0
    cut_short: int = 0
    judged: int = 0
    in_time: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    sessions: set[int] = field(default_factory=set)
    first_token_ms: "array[float]" = field(default_factory=lambda: array("f"))
    total_ms: "array[float]" = field(default_factory=lambda: array("f"))

    def add(self, record: Record) -> None:
        self.requests += 1
        if record.session:
            self.sessions.add(hash((record.key, record.session)))
        if Warn.FELL_BACK in record.warnings:  # A third model made its reply.
            self.fell_back += 1
            return
        ending = ending_of(record)
        self.failed += ending is Ending.FAILED
        self.refused += ending is Ending.REFUSED
        self.judged += record.in_time is not None
        self.in_time += bool(record.in_time)
        if ending not in (Ending.SERVED, Ending.RETRIED):
            return
        self.cut_short += record.finish_reason in ("length", "max_tokens")
        self.output_tokens += record.output_tokens or 0
        if record.prompt_tokens and record.cached_tokens is not None:
            self.prompt_tokens += record.prompt_tokens
            self.cached_tokens += record.cached_tokens
        if record.first_token_ms is not None:
            self.first_token_ms.append(record.first_token_ms)
        self.total_ms.append(record.total_ms or 0)

    def figures(self) -> dict[str, float | None]:
        served = len(self.total_ms)
        return {
            "requests": self.requests,
            "sessions": len(self.sessions),
            "failed": _share(self.failed, self.requests),
            "refused": _share(self.refused, self.requests),
            "fell_back": _share(self.fell_back, self.requests),
            "in_time": _share(self.in_time, self.judged),
            "cut_short": _share(self.cut_short, served),
            "hit_rate": _share(self.cached_tokens, self.prompt_tokens),
            "mean_output_tokens": _share(self.output_tokens, served),
            "p50_first_token_ms": _quantile(self.first_token_ms, 0.5),
            "p95_first_token_ms": _quantile(self.first_token_ms, 0.95),
            "p50_total_ms": _quantile(self.total_ms, 0.5),
        }


class CanaryComparison:
    def __init__(self) -> None:
        self._arms: dict[tuple[str, str], tuple[_Arm, _Arm]] = {}

    def watching(self, records: Iterable[Record], chosen: Selection) -> Iterator[Record]:
        """Pass the records on, and count those that were drawn. `--model` means either model."""
        of_any_model = replace(chosen, model=None)
        for record in records:
            if (draw := record.canary) and not record.prompt_index:
                asked = record.asked_model or record.model or ""
                if chosen.model in (None, asked, draw.model) and record in of_any_model:
                    arms = self._arms.get((asked, draw.model)) or (_Arm(), _Arm())
                    self._arms[asked, draw.model] = arms
                    arms[draw.chosen].add(record)
            yield record

    def as_data(self) -> list[dict[str, Any]]:
        return [
            {
                "baseline": {"model": asked, **baseline.figures()},
                "canary": {"model": canary, **tried.figures()},
            }
            for (asked, canary), (baseline, tried) in sorted(self._arms.items())
        ]


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _quantile(values: "array[float]", share: float) -> float | None:
    return round(sorted(values)[int(len(values) * share)], 1) if values else None
