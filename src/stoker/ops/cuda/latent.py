"""Multi-head latent attention on a GPU: its tactics, work lists and launches."""

from dataclasses import replace

import torch
from torch import Tensor

from stoker.core.plan import Plan
from stoker.ops.cuda.attention import (
    TRITON_TYPES,
    DecodeWork,
    PromptWork,
    gains_of,
    merge_parts,
    operand_type,
    plan_decodes,
    plan_prompts,
)
from stoker.ops.cuda.gpu import Gpu
from stoker.ops.cuda.kernels import latent_attention
from stoker.ops.cuda.sizes import cdiv, next_power_of_2
from stoker.ops.cuda.tactics import Tactic
from stoker.ops.operands import Attention, Batch, Heads, LatentAttention
from stoker.ops.reference import StepSize
from stoker.ops.staging import Staging


def _is_roomy(gpu: Gpu, dtype: torch.dtype) -> bool:
    return gpu.shared_bytes > 200_000 and dtype.itemsize == 2


def _most_columns(layer: Attention) -> int:
    """A narrow cache is widened in registers, which leaves fewer for sums."""
    return 32 if layer.has_narrow_cache else 64


def _tiles_ahead(gpu: Gpu, layer: Attention, block_n: int, wanted: int) -> int:
    """A prefetch takes one run of memory, in multiples of 16 bytes."""
    _, _, _, page_size, width = layer.cache.shape
    return wanted if gpu.hopper and page_size >= block_n and width % 16 == 0 else 0


def default_decode_tactic(gpu: Gpu, layer: Attention, dtype: torch.dtype, rows: int) -> Tactic:
    if not _is_roomy(gpu, dtype):
        return Tactic("latent", 16, 64 // dtype.itemsize, 0, 4, 1, parts=4)
    block_m = min(max(next_power_of_2(layer.heads.num_query), 16), _most_columns(layer))
    if block_m <= 32 and not layer.has_narrow_cache:
        return Tactic("latent", block_m, 64, 0, 4, 2, 4, _tiles_ahead(gpu, layer, 64, 1))
    return Tactic("latent", block_m, 32, 0, 8, 3, 4, _tiles_ahead(gpu, layer, 32, 1))


def decode_candidates(gpu: Gpu, layer: Attention, dtype: torch.dtype, rows: int) -> list[Tactic]:
    default = default_decode_tactic(gpu, layer, dtype, rows)
    # With one stage and tiles of 64, ptxas 12.8 uses a register that it never set.
    shapes = [(64, 4, 2), (64, 8, 2), (64, 4, 3), (32, 4, 3), (32, 8, 3)]
    found = [
        Tactic("latent", default.block_m, n, 0, warps, stages, 4, _tiles_ahead(gpu, layer, n, k))
        for n, warps, stages in shapes
        for k in (0, 1)
    ]
    return list(dict.fromkeys([default, *found]))


def default_prompt_tactic(gpu: Gpu, layer: Attention, dtype: torch.dtype, rows: int) -> Tactic:
    if _is_roomy(gpu, dtype):
        return Tactic("latent", _most_columns(layer), 32, 0, 8, 3)
    return Tactic("latent", 16, 64 // dtype.itemsize, 0, 4, 1)


def _in_blocks(layer: Attention, tactic: Tactic) -> Heads:
    """The heads of one program stand where those of one KV head would."""
    group = min(layer.heads.num_query, tactic.block_m)
    blocks = cdiv(layer.heads.num_query, group)
    return Heads(group * blocks, blocks, layer.heads.dim)


def plan_work(
    gpu: Gpu,
    decode: Tactic,
    prompt: Tactic,
    plan: Plan,
    size: StepSize,
    layer: Attention,
    staging: Staging,
) -> tuple[DecodeWork, PromptWork | None]:
    written = replace(plan, starts=plan.starts + 1)
    heads = _in_blocks(layer, decode)
    decodes = plan_decodes(gpu, decode, written, size, heads, staging, fills_an_sm=True)
    if not size.has_prompts:
        return decodes, None
    return decodes, plan_prompts(prompt, plan, size, _in_blocks(layer, prompt), staging)


def attend(
    gpu: Gpu, queries: Tensor, turned: Tensor, keys: Tensor, layer: LatentAttention, batch: Batch
) -> Tensor:
    (decodes, prompts), page_table = batch.work_for(layer), batch.tables.pages_of(layer)
    (_, num_heads, latent), (gain, key_gain, _) = queries.shape, gains_of(layer)
    shape = {
        "LATENT": latent,
        "ROTATED": turned.shape[2],
        "INTERLEAVED": layer.is_interleaved,
        "PAGE": layer.cache.shape[3],
    }
    tables = (layer.cache, layer.rotary, page_table)
    gpu.launch(
        latent_attention.store_latents,
        (len(batch.slots),),
        *(keys, layer.latent_norm.weight, *tables),
        *(batch.slots, batch.positions, batch.path_positions),
        *(page_table.shape[1], keys.stride(0), layer.latent_norm.eps, key_gain),
        **shape,
        num_warps=2,
    )

    def launch(kernel: object, tactic: Tactic, count: int, *lists: object, **options: int) -> None:
        gpu.launch(
            kernel,
            (count * _in_blocks(layer, tactic).num_kv,),
            *(queries, turned, *tables, *lists, page_table.shape[1]),
            *(*queries.stride()[:2], *turned.stride()[:2], gain, 1 / key_gain),
            **shape | options,
            HEADS=num_heads,
            WINDOW=layer.window or 0,
            PINNED=layer.num_pinned,
            OPERAND=TRITON_TYPES[operand_type(layer, queries.dtype)],
            BLOCK_M=tactic.block_m,
            BLOCK_N=tactic.block_n,
            num_warps=tactic.num_warps,
            num_stages=tactic.num_stages,
        )

    out = queries.new_empty(queries.shape)
    if prompts is not None:
        lists = (prompts.tiles, out, batch.path_positions, batch.tree and batch.tree.ancestors)
        launch(latent_attention.latent_prompt, prompts.tactic, prompts.programs, *lists)
    parts = queries.new_empty(decodes.max_parts, num_heads, latent, dtype=torch.float32)
    weights, tactic = parts.new_empty(parts.shape[:2]), decodes.tactic
    lists = (decodes.items, out, parts, weights)
    launch(
        latent_attention.latent_decode, tactic, len(decodes.items), *lists, PREFETCH=tactic.prefetch
    )
    merge_parts(gpu, decodes.merges, decodes.merge_programs, parts, weights, out)
    return out
