"""Every op in plain PyTorch: the oracle for the kernels, and the base of every back end.

Arithmetic is float32, rounded once at each op's output.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.core.lora import LoraConfig
from stoker.core.plan import LAST_SAMPLED, Plan
from stoker.ops import sampling
from stoker.ops.delta_rule import apply_delta_rule
from stoker.ops.fp8 import quantize, real_values, widen
from stoker.ops.kv_cache import from_cache, indexable, to_cache
from stoker.ops.latent import attend_to_latents
from stoker.ops.operands import (
    CLAMP,
    Activation,
    Activations,
    AdapterRows,
    Attention,
    Bank,
    Batch,
    DeltaRule,
    Fp8Input,
    Heads,
    LatentAttention,
    Linear,
    Norm,
    Quantized,
    Router,
    SlotTables,
)
from stoker.ops.scores import attend_row, rotate
from stoker.ops.staging import Staging

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "clamped_silu": lambda x: F.silu(1.702 * x.clamp(max=CLAMP)) / 1.702,
}


Places = tuple[Tensor, Tensor]  # Pages, and offsets in them.


class StepSize(NamedTuple):
    """All that a step's kernel launches depend on: steps of one size share a CUDA graph."""

    num_tokens: int  # With padding.
    max_rows: int
    has_prompts: bool  # Whether a row may have several tokens.
    has_decodes: bool = True  # Whether a row may have just one.
    prompt_parts: int = 1  # Among how many programs a longer row's context is split.


def gate_with(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    if activation == "clamped_silu":
        up = up.clamp(-CLAMP, CLAMP) + 1
    return ACTIVATIONS[activation](gate).mul_(up)


def route(logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """The weights of each token's experts, and which they are. Both are [tokens, top k]."""
    weights = logits.sigmoid() if router.is_sigmoid else logits.softmax(1)
    merits = logits if router.bias is None else weights + router.bias
    if router.top_groups < router.num_groups:
        groups = merits.unflatten(1, (router.num_groups, -1))
        group_merits = groups.topk(1 if router.bias is None else 2).values.sum(2, True)
        best = group_merits.topk(router.top_groups, 1).indices
        merits = (groups + torch.full_like(group_merits, -torch.inf).scatter(1, best, 0)).flatten(1)
    chosen = merits.topk(router.top_k).indices
    shares = weights.gather(1, chosen)
    if router.normalizes:
        shares = shares / (shares.sum(1, keepdim=True) + 1e-20)
    return shares if router.gains is None else shares * router.gains[chosen], chosen


class ReferenceOps:
    is_capturable = False  # Whether ops take padding and never wait for the device.
    multiplies_fp4 = True  # Otherwise FP4 weights meet activations in the model's dtype.

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def prepare(self, linear: Linear) -> None:
        """Called once a layer has its final format, for back ends that repack weights."""

    def compile(self, work: Callable[[], object]) -> None:
        """Build the kernels that `work` would launch, without running them."""

    def emit(self, x: Tensor, wanted: Fp8Input | None) -> Activations:
        return x.to(self.dtype) if wanted is None else quantize(x, wanted)

    def place_tokens(self, batch: Batch) -> None:
        """Fill in the ids that only the device knows, and record each token beside its KV."""
        tables, page_size = batch.tables, batch.tables.history.shape[1]
        known = batch.token_ids != LAST_SAMPLED
        batch.token_ids.copy_(torch.where(known, batch.token_ids, tables.last_sampled[batch.slots]))
        pages = tables.pages[batch.slots, batch.positions // page_size]
        tables.history[pages, batch.positions % page_size] = batch.token_ids

    def embed(self, embedding: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        return embedding(batch)

    def gather_rows(self, pairs: list[tuple[Tensor, Tensor]], indexes: Tensor) -> None:
        """Copy the same rows of two tensors, each to the start of its partner. -1 is none."""
        indexes = indexes[indexes >= 0]
        for source, target in pairs:
            out = indexable(target)[: len(indexes)]
            torch.index_select(indexable(source), 0, indexes, out=out)

    def add_norm(
        self, delta: Tensor | None, residual: Tensor, norm: Norm
    ) -> tuple[Activations, Tensor]:
        """The norm of `residual + delta`, and that sum. `residual` may be overwritten."""
        if delta is not None:
            delta = delta.sum(0) if delta.ndim == 3 else delta
            residual = (residual.float() + delta).to(self.dtype)
        x = residual.float()
        if norm.centered:
            x = x - x.mean(-1, keepdim=True)
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
        if norm.bias is not None:
            x = x + norm.bias
        return self.emit(x, norm.output_format), residual

    def norm_heads(self, qkv: Tensor, heads: Heads, query_norm: Norm, key_norm: Norm) -> None:
        """RMSNorm on each head of the queries and of the keys, in place."""
        for part, norm in zip(qkv.split(heads.widths, 1), (query_norm, key_norm), strict=False):
            x = part.float().unflatten(1, (-1, heads.dim))
            part.copy_(F.rms_norm(x, [heads.dim], norm.weight.float(), norm.eps).flatten(1))

    def linear(self, x: Activations, linear: Linear) -> Any:
        """A `Quantized` when the layer has an output format, and otherwise a tensor."""
        return self.activate(self.product(x, linear), linear)

    def product(self, x: Activations, linear: Linear) -> Tensor:
        """`linear` up to its activation."""
        if linear.input_format is not None and not isinstance(x, Quantized):
            x = quantize(x, linear.input_format)
        if isinstance(x, Quantized):
            y = F.linear(widen(x.values), widen(linear.weight)) * x.scale
        elif linear.packed is not None:
            y = linear.packed.multiply(x)
        else:
            y = F.linear(x.float(), widen(linear.weight))
        if linear.weight_scale is not None:
            y = y * linear.weight_scale
        if linear.bias is not None:
            y = y + linear.bias
        return y

    def activate(self, y: Tensor, linear: Linear) -> Any:
        """The rest of `linear`, after `product`."""
        if (name := linear.activation) is not None:
            y = y.float()
            y = gate_with(name, y[:, 0::2], y[:, 1::2]) if linear.gated else ACTIVATIONS[name](y)
        return y if linear.reader == "sampler" else self.emit(y, linear.output_format)

    def linear_onto(self, x: Activations, linear: Linear, residual: Tensor) -> Tensor | None:
        """What is left for `add_norm` to add to `residual`: None if this has added it in place."""
        return self.linear(x, linear)

    def experts(
        self, x: Any, router: Router, mlp_in: Linear, mlp_out: Linear, routed: Any = None
    ) -> Tensor:
        """The weighted sum of each token's experts, for `add_norm` to read.

        The router reads `routed`, or without that, `x`.
        """
        choices = self.choose_experts(x if routed is None else routed, router)
        return self.apply_experts(x, *choices, router, mlp_in, mlp_out)

    def choose_experts(self, x: Any, router: Router) -> tuple[Tensor, Tensor]:
        """The first half of `experts`. Its results are as those of `route`."""
        return route(self.linear(x, router.gate), router)

    def apply_experts(
        self,
        x: Any,
        shares: Tensor,
        chosen: Tensor,
        router: Router,
        mlp_in: Linear,
        mlp_out: Linear,
    ) -> Tensor:
        """The second half. A choice outside `router.held` adds nothing."""
        total = torch.zeros_like(x, dtype=torch.float32)
        chosen = chosen - (router.held.start if router.held else 0)
        for index in filter(range(mlp_in.num_experts).__contains__, chosen.unique().tolist()):
            rows, ranks = (chosen == index).nonzero(as_tuple=True)
            share = shares[rows, ranks, None]
            inputs = (x[rows] * share).to(x.dtype) if router.weighs_inputs else x[rows]
            y = self.expert(self.expert(inputs, mlp_in, index), mlp_out, index)
            total.index_add_(0, rows, y.float() if router.weighs_inputs else y * share)
        return total.to(self.dtype)

    def expert(self, x: Activations, linear: Linear, index: int) -> Any:
        return self.activate(self.product(x, band := linear.expert(index)), band)

    def logits(self, x: Activations, head: Linear, out: Tensor) -> None:
        out.copy_(self.linear(x, head))

    def plan_adapters(
        self, groups: list[AdapterRows], max_rows: int, config: LoraConfig, staging: Staging
    ) -> Any:
        """Host work that all adapted layers share."""
        return [(units, torch.from_numpy(rows).to(self.device)) for units, rows in groups]

    def add_low_rank(self, y: Tensor, x: Activations, bank: Bank, work: Any) -> None:
        """Add each row's adapter to `y`. `x` is the layer's input, or an embedding's ids."""
        x = real_values(x) if isinstance(x, Quantized) else x
        ranks = bank.ranks.tolist()
        for units, rows in work:
            if used := [(unit, slice(ranks[unit])) for unit in units if ranks[unit]]:
                down, up = (torch.cat([each[at] for at in used]).float() for each in bank[:2])
                narrow = down.T[x[rows]] if x.ndim == 1 else x[rows].float() @ down.T
                y[rows] = (y[rows] + narrow @ up).to(y.dtype)

    def move_tokens(self, attention: Attention, source: Places, target: Places) -> None:
        """Copy keys and values within a cache."""
        cache = attention.cache.view(torch.uint8)
        cache[:, target[0], :, target[1]] = cache[:, source[0], :, source[1]]

    def plan_attention(
        self, plan: Plan, size: StepSize, attention: Attention, staging: Staging
    ) -> Any:
        """Host work that all layers' attention shares, done once a step."""
        return list(
            zip(plan.slots.tolist(), plan.starts.tolist(), plan.lengths.tolist(), strict=True)
        )

    def attention(self, qkv: Tensor, attention: Attention, batch: Batch) -> Activations:
        """Apply RoPE, write keys and values to the cache, and attend over what the cache holds."""
        heads, cache = attention.heads, attention.cache
        q, k, v = (x.unflatten(1, (-1, heads.dim)) for x in qkv.float().split(heads.widths, 1))
        if attention.rotary is not None:
            angles = attention.rotary[batch.path_positions]
            q, k = rotate(q, angles), rotate(k, angles)

        page_size, page_table = cache.shape[3], batch.tables.pages_of(attention)
        pages = page_table[batch.slots, batch.positions // page_size]
        scales = attention.cache_scales
        for half, x, scale in zip(cache, (k, v), scales, strict=True):
            stored = to_cache(x, scale, cache.dtype)
            indexable(half)[pages, :, batch.positions % page_size] = indexable(stored)

        mixed, first = torch.empty_like(q), 0
        for slot, start, length in batch.attention_work:
            end, row = start + length, slice(first, first + length)
            pages = page_table[slot, : -(-end // page_size)]
            held = from_cache(indexable(cache)[:, pages].view(cache.dtype))
            keys, values = held.transpose(1, 2).flatten(2, 3)[:, None, :, :end]
            queries, scale = q[None, row].transpose(1, 2), attention.score_scale * scales[0]
            result = attend_row(queries, keys, values, scale, attention, batch, row)
            mixed[row] = result[0].transpose(0, 1)
            first += length
        return self.emit(mixed.flatten(1) * scales[1], attention.output_format)

    def latent_attention(
        self, queries: Tensor, turned: Tensor, keys: Tensor, layer: LatentAttention, batch: Batch
    ) -> Tensor:
        """Norm and turn `keys`, write them to the cache, and return a mix of latents.

        That and `queries` are [tokens, heads, latent]. `turned` is the rest of the queries.
        """
        return attend_to_latents(queries, turned, keys, layer, batch).to(self.dtype)

    def delta_rule(self, qkvz: Tensor, controls: Tensor, layer: DeltaRule, batch: Batch) -> Tensor:
        """Advance each row's state, and return what its queries read there, normed and gated by z.

        `controls` is [tokens, 2 * value heads]: how strongly to write, then how much to forget.
        """
        return apply_delta_rule(qkvz, controls, layer, batch).to(self.dtype)

    def mask_logits(self, logits: Tensor, rows: Tensor, picks: Tensor, masks: Tensor) -> None:
        """In each of `rows`, forbid the tokens whose bit is clear in the mask that it picks."""
        bits = masks[picks, :, None] >> torch.arange(32, dtype=torch.int32, device=masks.device) & 1
        is_allowed = bits.flatten(1)[:, : logits.shape[1]] != 0
        floored = logits[rows].nan_to_num(sampling.LOWEST_ALLOWED, torch.inf)
        logits[rows] = torch.where(is_allowed, floored.clamp(sampling.LOWEST_ALLOWED), -torch.inf)

    def sample(
        self,
        logits: Tensor,
        slots: Tensor,
        positions: Tensor,
        tables: SlotTables,
        out: Tensor,
        nan_marks: Tensor | None = None,
    ) -> None:
        """Draw the token after each position into `out` and its slot. Penalizes `logits`.

        A NaN counts as the largest logit. A row that has one gets its slot plus one in `nan_marks`.
        """
        page_size = tables.history.shape[1]
        drawn = []
        for row, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=True):
            settings, scores = tables.settings[slot].cpu().numpy(), row.cpu().numpy()
            history = tables.history[tables.pages[slot, : position // page_size + 1]]
            sampling.penalize(scores, settings, history.flatten()[: position + 1].cpu().numpy())
            row.copy_(torch.from_numpy(scores))
            drawn.append(sampling.draw(scores, settings, position))
        out.copy_(torch.tensor(drawn))
        tables.last_sampled[slots] = out
        if nan_marks is not None:
            has_nan = logits.isnan().any(1).cpu()
            nan_marks[has_nan] = slots.cpu()[has_nan] + 1
