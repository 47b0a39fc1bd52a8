"""One version of a model's counts, made once however many front ends there are.

Each front end writes its own row of a file that all of them map, and a reader adds up the rows.
"""

import mmap
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_NUM_RECENT = 256  # Samples of each stage that a front end keeps, for quantiles.

_row_width = 0


def _columns(count: int = 1) -> int:
    global _row_width
    _row_width += count
    return _row_width - count


@dataclass(frozen=True)
class Histogram:
    """Its columns are the buckets, the overflow and the sum."""

    bounds: Sequence[float]
    offset: int

    @classmethod
    def of(cls, *bounds: float) -> "Histogram":
        return cls(bounds, _columns(len(bounds) + 2))


_SECONDS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1.0, 2.5, 5.0, 10.0, 25.0, 60.0, 120.0, 300.0, 600.0),
)

# Of sequences.
OUTCOMES = {name: _columns() for name in ("stop", "length", "cancelled", "error", "rejected")}
FIRST_TOKEN_SECONDS = Histogram.of(*_SECONDS)
PER_TOKEN_SECONDS = Histogram.of(*_SECONDS)
DURATION_SECONDS = Histogram.of(*_SECONDS)
BETWEEN_TOKENS_MS = Histogram.of(1, 2, 3, 5, 7.5, 10, 15, 20, 30, 50, 75, 100, 200, 500, 1000, 5000)

# Of requests.
SUCCESSES, INFERENCES, FAILURE_US, LAST_INFERENCE_MS = (_columns() for _ in range(4))
FAILURES = {name: _columns() for name in ("REJECTED", "CANCELED", "BACKEND", "OTHER")}
OPEN = _columns()
PENDING = _columns()  # Submitted, and not yet scheduled.
HELD = _columns()  # Waiting for a swap of versions to end.
FIRST_RESPONSE_MS = Histogram.of(100, 500, 2000, 5000)
# The guides' alerts have their thresholds at 400 ms and at 500,000 us, so those are bounds.
FIRST_TOKEN_MS = Histogram.of(
    5, 10, 25, 50, 100, 200, 400, 750, 1500, 3000, 10_000, 30_000, 120_000
)
QUEUE_US = Histogram.of(100, 1e3, 5e3, 1e4, 5e4, 1e5, 2.5e5, 5e5, 1e6, 2.5e6, 1e7, 6e7)
INPUT_TOKENS = Histogram.of(10, 50, 100, 500, 1000)
OUTPUT_TOKENS = Histogram.of(10, 50, 100, 500, 1000)
# Each has a sum of microseconds, a count, and the latest samples.
STAGES = {
    name: _columns(2 + _NUM_RECENT)
    for name in ("request", "queue", "compute_input", "compute_infer", "compute_output")
}


def create_counters(path: Path, num_frontends: int) -> None:
    path.write_bytes(bytes(8 * _row_width * num_frontends))


class Counters:
    def __init__(self, path: Path, index: int) -> None:
        with path.open("r+b") as file:
            self._cells = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        self._row = self._cells[index * _row_width : (index + 1) * _row_width]
        self._table = np.asarray(self._cells).reshape(-1, _row_width)

    def add(self, column: int, amount: float = 1) -> None:
        self._row[column] += amount

    def set(self, column: int, value: float) -> None:
        self._row[column] = value

    def observe(self, histogram: Histogram, value: float, count: int = 1) -> None:
        self._row[histogram.offset + bisect_left(histogram.bounds, value)] += count
        self._row[histogram.offset + len(histogram.bounds) + 1] += value * count

    def observe_stage(self, stage: str, seconds: float) -> None:
        row, offset = self._row, STAGES[stage]
        row[offset + 2 + int(row[offset + 1]) % _NUM_RECENT] = seconds * 1e6
        row[offset] += seconds * 1e6
        row[offset + 1] += 1

    def total(self, column: int) -> float:
        return sum(self._cells[column::_row_width])

    def largest(self, column: int) -> float:
        return max(self._cells[column::_row_width])

    def buckets(self, histogram: Histogram) -> tuple[list[float], float]:
        """Cumulative counts, the overflow's last, and the sum."""
        columns = self._table[:, histogram.offset :][:, : len(histogram.bounds) + 2].sum(axis=0)
        return columns[:-1].cumsum().tolist(), float(columns[-1])

    def recent(self, stage: str) -> NDArray[np.float64]:
        rows = self._table[:, STAGES[stage] + 1 :]
        return np.concatenate([row[1 : 1 + min(int(row[0]), _NUM_RECENT)] for row in rows])
