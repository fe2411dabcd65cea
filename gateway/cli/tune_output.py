"""What `prefixgate tune` prints of a search: a table with bars, or data for JSON."""

from collections.abc import Iterator
from functools import partial
from math import inf
from textwrap import indent
from typing import Any

from prefixgate.config.settings import Settings
from prefixgate.gateway.capacity.tuning import Outcome, Search, Subject, logprob_shift
from prefixgate.gateway.cli.log_options import aligned
from prefixgate.gateway.doctor.findings import secrets_of, without_secrets
from prefixgate.loadtest.simulator.workload import LOAD_UNITS, Recorded
from prefixgate.replicas.wording import some

_BAR_WIDTH = 24


def failure_of(outcome: Outcome, settings: Settings) -> str:
    lines = (outcome.failure or "").splitlines()
    return "\n".join(map(partial(without_secrets, secrets=secrets_of(settings)), lines))


def _verdict(outcome: Outcome, best: Outcome) -> str:
    if outcome.failure:
        return "failed"
    return "best" if outcome is best else "worse" if best.beats(outcome) else "tie"


def as_data(subject: Subject, search: Search) -> dict[str, Any]:
    assert search.best is not None
    rows = []
    for outcome in search.tried:
        shift = logprob_shift(outcome, search.tried[0])
        rows.append(
            {
                "setting": outcome.change.in_words(),
                "change": outcome.change.as_entry(subject.model),
                "verdict": _verdict(outcome, search.best),
                "capacity": None if outcome.failure else outcome.capacity,
                "capacity_by_half": outcome.capacities,
                "tokens_per_step": outcome.engine.tokens_per_step,
                "fit_error": outcome.reply_error,
                "logprob_shift": shift and {"mean": shift[0], "max": shift[1]},
                "failure": failure_of(outcome, subject.settings) or None,
            }
        )
    return {
        "simulated": True,
        "model": subject.model.name,
        "traffic": subject.workload.name,
        "unit": LOAD_UNITS[type(subject.workload)],
        "finished": search.finished,
        "change": search.best.change.as_entry(subject.model),
        "settings": rows,
    }


def in_words(subject: Subject, search: Search) -> Iterator[str]:
    best, first, targets = search.best, search.tried[0], subject.model.targets
    assert best is not None
    yield (
        f"Traffic: {subject.workload.name}. "
        f"Fleet: the GPUs of {some(subject.replicas, 'replica')}.\n"
        f"Capacity is the load, in {LOAD_UNITS[type(subject.workload)]}, at which 90% of the "
        f"requests get a first token within {targets.first_token_s:g} s\nand each later one within "
        f"{targets.per_token_s:g} s. It is simulated, with each setting's measured speeds.\n"
    )
    most = max(outcome.capacity for outcome in search.tried) or inf
    rows = [["Setting", "Capacity", "", "Noise", "Tokens a step", "Result"]]
    for outcome in sorted(search.tried, key=lambda it: (bool(it.failure), -it.capacity)):
        figures = [""] * 4
        if not outcome.failure:
            noise = (max(outcome.capacities) - outcome.capacity) / (outcome.capacity or 1)
            bar = "#" * round(_BAR_WIDTH * outcome.capacity / most)
            figures = [
                outcome.capacity_text,
                bar,
                f"{noise:.0%}",
                f"{outcome.engine.tokens_per_step:.2f}",
            ]
        rows.append([outcome.change.in_words(), *figures, _verdict(outcome, best)])
    yield from aligned(rows)
    yield from (f"\n{remark}" for remark in _remarks(subject, search))
    if not best.capacity:
        yield "\nNo setting meets the model's `targets` even under a light load. Loosen them."
    elif best is first:
        yield "\nNothing that was tried beats the present settings by more than the noise."
    else:
        gain = f"{best.capacity / first.capacity:.2f} times the" if first.capacity else "any"
        yield f"\nFor {gain} capacity, add this to the entry of {subject.model.name}:\n"
        yield indent(best.change.as_yaml(subject.model), "    ").rstrip()


def _remarks(subject: Subject, search: Search) -> Iterator[str]:
    for outcome in search.tried:
        if outcome.failure:
            lines = failure_of(outcome, subject.settings).splitlines()
            yield f"With {outcome.change.in_words()}: {' '.join([lines[0], *lines[1:][-1:]])}"
        elif shift := logprob_shift(outcome, search.tried[0]):
            yield (
                f"FP8 KV moves the logprob of a prompt's token by {shift[0]:.3f} on average, and "
                f"by up to {shift[1]:.2f}, over {len(outcome.logprobs):,} tokens of this traffic."
            )
        elif outcome.change.fp8:
            yield "FP8 KV changes outputs. How far is not known: the engine gave no logprobs."
    if not isinstance(subject.workload, Recorded):
        yield (
            "The built-in prompts are made-up words, so what speculation gains on them says little "
            "about real traffic. Tune again with --log once you have one."
        )
