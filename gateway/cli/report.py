"""`prefixgate report`: why prompts missed the cache, ranked by the tokens missed."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from time import time
from typing import Any

import click

from prefixgate.gateway.cli.log_options import (
    Texts,
    log_options,
    note,
    one_line,
    print_json,
    records_of,
    selecting,
)
from prefixgate.gateway.records.analysis.canaries import CanaryComparison
from prefixgate.gateway.records.analysis.drafts import DRAFT_COUNTS, DraftEstimate, ReplySample
from prefixgate.gateway.records.analysis.edits import EXPLANATIONS, Cause
from prefixgate.gateway.records.analysis.misses import TIER_SIZES, Misses, find_misses
from prefixgate.gateway.records.reader import BadLines, Selection, read_records
from prefixgate.gateway.timespec import iso_time, seconds_in
from prefixgate.replicas.wording import some

_CANARY_ROWS = {
    "requests": ("Requests", ","),
    "sessions": ("Sessions", ","),
    "failed": ("Failed", ".1%"),
    "refused": ("Refused", ".1%"),
    "fell_back": ("Served by a fallback", ".1%"),
    "in_time": ("In time", ".1%"),
    "cut_short": ("Cut off at the token limit", ".1%"),
    "hit_rate": ("Hit rate", ".1%"),
    "mean_output_tokens": ("Output tokens, mean", ",.0f"),
    "p50_first_token_ms": ("First token in ms, median", ",.0f"),
    "p95_first_token_ms": ("First token in ms, p95", ",.0f"),
    "p50_total_ms": ("Whole reply in ms, median", ",.0f"),
}


@click.command("report")
@selecting
@click.option(
    "--compare",
    metavar="[SPAN]",
    is_flag=False,
    flag_value="",
    help="Compare the period with the same period this long before, such as 1d. With no SPAN, "
    "compare it with the period just before.",
)
@log_options
@click.option(
    "--tier-tokens",
    "sizes",
    metavar="N",
    multiple=True,
    type=click.IntRange(min=1),
    default=TIER_SIZES,
    help="Say what a cache tier of N tokens would have saved. Repeat it for several sizes.",
)
def command(
    chosen: Selection,
    compare: str | None,
    log: Path,
    tokenizer: str | None,
    as_json: bool,
    sizes: tuple[int, ...],
) -> None:
    """Rank the causes of missed cache in a token log, or compare two of its periods."""
    earlier = None if compare is None else _earlier(chosen, compare)
    texts, bad, ordered = Texts(tokenizer), BadLines(), sorted(set(sizes))
    find = partial(find_misses, decode=texts.text, tier_sizes=ordered)
    canaries = CanaryComparison()
    replies = ReplySample()
    records = replies.watching(canaries.watching(records_of(log, bad), chosen), chosen)
    misses = find(records, counted=chosen)
    drafts = replies.estimate()
    before = earlier and find(read_records(log), counted=earlier)
    if as_json:
        data = _as_data(misses, ordered) | {"bad_lines": bad.count, "canaries": canaries.as_data()}
        data["speculation"] = drafts and asdict(drafts)
        if before:
            data |= {"before": _as_data(before, ordered), "changes": _changes(before, misses)}
        print_json(data)
    elif earlier and before:
        click.echo(f"Before, {_period(earlier)}: {_totals(before)}")
        click.echo(f"After, {_period(chosen)}: {_totals(misses)}")
        _print_changes(before, misses)
    else:
        _print(misses, _savings(misses, ordered))
        if drafts:
            _print_drafts(drafts)
    for comparison in () if as_json else canaries.as_data():
        _print_canary(**comparison)
    if not misses.records and chosen != Selection():
        note(
            "No record matches. --since and --until go by arrival, in UTC. --model and --key "
            "need whole names."
        )


def _print_drafts(drafts: DraftEstimate) -> None:
    click.echo(
        f"\nTokens a step that `speculation` would give, by {drafts.replies:,} of the replies:"
    )
    click.echo(
        f"{'Method':<10}" + "".join(some(count, "draft").rjust(12) for count in DRAFT_COUNTS)
    )
    for method, gains in drafts.tokens_per_step.items():
        click.echo(f"{method:<10}" + "".join(f"{gain:>12.2f}" for gain in gains.values()))
    click.echo(
        "Drafts also cost compute. `prefixgate tune` measures whether they pay on your GPUs."
    )


def _print_canary(baseline: dict[str, Any], canary: dict[str, Any]) -> None:
    click.echo(f"\n{one_line(baseline['model'])} has the canary {one_line(canary['model'])}.")
    click.echo(f"{'':<30}{'Baseline':>12}{'Canary':>12}")
    for name, (title, form) in _CANARY_ROWS.items():
        cells = ("" if arm[name] is None else format(arm[name], form) for arm in (baseline, canary))
        click.echo(f"{title:<30}" + "".join(cell.rjust(12) for cell in cells))


def _earlier(chosen: Selection, span: str) -> Selection:
    if chosen.since is None:
        raise click.UsageError("--compare needs --since, as in: --since 1h --compare 1d")
    end = time() if chosen.until is None else chosen.until
    try:
        shift = seconds_in(span) if span else end - chosen.since
    except ValueError as error:
        raise click.UsageError(f"--compare: {error}") from None
    return replace(chosen, since=chosen.since - shift, until=end - shift)


def _period(chosen: Selection) -> str:
    start, end = (it and iso_time(it, "seconds") for it in (chosen.since, chosen.until))
    return f"{start} to {end or 'now'}"


def _as_data(misses: Misses, sizes: list[int]) -> dict[str, Any]:
    return {
        "records": misses.records,
        "records_without_cached_tokens": misses.unreported,
        "requests_in_time": misses.in_time,
        "requests_late": misses.late,
        "in_time": misses.in_time / judged if (judged := misses.in_time + misses.late) else None,
        "prompt_tokens": misses.prompt_tokens,
        "cached_tokens": misses.cached_tokens,
        "cached_tokens_by_tier": misses.hits,
        "saved_by_a_tier": _savings(misses, sizes),
        "forgot_old_prompts": misses.forgot,
        "causes": _ranked(misses),
    }


def _savings(misses: Misses, sizes: list[int]) -> list[dict[str, int]]:
    return [
        {"tokens": size, "host": misses.saved["host", size], "disk": misses.saved["disk", size]}
        for size in sizes
    ]


def _changes(before: Misses, after: Misses) -> list[dict[str, Any]]:
    """Compare each cause's share of the prompt tokens, which suits busy and quiet periods alike."""
    if not (before.prompt_tokens and after.prompt_tokens):
        return []
    rows: list[dict[str, Any]] = [
        {"cause": cause, "before": before.share(cause), "after": after.share(cause)}
        for cause in Cause
        if cause in before.losses or cause in after.losses
    ]
    return sorted(rows, key=lambda row: row["before"] - row["after"])


def _print_changes(before: Misses, after: Misses) -> None:
    if not (changes := _changes(before, after)):
        click.echo("There is nothing to compare: both periods need prompts with a known hit.")
        return
    click.echo(f"\n{'Share of prompt tokens missed':<30}{'Before':>9}{'After':>9}{'Change':>9}")
    for row in changes:
        points = 100 * (row["after"] - row["before"])
        click.echo(f"{row['cause']:<30}{row['before']:>9.1%}{row['after']:>9.1%}{points:>+9.1f}")
    if changes[0]["after"] <= changes[0]["before"]:
        click.echo("\nNo cause grew.")
        return
    grown = next(row for row in _ranked(after) if row["cause"] == changes[0]["cause"])
    click.echo(
        f"\nGrew most: {grown['description']}\n   {grown['advice']}\n"
        f"   Example: {_example(grown['example'])}"
    )


def _totals(misses: Misses) -> str:
    total, cached = misses.prompt_tokens, misses.cached_tokens
    hit_rate = f" ({cached / total:.1%})" if total else ""
    text = (
        f"{some(misses.records, 'record')}, {some(total, 'prompt token')}, "
        f"{cached:,} cached{hit_rate}."
    )
    if judged := misses.in_time + misses.late:
        text += f" {misses.in_time / judged:.1%} of {judged:,} requests were in time."
    return text


def _ranked(misses: Misses) -> list[dict[str, Any]]:
    return [
        {
            "cause": cause,
            "description": EXPLANATIONS[cause][0],
            "advice": EXPLANATIONS[cause][1],
            "tokens_lost": loss.tokens,
            "prompts": loss.prompts,
            "example": asdict(loss.example),
        }
        for cause, loss in sorted(misses.losses.items(), key=lambda item: -item[1].tokens)
    ]


def _print(misses: Misses, savings: list[dict[str, int]]) -> None:
    total, cached = misses.prompt_tokens, misses.cached_tokens
    click.echo(_totals(misses))
    if misses.hits.keys() & {"host", "disk"}:
        hits = (f"{tier} {tokens:,}" for tier, tokens in misses.hits.most_common())
        click.echo(f"By tier, as the gateway predicted them: {', '.join(hits)}.")
    if Cause.EVICTED in misses.losses and not cached:
        click.echo(
            "No request hit the cache. First run `prefixgate doctor`, since prefix caching may "
            "be off."
        )
    for rank, row in enumerate(_ranked(misses), start=1):
        missed = row["tokens_lost"]
        click.echo(
            f"\n{rank}. {row['description']}\n"
            f"   {some(missed, 'token')}, {missed / (total - cached):.1%} of those missed, "
            f"in {some(row['prompts'], 'prompt')}. {row['advice']}\n"
            f"   Example: {_example(row['example'])}"
        )
    if any(row["disk"] for row in savings):
        _print_savings(savings, total - cached)
    if misses.unreported:
        click.echo(
            f"\nLeft out: {some(misses.unreported, 'record')} without `cached_tokens`. Those "
            "requests failed, were cancelled, held several prompts or choices, or were cut off at "
            "a stop string; or their replica runs without --enable-prompt-tokens-details."
        )
    if misses.forgot:
        click.echo(
            "\nTo bound memory, the report forgot prompts that had long been unused. If one of "
            "those came back, it counted as new content."
        )


def _print_savings(savings: list[dict[str, int]], missed: int) -> None:
    click.echo("\nMissed tokens that a tier could have saved, by its size over all replicas:")
    click.echo(f"{'Tokens':>14}{'In host memory':>26}{'On a shared disk':>26}")
    for row in savings:
        cells = (f"{row[tier]:,} ({row[tier] / missed:.1%})" for tier in ("host", "disk"))
        click.echo(f"{row['tokens']:>14,}" + "".join(cell.rjust(26) for cell in cells))


def _example(example: dict[str, Any]) -> str:
    text = f"{example['later']} missed {some(example['tokens_lost'], 'token')}"
    if example["earlier"] is not None:
        text = f"after {example['earlier']}, {text}"
    if example["first_difference"] is not None:
        text += f"; they differ at index {example['first_difference']}"
    return one_line(text)
