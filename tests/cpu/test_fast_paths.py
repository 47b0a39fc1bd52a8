"""The CPU's fast paths agree with the reference, on this CPU and on ones with fewer features."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from stoker.core.plan import Plan
from stoker.core.request import Request, Sampler
from stoker.ops.cpu import matmul
from stoker.ops.cpu.backend import CpuOps
from stoker.ops.operands import FP8, Attention, Batch, Heads, Linear, Norm, SlotTables
from stoker.ops.reference import ReferenceOps
from stoker.ops.sampling import pack_settings

CPU = torch.device("cpu")
TOLERANCE = {torch.float32: 2e-6, torch.float16: 2e-3, torch.bfloat16: 1e-2}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]), torch.inference_mode():
        torch.manual_seed(0)
        yield


@pytest.fixture(params=["this CPU", "no bfloat16", "no FBGEMM either"])
def any_cpu(request, monkeypatch):
    if request.param != "this CPU":
        monkeypatch.setattr(matmul, "has_native_bfloat16", lambda: False)
    if request.param == "no FBGEMM either":
        monkeypatch.setattr(matmul, "has_half_weight_gemm", lambda: False)


def assert_agree(actual, expected, dtype):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    errors = (actual.float() - expected.float()).norm(dim=-1)
    assert (errors <= TOLERANCE[dtype] * expected.float().norm(dim=-1)).all()


@each_dtype
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("shape", "has_bias", "settings"),
    [
        ((50, 24), True, {}),
        ((520, 264), False, {"activation": "silu", "gated": True}),
        ((62, 40), True, {"activation": "gelu", "gated": True}),
        ((520, 264), True, {"activation": "gelu_tanh"}),
        ((4101, 264), False, {"reader": "sampler"}),
    ],
)
def test_linear(any_cpu, dtype, stored, shape, has_bias, settings):
    weight = (torch.randn(shape) * shape[1] ** -0.5).to(stored).to(dtype)
    linear = Linear(weight, torch.randn(shape[0]).to(dtype) if has_bias else None, **settings)
    ops, prepared = CpuOps(CPU, dtype), replace(linear)
    ops.prepare(prepared)
    assert prepared.weight.shape == shape
    for num_rows in (1, 3, 21):
        x = torch.randn(num_rows, shape[1]).to(dtype)
        assert_agree(ops.linear(x, prepared), ReferenceOps(CPU, dtype).linear(x, linear), dtype)


@pytest.mark.parametrize("scale", [1e-7, 1.0, 1e6])
def test_weights_are_narrowed_only_where_nothing_is_lost(scale):
    linear = Linear((torch.randn(64, 64) * scale).bfloat16().float())
    ops, prepared = CpuOps(CPU, torch.float32), replace(linear)
    ops.prepare(prepared)
    is_narrowed = prepared.weight.dtype == torch.float16
    assert is_narrowed == (scale == 1.0 and matmul.has_half_weight_gemm())
    x = torch.randn(2, 64)
    assert_agree(ops.linear(x, prepared), x @ linear.weight.T, torch.float32)


@each_dtype
@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_add_norm(dtype, centered, has_bias):
    weight, bias = torch.randn(2, 72).to(dtype)
    norm = Norm(weight, 0.01, bias if has_bias else None, centered)
    # Squares of these overflow float16.
    residual, addend = (300 * torch.randn(2, 5, 72) + 50).to(dtype)
    for delta in (addend, None):
        expected = ReferenceOps(CPU, dtype).add_norm(delta, residual, norm)
        actual = CpuOps(CPU, dtype).add_norm(delta, residual.clone(), norm)
        for pair in zip(actual, expected, strict=True):
            assert_agree(*pair, dtype)


def attend(ops, qkv, attention, rows, tables):
    slots, starts, lengths = np.array(rows, np.int32).T
    plan = Plan(slots, starts, lengths, lengths > 0, np.zeros(len(qkv), np.int32), None, [])
    positions = torch.tensor([start + i for _, start, length in rows for i in range(length)])
    work = ops.plan_attention(plan, None, attention, None)
    token_slots = torch.from_numpy(np.repeat(slots, lengths))
    batch = Batch(ops, None, token_slots, positions.int(), tables, work)
    return ops.attention(qkv.clone(), attention, batch)


@pytest.mark.parametrize(
    ("dtype", "cache_dtype"), [*((dtype, dtype) for dtype in TOLERANCE), (torch.float32, FP8)]
)
@pytest.mark.parametrize(
    ("heads", "rotated_dims", "page_size"),
    [(Heads(6, 2, 64), 64, 32), (Heads(4, 4, 24), 6, 1), (Heads(3, 1, 16), 0, 4)],
)
def test_attention_over_scattered_pages_that_start_as_nan(
    dtype, cache_dtype, heads, rotated_dims, page_size
):
    pages_per_slot = 640 // page_size
    pages = torch.randperm(5 * pages_per_slot).int().view(5, -1)
    tables = SlotTables(pages, None, None, None)
    shape = (2, pages.numel(), heads.num_kv, page_size, heads.dim)
    angles = torch.rand(640, rotated_dims // 2) * 6
    rotary = torch.cat([angles.cos(), angles.sin()], 1) if rotated_dims else None
    fast, plain = (
        Attention(heads, 0.2, rotary, cache=torch.full(shape, torch.nan).to(cache_dtype))
        for _ in range(2)
    )
    steps = [
        [(3, 0, 600), (0, 0, 1), (1, 0, 31)],
        [(0, 1, 1), (4, 0, 590), (1, 31, 1), (2, 0, 5), (3, 600, 1)],
        [(1, 32, 1), (2, 5, 40), (3, 601, 1), (4, 590, 1), (0, 2, 1)],
        [(2, 45, 1)],
        [(0, 3, 2)],
        [(4, 591, 1), (2, 46, 1), (1, 33, 1)],
    ]
    for rows in steps:
        qkv = torch.randn(sum(length for *_, length in rows), sum(heads.widths)).to(dtype)
        expected = attend(ReferenceOps(CPU, dtype), qkv, plain, rows, tables)
        assert_agree(attend(CpuOps(CPU, dtype), qkv, fast, rows, tables), expected, dtype)


def test_sample():
    samplers = [
        Sampler(),
        Sampler(temperature=1.0, top_k=9, seed=5),
        Sampler(repetition_penalty=3.0, frequency_penalty=1.0),
        Sampler(min_tokens=9),
    ]
    requests = [Request(0, [1, 2], None, sampler, list(range(20))) for sampler in samplers]
    slots, positions = torch.tensor([[2, 0, 3, 1], [15, 2, 7, 4]], dtype=torch.int32)
    for _ in range(10):
        pages, history = torch.randperm(16).int().view(4, 4), torch.randint(24, (16, 4)).int()
        logits, results = torch.randn(4, 24), []
        for ops in (CpuOps(CPU, torch.float32), ReferenceOps(CPU, torch.float32)):
            out, last_sampled = torch.zeros(2, 4, dtype=torch.int32)
            settings = torch.from_numpy(pack_settings(requests))
            tables = SlotTables(pages, history, last_sampled, settings)
            ops.sample(logits.clone(), slots, positions, tables, out)
            results.append((out.tolist(), last_sampled.tolist()))
        assert results[0] == results[1]
