"""`prefixgate explain`: what the model saw in one request, and why it went where it did."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from prefixgate.gateway.cli.log_options import (
    Texts,
    aligned,
    log_options,
    look_up,
    one_line,
    print_json,
)
from prefixgate.gateway.records.record import Record, encode_line, in_words, unpack_ids
from prefixgate.replicas.replica import engine_id
from prefixgate.replicas.wording import some

_FIRST_TERMS = ("replica", "score", "cached_tokens", "in_flight")


@click.command("explain")
@click.argument("name", metavar="ID")
@log_options
def command(name: str, log: Path, tokenizer: str | None, as_json: bool) -> None:
    """Show a logged prompt as text, and how it was routed.

    ID is a record's id, or one that the client has: x-request-id, the reply's, or a custom_id.
    """
    texts = Texts(tokenizer)
    record = look_up(log, name)[name].newest[-1]
    if as_json:
        ids = unpack_ids(record.prompt_token_ids)
        text = None if ids is None else texts.text(record.tokenizer, ids)
        print_json(json.loads(encode_line(record)) | {"text": text})
        return
    for label, value in _facts(record):
        click.echo(f"{label:<9} {one_line(value)}")
    if candidates := _candidates(record):
        click.echo(f"\nCandidates (policy {one_line(record.decision.get('policy'))}; * was chosen)")
        click.echo("\n".join(_table(candidates, _engine(record))))
    _print_ids(record, texts)


def _facts(record: Record) -> Iterator[tuple[str, str]]:
    yield "Record", f"{record.id}, prompt {record.prompt_index} of request {record.request_id}"
    yield "Arrived", f"{record.time} at {record.route}"
    adapter = f", adapter {record.adapter}" if record.adapter else ""
    yield "Model", (record.model or "unknown") + adapter
    if record.weights:
        yield "Weights", record.weights
    if record.key:
        yield "Key", record.key + (f", tenant {record.tenant}" if record.tenant else "")
    yield "Replica", _engine(record) or "none"
    if record.prefill_replica:
        yield "Prefill", engine_id(record.prefill_replica, record.prefill_rank)
    outcome = {
        "status": record.status,
        "attempts": record.attempts or None,
        "output tokens": record.output_tokens,
        "finish reason": record.finish_reason,
    }
    yield "Outcome", _listed(outcome)
    if record.error:
        yield "Error", record.error
    times = {"queue": record.queue_ms, "first token": record.first_token_ms, "all": record.total_ms}
    if listed := _listed(times):
        yield "Time (ms)", listed
    expected, actual = _cell(record.expected_cached_tokens), _cell(record.cached_tokens)
    yield "Cached", f"expected {expected}, actual {actual}, of {_cell(record.prompt_tokens)} tokens"
    if any((record.expected_tiers or {}).values()):
        yield "Tiers", f"expected {_listed(record.expected_tiers or {})}"
    rest = {key: value for key, value in record.decision.items() if key != "candidates"}
    if rest:
        yield "Decision", _listed(rest)
    for warning in record.warnings:
        yield "Warning", f"{warning}: {in_words(warning, record)}".removesuffix(": ")


def _engine(record: Record) -> str | None:
    return record.replica and engine_id(record.replica, record.rank)


def _listed(values: dict[str, Any]) -> str:
    return ", ".join(f"{key} {_cell(value)}" for key, value in values.items() if value is not None)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "unknown" if value is None else str(value)


def _candidates(record: Record) -> list[dict[str, Any]]:
    listed = record.decision.get("candidates")
    return [item for item in listed if isinstance(item, dict)] if isinstance(listed, list) else []


def _table(candidates: list[dict[str, Any]], chosen: str | None) -> list[str]:
    """A column for whatever terms the policy gave."""
    terms = list(dict.fromkeys(term for candidate in candidates for term in candidate))
    terms.sort(key=(*_FIRST_TERMS, *terms).index)
    rows = [[" ", *map(one_line, terms)]]
    for candidate in candidates:
        cells = [one_line(_cell(candidate.get(term, ""))) for term in terms]
        rows.append(["*" if candidate.get("replica") == chosen else " ", *cells])
    return aligned(rows)


def _print_ids(record: Record, texts: Texts) -> None:
    prompt = unpack_ids(record.prompt_token_ids)
    if prompt is None:
        click.echo("\nThe record has no prompt ids.")
    else:
        pieces = texts.pieces(record, prompt, keep_newlines=True)
        if record.cached_tokens:
            pieces.insert(record.cached_tokens, "⟦cached up to here⟧")
        click.echo(f"\nPrompt ({some(len(prompt), 'id')}, from the {record.ids_from})")
        click.echo("".join(pieces))
    if output := unpack_ids(record.output_token_ids):
        click.echo(f"\nOutput ({some(len(output), 'id')})")
        click.echo("".join(texts.pieces(record, output, keep_newlines=True)))
