"""How long the simulated engine's steps take."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple


class Batch(NamedTuple):
    """The work of one step."""

    sequences: int
    context_tokens: int  # Read by the sequences that decode.
    prefill_tokens: int
    prefill_positions: float  # The sum of the positions of those tokens in their prompts.


StepTime = Callable[[Batch], float]


@dataclass(frozen=True, slots=True)
class LinearStepTime:
    """The default `StepTime`, with every field in seconds."""

    per_step: float = 7e-3
    per_context_token: float = 47e-9
    per_sequence: float = 20e-6
    per_prefill_token: float = 32e-6
    per_prefill_position: float = 1.2e-9

    def __call__(self, batch: Batch) -> float:
        return (
            self.per_step
            + self.per_context_token * batch.context_tokens
            + self.per_sequence * batch.sequences
            + self.per_prefill_token * batch.prefill_tokens
            + self.per_prefill_position * batch.prefill_positions
        )

    def faster(self, *, prefill: float = 1, decode: float = 1) -> "LinearStepTime":
        """This model with its speeds multiplied. Infinity takes the delay away."""
        return LinearStepTime(
            self.per_step / decode,
            self.per_context_token / decode,
            self.per_sequence / decode,
            self.per_prefill_token / prefill,
            self.per_prefill_position / prefill,
        )


@dataclass(slots=True)
class Run:
    """Steps in a row over one batch, each longer than the last by the same amount."""

    start: float
    steps: int
    first_s: float
    growth_s: float = 0.0

    def end_of(self, step: int) -> float:
        """When that step ends, counting from 1."""
        return self.start + step * (self.first_s + self.growth_s * (step - 1) / 2)

    def done_by(self, now: float) -> int:
        if self.end_of(self.steps) <= now:
            return self.steps
        return bisect_right(range(1, self.steps), now, key=self.end_of)

    def cut(self, now: float) -> None:
        """Stop after the step that is under way at `now`."""
        self.steps = min(self.steps, self.done_by(now) + 1)
