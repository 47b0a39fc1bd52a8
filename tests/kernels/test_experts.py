import re

import pytest
import torch

from tests.support.kernels import DEVICE, TOLERANCE, make_ops, randn

# isort: split
from stoker.core.schemes import SCHEMES
from stoker.layers.formats import (
    quantize_linear,
    quantize_per_channel,
    quantize_per_tensor,
    without_fp4_inputs,
)
from stoker.layers.source import RandomSource
from stoker.ops.cuda import experts
from stoker.ops.cuda.kernels.packed_gemm import fp4_widening
from stoker.ops.cuda.linear import site_of
from stoker.ops.cuda.tactics import Tactic
from stoker.ops.cuda.trials import relative_error
from stoker.ops.numbers import NUMBERS
from stoker.ops.operands import Router
from stoker.ops.reference import ReferenceOps, route

HIDDEN, SIZE = 80, 48


def mixture(ops, form, num_experts, top_k, hidden=HIDDEN, size=SIZE, activation="silu"):
    source = RandomSource(ops.device, ops.dtype)
    names = list(map(str, range(num_experts)))
    parts, bias = ("gate", "up", "down"), activation != "silu"
    mlp_in, mlp_out = source.experts(names, parts, size, hidden, activation, bias=bias)
    for linear in (mlp_in, mlp_out):
        if form == "fp8":
            quantize_per_tensor(linear, torch.tensor(20.0, device=ops.device))
        elif form == "fp8_pc_pt":
            quantize_per_channel(linear)
        elif form != "plain":
            quantize_linear(linear, without_fp4_inputs(SCHEMES[form]), None)
    if form == "fp8":
        mlp_in.output_format = mlp_out.input_format
    router = source.router("router", num_experts, hidden, top_k, top_k == 2)
    if ops.device.type == "cpu":  # Which has no cuBLAS to widen a product.
        ops.tactics.force(site_of(router.gate, ops.dtype), Tactic("skinny", 64, 16, 128))
    return router, mlp_in, mlp_out


@pytest.mark.parametrize(
    ("form", "tokens", "num_experts", "top_k"),
    [
        ("plain", 1, 6, 3),
        ("plain", 1, 8, 2),
        ("fp8", 1, 12, 3),
        ("fp8_pc_pt", 2, 16, 2),
        ("plain", 140, 2, 2),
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


@pytest.mark.parametrize("form", ["fp8_block", "int8_wo", "int4_wo", "w4a8_awq", "nvfp4", "mxfp4"])
def test_biased_and_clamped_experts_in_each_format(form):
    ops = make_ops(torch.bfloat16 if DEVICE.type == "cuda" else torch.float16)
    layers = mixture(ops, form, 3, 2, hidden=256, size=96, activation="clamped_silu")
    for tokens in (1, 9, 700) if DEVICE.type == "cuda" else (9,):
        x = 4 * randn(ops, tokens, 256)
        wanted = ReferenceOps(ops.device, ops.dtype).experts(x, *layers)
        tolerance = 0.05 if form in ("fp8_block", "w4a8_awq") else 2 * TOLERANCE[ops.dtype]
        assert relative_error(ops.experts(x, *layers).float().sum(0), wanted) < tolerance


def test_one_token_leaves_zeros_for_the_experts_of_other_ranks():
    ops, reference = make_ops(torch.float32), ReferenceOps(DEVICE, torch.float32)
    router, *layers = mixture(ops, "plain", 12, 3, activation="clamped_silu")
    chosen = torch.tensor([[24, 23, 11]], dtype=torch.int32, device=DEVICE)
    operands = randn(ops, 1, HIDDEN), randn(ops, 1, 3), chosen, router._replace(held=range(12, 24))
    assert experts.default_tactic(ops.gpu, layers[0], ops.dtype, 3).kernel == "pairs"
    got, wanted = (each.apply_experts(*operands, *layers) for each in (ops, reference))
    assert relative_error(got, wanted) < 1e-4


SORTED, GROUPED = Tactic("sorted", 64, 64, 128, 4, 2), Tactic("grouped", 16, 64, 128, 4, 2)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Padding holds anything.
@pytest.mark.parametrize(
    ("form", "tactics"),
    [
        *((form, (SORTED, SORTED)) for form in ("fp8", "fp8_pc_pt", "mxfp4", "int4_wo")),
        ("plain", (SORTED, GROUPED)),
        ("plain", (GROUPED, SORTED)),
    ],
)
def test_rows_sorted_by_expert(form, tactics):
    ops = make_ops(torch.float16)
    if DEVICE.type == "cuda" and not ops.gpu.hopper:
        pytest.skip("needs Hopper")
    router, *layers = mixture(ops, form, 4, 2, hidden=160, size=96, activation="clamped_silu")
    for linear, tactic in zip(layers, tactics, strict=True):
        ops.tactics.force(experts.site_of(linear, ops.dtype), tactic)
    # One expert has two tiles and one has none. The rest of the pairs are another rank's.
    chosen = torch.tensor([[0, 3]] * 5 + [[2, 0]] * 23 + [[0, 7]] * 40, device=DEVICE).int()
    operands = randn(ops, 68, 160), torch.rand(68, 2, device=DEVICE), chosen
    operands += (router._replace(held=range(4)), *layers)
    wanted = ReferenceOps(ops.device, ops.dtype).apply_experts(*operands)
    got = ops.apply_experts(*operands).float().sum(0)
    assert relative_error(got, wanted) < (0.04 if "fp8" in form else 4e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_groups": 3, "top_groups": 2, "gains": True},
        {"is_sigmoid": True, "bias": True, "num_groups": 4, "top_groups": 1, "normalizes": True},
        {"is_sigmoid": True},
    ],
)
def test_routing_equals_the_reference(settings):
    torch.manual_seed(0)
    vectors = {x: torch.rand(12, device=DEVICE) for x in ("bias", "gains") if x in settings}
    router = Router(None, 3, **{"normalizes": False} | settings | vectors)
    logits = torch.randn(16, 12, device=DEVICE)
    shares, chosen = route(logits, router)
    gpu = make_ops(torch.float32).gpu
    routes = experts.Routes(gpu, *experts.choose(gpu, logits, router), 12, False)
    members, counts = routes.groups
    torch.testing.assert_close(routes.shares.T, shares)
    for expert, count in enumerate(counts):
        pairs = (chosen.T.flatten() == expert).nonzero()[:, 0]
        assert members[expert, :count].tolist() == pairs.tolist()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "num_experts", "top_k", "hidden", "size"),
    [
        ("mxfp4", 32, 4, 2880, 2880),
        ("fp8", 8, 2, 4096, 14336),
        ("fp8_block", 32, 8, 7168, 2048),
        ("plain", 128, 8, 2048, 768),
    ],
)
def test_real_sizes(form, num_experts, top_k, hidden, size):
    ops = make_ops(torch.bfloat16)
    layers = mixture(ops, form, num_experts, top_k, hidden, size)
    for tokens in (1, 100, 4096):
        x = randn(ops, tokens, hidden)
        wanted = ReferenceOps(ops.device, ops.dtype).experts(x, *layers).float()
        errors = (ops.experts(x, *layers).float().sum(0) - wanted).norm(dim=1) / wanted.norm(dim=1)
        # A near tie may send a rare token to another expert.
        assert errors.quantile(0.995) < (0.05 if "fp8" in form else 0.02), tokens


@pytest.mark.parametrize("plane", range(4))
def test_the_ptx_that_widens_fp4_gives_each_codes_value(plane):
    """The interpreter runs no PTX, so its few instructions are carried out here."""
    words = torch.randint(-(2**31), 2**31, (512,), generator=torch.Generator().manual_seed(0))
    values = {"$1": words & 0xFFFFFFFF}
    steps = re.findall(r"^ *(\w+)\.\S+ (.*);", fp4_widening(plane), re.MULTILINE)
    methods = {"shr": "rshift", "and": "and", "mul": "mul"}
    for name, operands in steps:
        target, *sources = operands.split(", ")
        given = [values[x] if x in values else torch.tensor([int(x, 0)]) for x in sources]
        values[target] = getattr(given[0], f"__{methods[name]}__")(given[-1]) & 0xFFFFFFFF
    widened = values["$0"].int().view(torch.bfloat16).double() * 2.0**126
    codes = (words.int().view(torch.int16) >> 4 * plane & 15).to(torch.uint8)
    assert torch.equal(widened.float(), NUMBERS["mxfp4"].decode(codes))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_padding_that_is_not_finite_harms_no_other_token(ops):
    layers, x = mixture(ops, "plain", 4, 2), randn(ops, 20, HIDDEN)
    wanted = ReferenceOps(ops.device, ops.dtype).experts(x[:2], *layers)
    x[2:], x[5] = torch.nan, torch.inf
    got = ops.experts(x, *layers).float().sum(0)[:2]
    assert relative_error(got, wanted) < 2 * TOLERANCE[ops.dtype]
