"""`prefixgate status`."""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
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
    "asleep": "dim",
}
_TRAFFIC = ("REQ/S", "HIT RATE", "IN TIME", "TTFT P50", "P95")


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
        f", up {_span(status['uptime_s'])}. Traffic is of the last {status['window_s']} s.",
    )
    models = _table(("MODEL", "POLICY"), ("QUEUED", "4XX", "5XX", "RETRIES", *_TRAFFIC))
    for model in status["models"]:
        name, traffic = model["name"] + " (simulated)" * model["simulated"], model["traffic"]
        troubles = (traffic.get(kind, "-") for kind in ("refused", "errors", "retries"))
        cells = (name, model["policy"], model["queued"], *troubles, *_traffic(traffic))
        models.add_row(*map(_text, cells))
    replicas = _replicas(status["replicas"])
    return Group(title, "", models, "", replicas, "", *_tiers(status), *_notes(status))


def _replicas(replicas: list[dict[str, Any]]) -> Table:
    traits = [_traits(replica) for replica in replicas]
    used = [
        name for name in ("POOL", "WEIGHTS", "BY RANK", _PER_STEP) if any(it[name] for it in traits)
    ]
    table = _table(("REPLICA", "STATE", *used), ("IN FLIGHT", "RESTARTS", *_TRAFFIC))
    for replica, own in zip(replicas, traits, strict=True):
        figures = (replica["in_flight"], replica["restarts"], *_traffic(replica["traffic"]))
        cells = map(_text, (*(own[name] or "-" for name in used), *figures))
        table.add_row(_text(replica["id"]), _state(replica["state"]), *cells)
    return table


def _traits(replica: dict[str, Any]) -> dict[str, str | None]:
    """Most fleets have none of these, and an older gateway gives none."""
    return {
        "POOL": None if replica.get("role") == "both" else replica.get("role"),
        "WEIGHTS": replica.get("weights"),
        _PER_STEP: (per_step := replica.get("tokens_per_step")) and f"{per_step:.2f}",
        "BY RANK": "+".join(str(rank["in_flight"]) for rank in replica.get("ranks", ())),
    }


def _tiers(status: dict[str, Any]) -> Iterator[RenderableType]:
    """Sizes, and the engines' own counts of hits. Nothing if all are in the GPUs."""
    table = _table(
        ("CACHE TIERS OF",), ("GPU TOKENS", "HITS", "HOST TOKENS", "HITS", "DISK TOKENS", "HITS")
    )
    for replica in status["replicas"]:
        hits = Counter(replica.get("cached_tokens_by_tier"))
        hits["disk"] += hits.pop("remote", 0)
        sizes = [replica.get(f"{name}_tokens") for name in ("cache", "host", "disk")]
        if any((*sizes[1:], hits["host"], hits["disk"])):
            shares = (f"{hits[tier] / (hits.total() or 1):.1%}" for tier in ("gpu", "host", "disk"))
            cells = zip((f"{size:,}" if size else "-" for size in sizes), shares, strict=True)
            table.add_row(*map(_text, (replica["id"], *chain(*cells))))
    if table.row_count:
        yield from (table, "")


def _notes(status: dict[str, Any]) -> Iterator[Text]:
    by_model = sum(model["traffic"].get("refused", 0) for model in status["models"])
    if (others := status["traffic"].get("refused", 0) - by_model) > 0:
        yield _text(f"{others:,} other request(s) got a 4XX. `prefixgate failures` says why.")
    for model in status["models"]:
        if model.get("problem"):
            yield _text(model["problem"], "red")
    warnings = [
        *(status.get("ray_problems") or ()),
        *(it.get("unused_settings") for it in status["models"]),
    ]
    yield from (_text(each, "yellow") for each in warnings if each)
    yield from (_text(_wanted(it)) for it in status["models"] if "replicas_wanted" in it)
    for replica in status["replicas"]:
        if replica["problem"]:
            yield _text(f"{replica['id']}: {replica['problem']}", "yellow")
        yield from map(_text, _facts(replica))
    log, settings = status["token_log"], status["settings"]
    yield _text(f"Token log: {_reach(log)}")
    if log["dropped"]:
        yield _text(f"The token log has dropped {log['dropped']:,} records.", "red")
    if settings["problem"]:
        yield _text(f"Settings: {settings['path']} is NOT in force: {settings['problem']}", "red")
    elif settings["path"]:
        yield _text(f"Settings: {settings['path']} is in force.")
    if differing := settings.get("differing_files"):
        yield _text(f"Gateways whose files are not in force: {', '.join(differing)}.", "red")


def _wanted(model: dict[str, Any]) -> str:
    text = f"{model['name']} wants {model['replicas_wanted']} replica(s)"
    if model["prefill_replicas_wanted"]:
        text += f", and {model['prefill_replicas_wanted']} for prefill"
    return f"{text}. {model['why_wanted']}"


def _facts(replica: dict[str, Any]) -> Iterator[str]:
    name = replica["id"]
    if replica.get("adapters"):
        yield f"{name} has the adapters {', '.join(replica['adapters'])}."
    if failed := replica["traffic"].get("failed_attempts"):
        yield f"{name} has lately failed {failed:,} attempt(s). `prefixgate failures` says how."
    if last := replica.get("last_failure"):
        yield f"{name} last failed at {last['time']}: {last['cause']}"
        yield from (f"  {line}" for line in last.get("output", "").splitlines())
    for failure in replica.get("earlier_failures", ()):
        yield f"{name} also failed at {failure['time']}: {failure['cause']}"


def _reach(log: dict[str, Any]) -> str:
    if not log["enabled"]:
        return "off."
    with suppress(TypeError, ValueError):  # There is no record on disk, or another tool wrote it.
        age = datetime.now(UTC) - datetime.fromisoformat(log["oldest_time"])
        return f"{log['path']} reaches back {_span(age.total_seconds())}, to {log['oldest_time']}."
    return f"{log['path']}, {log['written']:,} records written."


def _table(names: tuple[str, ...], figures: tuple[str, ...]) -> Table:
    table = Table(box=None, pad_edge=False)
    for name in names:
        table.add_column(name, overflow="fold")
    for name in figures:
        table.add_column(name, justify="right", no_wrap=True)
    return table


def _traffic(traffic: dict[str, Any]) -> tuple[str, ...]:
    shares = traffic["hit_rate"], traffic.get("in_time")
    times = traffic["first_token_p50_ms"], traffic["first_token_p95_ms"]
    return (
        f"{traffic['requests_per_s']:.1f}",
        *("-" if share is None else f"{share:.1%}" for share in shares),
        *("-" if t is None else f"{t:.0f} ms" if t < 1000 else f"{t / 1000:.1f} s" for t in times),
    )


def _span(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def _state(state: str) -> Text:
    return _text(state, _STYLES.get(state, "red"))


def _text(value: object, style: str = "") -> Text:
    """Neither markup nor escapes: a replica's problem may quote a client."""
    return Text(printable(str(value)), style)
