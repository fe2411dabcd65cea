"""Counters and histograms for one thread.

prometheus_client's own take a lock for each sum and walk the buckets in Python, which made them
a tenth of a small request's cost. It still writes the page.
"""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

Labels = tuple[str, ...]


class Counters(Collector):
    def __init__(self, name: str, text: str, labels: Labels) -> None:
        self.series: dict[Labels, float] = {}
        self._name, self._text, self._labels = name, text, labels

    def add(self, key: Labels, amount: float) -> None:
        self.series[key] = self.series.get(key, 0) + amount

    def start(self, key: Labels) -> None:
        self.series.setdefault(key, 0)

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily(self._name, self._text, labels=self._labels)
        for key, value in self.series.items():
            family.add_metric(key, value)
        yield family


class Histograms(Collector):
    def __init__(self, name: str, text: str, labels: Labels, bounds: tuple[float, ...]) -> None:
        # The count in each bucket, then that beyond the last bound, then the sum.
        self.series: dict[Labels, list[float]] = {}
        self._name, self._text, self._labels = name, text, labels
        self._bounds = tuple(map(float, bounds))

    def add(self, key: Labels, value: float) -> None:
        counts = self.series.get(key) or self.start(key)
        counts[bisect_left(self._bounds, value)] += 1
        counts[-1] += value

    def start(self, key: Labels) -> list[float]:
        return self.series.setdefault(key, [0] * (len(self._bounds) + 2))

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._text, labels=self._labels)
        names = [*map(floatToGoString, self._bounds), "+Inf"]
        for key, (*counts, total) in self.series.items():
            family.add_metric(key, list(zip(names, accumulate(counts), strict=True)), total)
        yield family
