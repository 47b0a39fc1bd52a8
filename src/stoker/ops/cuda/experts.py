"""Launching a mixture of experts. Routing stays on the device, so a graph can hold all of it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from stoker.ops.cuda import linear as plain
from stoker.ops.cuda import packed_linear
from stoker.ops.cuda.gpu import Gpu
from stoker.ops.cuda.kernels import experts
from stoker.ops.cuda.sizes import cdiv, next_power_of_2
from stoker.ops.cuda.tactics import Tactic
from stoker.ops.operands import FP8, Activations, Linear, Quantized, Router
from stoker.ops.packed import CHUNK


@dataclass
class Routes:
    gpu: Gpu
    shares: Tensor  # [top k, tokens]
    chosen: Tensor  # [top k, tokens], counted from the first expert that is held
    num_held: int
    is_partial: bool  # Some pairs belong to other ranks' experts, and get zeros here.

    @cached_property
    def groups(self) -> tuple[Tensor, Tensor]:
        """Each expert's pairs, [experts, tokens], and their number. Not every tactic needs them."""
        (top_k, tokens), chosen = self.chosen.shape, self.chosen
        members, counts = chosen.new_empty(self.num_held, tokens), chosen.new_empty(self.num_held)
        sizes = (tokens, top_k, 128 if chosen.numel() <= 256 else 2048)
        self.gpu.launch(experts.group, (self.num_held,), chosen, members, counts, *sizes)
        return members, counts


def choose(gpu: Gpu, logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """The weights of each token's experts, and which they are. Both are [top k, tokens]."""
    tokens, num_experts = logits.shape
    shares = logits.new_empty(router.top_k, tokens)
    chosen = torch.empty_like(shares, dtype=torch.int32)
    gpu.launch(
        experts.route,
        (tokens,),
        *(logits, router.bias, router.gains, chosen, shares, tokens, num_experts),
        *(router.top_k, router.normalizes, router.is_sigmoid, router.num_groups, router.top_groups),
        num_warps=1,
    )
    return shares, chosen


def site_of(linear: Linear, dtype: torch.dtype) -> str:
    """Its tactics are by the step's number of tokens."""
    own = (plain if linear.packed is None else packed_linear).site_of(linear, dtype)
    return f"{linear.num_experts} experts {own}"


def _suits_tiles(gpu: Gpu, linear: Linear, dtype: torch.dtype) -> bool:
    return linear.packed is None and plain.suits_tiles(gpu, linear, dtype)


def default_tactic(gpu: Gpu, linear: Linear, dtype: torch.dtype, num_pairs: int) -> Tactic:
    """Tiles that hold twice an expert's mean share, so that most read their weights once."""
    itemsize, mean = linear.weight.itemsize, num_pairs / linear.num_experts
    if linear.packed is not None:
        is_roomy = gpu.shared_bytes > 200_000 and dtype.itemsize == 2
        # 8-bit products are scaled group by group, which takes a second tile of sums.
        most = 32 if not is_roomy else 64 if linear.packed.scheme.inputs else 128
        block_m = min(max(next_power_of_2(int(1.5 * mean)), 16), most)
        stages = 2 if dtype.itemsize == 4 else 5 if block_m <= 32 and is_roomy else 3
        block_n = 128 if block_m >= 64 else 64
        return Tactic("grouped", block_m, block_n, CHUNK, block_n // 16, stages)
    if mean <= 1 / 4 and num_pairs <= 8:
        return plain.one_row_tactic(linear, "pairs")
    if mean <= 32 or itemsize == 4:
        depth_bytes = 256 if gpu.hopper else 128
        return Tactic("grouped", 16 if mean <= 8 else 64, 64, depth_bytes // itemsize, 4, 4)
    if _suits_tiles(gpu, linear, dtype) and mean > 128:
        return Tactic("grouped-tma", 128, 256, 128 // itemsize, 8, 4)
    return Tactic("grouped", 128, 128, 128 // itemsize, 8, 4 if gpu.hopper else 3)


def candidate_tactics(gpu: Gpu, linear: Linear, dtype: torch.dtype, num_pairs: int) -> list[Tactic]:
    found = [default_tactic(gpu, linear, dtype, num_pairs)]
    itemsize, mean = linear.weight.itemsize, num_pairs / linear.num_experts
    heights = [m for m in (16, 32, 64, 128) if min(mean / 2, 64) <= m <= max(4 * mean, 16)]
    if linear.packed is not None:
        shapes = [(64, CHUNK, 4, 3), (64, CHUNK, 4, 5), (128, CHUNK, 8, 3), (128, CHUNK, 8, 4)]
    else:
        shapes = [(64, 256, 4, 4), (64, 512, 4, 3), (128, 128, 4, 3), (128, 128, 8, 4)]
        shapes = [(n, depth_bytes // itemsize, *rest) for n, depth_bytes, *rest in shapes]  # type: ignore[misc]
    found += [Tactic("grouped", m, *shape) for m in heights for shape in shapes]
    if linear.packed is None and mean <= 1 / 2:
        found += plain.one_row_candidates(linear, "pairs")
    if _suits_tiles(gpu, linear, dtype) and mean > 16:
        tiles = [(128, 256, 8, 4), (128, 128, 4, 3), (64, 256, 4, 5), (64, 128, 4, 4)]
        found += [
            Tactic("grouped-tma", m, n, 128 // itemsize, w, depth) for m, n, w, depth in tiles
        ]
    return list(dict.fromkeys(found))


def run_experts(
    gpu: Gpu,
    tactic: Tactic,
    x: Activations,
    linear: Linear,
    routes: Routes,
    dtype: torch.dtype,
    *,
    weighs: bool,
) -> Tensor:
    """A row for each pair, from a row for each token or for each pair."""
    values, x_scale = x if isinstance(x, Quantized) else (x, None)
    weights: tuple[Any, ...] = (linear.weight, None, None, linear.weight_scale)
    number, group_size, scaling = None, 0, None
    if (matrix := linear.packed) is not None:
        values, found = packed_linear.round_inputs(gpu, values, matrix)
        x_scale = matrix.input_scale if found is None else found
        weights, settings = packed_linear.operands_of(matrix, matrix.scheme.inputs is None)
        number, group_size = settings["NUMBER"], settings["GROUP"]
        scaling = matrix.scheme.input_scaling if matrix.scheme.inputs else None
    elif linear.input_format is not None:
        scaling = "token" if linear.input_format.scale is None else "static"
    if by_tma := tactic.kernel == "grouped-tma":
        tiles = TensorDescriptor.from_tensor(linear.weight, [tactic.block_n, tactic.block_k])
        weights = (tiles, *weights[1:])

    num_experts, tokens = routes.num_held, routes.shares.shape[1]
    num_pairs, outputs = routes.shares.numel(), len(linear.weight) // num_experts
    out_scale = linear.output_format.scale if linear.output_format else None
    out_dtype = dtype if out_scale is None else FP8
    out = values.new_empty(num_pairs, linear.output_width // num_experts, dtype=out_dtype)
    if routes.is_partial and not linear.gated:  # Nothing reads those rows of the first layer's.
        out.zero_()
    shares, across = routes.shares if weighs else None, cdiv(outputs, tactic.block_n)
    if tactic.kernel == "pairs":
        gpu.launch(
            experts.pair_gemv,
            (across, num_pairs),
            *(values, linear.weight, linear.weight_scale, out, x_scale, linear.bias, out_scale),
            *(shares, routes.chosen, len(values), num_experts, outputs, linear.num_inputs),
            BLOCK_N=tactic.block_n,
            BLOCK_K=tactic.block_k,
            **plain.product_options(linear, tactic),
        )
        return out
    most_tiles = min(num_pairs, num_pairs // tactic.block_m + num_experts)
    gpu.launch(
        experts.grouped_gemm,
        (most_tiles * across,),
        *(values, *weights, out, x_scale, linear.bias, out_scale),
        *(shares, *routes.groups),
        *(tokens, len(values), num_pairs, num_experts, outputs, linear.num_inputs),
        *(number, group_size, scaling),
        PER_CHANNEL=weights[3] is not None and len(weights[3]) > 1,
        ACTIVATION=linear.activation,
        GATED=linear.gated,
        BLOCK_M=tactic.block_m,
        BLOCK_N=tactic.block_n,
        BLOCK_K=tactic.block_k,
        TMA=by_tma,
        num_warps=tactic.num_warps,
        num_stages=tactic.num_stages,
    )
    return out
