"""Launching a mixture of experts. Routing stays on the device, so a graph can hold all of it."""

from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from stoker.ops.cuda import linear as plain
from stoker.ops.cuda import packed_linear
from stoker.ops.cuda.gpu import Gpu
from stoker.ops.cuda.kernels import experts, sorted_experts
from stoker.ops.cuda.sizes import cdiv, next_power_of_2
from stoker.ops.cuda.tactics import Tactic
from stoker.ops.operands import FP8, Activations, Linear, Quantized, Router
from stoker.ops.packed import CHUNK, PLANE


@dataclass
class Routes:
    gpu: Gpu
    shares: Tensor  # [top k, tokens]
    chosen: Tensor  # [top k, tokens], counted from the first expert that is held
    num_held: int
    is_partial: bool  # Some pairs belong to other ranks' experts, and get zeros here.
    _layouts: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @cached_property
    def groups(self) -> tuple[Tensor, Tensor]:
        """Each expert's pairs, [experts, tokens], and their number. Not every tactic needs them."""
        (top_k, tokens), chosen = self.chosen.shape, self.chosen
        members, counts = chosen.new_empty(self.num_held, tokens), chosen.new_empty(self.num_held)
        sizes = (tokens, top_k, 128 if chosen.numel() <= 256 else 2048)
        self.gpu.launch(experts.group, (self.num_held,), chosen, members, counts, *sizes)
        return members, counts

    def most_tiles(self, height: int) -> int:
        return min(self.chosen.numel(), self.chosen.numel() // height + self.num_held)

    def layout(self, height: int) -> tuple[Tensor, Tensor]:
        """The pair at each place, and the list of tiles. See `sorted_experts`."""
        if height not in self._layouts:
            count, chosen = self.most_tiles(height), self.chosen
            lists = chosen.new_empty(count * height), chosen.new_empty(1 + 3 * count)
            sizes = (chosen.shape[1], chosen.numel(), self.num_held, height)
            self.gpu.launch(sorted_experts.lay_out, (count,), *self.groups, *lists, *sizes)
            self._layouts[height] = lists
        return self._layouts[height]

    def sort(self, x: Tensor, height: int) -> Tensor:
        pairs, _ = self.layout(height)
        out, sizes = x.new_empty(len(pairs), x.shape[1]), (len(x), self.chosen.numel(), x.shape[1])
        self.gpu.launch(sorted_experts.sort_rows, (len(pairs),), x, pairs, out, *sizes)
        return out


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


def _suits_sorting(gpu: Gpu, linear: Linear, dtype: torch.dtype) -> bool:
    if (matrix := linear.packed) is None:
        return plain.suits_tiles(gpu, linear, dtype)
    is_weight_only = matrix.scheme.inputs is None and matrix.scheme.bits == 4
    return gpu.hopper and is_weight_only and dtype.itemsize == 2 and linear.num_inputs % 8 == 0


def default_tactic(gpu: Gpu, linear: Linear, dtype: torch.dtype, num_pairs: int) -> Tactic:
    """Tiles that hold twice an expert's mean share, so that most read their weights once."""
    itemsize, mean = linear.weight.itemsize, num_pairs / linear.num_experts
    may_sort = _suits_sorting(gpu, linear, dtype)
    if linear.packed is not None:
        if may_sort and mean > 64:
            return Tactic("sorted", 128, 128, CHUNK, 8, 4)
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
    if may_sort and mean > 64:
        return Tactic("sorted", 128, 256, 128 // itemsize, 8, 4)
    return Tactic("grouped", 128, 128, 128 // itemsize, 8, 4 if gpu.hopper else 3)


def candidate_tactics(gpu: Gpu, linear: Linear, dtype: torch.dtype, num_pairs: int) -> list[Tactic]:
    found = [default_tactic(gpu, linear, dtype, num_pairs)]
    itemsize, mean = linear.weight.itemsize, num_pairs / linear.num_experts
    heights = [m for m in (16, 32, 64, 128) if min(mean / 2, 64) <= m <= max(4 * mean, 16)]
    if linear.packed is not None:
        shapes = [(64, CHUNK, 4, 3), (64, CHUNK, 4, 5), (128, CHUNK, 8, 3), (128, CHUNK, 4, 3)]
        tiles = [
            (128, 128, 8, 4, 1),
            (128, 256, 8, 4, 1),
            (128, 256, 8, 3, 1),
            (128, 64, 4, 3, 2),
            (128, 64, 4, 2, 2),
            (64, 128, 4, 4, 2),
            (128, 128, 4, 2, 2),
            (128, 128, 8, 2, 2),
            (64, 128, 8, 4, 2),
            (256, 128, 8, 3, 1),
            (256, 64, 4, 1, 2),
        ]
    else:
        shapes = [(64, 256, 4, 4), (64, 512, 4, 3), (128, 128, 4, 3), (128, 128, 8, 4)]
        shapes = [(n, depth_bytes // itemsize, *rest) for n, depth_bytes, *rest in shapes]  # type: ignore[misc]
        tiles = [(128, 256, 8, 4, 1), (128, 128, 8, 6, 1), (64, 256, 4, 5, 1), (256, 128, 8, 4, 1)]
    found += [Tactic("grouped", m, *shape) for m in heights for shape in shapes]
    if linear.packed is None and mean <= 1 / 2:
        found += plain.one_row_candidates(linear, "pairs")
    if _suits_sorting(gpu, linear, dtype) and mean > 16:
        depth = CHUNK if linear.packed else 128 // itemsize
        found += [Tactic("sorted", m, n, depth, *rest) for m, n, *rest in tiles]
    return list(dict.fromkeys(found))


class Handing(Enum):
    """What the experts' first layer leaves for the second."""

    PAIRS = auto()  # A row for each pair.
    ROUTED_PAIRS = auto()  # The same, and routing has ended before the second starts.
    PLACES = auto()  # Rows that are still sorted.


def handing(first: Tactic, second: Tactic, mlp_in: Linear, mlp_out: Linear) -> Handing:
    if first.kernel == "pairs":
        return Handing.ROUTED_PAIRS
    is_ready = mlp_in.output_format is not None or mlp_out.input_format is None
    are_sorted = first.kernel == second.kernel == "sorted" and first.block_m == second.block_m
    return Handing.PLACES if are_sorted and is_ready else Handing.PAIRS


def run_experts(
    tactic: Tactic,
    x: Activations,
    linear: Linear,
    routes: Routes,
    dtype: torch.dtype,
    *,
    takes: Handing = Handing.PAIRS,
    gives: Handing = Handing.PAIRS,
    weighs: bool = False,
) -> Tensor:
    """The first layer's `x` may have a row for each token instead."""
    gpu, (values, x_scale) = routes.gpu, x if isinstance(x, Quantized) else (x, None)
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

    num_experts, num_pairs, x_rows = routes.num_held, routes.shares.numel(), len(values)
    outputs, most_tiles = len(linear.weight) // num_experts, routes.most_tiles(tactic.block_m)
    out_scale = linear.output_format.scale if linear.output_format else None
    out_rows = most_tiles * tactic.block_m if gives is Handing.PLACES else num_pairs
    out_dtype = dtype if out_scale is None else FP8
    out = values.new_empty(out_rows, linear.output_width // num_experts, dtype=out_dtype)
    if routes.is_partial and not linear.gated:  # Nothing reads those rows of the first layer's.
        out.zero_()
    ending = (out, x_scale, linear.bias, out_scale, routes.shares if weighs else None)
    shape, across = (num_experts, outputs, linear.num_inputs), cdiv(outputs, tactic.block_n)
    blocks = {"BLOCK_N": tactic.block_n, "BLOCK_K": tactic.block_k}
    options = plain.product_options(linear, tactic)
    if tactic.kernel == "pairs":
        operands = (values, linear.weight, linear.weight_scale, *ending, routes.chosen, x_rows)
        options.update(blocks, IS_ROUTED=takes is Handing.ROUTED_PAIRS)
        gpu.launch(experts.pair_gemv, (across, num_pairs), *operands, *shape, **options)
        return out

    del options["PER_TOKEN"]
    options.update(NUMBER=number, GROUP=group_size, X_SCALING=scaling)
    options.update(PER_CHANNEL=weights[3] is not None and len(weights[3]) > 1)
    if tactic.kernel == "grouped":
        operands = (values, *weights, *ending, *routes.groups, routes.shares.shape[1], x_rows)
        options.update(blocks, BLOCK_M=tactic.block_m)
        grid = (most_tiles * across,)
        gpu.launch(experts.grouped_gemm, grid, *operands, num_pairs, *shape, **options)
        return out

    if takes is not Handing.PLACES:
        values = routes.sort(values, tactic.block_m)
    tiles = (
        TensorDescriptor.from_tensor(values, [tactic.block_m, tactic.block_k]),
        TensorDescriptor.from_tensor(
            weights[0], [tactic.block_n, PLANE if matrix else tactic.block_k]
        ),
    )
    operands = (*tiles, *weights[1:], *ending, *routes.layout(tactic.block_m), x_rows, num_pairs)
    options.update(STAYS_SORTED=gives is Handing.PLACES)
    options.update(maxnreg=min(2048 // (tactic.parts * tactic.num_warps), 255))
    grid = (min(most_tiles * across, tactic.parts * gpu.num_sms),)
    gpu.launch(sorted_experts.sorted_gemm, grid, *operands, *shape, **options)
    return out
