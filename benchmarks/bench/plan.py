"""What `make bench` compares, on which fleet, and at which loads."""

from dataclasses import dataclass

from benchmarks.bench.routers import Contender
from prefixgate.config.models import Targets

# The simulator's engines and workloads, with one token standing for SHRINK: texts and caches are
# that many times smaller, and a token takes that many times longer. So does its limit.
SHRINK = 16
REPLICAS = 4
BLOCK_SIZE = 16
CACHE_TOKENS = 430_000 // SHRINK
STEP_TOKENS = 8192 // SHRINK
LIMITS = Targets(first_token_s=5.0, per_token_s=0.05 * SHRINK)

TIERED = "agents-host"  # The agents, on engines that have a host tier.
HOST_TOKENS = 1_000_000 // SHRINK

# Agents, or multiples of the workload's speed. The steps are finer where capacities lie.
LOADS: dict[str, tuple[float, ...]] = {
    "agents": (24, 30, 35, 40, 45, 50, 56, 63, 70),
    TIERED: (40, 48, 55, 61, 67, 73, 80, 88, 97),
    "rag": (0.25, 0.36, 0.44, 0.51, 0.58, 0.66, 0.74, 0.83, 0.93),
    "hot": (0.35, 0.6, 0.77, 0.87, 0.95, 1.02, 1.09, 1.17, 1.26),
}
STAGE_S = {"agents": 40.0, TIERED: 40.0, "rag": 40.0, "hot": 30.0}

# What `--tune` tries, beside the defaults.
_CANDIDATES = {
    "vllm-router": [
        "--balance-abs-threshold 2 --balance-rel-threshold 1.1",
        "--balance-abs-threshold 4",
        "--balance-abs-threshold 8",
        "--balance-abs-threshold 16",
        "--balance-abs-threshold 32",
        "--balance-abs-threshold 16 --cache-threshold 0.7",
    ],
    "smg": [
        "--balance-abs-threshold 1 --balance-rel-threshold 1.1",
        "--balance-abs-threshold 1 --balance-rel-threshold 1.1 --load-monitor-interval 1",
        "--balance-abs-threshold 4 --load-monitor-interval 1",
        "--balance-rel-threshold 3 --load-monitor-interval 1",
        "--balance-rel-threshold 3 --disable-worker-overload-protection",
        "--cache-threshold 0.7 --load-monitor-interval 1",
    ],
}
# The position of the best candidate on each workload.
_TUNED = {
    "vllm-router": {"agents": 4, TIERED: 4, "rag": 4, "hot": 4},
    "smg": {"agents": 2, TIERED: 2, "rag": 4, "hot": 2},
}


@dataclass(frozen=True, slots=True)
class Trial:
    """One sweep of rising load, on a router and engines of its own."""

    workload: str
    contender: Contender
    seed: int
    loads: tuple[float, ...]
    stage_s: float

    @property
    def traffic(self) -> str:
        return "agents" if self.workload == TIERED else self.workload

    @property
    def engines(self) -> int:
        return self.contender.engines(REPLICAS)

    @property
    def host_tokens(self) -> int:
        return HOST_TOKENS if self.workload == TIERED else 0


def loads_for(workload: str, contender: Contender) -> tuple[float, ...]:
    return tuple(load * (contender.engines(REPLICAS) / REPLICAS) for load in LOADS[workload])


def contenders(workload: str) -> list[Contender]:
    def tuned(program: str) -> Contender:
        flags = _CANDIDATES[program][_TUNED[program][workload]]
        return Contender(f"{program}, tuned", f"{program} {flags}")

    return [
        Contender("prefixgate", "prefixgate"),
        Contender("vllm-router", "vllm-router", "vllm-router"),
        tuned("vllm-router"),
        Contender("vllm-router, kv_aware", "vllm-router --policy kv_aware", "vllm-router-kv"),
        Contender("smg", "smg", "smg"),
        tuned("smg"),
    ]


def candidates() -> list[Contender]:
    commands = [f"{name} {flags}" for name, options in _CANDIDATES.items() for flags in options]
    return [Contender(command, command) for command in commands]
