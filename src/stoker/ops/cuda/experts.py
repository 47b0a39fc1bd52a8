"""Launching a mixture of experts. Routing stays on the device, so a graph can hold all of it."""

from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from stoker.ops.cuda import linear as plain
from stoker.ops.cuda import packed_linear
from stoker.ops.cuda.gpu import Gpu
from stoker.ops.cuda.kernels import experts, sorted_experts
from stoker.ops.cuda.sizes import MAX_EXPERT_TILE_ROWS, cdiv, next_power_of_2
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

    @property
    def num_pairs(self) -> int:
        return self.chosen.numel()

    @cached_property
    def groups(self) -> tuple[Tensor, Tensor]:
        """Each expert's pairs, [experts, tokens], and their number. Not every tactic needs them."""
        (top_k, tokens), chosen = self.chosen.shape, self.chosen
        members, counts = chosen.new_empty(self.num_held, tokens), chosen.new_empty(self.num_held)
        sizes = (tokens, top_k, 128 if chosen.numel() <= 256 else 2048)
        self.gpu.launch(experts.group, (self.num_held,), chosen, members, counts, *sizes)
        return members, counts

    def most_tiles(self, height: int) -> int:
        return min(self.num_pairs, self.num_pairs // height + self.num_held)

    def layout(self, height: int) -> tuple[Tensor, Tensor]:
        """The pair at each place, and the list of tiles. See `sorted_experts`."""
        if height not in self._layouts:
            count, chosen = self.most_tiles(height), self.chosen
            lists = chosen.new_empty(count * height), chosen.new_empty(1 + 3 * count)
            sizes = (chosen.shape[1], self.num_pairs, self.num_held, height)
            self.gpu.launch(sorted_experts.lay_out, (count,), *self.groups, *lists, *sizes)
            self._layouts[height] = lists
        return self._layouts[height]

    def sort(self, x: Tensor, height: int) -> Tensor:
        pairs, _ = self.layout(height)
        out, sizes = x.new_empty(len(pairs), x.shape[1]), (len(x), self.num_pairs, x.shape[1])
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
    is_weight_only &= linear.output_format is None
    return gpu.hopper and is_weight_only and dtype.itemsize == 2 and linear.num_inputs % 8 == 0


def default_tactic(gpu: Gpu, linear: Linear, dtype: torch.dtype, num_pairs: int) -> Tactic:
    """Tiles that hold twice an expert's mean share, so that most read their weights once."""
    itemsize, mean = linear.weight.itemsize, num_pairs / linear.num_experts
    may_sort = _suits_sorting(gpu, linear, dtype)
    if linear.packed is not None:
        if may_sort and mean > 32:
            return Tactic("sorted", MAX_EXPERT_TILE_ROWS, 128, CHUNK, 8, 3)
        is_roomy = gpu.shared_bytes > 200_000 and dtype.itemsize == 2
        # 8-bit products are scaled group by group, which takes a second tile of sums.
        most = 32 if not is_roomy else 64 if linear.packed.scheme.inputs else 128
        block_m = min(max(next_power_of_2(int(1.5 * mean)), 16), most)
        stages = 2 if dtype.itemsize == 4 else 5 if block_m <= 32 and is_roomy else 3
        block_n = 128 if block_m >= 64 else 64
        return Tactic("grouped", block_m, block_n, CHUNK, block_n // 16, stages)
    if mean <= 1 / 4 and num_pairs <= 8:
        if linear.num_inputs * itemsize <= 2048:  # Short rows would make too many programs.
            return Tactic("pairs", 1, 8, 512 // itemsize, 1)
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
        tiles = [(MAX_EXPERT_TILE_ROWS, 128, 8, 3), (128, 128, 8, 3)]
    else:
        shapes = [(64, 256, 4, 4), (64, 512, 4, 3), (128, 128, 4, 3), (128, 128, 8, 4)]
        shapes = [(n, depth_bytes // itemsize, *rest) for n, depth_bytes, *rest in shapes]  # type: ignore[misc]
        tiles = [(128, 256, 8, 4), (128, 128, 8, 6), (64, 256, 4, 5)]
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
    values, x_scale = x if isinstance(x, Quantized) else (x, None)
    if (matrix := linear.packed) is not None:
        values, found = packed_linear.round_inputs(routes.gpu, values, matrix)
        x_scale = matrix.input_scale if found is None else found
    out_scale = linear.output_format.scale if linear.output_format else None
    rows = routes.num_pairs
    if gives is Handing.PLACES:
        rows = routes.most_tiles(tactic.block_m) * tactic.block_m
    width, out_dtype = linear.output_width // routes.num_held, dtype if out_scale is None else FP8
    out = values.new_empty(rows, width, dtype=out_dtype)
    if routes.is_partial and not linear.gated:  # Nothing reads those rows of the first layer's.
        out.zero_()
    ending = _Ending(out, x_scale, linear.bias, out_scale, routes.shares if weighs else None)
    if tactic.kernel == "pairs":
        _run_pairs(tactic, values, linear, routes, ending, takes is Handing.ROUTED_PAIRS)
    elif tactic.kernel == "grouped":
        _run_grouped(tactic, values, linear, routes, ending)
    else:
        places = values if takes is Handing.PLACES else routes.sort(values, tactic.block_m)
        _run_sorted(tactic, places, len(values), linear, routes, ending, gives is Handing.PLACES)
    return out


class _Ending(NamedTuple):
    """In the order that the kernels take them."""

    out: Tensor
    x_scale: Tensor | None
    bias: Tensor | None
    out_scale: Tensor | None
    shares: Tensor | None


def _options(tactic: Tactic, linear: Linear) -> tuple[dict[str, Any], int]:
    """Those that every kernel takes, and the tiles across one expert's outputs."""
    outputs = len(linear.weight) // linear.num_experts
    shape = {"EXPERTS": linear.num_experts, "N": outputs, "K": linear.num_inputs}
    return plain.product_options(linear, tactic) | shape, cdiv(outputs, tactic.block_n)


def _run_pairs(
    tactic: Tactic, x: Tensor, linear: Linear, routes: Routes, ending: _Ending, is_routed: bool
) -> None:
    options, across = _options(tactic, linear)
    options.update(BLOCK_N=tactic.block_n, BLOCK_K=tactic.block_k, IS_ROUTED=is_routed)
    operands = (x, linear.weight, linear.weight_scale, *ending, routes.chosen, len(x))
    routes.gpu.launch(experts.pair_gemv, (across, routes.num_pairs), *operands, **options)


def _run_grouped(
    tactic: Tactic, x: Tensor, linear: Linear, routes: Routes, ending: _Ending
) -> None:
    options, across = _options(tactic, linear)
    options.update(BLOCK_M=tactic.block_m, BLOCK_N=tactic.block_n, BLOCK_K=tactic.block_k)
    weights: tuple[Any, ...] = (linear.weight, None, None, linear.weight_scale)
    scaling = "token" if options.pop("PER_TOKEN") else "static" if linear.input_format else None
    options.update(NUMBER=None, GROUP=0, X_SCALING=scaling)
    if (matrix := linear.packed) is not None:
        weights, settings = packed_linear.operands_of(matrix, matrix.scheme.inputs is None)
        options.update(NUMBER=settings["NUMBER"], GROUP=settings["GROUP"])
        options.update(X_SCALING=matrix.scheme.input_scaling if matrix.scheme.inputs else None)
        options.update(PER_CHANNEL=weights[3] is not None and len(weights[3]) > 1)
    sizes = (routes.shares.shape[1], len(x), routes.num_pairs)
    operands = (x, *weights, *ending, *routes.groups, *sizes)
    grid = (routes.most_tiles(tactic.block_m) * across,)
    routes.gpu.launch(experts.grouped_gemm, grid, *operands, **options)


def _run_sorted(
    tactic: Tactic,
    x: Tensor,
    unsorted_rows: int,
    linear: Linear,
    routes: Routes,
    ending: _Ending,
    stays_sorted: bool,
) -> None:
    options, across = _options(tactic, linear)
    tiled, gpu = TensorDescriptor.from_tensor, routes.gpu
    options.update(STAYS_SORTED=stays_sorted, num_pairs=routes.num_pairs)
    most_tiles, layout = routes.most_tiles(tactic.block_m) * across, routes.layout(tactic.block_m)
    if linear.packed is None:
        inputs = [tiled(x, [tactic.block_m, tactic.block_k])]
        inputs += [tiled(linear.weight, [tactic.block_n, tactic.block_k]), linear.weight_scale]
        grid = (min(most_tiles, gpu.num_sms),)
        gpu.launch(
            sorted_experts.sorted_gemm, grid, *inputs, *ending, *layout, unsorted_rows, **options
        )
        return
    (codes, *scales), settings = packed_linear.operands_of(linear.packed)
    del options["PER_TOKEN"], options["PER_CHANNEL"]
    options.update(NUMBER=settings["NUMBER"], GROUP=settings["GROUP"])
    inputs = [tiled(x, [tactic.block_m >> halvings, CHUNK]) for halvings in range(3)]
    inputs += [
        tiled(codes, [tactic.block_n, PLANE]),
        *scales,
        ending.out,
        ending.bias,
        ending.shares,
    ]
    gpu.launch(sorted_experts.sorted_packed_gemm, (most_tiles,), *inputs, *layout, **options)
