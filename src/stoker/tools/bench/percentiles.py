"""The summary of many latencies."""

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike


class Percentiles(Struct, frozen=True):
    """In milliseconds."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float


def percentiles_ms(seconds: ArrayLike) -> Percentiles | None:
    milliseconds = np.asarray(seconds, dtype=np.float64) * 1e3
    if not milliseconds.size:
        return None
    p50, p90, p99, longest = np.percentile(milliseconds, [50, 90, 99, 100]).tolist()
    return Percentiles(float(milliseconds.mean()), p50, p90, p99, longest)
