"""Draw Stoker's figures beside the published ones and the card's limits.

    python benchmarks/draw_chart.py results.json docs/performance.svg

Each row's newest H100 result counts, since the published figures are an H100's.
"""

import argparse
from html import escape
from pathlib import Path

from figures import ROWS, Row
from results import Entry, read_results
from stoker.tools.bench.report import number

WIDTH, TOP, ROW_HEIGHT = 860, 92, 46
BARS_LEFT, BARS_WIDTH = 190, 520
OURS, THEIRS, TRACK = "#d9590b", "#7d8794", "#eef0f3"
INK, SOFT = "#1c2128", "#5b6572"
ORDER = ("throughput", "user_rate", "first_token")


def text(x: float, y: float, content: str, color: str = INK, **attributes: object) -> str:
    extra = "".join(f' {name.replace("_", "-")}="{value}"' for name, value in attributes.items())
    return f'<text x="{x:.0f}" y="{y}" fill="{color}"{extra}>{escape(content)}</text>'


def box(x: float, y: float, width: float, height: float, color: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{height}" rx="2" fill="{color}"/>'


def draw_row(top: int, row: Row, entry: Entry) -> list[str]:
    limit = entry["limit"]
    parts = [
        text(BARS_LEFT - 12, top + 15, row.title, text_anchor="end"),
        text(BARS_LEFT - 12, top + 30, entry["unit"], SOFT, text_anchor="end", font_size=11),
        box(BARS_LEFT, top, BARS_WIDTH, 34, TRACK),
        text(WIDTH - 20, top + 21, number(limit), SOFT, text_anchor="end"),
    ]
    bars = [(entry["value"], OURS, ""), (row.published, THEIRS, f" {row.source}")]
    for index, (value, color, source) in enumerate(bars):
        if value is None:
            continue
        width = BARS_WIDTH * (limit / value if row.metric == "first_token" else value / limit)
        y, label = top + 2 + 16 * index, number(value) + source
        parts.append(box(BARS_LEFT, y, width, 14, color))
        parts.append(text(BARS_LEFT + width + 6, y + 11, label, font_size=12))
    return parts


def draw(entries: list[Entry]) -> str:
    newest = {e["row"]: e for e in entries if "limit" in e and "H100" in e["card"]}
    rows = [row for row in ROWS if row.name in newest and row.published]
    if not rows:
        raise SystemExit("The results hold no H100 figure that has a published counterpart.")
    rows.sort(key=lambda row: (ORDER.index(row.metric), row.group != "fp8", row.group, row.lengths))
    first = newest[rows[0].name]
    height = TOP + ROW_HEIGHT * len(rows) + 8
    title = f"One {first['card']}, with {first['setup']['model']} where no model is named"
    parts = [
        box(0, 0, WIDTH, height, "#fff"),
        text(20, 30, title, font_size=17, font_weight=600),
        text(20, 50, "Bars are shares of the card's limit: longer is faster.", SOFT),
        box(BARS_LEFT, 66, 12, 12, OURS),
        text(BARS_LEFT + 18, 77, "Stoker, random weights"),
        box(BARS_LEFT + 210, 66, 12, 12, THEIRS),
        text(BARS_LEFT + 228, 77, "Best published, real weights"),
        text(WIDTH - 20, 77, "Limit", SOFT, text_anchor="end"),
    ]
    for index, row in enumerate(rows):
        parts += draw_row(TOP + ROW_HEIGHT * index, row, newest[row.name])
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" '
            f'width="{WIDTH}" font-family="system-ui, sans-serif" font-size="13" role="img">',
            f"<title>{escape(title)}</title>",
            *parts,
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path, nargs="?", default=Path("docs/performance.svg"))
    arguments = parser.parse_args()
    arguments.chart.write_text(draw(read_results(arguments.results)), encoding="utf-8")
