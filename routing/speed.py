"""An engine's speed, learned from how long its replies take."""

from collections import deque
from math import exp, inf, log

from prefixgate.routing import tuning

_MAX_VARIANCE = 4.0
_SETTLED = 60  # An engine's rates count as settled after this many replies.
_FEWEST_FOR_LAG = 4  # An engine's first replies may be slow only because it is warming up.
_LOADS = 4, 5  # The rates for loads from the host and from the disk have these places.


def prefill_work(tokens: int, cached: int) -> float:
    """Return the work of a prefill, in units of one token at the start of a prompt."""
    return (tokens - cached) * (1 + (tokens + cached) / (2 * tuning.DOUBLING_POSITION))


class FleetSpeed:
    """The mean speed of a model's engines, in which all of them are scored.

    Scoring each engine by its own rates would let their noise move conversations away from their
    caches.
    """

    def __init__(self) -> None:
        # Seconds for a request, a unit of prefill work, a step, a token of context in a step, and
        # a token loaded from the host and from the disk.
        self.rates = [tuning.REQUEST_S, tuning.PREFILL_S, tuning.STEP_S, tuning.CONTEXT_S]
        self.rates += [tuning.HOST_S, tuning.DISK_S]
        self.scatter = 1.0  # This is the variance of an engine's lag from one reply to the next.
        self.samples = 0
        self.output = 50.0  # A reply has this many tokens on average.
        self.works: deque[float] = deque(maxlen=128)  # These are the sizes of the latest prefills.
        self._publish()

    def _publish(self) -> None:
        _, prefill, self.step_s, context, host, disk = self.rates
        # Uniform traffic hardly tells the cost of context from that of a step.
        context = min(context, prefill * tuning.MAX_CONTEXT_SHARE)
        self.costs = prefill, self.step_s, context, host, disk

    def follow(self, rates: list[float], surprise: float) -> None:
        self.samples += 1
        weight = max(0.02, 1 / self.samples)
        self.rates = [a * (b / a) ** weight for a, b in zip(self.rates, rates, strict=True)]
        self.scatter += max(0.02, 1 / (self.samples + 2)) * (surprise * surprise - self.scatter)
        self._publish()


class Speed:
    """One engine's rates, which say when its pending prefill will be over.

    They fit `seconds = fixed + loads + prefill * work + steps * (step + context * tokens held)`.
    The fit is a Kalman filter on their logarithms, so they stay positive, and a few replies put
    right a first guess that is wrong a hundredfold.
    """

    def __init__(self, fleet: FleetSpeed) -> None:
        self.slowness = 1.0  # It takes this many times the fleet's time, or 1 within the noise.
        self.fleet = fleet
        # The fleet's rates stand in until there is a reply to go by.
        self._rates: list[float] | None = None
        self._variances = [2.0, _MAX_VARIANCE, _MAX_VARIANCE, 1.0, 1.0, 1.0]
        self._lag = 0.0  # This is the mean logarithm of its times over the fleet's.
        self._samples = self._offered = 0
        self._loaded = dict.fromkeys(_LOADS, 0.0)  # Each tier has loaded this many tokens so far.

    @property
    def prefill_s(self) -> float:
        return (self._rates or self.fleet.rates)[1]

    @property
    def lag(self) -> float | None:
        """The logarithm of its times over the fleet's, once a few replies have shown it."""
        return self._lag if self._samples >= _FEWEST_FOR_LAG else None

    def step_s(self, context: int) -> float:
        rates = self._rates or self.fleet.rates
        return rates[2] + rates[3] * context

    def load_s(self, host_tokens: float, disk_tokens: float) -> float:
        rates = self._rates or self.fleet.rates
        return rates[4] * host_tokens + rates[5] * disk_tokens

    def observe(
        self,
        seconds: float,
        requests: int,
        work: float,
        steps: int,
        context: float,
        loaded: tuple[float, float] = (0, 0),
    ) -> None:
        """Learn that these amounts of work took `seconds`."""
        self._offered += 1
        # Once the rates have settled, a sample of the replies keeps them up to date.
        settled = self._samples > _SETTLED and self.slowness == 1 and not loaded[1]
        if not 0 < seconds < inf or (settled and self._offered % 3):
            return
        amounts = requests, work, steps, steps * context, *loaded
        rates = self._rates = self._rates or self.fleet.rates.copy()
        prefill_s = rates[1]
        self._fit(rates, amounts, seconds)
        for i in _LOADS:
            # A guess follows the prefill's rate, or on a fast engine no load would ever be tried.
            self._loaded[i] += amounts[i]
            if self._loaded[i] < tuning.LEARNED_LOAD_TOKENS:
                rates[i] *= rates[1] / prefill_s
        typical = sum(map(float.__mul__, self.fleet.rates, amounts))
        surprise = log((seconds + tuning.JITTER_S) / (typical + tuning.JITTER_S)) - self._lag
        self._samples += 1
        weight = max(0.1, 1 / (self._samples + 1))
        # A slow engine gets few requests, so one quick reply must count for much, or it would stay
        # out of use long after it has recovered.
        recovered = self.slowness > 1 and surprise < -0.8 * self._lag
        self._lag += (0.5 if recovered else weight) * surprise
        self.fleet.follow(rates, surprise)
        # Only a lag beyond the noise counts, or conversations would leave their caches by chance.
        clear = self._lag > 0.3 + 3 * (self.fleet.scatter * weight) ** 0.5
        self.slowness = exp(self._lag) if clear else 1.0

    def _fit(self, rates: list[float], amounts: tuple[float, ...], seconds: float) -> None:
        variances = self._variances
        parts = list(map(float.__mul__, rates, amounts))
        expected = sum(parts)
        shares = [part / expected for part in parts]
        spread = tuning.TIME_NOISE + sum(
            [v * s * s for v, s in zip(variances, shares, strict=True)]
        )
        limit = 3 * spread**0.5  # One stall must not unsettle what many replies have shown.
        error = max(-limit, min(limit, log(seconds / expected)))
        for i, share in enumerate(shares):
            if share:
                gain = variances[i] * share / spread
                rates[i] = max(1e-12, rates[i] * exp(gain * error))
                # A large error says that the estimate has not settled yet.
                grown = variances[i] * (1 - gain * share) + share * (
                    tuning.SPEED_DRIFT + 0.02 * error * error
                )
                variances[i] = min(_MAX_VARIANCE, grown)
