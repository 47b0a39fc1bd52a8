import pytest
import torch

from tests.support.kernels import TOLERANCE, randn

# isort: split
from stoker.layers.formats import quantize_per_channel, quantize_per_tensor
from stoker.layers.source import RandomSource
from stoker.ops.cuda.linear import site_of
from stoker.ops.cuda.tactics import Tactic
from stoker.ops.cuda.trials import relative_error
from stoker.ops.reference import ReferenceOps

HIDDEN, SIZE = 80, 48


def mixture(ops, form, num_experts, top_k):
    source = RandomSource(ops.device, ops.dtype)
    names = list(map(str, range(num_experts)))
    mlp_in, mlp_out = source.experts(names, ("gate", "up", "down"), SIZE, HIDDEN, "silu")
    for linear in (mlp_in, mlp_out):
        if form == "fp8":
            quantize_per_tensor(linear, torch.tensor(20.0, device=ops.device))
        elif form == "fp8_pc_pt":
            quantize_per_channel(linear)
    if form == "fp8":
        mlp_in.output_format = mlp_out.input_format
    router = source.router("router", num_experts, HIDDEN, top_k, top_k == 2)
    if ops.device.type == "cpu":  # Which has no cuBLAS to widen a product.
        ops.tactics.force(site_of(router.gate, ops.dtype), Tactic("skinny", 64, 16, 128))
    return router, mlp_in, mlp_out


@pytest.mark.parametrize(
    ("form", "tokens", "num_experts", "top_k"),
    [
        ("plain", 1, 6, 3),
        ("plain", 200, 3, 2),
        ("plain", 30, 9, 2),
        ("fp8", 20, 5, 2),
        ("fp8_pc_pt", 7, 4, 1),
    ],
)
def test_experts_equal_the_reference(ops, form, tokens, num_experts, top_k):
    layers, x = mixture(ops, form, num_experts, top_k), randn(ops, tokens, HIDDEN)
    wanted = ReferenceOps(ops.device, ops.dtype).experts(x, *layers)
    tolerance = 2 * TOLERANCE[ops.dtype] if form == "plain" else 0.02
    assert relative_error(ops.experts(x, *layers).float().sum(0), wanted) < tolerance


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_padding_that_is_not_finite_harms_no_other_token(ops):
    layers, x = mixture(ops, "plain", 4, 2), randn(ops, 20, HIDDEN)
    wanted = ReferenceOps(ops.device, ops.dtype).experts(x[:2], *layers)
    x[2:], x[5] = torch.nan, torch.inf
    got = ops.experts(x, *layers).float().sum(0)[:2]
    assert relative_error(got, wanted) < 2 * TOLERANCE[ops.dtype]
