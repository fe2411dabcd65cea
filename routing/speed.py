"""An engine's speed, learned from how long its replies take."""

from collections import deque
from math import exp, inf, log

# Attention makes a token at this position cost twice what the first does: the right order of
# magnitude for dense models of 7 to 70 billion parameters.
_DOUBLING_POSITION = 32768

_NOISE = 0.15  # Variance of the logarithm of one observed time.
_DRIFT = 0.0005  # Added to a variance with each observation, so that learning never stops.
_MAX_VARIANCE = 4.0
_MAX_CONTEXT_SHARE = 1 / 400  # Reading a token's KV, against computing it.
_SETTLED = 60
_JITTER_S = 0.05  # Differences this small say more about the network than about an engine.


def prefill_work(tokens: int, cached: int) -> float:
    """In units of one token at the start of a prompt."""
    return (tokens - cached) * (1 + (tokens + cached) / (2 * _DOUBLING_POSITION))


class FleetSpeed:
    """What is typical of a model's replicas."""

    def __init__(self) -> None:
        # Seconds for a request, a unit of prefill work, a step, and a token of context in a step.
        # The first guess is a mid-sized model on a data-centre GPU.
        self.rates = [0.02, 4e-5, 0.01, 4e-8]
        self.scatter = 1.0  # Variance of a replica's lag from one reply to the next.
        self.samples = 0
        self.works: deque[float] = deque(maxlen=128)  # The sizes of the latest prefills.

    @property
    def costs(self) -> tuple[float, float, float]:
        """The last three rates. Uniform traffic hardly tells the last from the one before."""
        _, prefill, step, context = self.rates
        return prefill, step, min(context, prefill * _MAX_CONTEXT_SHARE)

    def follow(self, rates: list[float], surprise: float) -> None:
        self.samples += 1
        weight = max(0.02, 1 / self.samples)
        self.rates = [a * (b / a) ** weight for a, b in zip(self.rates, rates, strict=True)]
        self.scatter += max(0.02, 1 / (self.samples + 2)) * (surprise * surprise - self.scatter)


class Speed:
    """Fits `seconds = fixed + prefill * work + steps * (step + context * tokens in the batch)`.

    A Kalman filter on the logarithms of the four rates: they stay positive, and a first guess that
    is wrong a hundredfold is put right by a few replies.
    """

    def __init__(self, fleet: FleetSpeed) -> None:
        self.slowness = 1.0  # Against the fleet; 1 unless the difference is beyond the noise.
        self._fleet = fleet
        self._rates: list[float] | None = None  # The fleet's, until there is a reply to go by.
        self._variances = [2.0, _MAX_VARIANCE, _MAX_VARIANCE, 1.0]
        self._lag = 0.0  # Mean logarithm of its times over the fleet's.
        self._samples = self._offered = 0

    @property
    def prefill_s(self) -> float:
        return (self._rates or self._fleet.rates)[1]

    def step_s(self, context: int) -> float:
        rates = self._rates or self._fleet.rates
        return rates[2] + rates[3] * context

    def observe(
        self, seconds: float, requests: int, work: float, steps: int, context: float
    ) -> None:
        self._offered += 1
        # Once the rates have settled, a sample of the replies keeps them up to date.
        settled = self._samples > _SETTLED and self.slowness == 1
        if not 0 < seconds < inf or (settled and self._offered % 3):
            return
        amounts = requests, work, steps, steps * context
        rates = self._rates = self._rates or self._fleet.rates.copy()
        self._fit(rates, amounts, seconds)
        typical = sum(map(float.__mul__, self._fleet.rates, amounts))
        surprise = log((seconds + _JITTER_S) / (typical + _JITTER_S)) - self._lag
        self._samples += 1
        weight = max(0.1, 1 / (self._samples + 1))
        recovered = self.slowness > 1 and surprise < -0.8 * self._lag
        self._lag += (0.5 if recovered else weight) * surprise
        self._fleet.follow(rates, surprise)
        clear = self._lag > 0.3 + 3 * (self._fleet.scatter * weight) ** 0.5
        self.slowness = exp(self._lag) if clear else 1.0

    def _fit(self, rates: list[float], amounts: tuple[float, ...], seconds: float) -> None:
        variances = self._variances
        parts = list(map(float.__mul__, rates, amounts))
        expected = sum(parts)
        shares = [part / expected for part in parts]
        spread = _NOISE + sum([v * s * s for v, s in zip(variances, shares, strict=True)])
        limit = 3 * spread**0.5  # One stall must not unsettle what many replies have shown.
        error = max(-limit, min(limit, log(seconds / expected)))
        for i, share in enumerate(shares):
            if share:
                gain = variances[i] * share / spread
                rates[i] = max(1e-12, rates[i] * exp(gain * error))
                # A large error says that the estimate has not settled yet.
                grown = variances[i] * (1 - gain * share) + share * (_DRIFT + 0.02 * error * error)
                variances[i] = min(_MAX_VARIANCE, grown)
