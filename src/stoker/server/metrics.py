"""Prometheus metrics, counted once however many front ends there are.

Each front end writes its own row of a file that all of them map, and a scrape adds up the rows.
Gauges and token counts come from the engine.
"""

import itertools
import mmap
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from stoker.api.generation import Generation
from stoker.core.status import EngineInfo, EngineStats
from stoker.engine.wire import Wiring

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_OUTCOMES = ("stop", "length", "cancelled", "error", "rejected")
_BOUNDS_SECONDS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1.0, 2.5, 5.0, 10.0, 25.0, 60.0, 120.0, 300.0, 600.0),
)
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to its first token.",
    "time_per_output_token_seconds": "A request's mean time between tokens.",
    "request_duration_seconds": "From a request's arrival to its end.",
}
# A row holds the outcomes and then, for each histogram, its buckets, the overflow and the sum.
_HISTOGRAM_WIDTH = len(_BOUNDS_SECONDS) + 2
_OFFSETS = {name: len(_OUTCOMES) + i * _HISTOGRAM_WIDTH for i, name in enumerate(_HISTOGRAMS)}
_ROW_WIDTH = len(_OUTCOMES) + len(_HISTOGRAMS) * _HISTOGRAM_WIDTH


def create_counters(wiring: Wiring) -> None:
    _counters_path(wiring).write_bytes(bytes(8 * _ROW_WIDTH * wiring.num_frontends))


def _counters_path(wiring: Wiring) -> Path:
    return Path(wiring.folder, "counters")


class Metrics:
    def __init__(self, wiring: Wiring, index: int, model_name: str) -> None:
        with _counters_path(wiring).open("r+b") as file:
            self._cells = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        self._row = self._cells[index * _ROW_WIDTH : (index + 1) * _ROW_WIDTH]
        self._model_name = model_name

    def count_rejection(self) -> None:
        self._row[_OUTCOMES.index("rejected")] += 1

    def count_generation(self, generation: Generation) -> None:
        outcome = generation.finish_reason or "error"
        self._row[_OUTCOMES.index(outcome)] += 1
        first, last = generation.first_token_time, generation.finish_time
        if first is None or last is None:
            return
        self._observe("time_to_first_token_seconds", first - generation.arrival_time)
        if outcome in ("stop", "length"):
            self._observe("request_duration_seconds", last - generation.arrival_time)
            if num_gaps := len(generation.token_ids) - 1:
                self._observe("time_per_output_token_seconds", (last - first) / num_gaps)

    def render(self, info: EngineInfo, stats: EngineStats) -> bytes:
        families = [*self._request_families(), *self._engine_families(info, stats)]
        return generate_latest(_Families(families))

    def _observe(self, name: str, seconds: float) -> None:
        offset = _OFFSETS[name]
        self._row[offset + bisect_left(_BOUNDS_SECONDS, seconds)] += 1
        self._row[offset + _HISTOGRAM_WIDTH - 1] += seconds

    def _request_families(self) -> Iterator[Metric]:
        totals = [sum(self._cells[column::_ROW_WIDTH]) for column in range(_ROW_WIDTH)]
        requests = CounterMetricFamily(
            "stoker_requests", "Requests that have ended.", labels=["model_name", "outcome"]
        )
        for outcome, total in zip(_OUTCOMES, totals, strict=False):
            requests.add_metric([self._model_name, outcome], total)
        yield requests
        edges = [*map(str, _BOUNDS_SECONDS), "+Inf"]
        for name, description in _HISTOGRAMS.items():
            *counts, total = totals[_OFFSETS[name] : _OFFSETS[name] + _HISTOGRAM_WIDTH]
            histogram = HistogramMetricFamily(f"stoker_{name}", description, labels=["model_name"])
            buckets = list(zip(edges, itertools.accumulate(counts), strict=True))
            histogram.add_metric([self._model_name], buckets, total)
            yield histogram

    def _engine_families(self, info: EngineInfo, stats: EngineStats) -> Iterator[Metric]:
        counters = (
            ("prompt_tokens", "Prompt tokens admitted.", stats.total_prompt_tokens),
            ("cached_tokens", "Prompt tokens found in the KV cache.", stats.total_cached_tokens),
            ("output_tokens", "Tokens generated.", stats.total_output_tokens),
            ("steps", "Steps that the engine has run.", stats.total_steps),
            ("pauses", "Sequences paused for lack of KV cache.", stats.total_pauses),
        )
        for name, description, total in counters:
            counter = CounterMetricFamily(f"stoker_{name}", description, labels=["model_name"])
            counter.add_metric([self._model_name], total)
            yield counter
        # Routers and autoscalers read vLLM's names by default.
        capacity = info.capacity
        used = stats.num_used_pages / capacity.num_pages
        yield self._gauge("vllm:num_requests_waiting", "Requests queued.", stats.num_waiting)
        yield self._gauge("vllm:num_requests_running", "Requests running.", stats.num_running)
        yield self._gauge("vllm:kv_cache_usage_perc", "Share of KV pages in use, 0 to 1.", used)
        yield self._gauge("vllm:gpu_cache_usage_perc", "Older name of kv_cache_usage_perc.", used)
        yield self._gauge(
            "vllm:cache_config_info",
            "The KV cache's shape, in the labels.",
            1,
            block_size=str(capacity.page_size),
            num_gpu_blocks=str(capacity.num_pages),
        )

    def _gauge(self, name: str, description: str, value: float, **labels: str) -> Metric:
        gauge = GaugeMetricFamily(name, description, labels=["model_name", *labels])
        gauge.add_metric([self._model_name, *labels.values()], value)
        return gauge


@dataclass
class _Families(Collector):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families
