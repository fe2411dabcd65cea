"""An endless batch beside online traffic, in the simulator."""

from dataclasses import replace
from random import Random

from prefixgate.config.routing import RoutingSettings
from prefixgate.loadtest.simulator.background import RunWithBatch, batch_lines
from prefixgate.loadtest.simulator.builtin import BUILT_IN
from prefixgate.loadtest.simulator.engines import FleetSpec
from prefixgate.loadtest.simulator.run import Scenario, simulate
from prefixgate.loadtest.simulator.workload import Sessions, TraceCall, chained, coarsened


def beside_batch(scenario, kind=RunWithBatch, prompt=1500):
    lines = batch_lines(Random(0), scenario.workload.block, prompt, 250)
    return kind(scenario, RoutingSettings(), lines)


def test_agents_keep_their_cache_and_their_targets_while_the_batch_gets_the_rest():
    agents = replace(coarsened(BUILT_IN["agents"](Random(0)), 512), duration_s=200)
    scenario = Scenario(agents, 8, FleetSpec(replicas=2, host_tokens=1_000_000))
    alone, beside = simulate(scenario, RoutingSettings()), beside_batch(scenario).result()
    assert beside.online.in_time >= alone.in_time - 0.01
    assert beside.online.hit_rate >= alone.hit_rate - 0.02
    assert beside.lines_per_s > 5


class CountingSteps(RunWithBatch):
    """Notes how many steps of the engine end between a request's arrival and its first token."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.waits, ends, stepped = [], [], self._router.stepped

        def count(replica, step):
            ends.append(step.ended_at)
            for flight in (it.tag for it in step.started if not it.tag.call.background):
                # Steps that only decode are taken in runs, but an arrival cuts a run short.
                self.waits.append(sum(at > flight.arrival for at in ends[-999:]))
            stepped(replica, step)

        self._router.stepped = count


def test_where_slots_are_the_limit_a_first_token_takes_at_most_two_more_steps():
    rng = Random(0)
    chats = [
        [TraceCall(rng.uniform(0, 4), chained([n, turn]), 128, 60) for turn in range(5)]
        for n in range(20)
    ]
    scenario = Scenario(Sessions("chats", 64, chats, duration_s=300), 3, FleetSpec(1, slots=8))
    run = beside_batch(scenario, CountingSteps, prompt=200)
    result = run.result()
    assert (len(run.waits) > 200, result.preempted_share > 0) == (True, True)
    assert max(run.waits) <= 1 + 2  # Alone, it takes one step.
    assert result.lines_per_s > 1.5
