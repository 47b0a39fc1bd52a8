import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("tests.support.kernels")

KERNELS = {"gemv", "skinny_gemm", "decode", "merge", "store_kv", "prompt", "add_norm", "sample"}


def compile_apart(pytestconfig, program, *arguments):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", f"tests.support.{program}", *arguments]
    done = subprocess.run(
        command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


# sm_86 has the least shared memory, and 16-bit tiles need the most.
@pytest.mark.parametrize(
    ("card", "form"),
    [("sm_80", "bf16"), ("sm_86", "bf16")] + [(f"sm_{n}", "fp8") for n in (89, 90, 100, 120)],
)
def test_a_step_compiles_within_the_cards_shared_memory(card, form, pytestconfig):
    report = compile_apart(pytestconfig, "cross_compile", card, form)

    assert None not in report["kernels"], "a kernel failed to compile"
    names, shared, starts_early = zip(*report["kernels"], strict=True)
    assert set(names) >= KERNELS
    assert max(shared) <= report["limit"]
    assert any(starts_early) == ("tiled_gemm" in names) == (card == "sm_90")


@pytest.mark.parametrize("card", ["sm_86", "sm_90"])
def test_trees_adapters_and_masks_compile(card, pytestconfig):
    kernels = compile_apart(pytestconfig, "compile_extras", card)
    assert None not in kernels, "a kernel failed to compile"
    assert {name for name, fits in kernels if fits} >= {"prompt", "shrink", "expand", "apply_masks"}
    assert all(fits for _, fits in kernels)
