"""The results file: a JSON list that gains an entry, and prints it, as each row finishes."""

import json
from pathlib import Path
from typing import Any

import msgspec

from figures import RATIOS, UNITS, Row
from stoker.tools.bench.report import number

Entry = dict[str, Any]


def read_results(path: Path) -> list[Entry]:
    return json.loads(path.read_text()) if path.exists() else []


def record(
    path: Path, run: str, row: Row, value: float, limit: float | None = None, **details: Any
) -> None:
    """Add a row's figure, and each ratio that it completes within this run."""
    entry = {"row": row.name, "run": run, "value": value, "unit": UNITS[row.metric]}
    if limit:
        share = limit / value if row.metric == "first_token" else value / limit
        entry |= {"limit": limit, "share_of_limit": share}
    entries = [*read_results(path), entry | msgspec.to_builtins(details)]
    print(format_entry(entries[-1], row), flush=True)
    this_run = {entry["row"]: entry for entry in entries if entry["run"] == run}
    for ratio in RATIOS:
        terms = [this_run.get(name, {}).get(ratio.field) for name in (ratio.row, ratio.base)]
        if row.name in (ratio.row, ratio.base) and all(terms):
            entries.append(
                {"row": ratio.name, "run": run, "value": terms[0] / terms[1], "unit": "ratio"}
            )
            print(format_entry(entries[-1]), flush=True)
    # Renamed into place, so that a run stopped at any moment leaves the rows before it.
    scratch = path.with_name(f"{path.name}.new")
    scratch.write_text(json.dumps(entries, indent=1) + "\n")
    scratch.replace(path)


def format_entry(entry: Entry, row: Row | None = None) -> str:
    if row is None:
        return f"{entry['row']:<28}{entry['value']:>10.3f}"
    notes = []
    if "limit" in entry:
        notes.append(f"{entry['share_of_limit']:.1%} of the limit, {number(entry['limit'])}")
    if row.published:
        notes.append(f"published for an H100: {number(row.published)}")
    if note := entry.get("note"):
        notes.append(note)
    return f"{row.name:<28}{number(entry['value']):>10} {entry['unit']:<9} {'; '.join(notes)}"
