from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.kernels import DEVICE, FP8_TOLERANCE, TOLERANCE, make_ops, static_fp8

# isort: split
from stoker.ops.cuda.attention import site_of
from stoker.ops.cuda.attention_work import decode_items, quickest_span
from stoker.ops.cuda.tactics import Tactic
from stoker.ops.cuda.trials import AttentionTrial, fill_cache, relative_error
from stoker.ops.kv_cache import CACHE_DTYPES, from_cache, stored_width
from stoker.ops.operands import FP8, Attention, Heads
from stoker.ops.reference import StepSize

# Decodes at the start, on a page's edge and long enough to split; prompts fresh and resumed.
MIXED = [(0, 1), (64, 1), (0, 70), (301, 1), (37, 45), (5, 1), (128, 2)]


def random_attention(ops, heads, rotated, page_size, fp8, tokens=2048):
    angles = torch.rand(tokens, rotated // 2, device=DEVICE) * 6.3
    rotary = torch.cat([angles.cos(), angles.sin()], 1) if rotated else None
    shape = (2, tokens // page_size, heads.num_kv, page_size, heads.dim)
    cache = torch.empty(shape, dtype=FP8 if fp8 else ops.dtype, device=DEVICE)
    attention = Attention(heads, heads.dim**-0.5, rotary, (0.02, 0.03), cache=cache)
    fill_cache(attention)
    return attention


def trial_of(ops, attention, rows, padding=5):
    size = StepSize(sum(n for _, n in rows) + padding, len(rows) + 1, any(n > 1 for _, n in rows))
    return AttentionTrial(ops, attention, rows, size)


@pytest.mark.parametrize(
    ("heads", "rotated", "page_size", "fp8"),
    [
        (Heads(8, 2, 32), 32, 64, False),
        (Heads(3, 1, 64), 64, 8, True),
        (Heads(2, 2, 40), 10, 16, False),
        (Heads(1, 1, 8), 0, 128, False),
    ],
    ids=["grouped", "fp8", "partial-rope", "no-rope"],
)
def test_a_mixed_step_matches_the_reference(ops, heads, rotated, page_size, fp8):
    attention = random_attention(ops, heads, rotated, page_size, fp8)
    attention.output_format = static_fp8(0.01) if fp8 else None
    trial = trial_of(ops, attention, MIXED)
    wanted, cache = trial.reference()
    assert relative_error(trial.run(), wanted) < (
        FP8_TOLERANCE if fp8 else 2 * TOLERANCE[ops.dtype]
    )
    difference = (attention.cache.float() - cache.float()).norm() / cache.float().norm()
    assert difference < TOLERANCE[torch.float16]


def test_a_trees_nodes_see_only_their_ancestors():
    ops, random = make_ops(torch.float16), np.random.default_rng(0)
    attention = random_attention(ops, Heads(4, 1, 16), 16, 16, False)
    trees = {1: [-1, *random.integers(np.arange(1, 64)).tolist()], 2: [-1, -1, 0, 1]}
    rows = [(3, 70), (20, 64), (0, 4)]
    trial = AttentionTrial(ops, attention, rows, StepSize(140, 3, True), trees)
    wanted, cache = trial.reference()
    assert relative_error(trial.run(), wanted) < 4e-3
    assert torch.allclose(attention.cache, cache, atol=1e-2)


@pytest.mark.parametrize(
    ("window", "settings"),
    [
        (37, {"sinks": 1}),
        (48, {"is_chunked": True}),
        (20, {"outer_chunk": 48, "num_pinned": 3}),
        (20, {"num_pinned": 11}),
        (1, {"num_pinned": 70}),
    ],
)
def test_a_window_reads_no_page_that_it_has_passed(window, settings):
    ops, rows = make_ops(torch.float16), [(0, 1), (301, 1), (143, 1), (0, 70), (200, 45)]
    attention = random_attention(ops, Heads(3, 1, 16), 16, 8, False, tokens=1024)
    attention = replace(attention, window=window, **settings)
    attention.sinks = attention.sinks and torch.tensor([-1.0, 2.0, 4.0], device=DEVICE)
    trial = trial_of(ops, attention, rows)
    wanted, _ = trial.reference()
    for pages, (start, _) in zip(trial.batch().tables.pages, rows, strict=True):
        passed = pages[-(-attention.num_pinned // 8) : max(attention.window_start(start), 0) // 8]
        attention.cache[:, passed] = torch.nan
    assert relative_error(trial.run(), wanted) < 4e-3


def test_more_tiles_and_merges_than_programs():
    ops = make_ops(torch.float16)
    attention = random_attention(ops, Heads(2, 1, 16), 16, 16, False, tokens=4096)
    tactic = Tactic("decode", 2, 16, 0, 1, 2, parts=800 // ops.gpu.num_sms)
    ops.tactics.force(site_of("decode", attention, ops.dtype), tactic)
    trial = trial_of(ops, attention, [(3, 2)] * 12 + [(70, 1)] * 18 + [(2100, 1)])
    assert relative_error(trial.run(), trial.reference()[0]) < 4e-3


def test_nans_in_unused_cache_and_in_a_neighbour_do_not_spread():
    ops = make_ops(torch.float16)
    attention = random_attention(ops, Heads(2, 1, 16), 16, 16, False)
    trial = trial_of(ops, attention, [(0, 5), (0, 5), (0, 1)])
    wanted, _ = trial.reference()
    attention.cache.fill_(torch.nan)
    trial.qkv[5:10] = trial.qkv[11:] = torch.nan
    healthy = [0, 1, 2, 3, 4, 10]
    assert relative_error(trial.run()[healthy], wanted[healthy]) < 4e-3


@pytest.mark.parametrize("kernel", ["prompt-tma", "prompt-fp8"])
def test_hopper_prompt_tactics(kernel):
    ops = make_ops(torch.float16)
    if DEVICE.type == "cuda" and not ops.gpu.hopper:
        pytest.skip("needs Hopper")
    attention = random_attention(ops, Heads(4, 1, 128), 128, 64, True)
    ops.tactics.force(site_of("prompt", attention, ops.dtype), Tactic(kernel, 64, 64, 0, 4, 2))
    trial = trial_of(ops, attention, MIXED)
    tolerance = 0.1 if kernel == "prompt-fp8" else 0.01
    assert relative_error(trial.run(), trial.reference()[0]) < tolerance


def test_fp8_prompt_attention_keeps_a_long_faint_tail():
    """The first token outweighs each other by the context's length, so the tail is half the sum."""
    context = 2**17 if DEVICE.type == "cuda" else 2**13
    ops = make_ops(torch.float16)
    if DEVICE.type == "cuda" and not ops.gpu.hopper:
        pytest.skip("needs Hopper")
    attention = random_attention(ops, Heads(4, 1, 128), 0, 64, True, tokens=context)
    attention.kv_scales, attention.score_scale = (1.0, 1.0), np.log(context) / 128
    tactic = Tactic("prompt-fp8", 64, 128, 0, 4, 3)
    ops.tactics.force(site_of("prompt", attention, ops.dtype), tactic)
    trial = trial_of(ops, attention, [(context - 4, 4)])
    cache = torch.zeros(attention.cache.shape, device=DEVICE)
    cache[1] = 1.0
    first_page = int(trial.batch().tables.pages[0, 0])
    cache[0, first_page, 0, 0], cache[1, first_page, 0, 0] = 1.0, 0.0
    attention.cache.copy_(cache)
    trial.qkv[:] = 1.0
    trial.qkv[:, 512:640] = 0.0
    assert trial.run().sub(0.5).abs().max() < 0.01


@pytest.mark.parametrize("seed", range(20))
def test_decode_items_cover_each_sequence_once_and_fit_their_room(seed):
    random = np.random.default_rng(seed)
    count, max_extra = random.integers(1, 40, 2)
    positions = (random.integers(0, 2000, count) >> random.integers(0, 8, count)).astype(np.int32)
    tokens = np.arange(count, dtype=np.int32)
    items, merges = decode_items(tokens, tokens, positions, 16, 1 + seed % 4, max_extra)

    assert len(items) <= count + max_extra - 1
    assert len(merges) <= max_extra
    assert items[:, 5].max() < 2 * max_extra
    for token, position in enumerate(positions):
        own = sorted(items[items[:, 0] == token].tolist(), key=lambda item: item[3])
        assert [i for item in own for i in range(item[3], item[4])] == list(range(position))
        assert sum(item[4] == position for item in own) == 1


@pytest.mark.parametrize(("count", "parts_each"), [(1, 64), (64, 2), (128, 1), (140, 4), (600, 1)])
def test_sequences_are_split_so_as_to_fill_their_last_wave(count, parts_each):
    assert -(-64 // quickest_span(np.full(count, 64), 132, 4)) == parts_each


@pytest.mark.parametrize("max_rows", [1, 17])  # A step that may hold many merges in short tiles.
def test_one_long_sequence_is_split_and_merged(max_rows):
    ops = make_ops(torch.float16)
    attention = random_attention(ops, Heads(4, 1, 80), 80, 64, True)
    trial = AttentionTrial(ops, attention, [(1500, 1)], StepSize(max_rows, max_rows, False))
    assert trial.batch().attention_work[0].merges[0, 2] > 8
    assert relative_error(trial.run(), trial.reference()[0]) < 4e-3


@pytest.mark.parametrize(
    ("name", "heads", "page_size"),
    [("int8", Heads(4, 2, 32), 64), ("nvfp4", Heads(2, 1, 32), 64), ("nvfp4", Heads(2, 2, 48), 8)],
)
def test_int8_and_nvfp4_caches(name, heads, page_size):
    ops, dtype = make_ops(torch.float16), CACHE_DTYPES[name]
    attention = random_attention(ops, heads, 32, page_size, False, tokens=512)
    shape = (*attention.cache.shape[:-1], stored_width(heads.dim, dtype))
    attention.cache = torch.empty(shape, dtype=dtype, device=DEVICE)
    fill_cache(attention)
    trial = trial_of(ops, attention, [(0, 1), (70, 1), (0, 20), (37, 9)])
    wanted, cache = trial.reference()
    assert relative_error(trial.run(), wanted) < 0.01
    assert (from_cache(attention.cache) != from_cache(cache)).float().mean() < 1e-4


@pytest.mark.parametrize("settings", [{}, {"window": 150, "num_pinned": 5, "sinks": 1}])
def test_a_long_context_of_drafts_is_split_and_merged(settings):
    ops, rows = make_ops(torch.float16), [(200, 1), (333, 4), (70, 3), (0, 2)]
    attention = replace(
        random_attention(ops, Heads(2, 1, 16), 16, 16, False, tokens=1024), **settings
    )
    attention.sinks = attention.sinks and torch.tensor([-1.0, 3.0], device=DEVICE)
    size = StepSize(12, len(rows), True, prompt_parts=3)
    trial = AttentionTrial(ops, attention, rows, size, {1: [-1, 0, 0, 2]})
    assert relative_error(trial.run(), trial.reference()[0]) < 4e-3


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
def test_split_drafts_at_real_sizes(fp8):
    ops, rows = make_ops(torch.bfloat16), [(5000, 9), (1100, 5), (70, 3)]
    attention = random_attention(ops, Heads(32, 8, 128), 128, 64, fp8, tokens=8192)
    trial = AttentionTrial(ops, attention, rows, StepSize(24, 24, True, prompt_parts=16))
    assert relative_error(trial.run(), trial.reference()[0]) < 0.03
