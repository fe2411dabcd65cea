"""The part of `prefixgate simulate` that divides a fleet into prefill and decode replicas."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import click

from prefixgate.loadtest.simulator.engines import Fleet
from prefixgate.loadtest.simulator.series import Series

_MOST_RATIOS = 6
_WORTH = 1.05  # A smaller gain is within what a seed changes.
_OPTIONS = (
    click.option(
        "--prefill-replicas",
        multiple=True,
        type=click.IntRange(0, 1024),
        help="Beside --replicas, which then decode. Repeatable. Default: as the settings say.",
    ),
    click.option(
        "--split",
        "splits",
        multiple=True,
        type=click.Choice(["auto", "always"]),
        help="Which prompts they compute. Repeatable. Default: as the settings say, else auto.",
    ),
    click.option(
        "--best-split",
        is_flag=True,
        help="Find the capacity with each share of the fleet as prefill replicas, and compare.",
    ),
)


def split_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def divisions(fleet: Fleet, options: dict[str, Any]) -> Iterator[Fleet]:
    for count in options["prefill_replicas"] or [fleet.prefill_replicas]:
        size = fleet.replicas + count
        shares = {size * n // (_MOST_RATIOS + 2) for n in range(_MOST_RATIOS + 1)}
        for prefill in sorted(shares) if options["best_split"] else [count]:
            for split in (prefill and options["splits"]) or [fleet.split]:
                yield replace(fleet, replicas=size - prefill, prefill_replicas=prefill, split=split)


def in_words(fleet: Fleet) -> str:
    if not fleet.prefill_replicas:
        return str(fleet.replicas)
    return f"{fleet.replicas} + {fleet.prefill_replicas} prefill, {fleet.split}"


def verdicts(series: list[Series]) -> Iterator[str]:
    """For each fleet that was tried both whole and divided."""
    for whole in series:
        size = whole.scenario.fleet.size
        divided = [
            each
            for each in series
            if (each.name, each.scenario.gateways) == (whole.name, whole.scenario.gateways)
            if each.scenario.fleet.size == size and each.scenario.fleet.prefill_replicas
        ]
        if whole.scenario.fleet.prefill_replicas or not divided:
            continue
        best = max(divided, key=lambda each: each.capacity or 0)
        if not (whole.capacity and best.capacity):
            yield f"On {size} replicas, no load was found to compare them at. Try other limits."
            continue
        gain = best.capacity / whole.capacity
        yield (
            f"On {size} replicas a split {'pays' if gain >= _WORTH else 'does not pay'}: the best, "
            f"{in_words(best.scenario.fleet)}, has {gain:.2f} times the capacity of none."
        )
