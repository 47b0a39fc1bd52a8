"""Results as text for a terminal, and as files."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from stoker.core.errors import ConfigError
from stoker.tools.bench.percentiles import Percentiles

if TYPE_CHECKING:
    from stoker.tools.bench.in_process import Measurement, Setup
    from stoker.tools.bench.load import LoadResult

_BUSY_CLIENT_SHARE = 0.9
_LEAST_TELLING_DURATION_S = 1.0  # In a shorter run, connecting alone keeps the client busy.


def number(value: float) -> str:
    """At least three significant digits, and no exponent."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def format_setup(setup: "Setup") -> str:
    engine = setup.engine
    weights = f"{'random ' if setup.random_weights else ''}{engine.quantization or engine.dtype}"
    versions = ", ".join(f"{name} {version}" for name, version in setup.versions.items())
    return (
        f"{setup.model}: {weights} weights, {engine.kv_cache_dtype} KV cache\n"
        f"{engine.device_name}; {versions}"
    )


def format_throughput(result: "Measurement") -> str:
    limit = result.limits.output_tokens_per_s if result.limits else None
    rows = [
        _beside_limit(label, result.output_tokens_per_s * factor, limit and limit * factor)
        for label, factor in (
            ("Output tokens/s", 1),
            ("All tokens/s", 1 + result.input_tokens / result.output_tokens),
            ("Requests/s", result.num_requests / result.output_tokens),
        )
    ]
    return _format_measurement(result, rows)


def format_latency(result: "Measurement") -> str:
    limits, rows = result.limits, []
    if rate := result.user_tokens_per_s:
        limit = limits.user_tokens_per_s if limits else None
        rows.append(_beside_limit("Tokens/s for each user", rate, limit))
    if first := result.first_token_ms:
        limit = limits.first_token_ms if limits else None
        rows.append(_beside_limit("First token, median ms", first.p50, limit, is_time=True))
    return _format_measurement(result, rows)


def format_load(result: "LoadResult") -> str:
    num_served = result.num_requests - sum(result.errors.values())
    good_share = result.goodput_requests_per_s * result.duration_s / result.num_requests
    rates = [
        ["", "Tokens/s", "Requests/s", ""],
        ["Throughput", number(result.output_tokens_per_s), number(result.requests_per_s), ""],
        [
            "Goodput",
            number(result.goodput_tokens_per_s),
            number(result.goodput_requests_per_s),
            f"{good_share:.0%} of requests",
        ],
    ]
    latencies = {
        "First token": result.first_token_ms,
        "Between tokens": result.between_tokens_ms,
        "Per token": result.per_token_ms,
        "Request": result.request_ms,
    }
    heading = f"{result.label}: {_describe_requests(num_served, result)}"
    if result.cached_tokens is not None:
        heading += f"; {result.cached_tokens:,} prompt tokens were cache hits"
    return "\n\n".join([heading, _table(rates), _latency_table(latencies), *load_warnings(result)])


def load_warnings(result: "LoadResult") -> list[str]:
    warnings = [f"{count:,} failed: {error}" for error, count in list(result.errors.items())[:5]]
    if not result.errors and result.output_tokens < result.asked_tokens:
        warnings.append(
            f"Outputs ended early: {result.output_tokens:,} tokens of the {result.asked_tokens:,} "
            "asked for. EOS, a grammar or the server's context cut them short."
        )
    if (
        result.client_cpu_share > _BUSY_CLIENT_SHARE
        and result.duration_s > _LEAST_TELLING_DURATION_S
    ):
        warnings.append(
            f"The load generator used {result.client_cpu_share:.0%} of a core and may have set "
            f"the pace. Raise --processes above {result.num_client_processes}."
        )
    return warnings


def check_writable(path: Path | None) -> None:
    """Fail before a long run rather than after it."""
    if path is None:
        return
    if path.is_dir() or not path.parent.is_dir():
        raise ConfigError(f"Cannot write {path}: name a file in a folder that exists.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ConfigError(f"Cannot write {path}: permission denied.")


def write_json(path: Path, report: object) -> None:
    write_text(path, msgspec.json.format(msgspec.json.encode(report)).decode() + "\n")


def write_text(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None


def _format_measurement(result: "Measurement", rows: list[list[str]]) -> str:
    load = f"{result.concurrency:,} at a time" if result.concurrency else "all queued at once"
    heading = (
        f"{_describe_requests(result.num_requests, result)}, {load}\n"
        f"{result.num_steps:,} steps, {result.num_pauses:,} pauses, "
        f"{result.cached_tokens:,} prompt tokens were cache hits"
    )
    if result.cached_tokens:
        heading += " (the limit assumes none)"
    latencies = {
        "First token": result.first_token_ms,
        "Per token": result.per_token_ms,
        "Request": result.request_ms,
    }
    figures = _table([["", "Measured", "Limit", "Share"], *rows])
    return "\n\n".join([heading, figures, _latency_table(latencies)])


def _describe_requests(count: int, result: "Measurement | LoadResult") -> str:
    return (
        f"{count:,} requests of {result.input_tokens / count:,.0f}/"
        f"{result.output_tokens / count:,.0f} tokens in {number(result.duration_s)} s"
    )


def _beside_limit(
    label: str, value: float, limit: float | None, *, is_time: bool = False
) -> list[str]:
    if not limit:
        return [label, number(value), "unknown", ""]
    share = limit / value if is_time else value / limit
    return [label, number(value), number(limit), f"{share:.0%}"]


def _latency_table(latencies: dict[str, Percentiles | None]) -> str:
    rows = [
        [label, *map(number, msgspec.structs.astuple(summary))]
        for label, summary in latencies.items()
        if summary
    ]
    return _table([["Milliseconds", *Percentiles.__struct_fields__], *rows])


def _table(rows: list[list[str]]) -> str:
    widths = [max(10, *map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join([label.ljust(22), *map(str.rjust, cells, widths[1:])]) for label, *cells in rows
    )
    return "\n".join(f"  {line}".rstrip() for line in lines)
