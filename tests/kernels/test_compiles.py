import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("tests.support.kernels")

KERNELS = {"gemv", "skinny_gemm", "decode", "merge", "store_kv", "prompt", "add_norm", "sample"}


# sm_86 has the least shared memory, and 16-bit tiles need the most.
@pytest.mark.parametrize(
    ("card", "form"),
    [("sm_80", "bf16"), ("sm_86", "bf16")] + [(f"sm_{n}", "fp8") for n in (89, 90, 100, 120)],
)
def test_a_step_compiles_within_the_cards_shared_memory(card, form, pytestconfig):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.cross_compile", card, form]
    done = subprocess.run(
        command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout.splitlines()[-1])

    assert None not in report["kernels"], "a kernel failed to compile"
    names, shared, starts_early = zip(*report["kernels"], strict=True)
    assert set(names) >= KERNELS
    assert max(shared) <= report["limit"]
    assert any(starts_early) == ("tiled_gemm" in names) == (card == "sm_90")
