import numpy as np
import pytest
import torch

from tests.support.kernels import TOLERANCE, make_ops

# isort: split
from stoker.ops.cuda import latent
from stoker.ops.cuda.attention import site_of
from stoker.ops.cuda.latent_trials import LatentTrial, random_latent_layer
from stoker.ops.cuda.tactics import Tactic
from stoker.ops.cuda.trials import relative_error
from stoker.ops.kv_cache import CACHE_DTYPES, from_cache

# Decodes at the start, on a page's edge and long enough to split; prompts fresh and resumed.
MIXED = [(0, 1), (64, 1), (0, 9), (201, 1), (61, 5)]


@pytest.mark.parametrize(
    ("dtype", "sizes", "page_size", "cache"),
    [
        (torch.float32, (3, 32, 8), 64, "auto"),
        (torch.float16, (3, 48, 16), 64, "auto"),
        (torch.float16, (40, 16, 16), 8, "fp8"),  # More heads than one program takes.
    ],
)
def test_a_mixed_step_matches_the_reference(dtype, sizes, page_size, cache):
    torch.manual_seed(0)
    ops = make_ops(dtype)
    layer = random_latent_layer(ops, *sizes, page_size, 1024, CACHE_DTYPES.get(cache, ops.dtype))
    layer.is_interleaved = page_size != 8
    trial = LatentTrial(ops, layer, MIXED)
    wanted, written = trial.reference()
    assert relative_error(trial.run(), wanted) < 2 * TOLERANCE[ops.dtype] + 0.01 * (cache == "fp8")
    assert (
        torch.dist(from_cache(layer.cache), from_cache(written)) < 4e-3 * from_cache(written).norm()
    )


@pytest.mark.parametrize("page_size", [8, 32])
@pytest.mark.parametrize(("window", "num_pinned"), [(None, 0), (37, 0), (20, 11)])
def test_only_what_is_written_and_in_the_window_is_read(page_size, window, num_pinned):
    ops, rows = make_ops(torch.float16), [(0, 1), (301, 1), (131, 1), (0, 50), (200, 9)]
    tactic = Tactic("latent", 16, 32, parts=4)
    layer = random_latent_layer(ops, 2, 16, 16, page_size, 1024, ops.dtype)
    layer.window, layer.num_pinned = window, num_pinned
    ops.tactics.force(site_of("latent-decode", layer, ops.dtype), tactic)
    trial = LatentTrial(ops, layer, rows)
    wanted, _ = trial.reference()
    for pages, (start, _) in zip(trial.batch().tables.pages, rows, strict=True):
        layer.cache[0, pages[start // page_size], 0, start % page_size :] = torch.nan
        oldest = max(layer.window_start(start), 0) if window else 0
        layer.cache[:, pages[-(-num_pinned // page_size) : oldest // page_size]] = torch.nan
    assert relative_error(trial.run(), wanted) < 4e-3


@pytest.mark.parametrize("window", [None, 3])
def test_a_trees_nodes_see_only_their_ancestors_and_no_unwritten_nan(window):
    ops, random = make_ops(torch.float16), np.random.default_rng(0)
    layer = random_latent_layer(ops, 2, 16, 16, 16, 256, ops.dtype)
    layer.window = window
    layer.cache.fill_(torch.nan)
    trees = {0: [-1, *random.integers(np.arange(1, 40)).tolist()], 1: [-1, -1, 0, 1]}
    trial = LatentTrial(ops, layer, [(0, 40), (0, 4), (0, 1)], trees)
    assert relative_error(trial.run(), trial.reference()[0]) < 4e-3


@pytest.mark.gpu
@pytest.mark.parametrize("num_heads", [16, 128])
@pytest.mark.parametrize("cache", ["auto", "fp8", "int8"])
def test_deepseeks_sizes_with_every_tactic(num_heads, cache):
    ops = make_ops(torch.bfloat16)
    layer = random_latent_layer(
        ops, num_heads, 512, 64, 64, 2**14, CACHE_DTYPES.get(cache, ops.dtype)
    )
    trial = LatentTrial(ops, layer, [*MIXED, (4095, 1), (700, 300)])
    wanted, _ = trial.reference()
    tactics = latent.decode_candidates(ops.gpu, layer, ops.dtype, 8)
    for tactic in tactics if (num_heads, cache) == (16, "auto") and ops.gpu.hopper else tactics[:1]:
        ops.tactics.force(site_of("latent-decode", layer, ops.dtype), tactic)
        assert relative_error(trial.run(), wanted) < 0.03, tactic
