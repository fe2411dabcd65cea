"""`prefixgate report`: why prompts missed the cache, ranked by the tokens lost."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from prefixgate.gateway.tokenlog.causes import EXPLANATIONS
from prefixgate.gateway.tokenlog.commands import (
    Texts,
    log_options,
    one_line,
    print_json,
    records_of,
)
from prefixgate.gateway.tokenlog.misses import TIER_SIZES, Misses, find_misses
from prefixgate.gateway.tokenlog.reader import BadLines


@click.command("report")
@log_options
@click.option(
    "--tier-tokens",
    "sizes",
    metavar="N",
    multiple=True,
    type=click.IntRange(min=1),
    default=TIER_SIZES,
    help="Say what a cache tier of this size would have saved. May be repeated.",
)
def command(log: Path, tokenizer: str | None, as_json: bool, sizes: tuple[int, ...]) -> None:
    """Rank the causes of missed cache in a token log."""
    texts, bad = Texts(tokenizer), BadLines()
    ordered = sorted(set(sizes))
    misses = find_misses(records_of(log, bad), texts.text, tier_sizes=ordered)
    savings = [
        {"tokens": size, "host": misses.saved["host", size], "disk": misses.saved["disk", size]}
        for size in ordered
    ]
    if not as_json:
        _print(misses, savings)
        return
    print_json(
        {
            "records": misses.records,
            "bad_lines": bad.count,
            "records_without_cached_tokens": misses.unreported,
            "prompt_tokens": misses.prompt_tokens,
            "cached_tokens": misses.cached_tokens,
            "cached_tokens_by_tier": misses.hits,
            "saved_by_a_tier": savings,
            "forgot_old_prompts": misses.forgot,
            "causes": _ranked(misses),
        }
    )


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
    hit_rate = f" ({cached / total:.1%})" if total else ""
    click.echo(f"{misses.records:,} records, {total:,} prompt tokens, {cached:,} cached{hit_rate}.")
    if misses.hits.keys() & {"host", "disk"}:
        hits = (f"{tier} {tokens:,}" for tier, tokens in misses.hits.most_common())
        click.echo(f"By tier, as the gateway foresaw them: {', '.join(hits)}.")
    for rank, row in enumerate(_ranked(misses), start=1):
        lost = row["tokens_lost"]
        click.echo(
            f"\n{rank}. {row['description']}\n"
            f"   {lost:,} tokens, {lost / (total - cached):.1%} of those missed, "
            f"in {row['prompts']:,} prompt(s). {row['advice']}\n"
            f"   Example: {_example(row['example'])}"
        )
    if any(row["disk"] for row in savings):
        _print_savings(savings, total - cached)
    if misses.unreported:
        click.echo(
            f"\nLeft out: {misses.unreported:,} record(s) without `cached_tokens`. Those requests "
            "failed, held several prompts or were cut off at a stop string, or their replica runs "
            "without --enable-prompt-tokens-details."
        )
    if misses.forgot:
        click.echo(
            "\nTo bound memory, prompts long unused were forgotten: if one came back, "
            "it counted as new content."
        )


def _print_savings(savings: list[dict[str, int]], missed: int) -> None:
    click.echo("\nMissed tokens that a tier would have saved, by its size over all replicas:")
    click.echo(f"{'Tokens':>14}{'In host memory':>26}{'On a shared disk':>26}")
    for row in savings:
        cells = (f"{row[tier]:,} ({row[tier] / missed:.1%})" for tier in ("host", "disk"))
        click.echo(f"{row['tokens']:>14,}" + "".join(cell.rjust(26) for cell in cells))


def _example(example: dict[str, Any]) -> str:
    text = f"{example['later']} lost {example['tokens_lost']:,}"
    if example["earlier"] is not None:
        text = f"after {example['earlier']}, {text}"
    if example["first_difference"] is not None:
        text += f"; they differ at index {example['first_difference']}"
    return one_line(text)
