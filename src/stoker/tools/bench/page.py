"""A sweep as one HTML page that needs no script, no font and no network."""

import math
from collections.abc import Callable
from html import escape

from stoker.tools.bench.load import LoadResult, Sweep
from stoker.tools.bench.percentiles import Percentiles
from stoker.tools.bench.report import load_warnings, number

_WIDTH, _HEIGHT = 520, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 492, 18, 292  # The edges of the plot within a chart.

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2128; --soft: #5b6572; --rule: #dde1e6;
  --page: #fff; --p50: #1f66c1; --p99: #c2570c; }
@media (prefers-color-scheme: dark) { :root { --ink: #e6e9ed; --soft: #9aa4b1; --rule: #30363d;
  --page: #11151a; --p50: #6cb0ff; --p99: #ffa657; } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--page);
  max-width: 1100px; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.4rem; margin: 0; overflow-wrap: anywhere; }
p { color: var(--soft); margin: .4rem 0; overflow-wrap: anywhere; }
.charts { display: flex; flex-wrap: wrap; gap: 1.5rem; margin: 1.5rem 0; }
figure { flex: 1 1 380px; margin: 0; }
figcaption { font-weight: 600; }
figcaption span { font-weight: 400; margin-left: .8rem; }
svg { width: 100%; font-size: 12px; }
svg text { fill: var(--soft); }
svg line { stroke: var(--rule); }
svg .level { fill: var(--ink); stroke: var(--page); stroke-width: 3; paint-order: stroke; }
polyline { fill: none; stroke: currentColor; stroke-width: 2; }
circle { fill: currentColor; }
.p50 { color: var(--p50); }
.p99, .warning { color: var(--p99); }
.p99 polyline { stroke-dasharray: 5 4; }
.scroll { overflow-x: auto; margin-bottom: 1rem; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { text-align: right; padding: .35rem .6rem; border-bottom: 1px solid var(--rule); }
th { vertical-align: bottom; }
td { white-space: nowrap; }
tr > :first-child { text-align: left; }
"""

_COLUMNS: dict[str, Callable[[LoadResult], str]] = {
    "Load": lambda level: level.label,
    "Requests": lambda level: f"{level.num_requests:,}",
    "Failed": lambda level: f"{sum(level.errors.values()):,}",
    "Output tokens/s": lambda level: number(level.output_tokens_per_s),
    "Requests/s": lambda level: number(level.requests_per_s),
    "Goodput, requests/s": lambda level: number(level.goodput_requests_per_s),
    "First token, ms<br>p50 / p90 / p99": lambda level: _triple(level.first_token_ms),
    "Between tokens, ms<br>p50 / p90 / p99": lambda level: _triple(level.between_tokens_ms),
    "Cache hits": lambda level: (
        "unknown"
        if level.cached_tokens is None
        else f"{level.cached_tokens / max(level.input_tokens, 1):.0%}"
    ),
}


def render_page(sweep: Sweep) -> str:
    levels = sorted(sweep.levels, key=lambda level: level.concurrency or level.rate or 0)
    title = escape(f"Latency and throughput of {sweep.model}")
    heads = "".join(f"<th>{head}</th>" for head in _COLUMNS)
    rows = "".join(
        f"<tr>{''.join(f'<td>{cell(level)}</td>' for cell in _COLUMNS.values())}</tr>\n"
        for level in levels
    )
    warnings = "".join(
        f'<p class="warning">{level.label}: {escape(warning)}</p>\n'
        for level in levels
        for warning in load_warnings(level)
    )
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{_STYLE}</style>
<h1>{title}</h1>
<p>{escape(sweep.url)} &middot; {escape(sweep.workload)}
&middot; temperature {sweep.temperature:g}</p>
<div class="charts">
{_chart("First token", [(level, level.first_token_ms) for level in levels])}
{_chart("Between tokens", [(level, level.between_tokens_ms) for level in levels])}
</div>
<div class="scroll"><table>
<tr>{heads}</tr>
{rows}</table></div>
{warnings}<p>Goodput counts requests with a first token within
{sweep.objectives.first_token_ms:g} ms and a mean of at most {sweep.objectives.per_token_ms:g} ms
for each later token. Measured by <code>stoker bench serve</code>.</p>
</html>
"""


def _triple(summary: Percentiles | None) -> str:
    return " / ".join(map(number, (summary.p50, summary.p90, summary.p99))) if summary else "none"


def _chart(title: str, series: list[tuple[LoadResult, Percentiles | None]]) -> str:
    points = [(level, summary) for level, summary in series if summary]
    if not points:
        return ""
    x_ticks = _ticks(max(level.output_tokens_per_s for level, _ in points))
    y_ticks = _ticks(max(summary.p99 for _, summary in points))

    def x(tokens_per_s: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * tokens_per_s / x_ticks[-1], 1)

    def y(milliseconds: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * milliseconds / y_ticks[-1], 1)

    parts = [
        f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y(tick)}" y2="{y(tick)}"/>'
        + _text(_LEFT - 8, y(tick) + 4, f"{tick:,g}", "end")
        for tick in y_ticks
    ]
    parts += [_text(x(tick), _BOTTOM + 18, f"{tick:,g}", "middle") for tick in x_ticks]
    parts.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 8, "Output tokens a second", "middle"))
    for name in ("p99", "p50"):
        values = [(level, getattr(summary, name)) for level, summary in points]
        line = " ".join(f"{x(level.output_tokens_per_s)},{y(value)}" for level, value in values)
        dots = "".join(
            f'<circle cx="{x(level.output_tokens_per_s)}" cy="{y(value)}" r="4">'
            f"<title>{level.label}: {name} {number(value)} ms</title></circle>"
            for level, value in values
        )
        parts.append(f'<g class="{name}"><polyline points="{line}"/>{dots}</g>')
    labelled: list[tuple[float, float]] = []
    for level, summary in points:
        left, top = x(level.output_tokens_per_s), y(summary.p99) - 8
        if all(abs(left - a) > 56 or abs(top - b) > 13 for a, b in labelled):
            parts.append(_text(left, top, level.label, "middle", "level"))
            labelled.append((left, top))
    return (
        f"<figure><figcaption>{title}, ms"
        '<span class="p50">&mdash; median</span><span class="p99">- - 99th percentile</span>'
        f'</figcaption><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="{title} against throughput">{"".join(parts)}</svg></figure>'
    )


def _text(x: float, y: float, text: str, anchor: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" class="{style}">{text}</text>'


def _ticks(largest: float) -> list[float]:
    """Round values from zero to `largest` or just past it."""
    largest = largest or 1.0
    power = 10 ** math.floor(math.log10(largest / 5))
    step = next(power * size for size in (1, 2, 5, 10, 20) if power * size * 6 >= largest)
    return [step * index for index in range(math.ceil(largest / step) + 1)]
