"""One router on one fleet at several loads, and the capacity that they show."""

from dataclasses import dataclass, field, replace

from prefixgate.loadtest.simulator.result import Result, mean_of
from prefixgate.loadtest.simulator.run import Contender, Scenario, simulate

_SHARE = 0.9
_STEP = 1.15
_MAX_STEPS = 30


@dataclass
class Series:
    name: str
    contender: Contender
    scenario: Scenario
    seeds: int
    results: dict[float, Result] = field(default_factory=dict)  # By load.
    capacity: float | None = None

    def at(self, load: float) -> Result:
        if load not in self.results:
            runs = (replace(self.scenario, load=load, seed=seed) for seed in range(self.seeds))
            self.results[load] = mean_of([simulate(run, self.contender) for run in runs])
        return self.results[load]

    def sweep(self, load: float) -> float | None:
        """Steps from `load` until the share in time crosses 90%, and interpolates the last step."""
        for _ in range(_MAX_STEPS):
            margin = self.at(load).in_time - _SHARE
            further = load * _STEP if margin >= 0 else load / _STEP
            beyond = self.at(further).in_time - _SHARE
            if (margin >= 0) != (beyond >= 0):
                self.capacity = load + (further - load) * margin / (margin - beyond)
                break
            load = further
        return self.capacity
