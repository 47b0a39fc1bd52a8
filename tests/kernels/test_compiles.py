import contextlib
import json
import os
import subprocess
import sys
import threading
from functools import cached_property
from types import SimpleNamespace

import pytest

import tests.support.kernels  # noqa: F401

# isort: split
from stoker.checkpoint.manifest import open_engine, seal
from stoker.checkpoint.signing import load_signer
from stoker.core.config import EngineConfig
from stoker.core.errors import ModelError
from stoker.ops.cuda import gpu
from stoker.ops.cuda.kernel_cache import prune
from stoker.worker.blueprint import read_blueprint
from stoker.worker.engine_kernels import install_kernels
from tests.support.commands import stoker, write_keys

KERNELS = {"gemv", "skinny_gemm", "decode", "merge", "store_kv", "prompt", "add_norm", "sample"}


def run_module(pytestconfig, *arguments, **variables):
    """Its lines of output, from a process in which Triton compiles instead of interpreting."""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"} | variables
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(
        command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def compile_apart(pytestconfig, program, *arguments):
    module = f"tests.support.{program}"
    lines = run_module(pytestconfig, module, *arguments, TRITON_DISABLE_LINE_INFO="1")  # Quicker.
    return json.loads(lines[-1])


# sm_86 has the least shared memory, and 16-bit tiles need the most.
STEPS = ["sm_80:bf16", "sm_86:bf16", *(f"sm_{n}:fp8" for n in (89, 90, 100, 120))]


@pytest.fixture(scope="module")
def compiled_steps(pytestconfig):
    return compile_apart(pytestconfig, "cross_compile", *STEPS)


@pytest.mark.parametrize("case", STEPS)
def test_a_step_compiles_within_the_cards_shared_memory(case, compiled_steps):
    report, card = compiled_steps[case], case.partition(":")[0]

    assert report["targets"] == [card]
    assert None not in report["kernels"], "a kernel failed to compile"
    names, shared, starts_early = zip(*report["kernels"], strict=True)
    assert set(names) >= KERNELS
    assert max(shared) <= report["limit"]
    assert any(starts_early) == ("tiled_gemm" in names) == (card == "sm_90")


@pytest.mark.parametrize("card", ["sm_86", "sm_90"])
def test_what_plain_llama_leaves_out_compiles(card, pytestconfig):
    kernels = compile_apart(pytestconfig, "compile_extras", card)
    assert None not in kernels, "a kernel failed to compile"
    assert {name for name, _ in kernels} >= {
        "shrink",
        "expand",
        "apply_masks",
        "norm_heads",
        "sorted_gemm" if card == "sm_90" else "grouped_gemm",
    }
    assert all(fits for _, fits in kernels)


def test_other_families_compile_at_their_real_sizes(pytestconfig):
    kernels = compile_apart(pytestconfig, "compile_families", "sm_90")
    assert None not in kernels, "a kernel failed to compile"
    assert {name for name, _ in kernels} >= {
        "latent_decode",
        "latent_prompt",
        "delta_chunks",
        "pair_gemv",
        "grouped_gemm",
        "sorted_gemm",
        "sorted_packed_gemm",
        "route",
    }
    assert all(fits for _, fits in kernels)


def test_narrow_formats_compile_to_the_tensor_cores_that_they_are_for(pytestconfig):
    cases = "sm_90 int4:1,64,2048 int8:1 w4a8:16 w8a8:16 sm_100 nvfp4-native:16"
    lines = run_module(pytestconfig, "tests.support.compile_formats", *cases.split())
    kernels = {(x["case"], x["name"]): x for x in map(json.loads, lines)}
    assert all(kernel["fits"] and not kernel["flushes_subnormals"] for kernel in kernels.values())
    assert not any(x["moves_bytes"] for x in kernels.values())
    assert {("int8:1", "packed_gemv"), ("int4:2048", "widen")} <= kernels.keys()
    for key, operands in {
        ("int4:1", "lane_gemv"): "bf16.bf16",
        ("int4:64", "packed_gemm"): "bf16.bf16",
        ("w4a8:16", "packed_gemm"): "e4m3.e4m3",
        ("w8a8:16", "skinny_gemm"): "s8.s8",
        ("nvfp4-native:16", "fp4_gemm"): "mxf4nvf4.block_scale",
    }.items():
        assert operands in kernels[key]["products"][0]


def test_a_trusted_engine_compiles_nothing_in_a_new_process(tiny_llama, tmp_path, pytestconfig):
    def start(*arguments, cache):
        module = "tests.support.absent_start"
        lines = run_module(pytestconfig, module, engine, *arguments, TRITON_CACHE_DIR=str(cache))
        return json.loads(lines[-1])

    engine = tmp_path / "engine"
    limits = ("--max_batch_size", 1, "--max_num_tokens", 1, "--dtype", "bfloat16")
    stoker("build", "--model_dir", tiny_llama, "--output_dir", engine, "--device", "cpu", *limits)
    first = start(cache=engine / "kernels")
    prune(engine / "kernels")
    seal(engine, open_engine(engine).manifest, None)

    assert first["compiled"] > 10
    assert start("trust", cache=tmp_path / "cache") == {"compiled": 0, "found": first["compiled"]}


@pytest.mark.parametrize("trust", [{}, {"trust_engine": True}, {"verify_key": "key.pub"}])
def test_only_a_trusted_engines_kernels_reach_the_cache(tiny_llama, tmp_path, monkeypatch, trust):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    stoker("build", "--model_dir", tiny_llama, "--output_dir", "engine", "--device", "cpu")
    kernel = tmp_path / "engine/kernels/KEY/gemv.cubin"
    kernel.parent.mkdir(parents=True)
    kernel.write_bytes(b"code")
    seal(tmp_path / "engine", open_engine("engine").manifest, load_signer(write_keys(tmp_path)[0]))

    blueprint = read_blueprint(EngineConfig(model="engine", **trust))
    install_kernels(blueprint)
    assert [path.read_bytes() for path in tmp_path.glob("cache/*/*")] == [b"code"] * len(trust)
    if trust:  # Not even if it changes between the check and its use.
        kernel.write_bytes(b"evil")
        with pytest.raises(ModelError, match=r"gemv\.cubin has changed"):
            install_kernels(blueprint)


def test_kernels_keep_their_own_launchers_though_all_share_one_module(monkeypatch):
    """Python fills the same module again for each extension of one name."""
    module, both_imported = SimpleNamespace(), threading.Barrier(2, timeout=0.2)

    def make_launcher(source, metadata):
        module.launch = source
        with contextlib.suppress(threading.BrokenBarrierError):
            both_imported.wait()
        return module.launch

    class Kernel:
        metadata = SimpleNamespace(shared=0)

        def __init__(self, src):
            self.src = src

        @cached_property
        def run(self):
            return make_launcher(self.src, self.metadata)

    driver = SimpleNamespace(active=SimpleNamespace(launcher_cls=make_launcher))
    monkeypatch.setattr(gpu.triton.runtime, "driver", driver)
    kernels = [Kernel("first"), Kernel("second")]
    gpu.Gpu("card", (9, 0), 1, 1).load(kernels)
    assert [vars(kernel)["run"] for kernel in kernels] == ["first", "second"]
