"""`prefixgate diff`: where two logged prompts part."""

from pathlib import Path
from typing import Any

import click

from prefixgate.gateway.cli.log_options import Texts, log_options, look_up, one_line, print_json
from prefixgate.gateway.records.record import (
    DRIFT_IN_WORDS,
    Ids,
    Record,
    Warn,
    first_difference,
    unpack_ids,
)

_CACHE_AGE_FIELDS = ("replica_generation", "emptied_at")
# Besides the ids, what keeps two prompts from sharing a cache.
_CACHE_FIELDS = (
    "model",
    "adapter",
    "salt_digest",
    "media_digests",
    "replica",
    "rank",
    "prefill_replica",
    "prefill_rank",
    *_CACHE_AGE_FIELDS,
)


@click.command("diff")
@click.argument("names", metavar="ID ID", nargs=2)
@click.option(
    "--context",
    type=click.IntRange(min=1),
    default=16,
    show_default=True,
    help="The number of tokens to show on each side of the difference.",
)
@log_options
def command(
    names: tuple[str, str], context: int, log: Path, tokenizer: str | None, as_json: bool
) -> None:
    """Show the first token at which two logged prompts differ.

    Each ID is a record's id, or any id that the client has. If you give one request id twice, its
    two newest records are compared. If one prompt is the next turn of the other, the command shows
    where it departs from the sampled ids, and why.
    """
    texts = Texts(tokenizer)
    first, second = _pair(log, names)
    sides = [(first, _ids(first)), (second, _ids(second))]
    at = first_difference(sides[0][1], sides[1][1])
    drift = _drift(first, second) or _drift(second, first)
    if drift and at is not None:
        at = drift["position"] = max(at, drift["position"])  # The prompts may show it more closely.
    others = {
        name: [getattr(first, name), getattr(second, name)]
        for name in _CACHE_FIELDS
        if getattr(first, name) != getattr(second, name)
    }
    described = [_describe(record, ids, at, context, texts) for record, ids in sides]
    if as_json:
        print_json(
            {
                "first_difference": at,
                "records": described,
                "other_differences": others,
                "turn_drift": drift,
            }
        )
        return
    click.echo("The ids are the same." if at is None else f"The first difference is at index {at}.")
    if drift:
        cause = DRIFT_IN_WORDS.get(drift["cause"], "")
        click.echo(f"From there, the later prompt lacks the earlier turn's ids. {cause}".rstrip())
    for side in described:
        token = "" if side["token"] is None else f", id {side['token']} there"
        click.echo(f"\n{one_line(side['id'])}: {side['prompt_tokens']:,} tokens{token}")
        if side["context"]:
            click.echo(f"  {side['context']}")
    for name, (one, other) in others.items():
        if name not in _CACHE_AGE_FIELDS:
            click.echo("\n" + one_line(f"They differ in {name}: {one} and {other}."))
    # Two replicas always have caches of different ages, which explains nothing.
    aged = any(None not in others[name] for name in _CACHE_AGE_FIELDS if name in others)
    if aged and not others.keys() & {"replica", "prefill_replica"}:
        click.echo("\nThe replica's cache was emptied between the two.")


def _pair(log: Path, names: tuple[str, str]) -> tuple[Record, Record]:
    found = look_up(log, *names)
    first, second = (found[name].newest for name in names)
    return first[-2 if first is second and len(first) > 1 else -1], second[-1]


def _drift(earlier: Record, later: Record) -> dict[str, Any] | None:
    """Return how the later prompt left what was sampled, if it was the next turn of the earlier."""
    match later.details.get(Warn.TURN_DRIFT):
        case {"after": earlier.request_id, "position": int(position), "cause": str(cause)}:
            return {"position": position, "cause": cause}
    return None


def _ids(record: Record) -> Ids:
    ids = unpack_ids(record.prompt_token_ids)
    if ids is None:
        cause = ", ".join(record.warnings) or "no reason given"
        raise click.ClickException(one_line(f"the record {record.id} has no ids ({cause})"))
    return ids


def _describe(
    record: Record, ids: Ids, at: int | None, context: int, texts: Texts
) -> dict[str, Any]:
    prompt_tokens = len(ids)
    if at is not None and at >= len(ids) and not record.other_choices:  # It lies in the reply.
        ids = ids + (unpack_ids(record.output_token_ids) or ids[:0])
    return {
        "id": record.id,
        "request_id": record.request_id,
        "prompt_tokens": prompt_tokens,
        "token": ids[at] if at is not None and at < len(ids) else None,
        "context": None if at is None or at > len(ids) else texts.around(record, ids, at, context),
    }
