"""The options that describe modelled engines, which `simulate` and `plan` share."""

from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from math import isnan
from typing import Any

import click

from prefixgate.config.models import USUAL_DRAFTS
from prefixgate.gateway.capacity.traffic import Traffic
from prefixgate.loadtest.simulator.engines import FleetSpec
from prefixgate.loadtest.simulator.fit import Fit, fit

NEEDS_SCIPY = "Fitting the engines' speeds needs SciPy: pip install 'prefixgate[tune]'."

_USUAL = FleetSpec()


class Positive(click.FloatRange):
    def __init__(self) -> None:
        super().__init__(1e-4, 1e5)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if isnan(number := super().convert(value, param, ctx)):
            self.fail("give a number", param, ctx)
        return number


_OPTIONS = (
    click.option(
        "--cache-tokens",
        type=click.IntRange(1),
        help="The tokens that each replica's GPU cache holds. Default: as in the log, or else "
        f"{_USUAL.cache_tokens:,}.",
    ),
    click.option(
        "--host-tokens",
        type=click.IntRange(0),
        help="The tokens that each replica's host tier holds. Default: as in the log, or else "
        "none.",
    ),
    click.option(
        "--disk-tokens",
        type=click.IntRange(0),
        help="The tokens that a disk tier holds, which all replicas share. Default: as in the "
        "log, or else none.",
    ),
    click.option(
        "--disk-speed", type=Positive(), help="Multiply the disk's speed, which is 5 GB/s, by this."
    ),
    click.option(
        "--engine",
        type=click.Choice(["linear", "roofline"]),
        help="The formula for the time of an engine's step. Default: linear.",
    ),
    click.option(
        "--speed",
        type=Positive(),
        help="Multiply the engines' built-in speeds by this, and do not fit them to a log.",
    ),
    click.option(
        "--sliding-window",
        is_flag=True,
        help="Simulate a model with a sliding window, whose hits must end where a window was kept.",
    ),
    click.option(
        "--max-num-seqs",
        "slots",
        type=click.IntRange(1),
        help="The most sequences in one step, as in vLLM. Default: 256.",
    ),
    click.option(
        "--max-num-batched-tokens",
        "step_tokens",
        type=click.IntRange(16),
        help="The most tokens in one step, as in vLLM. Default: 8,192.",
    ),
    click.option(
        "--tokens-per-step",
        type=Positive(),
        help="The tokens that a sequence gains in a step with speculation, which `prefixgate "
        "report` estimates. Default: as in the log, or else 1.",
    ),
    click.option(
        "--drafts",
        type=click.IntRange(0, 32),
        help=f"The drafts that speculation verifies in each step. Default: {USUAL_DRAFTS} with "
        "speculation.",
    ),
)
_FIELDS = (
    *("cache_tokens", "host_tokens", "disk_tokens", "disk_speed", "engine", "speed"),
    *("sliding_window", "slots", "step_tokens"),
)


def engine_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def engines_of(options: dict[str, Any], logged: Traffic | None) -> tuple[FleetSpec, Fit | None]:
    """Return the engines that the options describe, and else the log, with the fit if one was made.

    The speeds are fitted to the engines as the log shows them, so that the options can ask what
    other tiers or speculation would change.
    """
    given = {name: options[name] for name in _FIELDS if options[name] is not None}
    fleet, found = _USUAL, None
    if logged:
        sizes = logged.cache_sizes
        per_step = logged.tokens_per_step(options["drafts"] or USUAL_DRAFTS)
        longest = max(each.prompt_tokens + each.output_tokens for each in logged.requests)
        fleet = FleetSpec(
            cache_tokens=sizes.get("gpu") or given.get("cache_tokens") or _USUAL.cache_tokens,
            host_tokens=sizes.get("host", 0),
            disk_tokens=sizes.get("disk", 0),
            slots=options["slots"],
            step_tokens=options["step_tokens"],
        )
        fleet = _with_drafts(fleet, per_step, options["drafts"] if per_step else None)
        if fits(options) and find_spec("scipy") and longest < fleet.cache_tokens:
            found = fit(logged.requests, fleet)
    fleet = replace(found.fleet if found else fleet, **given)
    per_step = options["tokens_per_step"] or (
        None if options["drafts"] == 0 else fleet.tokens_per_step
    )
    return _with_drafts(fleet, per_step, options["drafts"]), found


def fits(options: dict[str, Any]) -> bool:
    """Whether the options leave the engines' speeds to a log."""
    return options["speed"] is None and options["engine"] != "roofline"


def why_no_fit(options: dict[str, Any]) -> str:
    if not fits(options):
        return "--speed or --engine has set the speeds."
    return (
        "The log has too few requests with times to fit the speeds."
        if find_spec("scipy")
        else NEEDS_SCIPY
    )


def _with_drafts(fleet: FleetSpec, per_step: float | None, drafts: int | None) -> FleetSpec:
    per_step = per_step or 1.0
    if drafts is None:
        drafts = max(USUAL_DRAFTS, int(per_step)) if per_step > 1 else 0
    if not 1 <= per_step <= drafts + 1:
        allowed = f"from 1 to {drafts + 1}" if drafts else "1 without drafts, and more with them"
        raise click.UsageError(
            f"--tokens-per-step must be {allowed}: a step gives one token, and at most one more "
            "for each of --drafts."
        )
    return replace(fleet, tokens_per_step=per_step, drafts=drafts)
