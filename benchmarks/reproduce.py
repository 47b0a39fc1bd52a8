"""Reproduce the published GPU figures, with random weights of Llama 3.1 8B's shape.

    python benchmarks/reproduce.py --list
    python benchmarks/reproduce.py --short 'fp8-one-user*' fp8-128-128 bf16
    python benchmarks/reproduce.py fp8-1000-1000 --count 2000 --output results.json

First the GPU path is checked against the reference. Then each group of rows runs in a process of
its own, on one load of the model. A ratio appears once both of its rows have run.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from pathlib import Path

from figures import RATIOS, ROWS, Row
from groups import FORMATS, OTHER_MODELS, Run, run_group
from results import format_entry, read_results
from stoker import StokerError

HERE = Path(__file__).resolve().parent
# As the reference check names them.
TINY_FAMILIES = {"mixtral-8x7b": "mixtral", "qwen3-30b-a3b": "qwen3-moe", "gpt-oss-20b": "gpt-oss"}
REFERENCE_CHECK = ["-q", "-m", "gpu", "tests/gpu/test_models.py", "-k"]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("rows", nargs="*", help="rows, groups or ratios, with wildcards (default: all)")
    add("--skip", action="append", default=[], metavar="ROW", help="leave these rows out")
    add("--list", action="store_true", help="show the chosen rows and stop")
    add("--short", action="store_true", help="use the short request counts")
    add("--count", action="append", default=[], metavar="[ROW=]N", help="set request counts")
    add("--output", type=Path, default=Path("results.json"), help="the JSON file to append to")
    add("--checked", action="store_true", help="the reference check has just passed on this code")
    add("--model", type=Path, default=HERE / "configs/llama-3.1-8b")
    add("--untuned-model", type=Path, default=HERE / "configs/qwen3-8b-as-llama")
    add("--set", action="append", default=[], metavar="NAME=N", help="e.g. max_num_tokens=4096")
    add("--shrink", type=int, default=1, metavar="N", help="divide lengths by N, for a dry run")
    add("--group", help=argparse.SUPPRESS)  # With --run, what a child process is to measure.
    add("--run", default=datetime.now(UTC).isoformat(timespec="seconds"), help=argparse.SUPPRESS)
    return parser


def matching(pattern: str) -> list[Row]:
    names = {n for r in RATIOS if pattern == r.name for n in (r.row, r.base)}
    rows = [
        row
        for row in ROWS
        if pattern == row.group or fnmatchcase(row.name, pattern) or row.name in names
    ]
    if not rows:
        sys.exit(f"No row matches {pattern!r}. See --list.")
    return rows


def choose_rows(patterns: list[str], skipped: list[str]) -> list[Row]:
    chosen = {row for pattern in patterns or ["*"] for row in matching(pattern)}
    chosen -= {row for pattern in skipped for row in matching(pattern)}
    return [row for row in ROWS if row in chosen]


def read_setting(flag: str, setting: str, default_name: str = "") -> tuple[str, int]:
    name, _, value = setting.rpartition("=")
    if not (name or default_name) or not value.isdecimal() or int(value) < 1:
        sys.exit(f"{flag} takes NAME=N with N above 0, not {setting!r}.")
    return name or default_name, int(value)


def plan_run(arguments: argparse.Namespace) -> Run:
    counts = {}
    for setting in arguments.count:
        pattern, count = read_setting("--count", setting, default_name="*")
        counts |= {row.name: count for row in matching(pattern)}
    return Run(
        name=arguments.run,
        output=arguments.output,
        model=arguments.model.resolve(),
        untuned_model=arguments.untuned_model.resolve(),
        short=arguments.short,
        counts=counts,
        shrink=max(arguments.shrink, 1),
        overrides=dict(read_setting("--set", setting) for setting in arguments.set),
    )


def check_reference(rows: list[Row]) -> None:
    formats = sorted({FORMATS.get(row.group, "fp8") for row in rows} - {"fp8"})
    tests = ["llama_8b_shape", *(f"(packed_8b_layers and {name})" for name in formats)]
    families = sorted({TINY_FAMILIES[row.group] for row in rows if row.group in OTHER_MODELS})
    tests += [f"(other_families and {name})" for name in families]
    command = [sys.executable, "-m", "pytest", *REFERENCE_CHECK, " or ".join(tests)]
    check = subprocess.run(command, cwd=HERE.parent, stdout=subprocess.PIPE, text=True)
    print(check.stdout, flush=True)
    # Without a GPU the tests are skipped, and pytest still exits with 0.
    if check.returncode or not re.search(r"\d+ passed", check.stdout):
        sys.exit("The GPU path has not matched the reference, so no speed would count.")


def run_groups(run: Run, rows: list[Row]) -> None:
    has_cold_start = any(row.name == "start-cold" for row in rows)
    with tempfile.TemporaryDirectory() as empty_cache:
        for group in dict.fromkeys(row.group for row in rows):
            environment = dict(os.environ)
            # The FP8 rows run the server's kernels, so they reuse what its cold start compiled.
            if has_cold_start and group in ("server", "fp8"):
                environment["TRITON_CACHE_DIR"] = empty_cache
            print(f"\n== {group}", flush=True)
            child = [sys.executable, __file__, *sys.argv[1:], "--group", group, "--run", run.name]
            subprocess.run(child, env=environment)


def summarize(run: Run, rows: list[Row]) -> None:
    entries = [entry for entry in read_results(run.output) if entry["run"] == run.name]
    by_name = {row.name: row for row in rows}
    print(f"\n== results, in {run.output}")
    for entry in entries:
        print(format_entry(entry, by_name.get(entry["row"])))
    if missing := by_name.keys() - {entry["row"] for entry in entries}:
        sys.exit(f"These rows failed: {', '.join(sorted(missing))}")


def main() -> None:
    arguments = make_parser().parse_intermixed_args()
    rows, run = choose_rows(arguments.rows, arguments.skip), plan_run(arguments)
    if arguments.list:
        for row in rows:
            lengths = "/".join(map(str, run.lengths(row)))
            print(f"{row.group:<14}{row.name:<24}{run.count(row):>7} x {lengths:<12}{row.title}")
        for ratio in RATIOS:
            print(f"{'ratio':<14}{ratio.name:<28}{ratio.row} / {ratio.base}")
    elif arguments.group:
        run_group(run, [row for row in rows if row.group == arguments.group])
    else:
        run.output.parent.mkdir(parents=True, exist_ok=True)
        try:
            read_results(run.output)
        except (OSError, json.JSONDecodeError) as error:
            sys.exit(f"Cannot append to {run.output}: {error}")
        if not arguments.checked:
            check_reference(rows)
        run_groups(run, rows)
        summarize(run, rows)


if __name__ == "__main__":
    try:
        main()
    except StokerError as error:
        sys.exit(f"error: {error}")
