"""Collects samples family by family, and writes them in Prometheus's text format."""

from collections.abc import Mapping
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from stoker.server.metrics.counters import Counters, Histogram

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Labels = Mapping[str, str]


class Page:
    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}

    def gauge(self, name: str, description: str, labels: Labels, value: float) -> None:
        self.family(name, description, "gauge").add_sample(name, dict(labels), value)

    def counter(self, name: str, description: str, labels: Labels, value: float) -> None:
        self.family(name, description, "counter").add_sample(name, dict(labels), value)

    def histogram(
        self, name: str, description: str, labels: Labels, counters: Counters, which: Histogram
    ) -> None:
        family = self.family(name, description, "histogram")
        counts, total = counters.buckets(which)
        for edge, count in zip(edges_of(which), counts, strict=True):
            family.add_sample(f"{name}_bucket", {**labels, "le": edge}, count)
        family.add_sample(f"{name}_count", dict(labels), counts[-1])
        family.add_sample(f"{name}_sum", dict(labels), total)

    def family(self, name: str, description: str, kind: str) -> Metric:
        if name not in self._families:
            self._families[name] = Metric(name, description, kind)
        return self._families[name]

    def render(self) -> bytes:
        return b"".join(map(_render, self._families.values()))


def edges_of(histogram: Histogram) -> list[str]:
    return [*(str(bound).removesuffix(".0") for bound in histogram.bounds), "+Inf"]


def _render(family: Metric) -> bytes:
    text = generate_latest(_Only(family))
    if family.type != "counter":
        return text
    # The library adds _total to the two lines above a counter. Triton's names have none.
    return text.replace(f" {family.name}_total ".encode(), f" {family.name} ".encode(), 2)


@dataclass
class _Only(Collector):
    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]
