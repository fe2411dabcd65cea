"""What one engine can do: how long its steps take, its limits, and the sizes of its caches.

The simulator builds its engines from a profile, and the autoscaler works out from one how much
load a replica can carry.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from prefixgate.routing import tuning


class Batch(NamedTuple):
    """The work of one step."""

    sequences: int
    context_tokens: int  # Read by the sequences that decode.
    prefill_tokens: int
    prefill_positions: float  # The sum of the positions of those tokens in their prompts.


StepTime = Callable[[Batch], float]


@dataclass(frozen=True, slots=True)
class LinearStepTime:
    """A step's time as a sum of its parts, in seconds."""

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


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineProfile:
    """One engine's speeds, limits and cache sizes."""

    step_time: LinearStepTime = field(default_factory=LinearStepTime)
    host_token_s: float = tuning.HOST_S  # Loading a token from the host tier takes this long,
    disk_token_s: float = tuning.DISK_S  # and this long from the disk, all the way to the GPU.
    step_tokens: int = 8192  # This is vLLM's `--max-num-batched-tokens`,
    max_sequences: int = 256  # and this its `--max-num-seqs`.
    tokens_per_step: float = 1.0  # A sequence gains this many in a step. Speculation raises it.
    drafts: int = 0  # A step verifies this many for each sequence, while the batch is small.
    cache_tokens: int = 430_000
    host_tokens: int = 0
    disk_tokens: int = 0  # All of a model's engines share these.
