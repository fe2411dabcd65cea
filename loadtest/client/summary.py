"""What a replay measures. A request that was refused, broken or never finished is a failure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from prefixgate.config.models import Targets
from prefixgate.loadtest.client.reply import MeasuredReply
from prefixgate.loadtest.simulator.workload import TraceCall


@dataclass(slots=True)
class Sample:
    call: TraceCall
    salt: str  # Sets one replay of a session apart from the others.
    reply: MeasuredReply
    served: bool = False
    error: str | None = None
    lateness_s: float = 0.0  # Of the sender.

    def allowed_s(self, limits: Targets) -> float:
        return limits.allowed_s(self.call.output_tokens)

    def in_time(self, limits: Targets) -> bool:
        """A reply that is not streamed shows only its end, so it gets both allowances at once."""
        reply = self.reply
        if not self.served or reply.first_token_s is None:
            return self.served and reply.total_s <= self.allowed_s(limits)
        fluent = (reply.per_token_s or 0.0) <= limits.per_token_s
        return fluent and reply.first_token_s <= limits.first_token_s


@dataclass(frozen=True, slots=True)
class Summary:
    """A figure is None where no reply gave it."""

    load: float
    seconds: float
    requests: int
    goodput: int  # Requests served within the limits.
    failed: int
    hit_rate: float | None
    p50_first_token_s: float | None
    p99_first_token_s: float | None
    p50_per_token_s: float | None
    p99_lateness_s: float | None

    @property
    def in_time(self) -> float:
        return self.goodput / max(1, self.requests)


def summarise(samples: Sequence[Sample], load: float, seconds: float, limits: Targets) -> Summary:
    replies = [sample.reply for sample in samples if sample.served]
    return Summary(
        load=load,
        seconds=seconds,
        requests=len(samples),
        goodput=sum(sample.in_time(limits) for sample in samples),
        failed=len(samples) - len(replies),
        hit_rate=hit_rate(samples),
        p50_first_token_s=quantile((reply.first_token_s for reply in replies), 0.5),
        p99_first_token_s=quantile((reply.first_token_s for reply in replies), 0.99),
        p50_per_token_s=quantile((reply.per_token_s for reply in replies), 0.5),
        p99_lateness_s=quantile((sample.lateness_s for sample in samples), 0.99),
    )


def hit_rate(samples: Iterable[Sample]) -> float | None:
    replies = [s.reply for s in samples if s.served and s.reply.cached_tokens is not None]
    prompt = sum(reply.prompt_tokens for reply in replies)
    return sum(reply.cached_tokens or 0 for reply in replies) / prompt if prompt else None


def quantile(values: Iterable[float | None], share: float) -> float | None:
    known = sorted(value for value in values if value is not None)
    return known[int(share * len(known))] if known else None


# Tables that read well in a terminal and paste into Markdown.


def markdown(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    lines = [head, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{1000 * seconds:,.0f}"
