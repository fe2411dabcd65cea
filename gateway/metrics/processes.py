"""The standard `process_*` metrics, summed over a gateway's processes."""

from collections.abc import Collection, Iterator

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.registry import Collector

_LEAST = ("process_start_time_seconds", "process_max_fds")


class Processes(Collector):
    def __init__(self, pids: Collection[int]) -> None:
        self._pids = pids

    def collect(self) -> Iterator[Metric]:
        pages = (
            ProcessCollector(pid=pid.__int__, registry=CollectorRegistry()) for pid in self._pids
        )
        for families in zip(*filter(None, (list(page.collect()) for page in pages)), strict=False):
            family, values = families[0], [each.samples[0].value for each in families]
            total = min(values) if family.name in _LEAST else sum(values)
            family.samples = [family.samples[0]._replace(value=total)]
            yield family
