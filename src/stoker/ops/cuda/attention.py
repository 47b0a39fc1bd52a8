"""Attention on a GPU: its tactics, and how a step's work lists are launched."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from stoker.core.plan import Plan
from stoker.ops.cuda.attention_work import decode_items, prompt_tiles, quickest_span
from stoker.ops.cuda.gpu import Gpu
from stoker.ops.cuda.kernels import decode_attention, prompt_attention
from stoker.ops.cuda.sizes import cdiv, next_power_of_2
from stoker.ops.cuda.tactics import Tactic
from stoker.ops.kv_cache import format_name
from stoker.ops.operands import FP8, Attention, Batch, Heads
from stoker.ops.reference import StepSize
from stoker.ops.staging import Staging

TRITON_TYPES = {
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    FP8: tl.float8e4nv,
}
_FEW_MERGES = 16  # Up to so many sequences, each may have dozens of parts.
_MAX_MERGE_WARPS = 2048  # Idle ones cost time too. They loop when more sequences were split.
_MAX_BLOCK_N = 256


def site_of(kind: str, attention: Attention, dtype: torch.dtype) -> str:
    heads, cache = attention.heads, attention.cache
    words = [kind, f"{heads.num_query}x{heads.num_kv}x{heads.dim}", f"page-{cache.shape[3]}"]
    words.append(str(dtype).removeprefix("torch."))
    return " ".join([*words, format_name(cache.dtype)] if attention.has_narrow_cache else words)


def _padded_dim(heads: Heads) -> int:
    return max(next_power_of_2(heads.dim), 16)


def _group_rows(heads: Heads) -> int:
    return next_power_of_2(heads.num_query // heads.num_kv)


def _tile_tokens(attention: Attention, dtype: torch.dtype, tile_bytes: int) -> int:
    return min(max(tile_bytes // (_padded_dim(attention.heads) * dtype.itemsize), 16), 64)


def default_decode_tactic(gpu: Gpu, attention: Attention, dtype: torch.dtype, rows: int) -> Tactic:
    block_m = _group_rows(attention.heads)
    block_n = _tile_tokens(attention, dtype, 16384)
    prefetch = int(gpu.hopper and attention.cache.shape[4] % 16 == 0)
    if rows * attention.heads.num_kv < 2 * gpu.num_sms:
        return Tactic("decode", block_m, block_n, 0, 4, 3, parts=4, prefetch=prefetch)
    return Tactic("decode", block_m, block_n, 0, 2, 2, parts=6, prefetch=prefetch)


def decode_candidates(
    gpu: Gpu, attention: Attention, dtype: torch.dtype, rows: int
) -> list[Tactic]:
    default = default_decode_tactic(gpu, attention, dtype, rows)
    shapes = [(64, 1, 2), (32, 1, 2), (32, 1, 3), (64, 1, 3), (64, 2, 2), (64, 2, 3), (64, 4, 3)]
    shapes += [(32, 2, 3), (64, 4, 2)]
    found = [
        Tactic("decode", default.block_m, block_n, 0, warps, stages, parts, default.prefetch)
        for block_n, warps, stages in shapes
        for parts in ((2, 4, 6) if rows <= 16 else (6, 16))
    ]
    return list(dict.fromkeys([default, *found]))


def default_prompt_tactic(gpu: Gpu, attention: Attention, dtype: torch.dtype, rows: int) -> Tactic:
    least = _group_rows(attention.heads)
    if dtype == torch.float32:
        return Tactic("prompt", max(32, least), _tile_tokens(attention, dtype, 8192), 0, 4, 2)
    if _padded_dim(attention.heads) > 256:  # Its sums would not fit four warps' registers.
        return Tactic("prompt", max(32, least), 16, 0, 8, 2)
    if gpu.hopper and _padded_dim(attention.heads) <= 128:
        return Tactic("prompt-tma", max(64, least), 64, 0, 4, 3)
    return Tactic("prompt", max(64, least), _tile_tokens(attention, dtype, 8192), 0, 4, 2)


def prompt_candidates(
    gpu: Gpu, attention: Attention, dtype: torch.dtype, rows: int
) -> list[Tactic]:
    found = [default_prompt_tactic(gpu, attention, dtype, rows)]
    if dtype == torch.float32:
        return found
    kernel = "prompt-tma" if gpu.hopper else "prompt"
    shapes = [(64, 64, 4, 2), (64, 64, 4, 3), (128, 64, 8, 3), (128, 128, 8, 3), (128, 64, 4, 2)]
    shapes = [shape for shape in shapes if shape[0] >= _group_rows(attention.heads)]
    found += [Tactic(kernel, m, n, 0, warps, stages) for m, n, warps, stages in shapes]
    if gpu.hopper and attention.cache.dtype == FP8 and attention.heads.dim > 16:
        found += [Tactic("prompt-fp8", m, 128, 0, m // 16, 3) for m in (64, 128)]
    return list(dict.fromkeys(found))


HostView = Callable[[Tensor], np.ndarray]
Cells = tuple[np.ndarray, np.ndarray]  # Positions in a work list, and the slot of each.


@dataclass
class DecodeWork:
    tactic: Tactic
    items: Tensor
    merges: Tensor
    max_parts: int
    merge_programs: int

    def positions(self, host: HostView) -> list[Cells]:
        """A sequence's last item takes whatever the sequence gains."""
        _, slots, positions, _, ends, _ = host(self.items).T
        return [(ends, np.where(ends == positions, slots, -1)), (positions, slots)]


@dataclass
class PromptWork:
    tactic: Tactic
    tiles: Tensor
    tile_tokens: int
    programs: int
    parts: int = 1  # For each token.
    merges: Tensor | None = None

    def positions(self, host: HostView) -> list[Cells]:
        _, _, slots, positions, _ = host(self.tiles).T
        return [(positions, slots)]


def plan_decodes(
    gpu: Gpu,
    tactic: Tactic,
    plan: Plan,
    size: StepSize,
    heads: Heads,
    staging: Staging,
    fills_an_sm: bool = False,
) -> DecodeWork:
    """With `fills_an_sm`, programs run one to an SM, and a nearly empty last wave is costly."""
    rows = plan.lengths == 1
    tokens = np.cumsum(plan.lengths, dtype=np.int32)[rows] - 1
    max_extra = max(tactic.parts * gpu.num_sms // heads.num_kv, 1)
    # Once every SM has work, a short sequence costs more to merge than it gains from a split.
    min_tiles = 1 if len(tokens) * heads.num_kv <= gpu.num_sms else 4
    positions, tile = plan.starts[rows], tactic.block_n
    if fills_an_sm and len(tokens):
        num_at_once = max(gpu.num_sms // heads.num_kv, 1)
        min_tiles = quickest_span(-(-positions // tile), num_at_once, tactic.parts)
    items, merges = decode_items(tokens, plan.slots[rows], positions, tile, min_tiles, max_extra)
    programs = min(size.max_rows, max(_MAX_MERGE_WARPS // heads.num_query, 2 * _FEW_MERGES))
    return DecodeWork(
        tactic,
        staging.put(items, size.max_rows + max_extra - 1),
        staging.put(merges, min(size.max_rows, max_extra) + programs),
        max_parts=2 * max_extra,
        merge_programs=programs,
    )


def plan_prompts(
    tactic: Tactic, plan: Plan, size: StepSize, heads: Heads, staging: Staging
) -> PromptWork:
    rows = plan.lengths > 1
    tokens = (np.cumsum(plan.lengths, dtype=np.int32) - plan.lengths)[rows]
    tile = tactic.block_m // (heads.num_query // heads.num_kv)
    tiles = prompt_tiles(tokens, plan.slots[rows], plan.starts[rows], plan.lengths[rows], tile)
    # An idle program still holds an SM for a moment, so the grid fits a usual step, and programs
    # loop when many short rows make more tiles than that.
    full_tiles = size.num_tokens // tile
    programs = full_tiles + full_tiles // 16 + 2
    most = full_tiles + min(size.max_rows, size.num_tokens // 2)
    return PromptWork(tactic, staging.put(tiles, most + programs), tile, programs)


def split_prompts(work: PromptWork, plan: Plan, size: StepSize, staging: Staging) -> PromptWork:
    tokens, parts = np.flatnonzero(np.repeat(plan.lengths > 1, plan.lengths)), size.prompt_parts
    merges = np.stack([tokens, tokens * parts, np.full_like(tokens, parts)], 1)
    room = size.num_tokens + _FEW_MERGES
    return replace(work, parts=parts, merges=staging.put(merges, room))


def merge_parts(
    gpu: Gpu,
    merges: Tensor,
    programs: int,
    parts: Tensor,
    weights: Tensor,
    out: Tensor,
    most_parts: int = 0,
) -> None:
    _, num_heads, dim = parts.shape
    # Few sequences have many parts each, so their programs take narrower and longer tiles.
    usual = (32, 32) if programs <= _FEW_MERGES else (8, 512)
    block_parts, widest = (most_parts, 128) if most_parts else usual
    block_dim = min(max(next_power_of_2(dim), 16), widest)
    grid = (num_heads, programs, cdiv(dim, block_dim))
    sizes = (num_heads, dim, block_parts, block_dim)
    # One warp needs no barrier.
    gpu.launch(decode_attention.merge, grid, parts, weights, merges, out, *sizes, num_warps=1)


def operand_type(attention: Attention, dtype: torch.dtype) -> torch.dtype:
    """Every narrow cache fits float16, to which FP8 widens in one instruction."""
    return torch.float16 if attention.has_narrow_cache and dtype.itemsize == 2 else dtype


class AttentionLauncher:
    def __init__(self, gpu: Gpu, dtype: torch.dtype) -> None:
        self._gpu, self._dtype = gpu, dtype
        self._fresh: dict[tuple[int, Heads, torch.dtype], Tensor] = {}

    def decode(
        self, work: DecodeWork, qkv: Tensor, attention: Attention, page_table: Tensor, out: Tensor
    ) -> None:
        heads, tactic = attention.heads, work.tactic
        parts = qkv.new_empty(work.max_parts, heads.num_query, heads.dim, dtype=torch.float32)
        part_weights = qkv.new_empty(work.max_parts, heads.num_query, dtype=torch.float32)
        self._gpu.launch(
            decode_attention.decode,
            (len(work.items) * heads.num_kv,),
            qkv,
            *attention.cache,
            attention.rotary,
            page_table,
            work.items,
            out,
            attention.output_format.scale if attention.output_format else None,
            parts,
            part_weights,
            page_table.shape[1],
            *gains_of(attention),
            *_adjustments(attention),
            **_shape(attention),
            OPERAND=TRITON_TYPES[operand_type(attention, self._dtype)],
            BLOCK_M=tactic.block_m,
            BLOCK_N=tactic.block_n,
            PREFETCH=tactic.prefetch,
            num_warps=tactic.num_warps,
            num_stages=tactic.num_stages,
        )
        merge_parts(self._gpu, work.merges, work.merge_programs, parts, part_weights, out)

    def prompts(
        self, work: PromptWork, qkv: Tensor, attention: Attention, batch: Batch, out: Tensor
    ) -> None:
        heads, tactic, page_table = attention.heads, work.tactic, batch.tables.pages_of(attention)
        path_positions, ancestors = batch.tree or (None, None)
        operand = FP8 if tactic.kernel == "prompt-fp8" else operand_type(attention, self._dtype)
        fresh_tokens = next_power_of_2(len(qkv))
        fresh = self._fresh_buffer(fresh_tokens, heads, operand, qkv.device)
        gain, key_gain, value_gain = gains_of(attention)
        grid, lists = (
            (work.programs * heads.num_kv,),
            (attention.rotary, page_table, work.tiles, path_positions),
        )
        sizes = (page_table.shape[1], fresh_tokens)
        block_tokens = next_power_of_2(work.tile_tokens)
        self._gpu.launch(
            prompt_attention.store_kv,
            grid,
            qkv,
            *attention.cache,
            fresh,
            *lists,
            *sizes,
            key_gain,
            value_gain,
            **_shape(attention),
            BLOCK_TOKENS=block_tokens,
            num_warps=8 if block_tokens > 32 else 4,
        )
        by_tma, parts, part_weights = tactic.kernel != "prompt", out, None
        if work.parts > 1:
            shape = len(qkv) * work.parts, heads.num_query
            parts = qkv.new_empty(*shape, heads.dim, dtype=torch.float32)
            part_weights = qkv.new_empty(shape, dtype=torch.float32)
        self._gpu.launch(
            prompt_attention.prompt,
            (*grid, work.parts),
            qkv,
            *attention.cache,
            TensorDescriptor.from_tensor(fresh, [tactic.block_n, fresh.shape[1]])
            if by_tma
            else fresh,
            *lists,
            ancestors,
            parts,
            part_weights,
            attention.output_format.scale if attention.output_format else None,
            *sizes,
            gain,
            value_gain,
            *_adjustments(attention),
            **_shape(attention),
            OPERAND=TRITON_TYPES[operand],
            BLOCK_M=tactic.block_m,
            BLOCK_N=tactic.block_n,
            PARTS=work.parts,
            TMA=by_tma,
            PREFETCH=_pages_ahead(self._gpu, attention, len(qkv), work.parts),
            num_warps=tactic.num_warps,
            num_stages=tactic.num_stages,
        )
        if work.merges is not None and part_weights is not None:
            merge_parts(
                self._gpu,
                work.merges,
                _FEW_MERGES,
                parts,
                part_weights,
                out,
                next_power_of_2(work.parts),
            )

    def _fresh_buffer(
        self, tokens: int, heads: Heads, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """Kept for good: graphs hold its address, and stale values in it are known to be finite."""
        key = (tokens, heads, dtype)
        if key not in self._fresh:
            rows = 2 * heads.num_kv * tokens + _MAX_BLOCK_N
            self._fresh[key] = torch.zeros(rows, _padded_dim(heads), dtype=dtype, device=device)
        return self._fresh[key]


def _pages_ahead(gpu: Gpu, attention: Attention, num_tokens: int, parts: int) -> int:
    """In a small step, such as a round of drafts, few programs would wait for each tile in turn."""
    if not gpu.hopper or num_tokens > 64 or attention.window or attention.cache.shape[4] % 16:
        return 0
    return 16 if parts == 1 else 4


def gains_of(attention: Attention) -> tuple[float, float, float]:
    """What multiplies scores, and keys and values on their way into the cache."""
    key_scale, value_scale = attention.cache_scales
    return attention.score_scale * key_scale * math.log2(math.e), 1 / key_scale, 1 / value_scale


def _adjustments(attention: Attention) -> tuple[Any, ...]:
    window = (attention.window, attention.chunk, attention.num_pinned)
    window = window if attention.window else (0, 0, 0)
    return attention.slopes, attention.sinks, *window, attention.score_cap or 0


def _shape(attention: Attention) -> dict[str, Any]:
    heads = attention.heads
    return {
        "KV_HEADS": heads.num_kv,
        "GROUP": heads.num_query // heads.num_kv,
        "DIM": heads.dim,
        "ROTATED": 0 if attention.rotary is None else attention.rotary.shape[1],
        "PAGE": attention.cache.shape[3],
    }
