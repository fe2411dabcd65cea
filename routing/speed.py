"""An engine's speed, learned from how long its replies take."""

from math import exp, log

# Attention makes a token at this position cost twice what the first does: the right order of
# magnitude for dense models of 7 to 70 billion parameters.
_DOUBLING_POSITION = 32768

_NOISE = 0.15  # Variance of the logarithm of one observed time.
_DRIFT = 0.0005  # Added to each variance with each observation, so that learning never stops.
_MAX_VARIANCE = 4.0


def prefill_work(tokens: int, cached: int) -> float:
    """In units of one token at the start of a prompt."""
    return (tokens - cached) * (1 + (tokens + cached) / (2 * _DOUBLING_POSITION))


class Speed:
    """Fits `seconds = fixed + prefill * work + steps * (step + context * tokens in the batch)`.

    A Kalman filter on the logarithms of the four rates: they stay positive, and a first guess that
    is wrong a hundredfold is put right by a few replies.
    """

    def __init__(self) -> None:
        self.rates = [0.02, 4e-5, 0.01, 4e-8]  # A mid-sized model on a data-centre GPU.
        self.variances = [2.0, _MAX_VARIANCE, _MAX_VARIANCE, 1.0]
        self.samples = 0

    def observe(
        self, seconds: float, fixed: float, work: float, steps: float, context: float
    ) -> None:
        rates, variances = self.rates, self.variances
        parts = (rates[0] * fixed, rates[1] * work, rates[2] * steps, rates[3] * steps * context)
        expected = sum(parts)
        if expected <= 0 or seconds <= 0:
            return
        shares = [part / expected for part in parts]
        spread = _NOISE + sum([v * s * s for v, s in zip(variances, shares, strict=True)])
        error = log(seconds / expected)
        limit = 3 * spread**0.5  # One stall must not unsettle what many replies have shown.
        error = max(-limit, min(limit, error))
        for i, share in enumerate(shares):
            if share:
                gain = variances[i] * share / spread
                rates[i] = max(1e-12, rates[i] * exp(gain * error))
                # A large error says that the estimate has not settled yet.
                grown = variances[i] * (1 - gain * share) + share * (_DRIFT + 0.02 * error * error)
                variances[i] = min(_MAX_VARIANCE, grown)
        self.samples += 1

    def follow(self, other: "Speed", weight: float) -> None:
        """Moves towards `other`: how the fleet's typical speed is kept."""
        self.rates = [a * (b / a) ** weight for a, b in zip(self.rates, other.rates, strict=True)]
