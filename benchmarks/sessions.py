"""How well sessions are inferred from the prompts of recorded agents that send no id."""

from collections import Counter, defaultdict
from pathlib import Path
from random import Random

import click

from prefixgate.loadtest.client.summary import markdown, percent
from prefixgate.loadtest.simulator.traces import read_trace
from prefixgate.loadtest.simulator.workload import Sessions
from prefixgate.routing.messages import Job
from prefixgate.routing.prompt.hashing import Prefix, Unit, chain, pack
from prefixgate.routing.sessions import SessionTracker

_STARTS_S, _REPLY_S = 600, 5


@click.command()
@click.argument("trace", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(trace: Path) -> None:
    """Interleave the sessions of TRACE, with and without a system prompt that all share."""
    if not isinstance(workload := read_trace(trace), Sessions):
        raise click.BadParameter("it must be a trace of sessions", param_hint="TRACE")
    head = ["Shared tokens", "Turns with their session's main id", "Ids that mix sessions"]
    click.echo(markdown(head, [_row(workload, shared) for shared in (0, 15_000)]))


def _row(workload: Sessions, shared_tokens: int) -> list[str]:
    random, block, turns = Random(0), workload.block, []
    for number, calls in enumerate(workload.sessions):
        time = random.uniform(0, _STARTS_S)
        turns += [(time := time + call.time + _REPLY_S, number, call) for call in calls]
    tracker, shared = SessionTracker(quiet_s=0), list(range(1, shared_tokens // block + 1))
    ids = defaultdict[int, Counter[str | None]](Counter)
    for time, number, call in sorted(turns, key=lambda turn: turn[0]):
        own = chain(call.keys[: call.prompt_tokens // block].tobytes(), 8, number + 1)
        size = call.prompt_tokens + len(shared) * block
        tracker.identify(job := Job(Prefix(pack(shared + own), size, Unit.TOKENS, True)), time)
        ids[number][job.session] += 1
    right = sum(max(each.values()) for each in ids.values())
    users = Counter(id_ for each in ids.values() for id_ in each if id_)
    mixed = sum(count > 1 for count in users.values())
    return [f"{shared_tokens:,}", percent(right / len(turns)), str(mixed)]


if __name__ == "__main__":
    main()
