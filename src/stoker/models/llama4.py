"""Llama 4's text model: experts beside a shared one, and two kinds of attention.

Most layers have RoPE and see only their own chunk of the context. The others see all of it, know no
positions, and sharpen their queries as it grows.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from stoker.checkpoint.views import with_experts_apart
from stoker.checkpoint.weights import Weights
from stoker.core.errors import ModelError
from stoker.layers import Block, Mlp, Norm, Settings, Source
from stoker.layers.formats import with_rope_in_halves
from stoker.models.llama import Llama
from stoker.ops.operands import Activations, Batch


@dataclass(eq=False, kw_only=True)
class SharpeningBlock(Block):
    period: int
    strength: float

    def attend_to(self, qkv: Tensor, batch: Batch) -> Activations:
        periods = ((batch.path_positions + 1) // self.period).float()
        qkv[:, : self.attention.heads.widths[0]] *= (periods.log1p() * self.strength + 1)[:, None]
        return super().attend_to(qkv, batch)


class Llama4(Llama):
    defaults = {
        "head_dim": 128,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "max_position_embeddings": 2**17,
        "attention_chunk_size": 8192,
    }
    mlp_name = "feed_forward"

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        layers, rotary = range(self.num_layers), self.rotary
        assert rotary is not None
        self.turning, self.rotary = rotary, None
        self.expert_size, self.mlp_size = self.mlp_size, config.count("intermediate_size_mlp")
        self.num_experts = config.count("num_local_experts", 16)
        self.top_k = config.count("num_experts_per_tok", 1)
        step = config.count("interleave_moe_layer_step", 1)
        self.expert_layers = config.integers("moe_layers", list(layers[step - 1 :: step]))
        # Despite its name, a one in `no_rope_layers` means RoPE.
        step = config.count("no_rope_layer_interval", 4)
        self.turns = config.integers("no_rope_layers", []) or [(i + 1) % step for i in layers]
        if len(self.turns) < self.num_layers:
            raise ModelError("config.json: no_rope_layers needs a number for each layer.")
        is_chunked = config.layers_of("chunked_attention", [bool(self.turns[i]) for i in layers])
        chunk = int(config.number("attention_chunk_size", 0)) or None
        self.windows = [chunk if each else None for each in is_chunked]
        self.norms_heads = config.flag("use_qk_norm", True)
        if self.norms_heads and rotary.magnitude != 1:
            raise ModelError("config.json: use_qk_norm is not supported with this RoPE scaling.")
        self.sharpens = config.flag("attn_temperature_tuning", True)
        self.period = config.count("floor_scale", 8192)
        self.strength = config.number("attn_scale", 0.1)

    def experts_apart(self, weights: Weights) -> Weights:
        return with_experts_apart(weights, self.num_experts, transposed=True)

    def block(self, source: Source, index: int) -> Block:
        block = super().block(source, index)
        block.attention.is_chunked = self.windows[index] is not None
        if not self.turns[index]:
            if not self.sharpens:
                return block
            return SharpeningBlock(**vars(block), period=self.period, strength=self.strength)
        block.qkv = with_rope_in_halves(block.qkv, self.heads, self.heads.dim)
        block.rotary = self.turning
        if self.norms_heads:  # It comes after RoPE, which keeps a head's length.
            norm = Norm(torch.ones(self.heads.dim, device=source.device), self.eps)
            block.head_norms = norm, norm
        return block

    def mlp(self, source: Source, layer: str) -> Mlp:
        if int(layer.rpartition(".")[2]) not in self.expert_layers:
            return super().mlp(source, layer)
        name, sizes = f"{layer}.{self.mlp_name}", (self.num_experts, self.hidden_size, self.top_k)
        router = source.router(f"{name}.router", *sizes, normalizes=False)
        return Mlp(
            *self.stacked_experts(source, name, self.expert_size),
            router._replace(is_sigmoid=True, weighs_inputs=True),
            self.shared_expert(source, f"{name}.shared_expert", self.expert_size),
        )


class Llama4WithVision(Llama4):
    """Its text model alone."""

    base_prefix, head_name = "language_model.model.", "language_model.lm_head"
    unused_prefixes = ("vision_model.", "multi_modal_projector.")
    reads_text_config = True
