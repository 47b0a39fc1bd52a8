"""Qwen3.5's text models: three layers of Gated DeltaNet for each of gated attention.

With text alone, its RoPE's three axes all hold the same position, so it is the usual RoPE.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stoker.layers import (
    Block,
    DraftLayer,
    Mlp,
    Norm,
    Settings,
    Source,
    reorder_outputs,
    split_heads,
)
from stoker.models.llama import Llama
from stoker.ops.operands import Activations, Batch, DeltaRule, Linear


@dataclass(eq=False)
class GatedBlock(Block):
    """`qkv` ends with a gate for each of attention's results."""

    def attend_to(self, qkv: Tensor, batch: Batch) -> Activations:
        qkv, gates = qkv.tensor_split([sum(self.attention.heads.widths)], 1)
        mixed: Any = super().attend_to(qkv.contiguous(), batch)
        return mixed.mul_(gates.sigmoid())

    def fuse(self) -> None:
        super().fuse()
        self.attention.output_format = None


@dataclass(eq=False, kw_only=True)
class DeltaBlock(Block):
    attention: DeltaRule
    controls: Linear

    @property
    def norms(self) -> tuple[Norm, ...]:
        return *super().norms, self.attention.norm

    @property
    def gates(self) -> tuple[Linear, ...]:
        return *super().gates, self.controls

    def mix(self, x: Activations, batch: Batch) -> Activations:
        qkvz, controls = (batch.ops.linear(x, each) for each in (self.qkv, self.controls))
        return batch.ops.delta_rule(qkvz, controls, self.attention, batch)

    def fuse(self) -> None:
        super().fuse()
        self.attention_norm.output_format = self.attention.output_format = None


class Qwen3_5(Llama):
    defaults = {"head_dim": 256, "partial_rotary_factor": 0.25, "max_position_embeddings": 32768}
    unused_prefixes = ("model.visual.", "mtp.")
    renames = {r"^model\.language_model\.": "model."}
    has_plain_blocks = False

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        if self.activation != "silu":
            config.refuse("hidden_act")
        step = config.count("full_attention_interval", 4)
        usual = [(index + 1) % step > 0 for index in range(self.num_layers)]
        self.is_recurrent = config.layers_of("linear_attention", usual)
        self.has_states = any(self.is_recurrent)
        self.delta_heads = split_heads(
            self.hidden_size,
            config.count("linear_num_value_heads", 32),
            config.count("linear_num_key_heads", 16),
            config.count("linear_key_head_dim", 128),
        )
        self.value_dim = config.count("linear_value_head_dim", 128)
        self.num_taps = config.count("linear_conv_kernel_dim", 4)

    def norm(self, source: Source, name: str, width: int) -> Norm:
        return source.norm(name, width, self.eps, offset=1)

    def block(self, source: Source, index: int) -> Block:
        if self.is_recurrent[index]:
            return self._delta_block(source, f"{self.base_prefix}layers.{index}")
        return self._gated_block(source, f"{self.base_prefix}layers.{index}")

    def draft_layer(self, source: Source) -> DraftLayer | None:
        if not source.can_give("mtp.fc"):
            return None
        token_norm, state_norm, last_norm = (
            self.norm(source, f"mtp.{name}", self.hidden_size)
            for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        )
        projection = source.linear({"mtp.fc": self.hidden_size}, 2 * self.hidden_size)
        block = self._gated_block(source, "mtp.layers.0")
        return DraftLayer((token_norm, state_norm), projection, block, last_norm)

    def qkv(self, source: Source, name: str, inputs: int) -> Linear:
        """As stored, each head's query is followed by its gate."""
        queries, keys, values = self.heads.widths
        widths = {f"{name}.q_proj": 2 * queries, f"{name}.k_proj": keys, f"{name}.v_proj": values}
        rows = torch.arange(sum(widths.values()))
        pairs = rows[: 2 * queries].view(-1, 2, self.heads.dim)
        order = torch.cat([pairs[:, 0].flatten(), rows[2 * queries :], pairs[:, 1].flatten()])
        return reorder_outputs(source.linear(widths, inputs, bias=self.qkv_bias), order)

    def _gated_block(self, source: Source, layer: str) -> Block:
        norm = self.norm(source, f"{layer}.input_layernorm", self.hidden_size)
        block = GatedBlock(**vars(self.layer(source, layer, norm, qkv_inputs=self.hidden_size)))
        block.head_norms = self.head_norms(source, block)
        return block

    def _delta_block(self, source: Source, layer: str) -> Block:
        name, hidden, heads = f"{layer}.linear_attn", self.hidden_size, self.delta_heads
        count, width = heads.num_query, heads.num_query * self.value_dim
        channels = 2 * heads.widths[1] + width
        shapes = {
            "conv1d.weight": (channels, 1, self.num_taps),
            "A_log": (count,),
            "dt_bias": (count,),
        }
        extras = {f"{name}.{x}": source.exact(f"{name}.{x}", *shape) for x, shape in shapes.items()}
        filters, log_rates, step_bias = extras.values()
        return DeltaBlock(
            attention_norm=self.norm(source, f"{layer}.input_layernorm", hidden),
            qkv=source.linear(
                {f"{name}.in_proj_qkv": channels, f"{name}.in_proj_z": width}, hidden
            ),
            controls=source.linear({f"{name}.in_proj_{x}": count for x in "ba"}, hidden),
            attention=DeltaRule(
                heads,
                heads.dim**-0.5,
                name=name,
                value_dim=self.value_dim,
                filters=filters.flatten(1),
                log_rates=log_rates,
                step_bias=step_bias,
                norm=source.norm(f"{name}.norm", self.value_dim, self.eps),
            ),
            attention_out=source.linear({f"{name}.out_proj": hidden}, width),
            mlp_norm=self.norm(source, f"{layer}.post_attention_layernorm", hidden),
            **self.mlp(source, layer)._replace(extras=extras)._asdict(),
        )


class Qwen3_5Moe(Qwen3_5):
    def __init__(self, config: Settings) -> None:
        config.refuse("mlp_only_layers")
        super().__init__(config.replace(intermediate_size=config.count("moe_intermediate_size")))
        self.num_experts = config.count("num_experts", 256)
        self.top_k = config.count("num_experts_per_tok", 8)
        self.shared_size = config.count("shared_expert_intermediate_size", 512)

    def mlp(self, source: Source, layer: str) -> Mlp:
        name, hidden = f"{layer}.mlp", self.hidden_size
        shared = self.shared_expert(source, f"{name}.shared_expert", self.shared_size)
        return Mlp(
            *self.stacked_experts(source, name, self.mlp_size),
            source.router(f"{name}.gate", self.num_experts, hidden, self.top_k, True),
            shared._replace(gate=source.linear({f"{name}.shared_expert_gate": 1}, hidden)),
        )


class Qwen3_5WithVision(Qwen3_5):
    """Its text model alone."""

    base_prefix = "model.language_model."
    renames = {}
    reads_text_config = True


class Qwen3_5MoeWithVision(Qwen3_5WithVision, Qwen3_5Moe):
    pass
