"""The replicas' own metrics as one page, each series labelled with its replica."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Mapping
from time import monotonic

from prefixgate.replicas.health.probe import Probe, ProbeClient
from prefixgate.replicas.replica import Replica, State

_FRESH_S = 5  # Anyone may scrape, so the engines are asked no more often than this.
_TIMEOUT_S = 3  # Well inside Prometheus' default of 10 s for a scrape.
_MAX_PAGE_BYTES = 4 << 20  # vLLM's page has about 85 KB.
_UP = "prefixgate_replica_metrics_up"

# prometheus_client's parser would hold the interpreter many times longer than these do. One bad
# line makes Prometheus drop a whole scrape, so only lines that match are passed on.
_NAME = r"[a-zA-Z_:][\w:]*+"
_LABEL = r'([a-zA-Z_]\w*+)="(?:[^"\\]++|\\[\\"n])*+"'
_NUMBER = r"[-+]?(?:\d{1,99}(?:\.\d*)?(?:[eE](?:-\d+|\+?\d\d?))?|Inf)|NaN"
_SAMPLE = re.compile(
    rf"(?P<name>{_NAME})(?:\{{(?P<labels>(?:{_LABEL}(?:,|(?=\}})))*+)\}})? +(?P<value>{_NUMBER})"
    r"(?: +-?\d+)?",
    re.ASCII,
)
_COMMENT = re.compile(
    rf"# (?:HELP ({_NAME}) .*|TYPE ({_NAME}) (?:counter|gauge|histogram|summary|untyped))", re.ASCII
)
_LABELS = re.compile(_LABEL, re.ASCII)
_OUR_LABELS = ("model", "replica")

_Pages = dict[tuple[str, str], bytes | None]  # By model and replica; None if it gave none.


class ReplicaMetrics:
    def __init__(self, replicas: Mapping[str, Replica], client: ProbeClient) -> None:
        self._replicas, self._client = replicas, client
        self._page: asyncio.Task[bytes] | None = None
        self._stale_at = 0.0

    async def render(self) -> bytes:
        """Scrapes that overlap share one round of calls, which outlives a caller that leaves."""
        if self._page is None or (self._page.done() and monotonic() >= self._stale_at):
            self._stale_at = monotonic() + _FRESH_S
            self._page = asyncio.create_task(self._collect())
        return await asyncio.shield(self._page)

    def close(self) -> None:
        if self._page:
            self._page.cancel()

    async def _collect(self) -> bytes:
        replicas = {(replica.model, replica.id): replica for replica in self._replicas.values()}
        pages = await asyncio.gather(*map(self._page_of, replicas.values()))
        return await asyncio.to_thread(merge_pages, dict(zip(replicas, pages, strict=True)))

    async def _page_of(self, replica: Replica) -> bytes | None:
        if not replica.url or replica.state in (State.STARTING, State.STOPPED):
            return None
        page = await Probe(self._client, replica).metrics_page(_TIMEOUT_S)
        return page if page and len(page) <= _MAX_PAGE_BYTES else None


def merge_pages(pages: _Pages) -> bytes:
    """The format wants a family's lines together, under one HELP and one TYPE."""
    comments: defaultdict[str, dict[str, str]] = defaultdict(dict)
    samples: defaultdict[str, list[str]] = defaultdict(list)
    comments[_UP] = {
        "HELP": f"# HELP {_UP} 1 if the replica's metrics could be read, else 0.",
        "TYPE": f"# TYPE {_UP} gauge",
    }
    for key, page in pages.items():
        ours = ",".join(map(_label, _OUR_LABELS, key))
        family, found = "", False
        for line in (page or b"").decode(errors="replace").split("\n"):
            if sample := _SAMPLE.fullmatch(line):
                name, found = sample["name"], True
                owner = family if family and name.startswith(family) else name
                labels = _joined(ours, sample["labels"])
                samples[owner].append(f"{name}{{{labels}}} {sample['value']}")
            elif comment := _COMMENT.fullmatch(line):
                family = comment[1] or comment[2]
                comments[family].setdefault(line[2:6], line)
        samples[_UP].append(f"{_UP}{{{ours}}} {found:d}")
    lines = (line for name in samples for line in (*comments[name].values(), *samples[name]))
    return "".join(f"{line}\n" for line in lines).encode()


def _label(name: str, value: str) -> str:
    escaped = value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    return f'{name}="{escaped}"'


def _joined(ours: str, theirs: str | None) -> str:
    """A label of theirs that has the name of one of ours is renamed, as Prometheus would."""
    if not theirs:
        return ours
    if any(f"{name}=" in theirs for name in _OUR_LABELS):
        theirs = _LABELS.sub(lambda m: "exported_" * (m[1] in _OUR_LABELS) + m[0], theirs)
    return f"{ours},{theirs.removesuffix(',')}"
