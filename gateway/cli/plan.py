"""`prefixgate plan`: how many replicas a multiple of today's users would need."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import click

from prefixgate.config.engine_args import flag_value, parse_size
from prefixgate.config.errors import SettingsError
from prefixgate.config.loader import load_settings
from prefixgate.config.models import Targets
from prefixgate.config.routing import RoutingSettings
from prefixgate.config.settings import Settings
from prefixgate.gateway.capacity.planning import Sizing, plan
from prefixgate.gateway.capacity.traffic import Traffic, read_traffic
from prefixgate.gateway.cli.engine_options import Positive, engine_options, engines_of, why_no_fit
from prefixgate.gateway.cli.log_options import aligned, log_options, note, print_json
from prefixgate.gateway.cli.settings_flags import model_named
from prefixgate.loadtest.simulator.engines import FleetSpec
from prefixgate.loadtest.simulator.fit import Fit
from prefixgate.loadtest.simulator.run import IN_TIME
from prefixgate.loadtest.simulator.workload import TraceError
from prefixgate.replicas.wording import some

_POOR_FIT = 0.25
_STEP_LIMITS = {"slots": "--max-num-seqs", "step_tokens": "--max-num-batched-tokens"}
_LIMIT_HELP = "{} Default: CONFIG's `targets`, or else {:g}."


@click.command("plan")
@click.argument("config", required=False, type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--users",
    type=Positive(),
    default=1.0,
    show_default=True,
    help="Plan for this many times the users in the log.",
)
@click.option("--model", help="The model to take from a log that has several.")
@click.option(
    "--first-token-s",
    type=Positive(),
    help=_LIMIT_HELP.format(
        "The first token must come within this many seconds.", Targets().first_token_s
    ),
)
@click.option(
    "--per-token-s",
    type=Positive(),
    help=_LIMIT_HELP.format(
        "Each later token may take this many seconds, on average.", Targets().per_token_s
    ),
)
@engine_options
@partial(log_options, texts=False)
@click.pass_context
def command(ctx: click.Context, /, **options: Any) -> None:
    """Say how many replicas would serve a multiple of a log's users.

    It fits the engines' speeds to the log, copies the sessions of its busiest stretch, and
    simulates fleets of several sizes. CONFIG gives the routing settings, the targets, and the
    engines' --max-num-seqs and --max-num-batched-tokens. Exits with 1 if no number of replicas
    would meet the targets.
    """
    settings = load_settings(options["config"]) if options["config"] else None
    try:
        traffic = read_traffic(options["log"], _logged_name(settings, options["model"]), note)
        model = model_named(settings, traffic.model) if settings else None
        routing = settings.routing_for(model) if settings and model else RoutingSettings()
        targets = _targets(options, model.targets if model else Targets())
        args = model.engine_args if model else ()
        for option, flag in _STEP_LIMITS.items():
            options[option] = options[option] or parse_size(flag_value(args, flag))
        fleet, fit = engines_of(options, traffic)
        found = plan(traffic, options["users"], fleet, routing, targets, note)
    except TraceError as error:
        raise SettingsError(str(error)) from error
    doubts = [*_guesses(options, traffic, fleet, fit), *found.extrapolations]
    if options["as_json"]:
        print_json(_as_data(found, options["users"], targets, fit) | {"extrapolations": doubts})
    else:
        click.echo("\n".join(_in_words(found, options["users"], targets, fit, doubts)))
    ctx.exit(0 if found.replicas else 1)


def _logged_name(settings: Settings | None, name: str | None) -> str | None:
    """The log has a model's own name, where the user may give an alias."""
    models = settings.models if settings else ()
    return next((model.name for model in models if name in model.aliases), name)


def _targets(options: dict[str, Any], stated: Targets) -> Targets:
    return Targets(
        first_token_s=options["first_token_s"] or stated.first_token_s,
        per_token_s=options["per_token_s"] or stated.per_token_s,
    )


def _guesses(
    options: dict[str, Any], traffic: Traffic, fleet: FleetSpec, fit: Fit | None
) -> Iterator[str]:
    if fit is None:
        yield f"The engines' speeds are not fitted to the log. {why_no_fit(options)}"
    elif fit.reply_error > _POOR_FIT:
        yield (
            "The engine model matches this log poorly. Check that --max-num-seqs and "
            "--max-num-batched-tokens are those of the engines."
        )
    if not (options["cache_tokens"] or traffic.cache_sizes.get("gpu")):
        yield (
            f"The log does not give the size of a GPU's cache, so {fleet.cache_tokens:,} tokens "
            "were assumed. Give --cache-tokens."
        )


def _as_data(found: Sizing, users: float, targets: Targets, fit: Fit | None) -> dict[str, Any]:
    return {
        "simulated": True,
        "replicas": found.replicas,
        "users": users,
        "first_token_s": targets.first_token_s,
        "per_token_s": targets.per_token_s,
        "logged_requests": found.logged_requests,
        "logged_s": found.logged_s,
        "simulated_users": users / found.scale,
        "runs": [
            {"replicas": each.replicas, "in_time": each.result.in_time, **asdict(each.result)}
            for each in found.sizes
        ],
        "fit": fit and fit.as_data(),
        "savings": list(map(asdict, found.savings)),
    }


def _in_words(
    found: Sizing, users: float, targets: Targets, fit: Fit | None, doubts: list[str]
) -> Iterator[str]:
    goal = (
        f"{IN_TIME:.0%} of the requests of {users:g} times the log's users, with a first token "
        f"within {targets.first_token_s:g} s and each later one within {targets.per_token_s:g} s"
    )
    if found.replicas:
        yield f"{some(found.replicas, 'replica')} would serve {goal}."
    else:
        yield f"No number of replicas would serve {goal}. That needs faster engines."
    yield (
        f"\nSimulated, with {users / found.scale:.3g} times the sessions of the busiest "
        f"{found.logged_s:,.0f} s ({found.logged_requests:,} requests):"
    )
    rows = [["Replicas", "In time", "Hit rate", "Mean first token", "Mean reply"]]
    for each in found.sizes:
        result = each.result
        shares = [f"{share:.1%}" for share in (result.in_time, result.hit_rate)]
        times = [f"{it:,.2f} s" for it in (result.mean_first_token_s, result.mean_latency_s)]
        rows.append([f"{each.replicas:,}", *shares, *times])
    yield from (f"  {line}" for line in aligned(rows))
    if found.savings:
        yield "\nWith other engine settings:"
    for saving in found.savings:
        count = some(saving.replicas, "replica") if saving.replicas else "No number of replicas"
        yield f"  {count} with {saving.change}."
    if fit:
        yield f"\n{fit.in_words()}"
    if doubts:
        yield "\nWhere this goes beyond the log:"
        yield from (f"  {doubt}" for doubt in doubts)
