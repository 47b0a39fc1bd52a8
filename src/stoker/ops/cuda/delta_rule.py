"""Gated DeltaNet on a GPU: a step's rows, and the launches that advance their states."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker.core.plan import Plan
from stoker.ops.cuda.gpu import Gpu
from stoker.ops.cuda.kernels import delta_rule
from stoker.ops.cuda.sizes import cdiv, next_power_of_2
from stoker.ops.operands import Batch, DeltaRule
from stoker.ops.reference import StepSize
from stoker.ops.staging import Staging

_MAX_PROMPT_PROGRAMS = 8  # For each head. They loop when a step has more prompts.


class Rows(NamedTuple):
    """Each list has an entry to end on for each of its programs."""

    decodes: Tensor
    prompts: Tensor | None
    prompt_programs: int


def plan_rows(plan: Plan, size: StepSize, staging: Staging) -> Rows:
    tokens = np.cumsum(plan.lengths, dtype=np.int32) - plan.lengths
    rows = np.stack([tokens, plan.lengths, plan.slots, plan.starts], 1)
    is_stepwise = plan.lengths == 1
    is_stepwise[list(plan.trees)] = True  # A draft keeps the state after every token.
    decodes = staging.put(rows[is_stepwise], 2 * size.max_rows)
    if not size.has_prompts:
        return Rows(decodes, None, 0)
    programs = min(size.max_rows, _MAX_PROMPT_PROGRAMS)
    return Rows(decodes, staging.put(rows[~is_stepwise], size.max_rows + programs), programs)


def advance(gpu: Gpu, qkvz: Tensor, controls: Tensor, layer: DeltaRule, batch: Batch) -> Tensor:
    rows: Rows = batch.work_for(layer)
    (tokens, stride), (channels, taps) = qkvz.shape, layer.filters.shape
    num_heads, num_decodes = layer.heads.num_query, len(rows.decodes) // 2
    filtered = qkvz.new_empty(tokens, channels)
    out = qkvz.new_empty(tokens, num_heads * layer.value_dim)
    block_values = min(max(next_power_of_2(layer.value_dim), 16), 32)

    def run(
        kernel: object, listed: Tensor, programs: int, tile: tuple[int, int], **options: object
    ) -> None:
        gpu.launch(
            delta_rule.convolve,
            (programs, cdiv(channels, tile[1])),
            *(qkvz, layer.filters, layer.recent, listed, batch.snapshots, filtered),
            *(stride, channels, taps, *tile),
        )
        gpu.launch(
            kernel,
            (programs, num_heads, cdiv(layer.value_dim, block_values)),
            *(filtered, controls, layer.log_rates, layer.step_bias, layer.states),
            *(listed, batch.snapshots, out, layer.score_scale),
            *(*layer.heads, layer.value_dim, block_values),
            **options,
        )

    run(delta_rule.delta_step, rows.decodes, num_decodes, (1, 512))
    if rows.prompts is not None:
        page_size, is_exact = layer.cache.shape[3], qkvz.dtype == torch.float32
        run(
            delta_rule.delta_chunks,
            *(rows.prompts, rows.prompt_programs, (32, 64)),
            CHUNK=64 if page_size >= 64 and gpu.shared_bytes > 200_000 and not is_exact else 16,
            PAGE=page_size,
            PRECISION="ieee" if is_exact else "tf32",
            num_stages=1,
        )
    gpu.launch(
        delta_rule.norm_and_gate,
        (tokens, cdiv(num_heads, 8)),
        *(out, qkvz[:, channels:], layer.norm.weight, layer.norm.eps),
        *(stride, num_heads, layer.value_dim, 8),
    )
    return out
