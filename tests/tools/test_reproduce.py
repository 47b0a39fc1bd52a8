"""The scripts in benchmarks/, run on a tiny model so that a fault shows before a GPU is rented."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

BENCHMARKS = Path(__file__).resolve().parents[2] / "benchmarks"
TINY = BENCHMARKS / "configs" / "tiny"


def run(script, *arguments):
    command = [sys.executable, BENCHMARKS / script, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_rows_are_measured_appended_and_drawn(tmp_path):
    results, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    results.write_text('[{"row": "fp8-one-user", "run": "earlier", "value": 1}]')
    rows = ["start-warm", "*-256", "fp8", "--count", "3", "--shrink", "64", "--checked"]
    done = run("reproduce.py", *rows, "--model", TINY, "--output", results)
    assert done.returncode == 0, done.stdout + done.stderr

    earlier, *entries = json.loads(results.read_text())
    by_row = {entry["row"]: entry for entry in entries}
    served, in_process = by_row["http-256"], by_row["fp8-256-users"]
    assert earlier["run"] == "earlier"
    for count in ("input_tokens", "output_tokens"):  # The made-up tokenizer keeps lengths exact.
        assert served["result"][count] == in_process["result"][count] == 6
        assert by_row["grpc-256"]["result"][count] == 6
    assert by_row["http-over-in-process"]["value"] == served["value"] / in_process["value"]
    assert by_row["grpc-over-http"]["value"] == by_row["grpc-256"]["value"] / served["value"]
    assert by_row["fp8-sampled"]["result"]["top_p"] == 0.95
    assert in_process["setup"]["engine"]["kv_cache_dtype"] == "fp8"

    results.write_text(json.dumps([entry | {"card": "H100 <SXM>"} for entry in entries]))
    assert run("draw_chart.py", results, chart).returncode == 0
    labels = list(ElementTree.parse(chart).getroot().itertext())
    assert "FP8, 128/128" in labels and "28,312 TensorRT-LLM" in labels


@pytest.mark.skipif(torch.cuda.is_available(), reason="the check passes on a GPU")
def test_nothing_is_measured_unless_the_reference_matched(tmp_path):
    done = run("reproduce.py", "bf16", "--model", TINY, "--output", tmp_path / "results.json")
    assert "has not matched the reference" in done.stderr
    assert not (tmp_path / "results.json").exists()
