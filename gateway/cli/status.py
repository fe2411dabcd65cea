"""`prefixgate status`."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import click
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from prefixgate.gateway.admin_key import page_link
from prefixgate.gateway.cli.admin_client import admin_options, call_admin, find_key
from prefixgate.gateway.timespec import span_in_words, unix_time
from prefixgate.replicas.wording import some
from prefixgate.routing.prompt.detokenizer import printable

_PER_STEP = "TOKENS A STEP"
_EVERY_S = 1
_PIPE_COLUMNS = 200  # Nothing is folded for a program that reads the table.
_STYLES = {
    "ready": "green",
    "starting": "yellow",
    "draining": "yellow",
    "stopped": "dim",
    "paused": "yellow",
    "updating": "yellow",
    "waking": "yellow",
    "asleep": "dim",
    "idle": "dim",
}
_LEVELS = {"ok": "green", "note": "default", "warning": "yellow", "error": "red"}
_TRAFFIC = ("REQ/S", "HIT RATE", "IN TIME")
_LISTED_KEYS = 10


@click.command("status")
@click.option("--watch", is_flag=True, help="Refresh every second, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, a line each time.")
@admin_options
def command(watch: bool, as_json: bool, admin_url: str, admin_key: str | None) -> None:
    """Show a running gateway's replicas, load, queue and hit rate."""
    read = partial(call_admin, "GET", "/admin/status", admin_url, admin_key)
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_COLUMNS

    def show(status: dict[str, Any]) -> None:
        if as_json:
            click.echo(json.dumps(status))
        else:
            console.print(_report(status))

    if not watch:
        show(read())
        if not as_json:
            key = None if admin_key else find_key(admin_url)
            click.echo(f"Status page: {page_link(admin_url, key)}")
        return
    first = read()  # A wrong address or key is an error; a gateway that restarts later is not.
    with suppress(KeyboardInterrupt):
        if as_json or not console.is_terminal:
            _watch(first, read, show, partial(click.echo, err=True))
        else:
            with Live(console=console, auto_refresh=False) as live:
                draw = partial(live.update, refresh=True)
                _watch(first, read, lambda s: draw(_report(s)), lambda m: draw(_text(m, "red")))


def _watch(
    first: Any, read: Callable[[], Any], show: Callable[[Any], None], warn: Callable[[str], None]
) -> None:
    show(first)
    while True:
        time.sleep(_EVERY_S)
        try:
            show(read())
        except click.ClickException as error:
            warn(error.message)


def _report(status: dict[str, Any]) -> RenderableType:
    title = Text.assemble(
        f"prefixgate {status['version']}: ",
        _state(status["state"]),
        f", up {span_in_words(status['uptime_s'])}. Traffic is of the last {status['window_s']} s.",
    )
    if "verdict" not in status:
        return Group(title, "That gateway runs an older release. Use `--json` to see its status.")
    tables = [_models(status["models"]), _replicas(status["replicas"]), _keys(status)]
    tables += [_tiers(status), _batches(status["batches"]), _nodes(status["ray_nodes"] or [])]
    shown = (Group(table, "") for table in tables if table.row_count)
    return Group(title, *_verdict(status["verdict"]), "", *shown, *_notes(status))


def _verdict(verdict: dict[str, Any]) -> Iterator[Text]:
    headline = _text(verdict["headline"], f"bold {_LEVELS[verdict['level']]}")
    yield Text.assemble(headline, " ", _text(verdict["summary"]))
    for finding in verdict["findings"]:
        yield _text(f"  {finding['level']}: {finding['text']}", _LEVELS[finding["level"]])


def _models(models: list[dict[str, Any]]) -> Table:
    figures = ("QUEUED", "4XX", "5XX", "RETRIED", *_TRAFFIC, "TTFT P50", "P95")
    table = _table(("MODEL", "STATE", "POLICY"), figures)
    for model in models:
        name, traffic = model["name"] + " (simulated)" * model["simulated"], model["traffic"]
        troubles = (traffic[kind] for kind in ("refused", "errors", "retried"))
        times = map(_time, (traffic["first_token_p50_ms"], traffic["first_token_p95_ms"]))
        cells = (model["policy"], model["queued"], *troubles, *_traffic(traffic), *times)
        table.add_row(_text(name), _state(model["state"]), *map(_text, cells))
    return table


def _replicas(replicas: list[dict[str, Any]]) -> Table:
    """The times are the engines' own, without the wait in the gateway."""
    traits = [_traits(replica) for replica in replicas]
    used = [
        name for name in ("POOL", "WEIGHTS", "BY RANK", _PER_STEP) if any(it[name] for it in traits)
    ]
    columns: tuple[str, ...] = ("IN FLIGHT", "RESTARTS", *_TRAFFIC, "TTFT P50", "PER TOKEN")
    kinds = ["first_token", "per_token"]
    if any(map(_shows_no_first_token, replicas)):
        columns, kinds = (*columns, "REPLY"), [*kinds, "reply"]
    table = _table(("REPLICA", "STATE", *used), columns)
    for replica, own in zip(replicas, traits, strict=True):
        traffic = replica["traffic"]
        times = (traffic[f"engine_{it}_p50_ms"] for it in kinds)
        figures = (
            replica["in_flight"],
            replica["restarts"],
            *_traffic(traffic),
            *map(_time, times),
        )
        cells = map(_text, (*(own[name] or "-" for name in used), *figures))
        table.add_row(_text(replica["id"]), _state(replica["state"]), *cells)
    return table


def _shows_no_first_token(replica: dict[str, Any]) -> bool:
    traffic = replica["traffic"]
    return traffic["engine_first_token_p50_ms"] is None and bool(traffic["engine_reply_p50_ms"])


def _traits(replica: dict[str, Any]) -> dict[str, str | None]:
    """Most fleets have none of these."""
    return {
        "POOL": None if replica["role"] == "both" else replica["role"],
        "WEIGHTS": replica["weights"],
        _PER_STEP: (per_step := replica["tokens_per_step"]) and f"{per_step:.2f}",
        "BY RANK": "+".join(str(rank["in_flight"]) for rank in replica["ranks"]),
    }


def _keys(status: dict[str, Any]) -> Table:
    figures = ("WEIGHT", "SHARE OF TOKENS", "REQUESTS", "IN FLIGHT", "QUEUED", "MEAN WAIT", "4XX")
    table, keys = _table(("KEY",), figures), status["key_traffic"]
    for key in keys[:_LISTED_KEYS]:
        weight = f"{key['weight']:g}" if key["weight"] else "-"
        counts = key["requests"], key["in_flight"], key["queued"]
        cells = (weight, _share(key["share"]), *counts, _time(key["mean_wait_ms"]), key["refused"])
        table.add_row(*map(_text, (key["name"], *cells)))
    if len(keys) > _LISTED_KEYS:
        table.caption = f"These are the busiest {_LISTED_KEYS} of {len(keys):,} active keys."
    return table


def _batches(batches: dict[str, Any]) -> Table:
    table = _table(("OPEN BATCH", "KEY", "STATUS"), ("LINES", "COMPLETED", "FAILED"))
    for batch in batches["oldest"]:
        counts = (batch["request_counts"][name] for name in ("total", "completed", "failed"))
        table.add_row(*map(_text, (batch["id"], batch["key"] or "-", batch["status"], *counts)))
    if batches["open"] > table.row_count:
        table.caption = f"These are the oldest {table.row_count} of {batches['open']:,}."
    return table


def _nodes(nodes: list[dict[str, Any]]) -> Table:
    table = _table(("RAY NODE", "REPLICAS"), ("GPUS", "FREE"))
    for node in nodes:
        cells = node["host"], ", ".join(node["replicas"]) or "-", node["gpus"], node["free"]
        table.add_row(*map(_text, cells))
    return table


def _tiers(status: dict[str, Any]) -> Table:
    """Each tier's size, and its share of the hits. It has no rows if all are in the GPUs."""
    table = _table(
        ("CACHE TIERS OF",), ("GPU SIZE", "OF HITS", "HOST SIZE", "OF HITS", "DISK SIZE", "OF HITS")
    )
    for replica in status["replicas"]:
        hits = Counter(replica["cached_tokens_by_tier"])
        hits["disk"] += hits.pop("remote", 0)
        sizes = [replica[f"{name}_tokens"] for name in ("cache", "host", "disk")]
        if any((*sizes[1:], hits["host"], hits["disk"])):
            shares = (f"{hits[tier] / (hits.total() or 1):.1%}" for tier in ("gpu", "host", "disk"))
            cells = zip((f"{size:,}" if size else "-" for size in sizes), shares, strict=True)
            table.add_row(*map(_text, (replica["id"], *chain(*cells))))
    return table


def _notes(status: dict[str, Any]) -> Iterator[Text]:
    """Facts that the tables have no room for. What is wrong is for the verdict to say."""
    for model in status["models"]:
        yield _text(_wanted(model))
        if (sessions := model["sessions"])["active"]:
            counts = f"{sessions['active']:,}, with {sessions['tokens']:,} tokens of context"
            yield _text(f"Active sessions of {model['name']}: {counts}.")
    told = defaultdict[str | None, str](str)
    for finding in status["verdict"]["findings"]:
        told[finding["subject"]] += finding["text"]
    for replica in status["replicas"]:
        yield from map(_text, _facts(replica, told[replica["id"]]))
    yield _text(f"Token log: {_reach(status)}")
    if (settings := status["settings"])["path"] and not settings["problem"]:
        yield _text(f"Settings: {settings['path']} is in force.")


def _wanted(model: dict[str, Any]) -> str:
    text = f"{model['name']} wants {some(model['replicas_wanted'], 'replica')}"
    if model["prefill_replicas_wanted"]:
        text += f", and {model['prefill_replicas_wanted']} for prefill"
    return f"{text}. {model['why_wanted']}"


def _facts(replica: dict[str, Any], told: str) -> Iterator[str]:
    """`told` is what the verdict says of this replica, which is not said again."""
    name, problem = replica["id"], replica["problem"]
    if problem and problem not in told:
        yield f"{name}: {problem}"
    if replica["adapters"]:
        yield f"{name} has the adapters {', '.join(replica['adapters'])}."
    if last := replica["last_failure"]:
        if last["cause"] != problem:
            yield f"{name} last failed at {last['time']}: {last['cause']}"
        elif last["output"]:
            yield f"{name} printed this before it failed at {last['time']}:"
        yield from (f"  {line}" for line in last["output"].splitlines())
    for failure in replica["earlier_failures"]:
        yield f"{name} also failed at {failure['time']}: {failure['cause']}"


def _reach(status: dict[str, Any]) -> str:
    log = status["token_log"]
    if not log["enabled"]:
        return "off."
    now, oldest = unix_time(status["time"]), unix_time(log["oldest_time"] or "")
    if now and oldest:  # Otherwise there is no record on disk, or another tool wrote it.
        return f"{log['path']} reaches back {span_in_words(now - oldest)}, to {log['oldest_time']}."
    return f"{log['path']}, {log['written']:,} records written."


def _table(names: tuple[str, ...], figures: tuple[str, ...]) -> Table:
    table = Table(box=None, pad_edge=False)
    for name in names:
        table.add_column(name, overflow="fold")
    for name in figures:
        table.add_column(name, justify="right", no_wrap=True)
    return table


def _traffic(traffic: dict[str, Any]) -> tuple[str, ...]:
    rate = f"{traffic['requests_per_s']:.1f}"
    return rate, _share(traffic["hit_rate"]), _share(traffic["in_time"])


def _share(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _time(ms: float | None) -> str:
    if ms is None:
        return "-"
    return f"{ms:.{int(ms < 10)}f} ms" if ms < 1000 else f"{ms / 1000:.1f} s"


def _state(state: str) -> Text:
    return _text(state, _STYLES.get(state, "red"))


def _text(value: object, style: str = "") -> Text:
    """Neither markup nor escapes: a replica's problem may quote a client."""
    return Text(printable(str(value)), style)
