"""Every format's product on a CPU agrees with the reference, for few rows and for many."""

from dataclasses import replace

import pytest
import torch

from stoker.core.schemes import SCHEMES, Scheme
from stoker.ops.cpu import float_matmul, integer_matmul, quantized_matmul
from stoker.ops.cpu.backend import CpuOps
from stoker.ops.fp8 import real_values
from stoker.ops.operands import Fp8Input
from stoker.ops.reference import ReferenceOps
from tests.support.packed import PACKED_SCHEMES, packed_linear

CPU = torch.device("cpu")
FORMATS = PACKED_SCHEMES | {name: SCHEMES[name] for name in ("fp8", "fp8_pc_pt")}
TOLERANCE = {torch.float32: 2e-6, torch.bfloat16: 4e-3}  # Of each row's length.


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that these layers are widened in several, of which the last is short."""
    for module in (float_matmul, integer_matmul):
        monkeypatch.setattr(module, "WIDENED_ELEMENTS", {"cpu": 2**16})
    with torch.random.fork_rng(devices=[]), torch.inference_mode():
        torch.manual_seed(0)
        yield


def assert_agree(linear, dtype=torch.float32, call=lambda ops, x, linear: ops.linear(x, linear)):
    """Returns the layer as the CPU's ops left it."""
    ops, prepared = CpuOps(CPU, dtype), replace(linear)
    ops.prepare(prepared)
    assert (prepared.size_bytes, prepared.num_inputs) == (linear.size_bytes, linear.num_inputs)
    for num_rows in (1, 3, 21):
        x = torch.randn(num_rows, linear.num_inputs).to(dtype)
        actual, expected = call(ops, x, prepared), call(ReferenceOps(CPU, dtype), x, linear)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert actual.is_contiguous()
        errors = (actual.float() - expected.float()).norm(dim=1)
        assert (errors <= TOLERANCE[dtype] * expected.float().norm(dim=1)).all()
    return prepared


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("settings", [{}, {"activation": "silu", "gated": True}], ids=str)
def test_each_format_agrees_and_is_held_once(name, dtype, settings):
    linear = packed_linear(330, 256, FORMATS[name], CPU, bias=torch.randn(330), **settings)
    has_own_product = quantized_matmul.choose_quantized_matmul(linear) is not None
    assert has_own_product or not integer_matmul.has_integer_bags()
    assert assert_agree(linear, dtype).weight.is_meta == has_own_product


@pytest.mark.parametrize("name", ["int4", "int8", "fp8_pc_pt", "mxfp4"])
def test_experts(name):
    linear = packed_linear(3 * 70, 128, FORMATS[name], CPU, activation="silu", gated=True)
    linear.num_experts = 3
    assert_agree(linear, call=lambda ops, x, linear: ops.expert(x, linear, 1))


def test_the_product_that_an_adapter_adds_to():
    linear = packed_linear(70, 128, FORMATS["int4"], CPU, activation="silu", gated=True)
    assert_agree(linear, call=lambda ops, x, linear: ops.product(x, linear))


def test_scaled_and_reordered_inputs():
    linear = packed_linear(70, 128, FORMATS["int4-32"], CPU)
    linear.packed.input_gain, linear.packed.input_order = torch.rand(128), torch.randperm(128)
    assert_agree(linear)


def test_a_result_that_is_rounded_for_the_next_layer():
    linear = packed_linear(70, 128, FORMATS["fp8"], CPU, output_format=Fp8Input(torch.ones(1)))
    assert_agree(linear, call=lambda ops, x, linear: real_values(ops.linear(x, linear)))


@pytest.mark.parametrize(("inputs", "has_bags"), [(96, True), (128, False)])
def test_a_short_last_group_and_other_cpus_are_left_to_the_reference(inputs, has_bags, monkeypatch):
    monkeypatch.setattr(quantized_matmul, "has_integer_bags", lambda: has_bags)
    assert not assert_agree(packed_linear(70, inputs, Scheme("int4", 64), CPU)).weight.is_meta
