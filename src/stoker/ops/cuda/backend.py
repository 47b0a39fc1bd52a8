"""The ops that a GPU runs. Nothing here waits for the device, so all of it can be captured."""

from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from stoker.core.lora import LoraConfig
from stoker.core.plan import Plan
from stoker.core.schemes import FP4_GROUP_SIZES
from stoker.ops.cuda import attention as attention_op
from stoker.ops.cuda import delta_rule, latent, low_rank, packed_linear
from stoker.ops.cuda import experts as experts_op
from stoker.ops.cuda import linear as linear_op
from stoker.ops.cuda.attention import AttentionLauncher
from stoker.ops.cuda.gpu import Gpu
from stoker.ops.cuda.kernels import rowwise, sampler
from stoker.ops.cuda.sizes import cdiv, next_power_of_2
from stoker.ops.cuda.tactics import Tactic, Tactics
from stoker.ops.operands import (
    FP8,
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
from stoker.ops.reference import ReferenceOps, StepSize
from stoker.ops.staging import Staging

_PENALTY_PROGRAMS = 128


def linear_op_for(linear: Linear) -> ModuleType:
    """The module that has the layer's sites, tactics and launches."""
    return linear_op if linear.packed is None else packed_linear


def _row_settings(width: int, parts: int = 1) -> dict[str, int]:
    block = next_power_of_2(width)
    warps = min(max(block // (512 if parts == 1 else 256), 1), 16)
    # Unless it is given a limit, the assembler saves registers by loading the parts in turn.
    limit = {} if parts == 1 else {"maxnreg": 128}
    return {"WIDTH": width, "BLOCK": block, "num_warps": warps} | limit


def _labelled(values: Tensor, wanted: Fp8Input | None) -> Activations:
    return values if wanted is None or wanted.scale is None else Quantized(values, wanted.scale)


class CudaOps(ReferenceOps):
    is_capturable = True

    def __init__(self, device: torch.device, dtype: torch.dtype, gpu: Gpu | None = None) -> None:
        super().__init__(device, dtype)
        self.gpu = gpu or Gpu.of(device)
        self.tactics = Tactics(self.gpu.name)
        self.multiplies_fp4 = self.gpu.capability[0] == 10
        self._attention = AttentionLauncher(self.gpu, dtype)
        self._token_counts: dict[int, Tensor] = {}
        self._unfused: dict[Linear, Linear] = {}

    def prepare(self, linear: Linear) -> None:
        if linear.packed is not None and linear.packed.scheme.inputs in FP4_GROUP_SIZES:
            linear.packed = linear.packed.paired()
            linear.weight = linear.packed.codes

    def compile(self, work: Callable[[], object]) -> None:
        self.gpu.load(self.gpu.compile(work))

    def place_tokens(self, batch: Batch) -> None:
        tables, count = batch.tables, len(batch.token_ids)
        inputs = (batch.token_ids, batch.slots, batch.positions)
        state = (tables.pages, tables.history, tables.last_sampled)
        sizes = (count, tables.pages.shape[1], tables.history.shape[1], 128)
        self.gpu.launch(rowwise.place_tokens, (cdiv(count, 128),), *inputs, *state, *sizes)

    def embed(self, embedding: Any, batch: Batch) -> Tensor:
        table, ids = embedding.tokens, batch.token_ids
        x = table.new_empty(len(ids), table.shape[1])
        self.gpu.launch(rowwise.look_up, (len(ids),), table, x, ids, table.shape[1])
        return embedding.finish(x, batch)

    def gather_rows(self, pairs: list[tuple[Tensor, Tensor]], indexes: Tensor) -> None:
        first, second = pairs
        widths = (first[0].shape[1], second[0].shape[1])
        self.gpu.launch(rowwise.gather_rows, (len(indexes),), *first, *second, indexes, *widths)

    def add_norm(
        self, delta: Tensor | None, residual: Tensor, norm: Norm
    ) -> tuple[Activations, Tensor]:
        result, targets = self._row_targets(residual, norm.output_format)
        parts = len(delta) if delta is not None and delta.ndim == 3 else 1
        self.gpu.launch(
            rowwise.add_norm,
            (len(residual),),
            delta,
            residual,
            norm.weight,
            norm.bias,
            *targets,
            norm.eps,
            PARTS=parts,
            CENTERED=norm.centered,
            **_row_settings(residual.shape[1], parts),
        )
        return result, residual

    def norm_heads(self, qkv: Tensor, heads: Heads, query_norm: Norm, key_norm: Norm) -> None:
        grid = (len(qkv), cdiv(heads.num_query + heads.num_kv, 8))
        weights = (query_norm.weight, key_norm.weight)
        self.gpu.launch(rowwise.norm_heads, grid, qkv, *weights, query_norm.eps, *heads, 8)

    def linear(self, x: Activations, linear: Linear, out: Tensor | None = None) -> Any:
        x = self._as_input(x, linear)
        tactic = self._linear_tactic(x, linear)
        values = linear_op_for(linear).run_linear(self.gpu, tactic, x, linear, self.dtype, out)
        return _labelled(values, linear.output_format)

    def linear_onto(self, x: Activations, linear: Linear, residual: Tensor) -> Tensor | None:
        if not linear_op_for(linear).adds_in_place(self._linear_tactic(x, linear), linear):
            return self.linear(x, linear)
        self.linear(x, linear, residual)
        return None

    def choose_experts(self, x: Any, router: Router) -> tuple[Tensor, Tensor]:
        shares, chosen = experts_op.choose(self.gpu, self.linear(x, router.gate), router)
        return shares.T, chosen.T

    def apply_experts(
        self,
        x: Any,
        shares: Tensor,
        chosen: Tensor,
        router: Router,
        mlp_in: Linear,
        mlp_out: Linear,
    ) -> Tensor:
        shares, chosen = shares.T.contiguous(), chosen.T.contiguous()
        if router.held:
            chosen = chosen - router.held.start
        routes = experts_op.Routes(self.gpu, shares, chosen, mlp_in.num_experts, bool(router.held))
        num_pairs, num_tokens = routes.num_pairs, routes.shares.shape[1]
        if router.weighs_inputs:
            x = (x * routes.shares[:, :, None]).to(x.dtype).flatten(0, 1)
        first, second = (
            self.tactics.find(experts_op.site_of(linear, self.dtype), num_tokens)
            or experts_op.default_tactic(self.gpu, linear, self.dtype, num_pairs)
            for linear in (mlp_in, mlp_out)
        )
        handing = experts_op.handing(first, second, mlp_in, mlp_out)
        x = self._as_input(x, mlp_in)
        y = experts_op.run_experts(first, x, mlp_in, routes, self.dtype, gives=handing)
        x = self._as_input(_labelled(y, mlp_in.output_format), mlp_out)
        y = experts_op.run_experts(
            second, x, mlp_out, routes, self.dtype, takes=handing, weighs=not router.weighs_inputs
        )
        return y.unflatten(0, (router.top_k, -1))

    def logits(self, x: Activations, head: Linear, out: Tensor) -> None:
        self.linear(x, head, out)

    def product(self, x: Activations, linear: Linear) -> Tensor:
        if linear not in self._unfused:
            plain = replace(linear, activation=None, gated=False, output_format=None, reader="any")
            self._unfused[linear] = plain
        return self.linear(x, self._unfused[linear])

    def activate(self, y: Tensor, linear: Linear) -> Activations:
        return _labelled(linear_op.activate(self.gpu, y, linear), linear.output_format)

    def plan_adapters(
        self, groups: list[AdapterRows], max_rows: int, config: LoraConfig, staging: Staging
    ) -> tuple[Tensor, int]:
        return low_rank.plan_tiles(groups, max_rows, config, staging)

    def add_low_rank(self, y: Tensor, x: Activations, bank: Bank, work: Any) -> None:
        low_rank.add_low_rank(self.gpu, y, x, bank, work)

    def plan_attention(
        self, plan: Plan, size: StepSize, attention: Attention, staging: Staging
    ) -> Any:
        def choose(kind: str, rows: int, default: Callable[..., Tactic]) -> Tactic:
            tuned = self.tactics.find(attention_op.site_of(kind, attention, self.dtype), rows)
            return tuned or default(self.gpu, attention, self.dtype, rows)

        if isinstance(attention, DeltaRule):
            return delta_rule.plan_rows(plan, size, staging)
        if isinstance(attention, LatentAttention):
            decode = choose("latent-decode", size.max_rows, latent.default_decode_tactic)
            prompt = choose("latent-prompt", size.num_tokens, latent.default_prompt_tactic)
            return latent.plan_work(self.gpu, decode, prompt, plan, size, attention, staging)
        decodes, heads = None, attention.heads
        if size.has_decodes:
            tactic = choose("decode", size.max_rows, attention_op.default_decode_tactic)
            decodes = attention_op.plan_decodes(self.gpu, tactic, plan, size, heads, staging)
        if not size.has_prompts:
            return decodes, None
        tactic = choose("prompt", size.num_tokens, attention_op.default_prompt_tactic)
        prompts = attention_op.plan_prompts(tactic, plan, size, heads, staging)
        if size.prompt_parts > 1:
            prompts = attention_op.split_prompts(prompts, plan, size, staging)
        return decodes, prompts

    def attention(self, qkv: Tensor, attention: Attention, batch: Batch) -> Activations:
        dtype = FP8 if attention.output_format else self.dtype
        out = qkv.new_empty(len(qkv), attention.heads.widths[0], dtype=dtype)
        decodes, prompts = batch.work_for(attention)
        if prompts is not None:
            self._attention.prompts(prompts, qkv, attention, batch, out)
        if decodes is not None:
            self._attention.decode(decodes, qkv, attention, batch.tables.pages_of(attention), out)
        return _labelled(out, attention.output_format)

    def latent_attention(
        self, queries: Tensor, turned: Tensor, keys: Tensor, layer: LatentAttention, batch: Batch
    ) -> Tensor:
        return latent.attend(self.gpu, queries, turned, keys, layer, batch)

    def delta_rule(self, qkvz: Tensor, controls: Tensor, layer: DeltaRule, batch: Batch) -> Tensor:
        return delta_rule.advance(self.gpu, qkvz, controls, layer, batch)

    def mask_logits(self, logits: Tensor, rows: Tensor, picks: Tensor, masks: Tensor) -> None:
        vocab_size, block = logits.shape[1], 4096
        grid = (len(rows), cdiv(vocab_size, block))
        self.gpu.launch(sampler.apply_masks, grid, logits, rows, picks, masks, vocab_size, block)

    def sample(
        self,
        logits: Tensor,
        slots: Tensor,
        positions: Tensor,
        tables: SlotTables,
        out: Tensor,
        nan_marks: Tensor | None = None,
    ) -> None:
        rows, vocab_size = logits.shape
        if vocab_size not in self._token_counts:
            self._token_counts[vocab_size] = slots.new_zeros(_PENALTY_PROGRAMS, vocab_size)
        inputs = (logits, slots, positions, tables.settings)
        self.gpu.launch(
            sampler.penalize,
            (min(rows, _PENALTY_PROGRAMS),),
            *inputs,
            tables.pages,
            tables.history,
            self._token_counts[vocab_size],
            rows,
            tables.pages.shape[1],
            vocab_size,
            PAGE=tables.history.shape[1],
            BLOCK=512,
        )
        # A row is one program, so with few rows each program has to be wide.
        block, warps = (8192, 32) if rows <= self.gpu.num_sms else (2048, 8)
        outputs = (
            tables.last_sampled,
            out,
            torch.empty_like(out) if nan_marks is None else nan_marks,
        )
        self.gpu.launch(
            sampler.sample, (rows,), *inputs, *outputs, vocab_size, block, num_warps=warps
        )

    def _as_input(self, x: Activations, linear: Linear) -> Activations:
        if linear.input_format is None or isinstance(x, Quantized):
            return x
        result, targets = self._row_targets(x, linear.input_format)
        self.gpu.launch(rowwise.quantize, (len(x),), x, *targets, **_row_settings(x.shape[1]))
        return result

    def _linear_tactic(self, x: Activations, linear: Linear) -> Tactic:
        rows = len(x.values if isinstance(x, Quantized) else x)
        op = linear_op_for(linear)
        tuned = self.tactics.find(op.site_of(linear, self.dtype), rows)
        return tuned or op.default_tactic(self.gpu, linear, self.dtype, rows)

    def _row_targets(
        self, like: Tensor, wanted: Fp8Input | None
    ) -> tuple[Activations, tuple[Tensor, Tensor | None, Tensor | None]]:
        """A result, and what a kernel needs to fill it: values, fixed scale, tokens' scales."""
        if wanted is None:
            out = torch.empty_like(like)
            return out, (out, None, None)
        out = torch.empty_like(like, dtype=FP8)
        if wanted.scale is not None:
            return Quantized(out, wanted.scale), (out, wanted.scale, None)
        scales = like.new_empty(len(like), 1, dtype=torch.float32)
        return Quantized(out, scales), (out, None, scales)
