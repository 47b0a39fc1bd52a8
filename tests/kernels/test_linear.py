import pytest
import torch

from tests.support.kernels import (
    DEVICE,
    FP8_TOLERANCE,
    TOLERANCE,
    make_ops,
    randn,
    random_linear,
    static_fp8,
)

# isort: split
from stoker.ops.cuda.linear import CUBLAS, default_tactic, site_of
from stoker.ops.cuda.tactics import Tactic
from stoker.ops.cuda.trials import linear_input, relative_error
from stoker.ops.fp8 import real_values
from stoker.ops.reference import ReferenceOps

ENDINGS = {
    "plain": {},
    "swiglu": {"activation": "silu", "gated": True},
    "gelu": {"activation": "gelu"},
    "gelu_tanh": {"activation": "gelu_tanh"},
    "relu": {"activation": "relu"},
    "to-norm": {"reader": "norm"},
    "to-sampler": {"reader": "sampler"},
}


def tactics_for(ops, linear):
    early = int(ops.gpu.hopper)
    yield 1, Tactic("gemv", 1, 4, 128, 1, prefetch=early * 4096)
    parts = 3 if linear.reader == "norm" else 1
    yield 21, Tactic("skinny", 16, 64, 64, 4, 3, parts, prefetch=early * 1024)
    has_tma = ops.gpu.hopper or DEVICE.type == "cpu"
    if has_tma and linear.reader != "sampler" and ops.dtype != torch.float32:
        yield 150, Tactic("tiled", 128, 256, 64, 8, 3)
        # Of four parts, the last lies wholly past the inputs' end.
        yield 70, Tactic("tiled", 64, 64, 64, 4, 3, 4 if parts > 1 else 1, prefetch=early * 1024)
    # A CPU has neither cuBLAS's FP8 nor its float32 output.
    on_cpu_too = linear.weight_scale is None and linear.reader != "sampler"
    tactic = default_tactic(ops.gpu, linear, ops.dtype, 100)
    if DEVICE.type == "cuda" or tactic != CUBLAS or on_cpu_too:
        yield 100, tactic


@pytest.mark.parametrize(
    ("ending", "form"),
    [(ending, "plain") for ending in ENDINGS]
    + [(ending, form) for ending in ("swiglu", "to-norm") for form in ("fp8", "fp8_pc_pt")],
)
def test_each_kernel_matches_the_reference(ops, ending, form):
    # No size is a multiple of a tile.
    linear = random_linear(ops, 288, 336, form, **ENDINGS[ending])
    if ending not in ("to-sampler", "plain") and (ending, form) != ("to-norm", "plain"):
        linear.bias = randn(ops, 288)
    if form == "fp8" and ending == "swiglu":
        linear.output_format = static_fp8()
    tolerance = TOLERANCE[ops.dtype]
    if form != "plain" and (DEVICE.type == "cuda" or ops.dtype == torch.float32):
        tolerance = max(tolerance, 3e-3)  # FP8 products are summed in fewer bits.
    if form == "fp8_pc_pt" and DEVICE.type == "cuda":
        tolerance = TOLERANCE[torch.bfloat16]  # The library's product passes through it.
    for rows, tactic in tactics_for(ops, linear):
        ops.tactics.force(site_of(linear, ops.dtype), tactic)
        x = linear_input(ops, linear, rows)
        wanted = ReferenceOps(ops.device, ops.dtype).linear(x, linear)
        error = relative_error(ops.linear(x, linear), wanted)
        assert error < (FP8_TOLERANCE if linear.output_format else tolerance), tactic
        if linear.reader == "norm":
            residual = randn(ops, rows, 288)
            wanted = wanted.float() + residual
            delta = ops.linear_onto(x, linear, residual)
            got = residual if delta is None else real_values(delta) + residual
            assert relative_error(got, wanted) < tolerance, tactic


@pytest.mark.parametrize("form", ["fp8", "fp8_pc_pt"])
def test_inputs_that_arrive_unquantized_round_as_the_reference_does(ops, form):
    linear = random_linear(ops, 50, 72, form)
    x = randn(ops, 3, 72) * torch.tensor([[0.0], [1.0], [100.0]], device=DEVICE).to(ops.dtype)
    wanted = ReferenceOps(ops.device, ops.dtype).linear(x, linear)
    assert relative_error(ops.linear(x, linear), wanted) < max(TOLERANCE[ops.dtype], 1e-3)


def test_one_row_of_the_largest_fp8_values_does_not_overflow(ops):
    linear = random_linear(ops, 8, 8192, "plain")
    linear.weight = torch.full((8, 8192), 448.0, device=DEVICE).to(torch.float8_e4m3fn)
    linear.weight_scale, linear.input_format = static_fp8(2**-20).scale, static_fp8(1.0)
    ops.tactics.force(site_of(linear, ops.dtype), Tactic("gemv", 1, 4, 256, 1))
    y = ops.linear(torch.full((1, 8192), 448.0, device=DEVICE, dtype=ops.dtype), linear)
    assert y[0].tolist() == pytest.approx([448 * 448 * 8192 / 2**20] * 8, rel=0.01)


def test_float16_parts_may_each_pass_its_range():
    ops = make_ops(torch.float16)
    if DEVICE.type == "cuda" and not ops.gpu.hopper:
        pytest.skip("needs Hopper")
    linear = random_linear(ops, 16, 4096, "plain", reader="norm")
    linear.weight[:, :2048], linear.weight[:, 2048:] = 2, -1.9375
    ops.tactics.force(site_of(linear, ops.dtype), Tactic("tiled", 64, 64, 128, 4, 6, 2))
    y = ops.linear(torch.full((40, 4096), 32.0, device=DEVICE, dtype=ops.dtype), linear)
    assert real_values(y).unique().tolist() == [4096]
