"""The soak's short form."""

import json
import subprocess
import sys
from pathlib import Path

SOAK = Path(__file__).parents[2] / "benchmarks" / "soak.py"


def test_every_request_ends_well_under_overload_rubbish_and_a_killed_engine(scripted):
    flags = ("--seconds", "3", "--kills", "1", "--batch", "4", "--max-seq-len", "1024")
    command = [sys.executable, SOAK, scripted, *flags, "--device", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=250)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    # Three seconds are all warm-up, so only the long form can judge memory.
    assert [problem for problem in report["problems"] if "grew" not in problem] == []
    assert {"right", "malformed", "engines killed"} <= report["outcomes"].keys()
