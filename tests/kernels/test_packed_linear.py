import pytest
import torch

from tests.support.kernels import DEVICE, FP8_TOLERANCE, TOLERANCE, make_ops, randn, static_fp8

# isort: split
from stoker.core.schemes import Scheme
from stoker.layers.formats import merge_linears, set_matrix
from stoker.ops.cuda.packed_linear import WIDENED, default_tactic, site_of
from stoker.ops.cuda.tactics import Tactic
from stoker.ops.cuda.trials import relative_error
from stoker.ops.fp8 import real_values
from stoker.ops.operands import Linear
from stoker.ops.reference import ReferenceOps
from tests.support.packed import FP4_SCHEMES, PACKED_SCHEMES, packed_linear, random_matrix

ON_GPU = DEVICE.type == "cuda"
# No size is a multiple of a tile, and the last group of 128 is short.
OUTPUTS, INPUTS = 96 if ON_GPU else 32, 352


@pytest.fixture(
    params=[torch.bfloat16, torch.float16, torch.float32] if ON_GPU else [torch.float16]
)
def ops(request):
    torch.manual_seed(0)
    return make_ops(request.param)


def tactics_for(ops, linear):
    scheme, parts = linear.packed.scheme, 2 if linear.reader == "norm" else 1
    yield 1, Tactic("packed-gemv", 1, 64 if not ON_GPU else 8, num_warps=1)
    yield 21, Tactic("packed", 16, 64, 128, 4, 2, parts)
    if ON_GPU or scheme.weights == scheme.inputs:
        yield 5, default_tactic(ops.gpu, linear, ops.dtype, 5)
    if scheme.inputs is None and linear.reader == "any":
        yield 70, WIDENED
    has_tma = (ops.gpu.hopper or not ON_GPU) and ops.dtype != torch.float32
    if scheme.weights == scheme.inputs == "int8" and has_tma:
        yield 150, Tactic("tiled", 128, 128, 128, 4, 3)


def assert_matches(ops, linear, rows, tactic, tolerance=0.0):
    if tactic is not None:
        ops.tactics.force(site_of(linear, ops.dtype), tactic)
    tolerance = max(tolerance, TOLERANCE[ops.dtype], 3e-3 if linear.packed.scheme.inputs else 0)
    x = randn(ops, rows, linear.num_inputs)
    wanted = ReferenceOps(ops.device, ops.dtype).linear(x, linear)
    assert relative_error(ops.linear(x, linear), wanted) < tolerance, tactic
    if linear.reader == "norm":
        residual = randn(ops, rows, len(linear.weight))
        wanted = wanted.float() + residual
        delta = ops.linear_onto(x, linear, residual)
        got = residual if delta is None else real_values(delta) + residual
        assert relative_error(got, wanted) < tolerance, tactic


@pytest.mark.parametrize("name", PACKED_SCHEMES)
def test_each_format_matches_the_reference(ops, name):
    linear = packed_linear(
        OUTPUTS, INPUTS, PACKED_SCHEMES[name], DEVICE, activation="silu", gated=True
    )
    linear.bias = randn(ops, OUTPUTS)
    for rows, tactic in tactics_for(ops, linear):
        assert_matches(ops, linear, rows, tactic)


@pytest.mark.parametrize("name", ["int4", "w8a8"])
def test_results_for_a_norm_a_sampler_and_an_fp8_layer(ops, name):
    linear = packed_linear(32, INPUTS, PACKED_SCHEMES[name], DEVICE, reader="norm")
    for rows, tactic in [*tactics_for(ops, linear), *[(70, WIDENED)] * (name == "int4")]:
        assert_matches(ops, linear, rows, tactic)
    linear.reader, linear.bias = "sampler", randn(ops, 32)
    assert_matches(ops, linear, 3, None)
    linear.reader, linear.output_format = "any", static_fp8()
    assert_matches(ops, linear, 3, None, FP8_TOLERANCE)


@pytest.mark.parametrize(
    ("name", "inputs", "rows", "block_n", "parts"),
    [
        ("int4", 1024, 11, 32, 2),
        ("int4-32", 1280, 1, 16, 1),
        ("int4", 1536, 1, 16, 2),
        ("int4-rows", 768, 1, 16, 1),
        ("int4-64", 512, 1, 16, 1),
        ("mxfp4", 1280, 1, 16, 1),
        ("int4-rows", 768, 2, 16, 1),
        ("nvfp4", 768, 3, 16, 1),
        ("nvfp4", 256, 1, 16, 1),
        ("mxfp4", 512, 9, 16, 1),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_four_bits_straight_to_the_tensor_cores(dtype, name, inputs, rows, block_n, parts):
    torch.manual_seed(0)
    ops = make_ops(dtype)
    ending = {"reader": "norm"} if parts > 1 else {"activation": "silu", "gated": True}
    schemes = PACKED_SCHEMES | {"int4-64": Scheme("int4", 64, symmetric=False)}
    linear = packed_linear(24, inputs, schemes[name], DEVICE, **ending)
    assert default_tactic(ops.gpu, linear, dtype, rows).kernel == "lanes"
    tactic = Tactic(
        "lanes", 1 if rows == 1 else 16 if rows > 8 else 8, block_n, 0, 2, 1 + (rows == 1), parts
    )
    assert_matches(ops, linear, rows, tactic)


@pytest.mark.parametrize("name", ["int4", "nvfp4"])
@pytest.mark.parametrize("size", [1e-12, 1e8])
def test_one_row_keeps_its_precision_at_any_size_and_far_from_zero(name, size):
    torch.manual_seed(0)
    ops = make_ops(torch.bfloat16)
    linear = packed_linear(16, 512, PACKED_SCHEMES[name], DEVICE, reader="sampler")
    x = (randn(ops, 1, 512) + 30) * size
    wanted = ReferenceOps(ops.device, torch.float32).linear(x.float(), linear)
    assert relative_error(ops.linear(x, linear) / size, wanted / size) < 1e-4


def test_one_row_of_several_tiles(ops):
    linear = packed_linear(8, 2304, PACKED_SCHEMES["int4"], DEVICE)
    assert_matches(ops, linear, 1, Tactic("packed-gemv", 1, 8, num_warps=1))


@pytest.mark.parametrize("name", ["int4-32", "w4a8"])
def test_reordered_inputs_and_a_gain_for_each_part(ops, name):
    order, parts = torch.randperm(INPUTS, device=DEVICE).int(), []
    for _ in range(2):
        matrix = random_matrix(32, INPUTS, PACKED_SCHEMES[name], DEVICE)
        matrix.input_order, matrix.input_gain = order, torch.rand(INPUTS, device=DEVICE) + 0.5
        parts.append(set_matrix(Linear(matrix.codes), matrix))
    merged = merge_linears(parts, ["gate", "up"])
    merged.activation, merged.gated = "silu", True
    for linear in (parts[0], merged):
        assert_matches(ops, linear, 3, None, 2 * TOLERANCE[ops.dtype])


@pytest.mark.parametrize("name", FP4_SCHEMES)
def test_blackwells_fp4_product(ops, name):
    if ON_GPU and not ops.multiplies_fp4:
        pytest.skip("needs Blackwell")
    linear = packed_linear(OUTPUTS, INPUTS, FP4_SCHEMES[name], DEVICE, bias=randn(ops, OUTPUTS))
    x = randn(ops, 9, INPUTS)
    wanted = ReferenceOps(ops.device, ops.dtype).linear(x, linear)
    ops.prepare(linear)
    assert default_tactic(ops.gpu, linear, ops.dtype, 9).kernel == "fp4"
    assert torch.equal(ReferenceOps(ops.device, ops.dtype).linear(x, linear), wanted)
    assert relative_error(ops.linear(x, linear), wanted) < 2 * TOLERANCE[ops.dtype]
