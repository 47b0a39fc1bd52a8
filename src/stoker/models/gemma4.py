"""Gemma 4's text model. Its global layers have wider heads than its windowed ones.

The small models give each layer an embedding of its own, and their last layers keep no cache: they
read that of the last earlier layer of their kind. One model has experts beside each MLP.
"""

from typing import Any

import torch

from stoker.core.errors import ModelError
from stoker.layers import Block, Embedding, Mlp, Norm, Settings, Source, read_rotary, split_heads
from stoker.layers.gemma4_block import Gemma4Block, Infusion, LayerEmbeddings, SideExperts
from stoker.models.llama import Llama
from stoker.ops.operands import Heads

_GLOBAL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}


class Gemma4(Llama):
    defaults = {
        "head_dim": 256,
        "num_key_value_heads": 4,
        "sliding_window": 512,
        "max_position_embeddings": 2**17,
        "tie_word_embeddings": True,
        "hidden_size_per_layer_input": 256,
    }
    has_plain_blocks = False

    def __init__(self, config: Settings) -> None:
        if config.text("use_bidirectional_attention", "vision") != "vision":
            config.refuse("use_bidirectional_attention")
        by_kind = config.section("rope_parameters")
        super().__init__(config.replace(rope_parameters=by_kind.get("sliding_attention")))
        self.activation = config.activation("hidden_activation", "gelu_pytorch_tanh")
        self.logit_cap = config.number("final_logit_softcapping", 0) or None
        self.windows = config.windows([(i + 1) % 6 > 0 for i in range(self.num_layers)])
        self.windows[-1] = None
        self.keys_are_values = config.flag("attention_k_eq_v", False)
        self.global_heads = self._read_global_heads(config)
        turned = config.replace(rope_parameters=by_kind.get("full_attention") or _GLOBAL_ROPE)
        self.global_rotary = read_rotary(turned, self.global_heads.dim, theta=1e6)

        self.first_borrower = self.num_layers - int(config.number("num_kv_shared_layers", 0))
        lenders = {self.windows[index]: index for index in range(self.first_borrower)}
        borrowers = range(max(self.first_borrower, 0), self.num_layers)
        if any(self.windows[index] not in lenders for index in borrowers):
            raise ModelError("config.json: num_kv_shared_layers leaves a layer no keys to share.")
        self.donors = {index: lenders[self.windows[index]] for index in borrowers}
        self.doubles_mlp = config.flag("use_double_wide_mlp", False)
        self.own_width = int(config.number("hidden_size_per_layer_input", 0))
        self.own_vocab_size = config.count("vocab_size_per_layer_input", 2**18)
        self.carries_across_blocks = bool(self.donors or self.own_width)
        if self.own_width and self.own_vocab_size < self.vocab_size:
            config.refuse("vocab_size_per_layer_input")
        if config.flag("enable_moe_block", False):
            self.num_experts, self.top_k = map(config.count, ("num_experts", "top_k_experts"))
            self.expert_size = config.count("moe_intermediate_size")
        self.unused_prefixes += tuple(  # Published checkpoints hold these all the same.
            f"{self.base_prefix}layers.{index}.self_attn.{x}_" for index in borrowers for x in "kv"
        )

    def _read_global_heads(self, config: Settings) -> Heads:
        """Newer configs list each layer's changes, and older ones have keys for them."""
        num_kv, dim = self.heads.num_kv, config.count("global_head_dim", 512)
        if self.keys_are_values:
            num_kv = config.count("num_global_key_value_heads", num_kv)
        if "per_layer_config" in config:
            changes = config.get("per_layer_config") or {}
            listed = sorted(int(key) if key.isdecimal() else -1 for key in changes)
            wanted = [index for index, window in enumerate(self.windows) if window is None]
            own = config.section("per_layer_config").section(next(iter(changes), ""))
            first: dict[str, Any] = next(iter(changes.values()), {})
            is_uniform = all(each == first for each in changes.values())
            is_known = first.keys() <= {"head_dim", "num_key_value_heads"}
            if listed != wanted or not is_uniform or not is_known:
                config.refuse("per_layer_config")
            num_kv = own.count("num_key_value_heads", self.heads.num_kv)
            dim = own.count("head_dim", self.heads.dim)
        return split_heads(self.hidden_size, self.heads.num_query, num_kv, dim)

    def embedding(self, source: Source) -> Embedding:
        embedding = super().embedding(source)
        embedding.scale = self.hidden_size**0.5
        return embedding

    def block(self, source: Source, index: int) -> Block:
        layer, hidden = f"{self.base_prefix}layers.{index}", self.hidden_size
        window = self.windows[index]
        attn, borrows = f"{layer}.self_attn", index in self.donors
        heads = self.heads if window else self.global_heads
        stored = "q" if borrows else "qk" if self.keys_are_values and not window else "qkv"
        outputs = {f"{attn}.{x}_proj": n for x, n in zip(stored, heads.widths, strict=False)}
        mlp_size = 2 * self.mlp_size if borrows and self.doubles_mlp else self.mlp_size
        mlp_in, mlp_out = self.gated_mlp(source, f"{layer}.mlp", mlp_size)
        gain = source.exact(f"{layer}.layer_scalar", 1)

        def norm(name: str, width: int = hidden) -> Norm:
            return self.norm(source, f"{layer}.{name}", width)

        block = Gemma4Block(
            attention_norm=norm("input_layernorm"),
            qkv=source.linear(outputs, hidden, bias=self.attention_bias),
            query_norm=norm("self_attn.q_norm", heads.dim),
            key_norm=None if borrows else norm("self_attn.k_norm", heads.dim),
            attention=source.attention(attn, heads, 1.0),
            rotary=None if window else self.global_rotary,
            loan=index if index in self.donors.values() else self.donors.get(index),
            attention_out=source.linear(
                {f"{attn}.o_proj": hidden}, heads.widths[0], bias=self.attention_bias
            ),
            mlp_norm=norm("pre_feedforward_layernorm"),
            mlp_in=mlp_in,
            mlp_out=mlp_out,
            result_norms=(norm("post_attention_layernorm"), norm("post_feedforward_layernorm")),
            gain=gain,
            extras={f"{layer}.layer_scalar": gain},
        )
        block.attention.window = window
        if self.own_width:
            gate = {f"{layer}.per_layer_input_gate": self.own_width}
            block.infusion = Infusion(
                index,
                source.linear(gate, hidden, activation=self.activation),
                source.linear({f"{layer}.per_layer_projection": hidden}, self.own_width),
                norm("post_per_layer_input_norm"),
            )
        if self.own_width and index == 0:
            block.embeddings = self._layer_embeddings(source, block.extras)
        if self.num_experts:
            block.experts = self._experts(source, layer, block.extras)
        return block

    def _layer_embeddings(self, source: Source, extras: dict[str, torch.Tensor]) -> LayerEmbeddings:
        prefix, width = self.base_prefix, self.num_layers * self.own_width
        name = f"{prefix}embed_tokens_per_layer.weight"
        extras[name] = source.tensor(name, self.own_vocab_size, width)
        return LayerEmbeddings(
            extras[name],
            source.linear({f"{prefix}per_layer_model_projection": width}, self.hidden_size),
            self.norm(source, f"{prefix}per_layer_projection_norm", self.own_width),
        )

    def _experts(self, source: Source, layer: str, extras: dict[str, torch.Tensor]) -> SideExperts:
        name, hidden, count = f"{layer}.router", self.hidden_size, self.num_experts
        scale = extras[f"{name}.scale"] = source.exact(f"{name}.scale", hidden)
        gains = extras[f"{name}.per_expert_scale"] = source.exact(f"{name}.per_expert_scale", count)
        router = source.router(f"{name}.proj", count, hidden, self.top_k, normalizes=True)
        router = router._replace(gains=gains)
        return SideExperts(
            Mlp(*self.stacked_experts(source, layer, self.expert_size), router),
            Norm(scale * hidden**-0.5, self.eps),
            self.norm(source, f"{layer}.pre_feedforward_layernorm_2", hidden),
            self.norm(source, f"{layer}.post_feedforward_layernorm_2", hidden),
            self.norm(source, f"{layer}.post_feedforward_layernorm_1", hidden),
        )


class Gemma4WithVision(Gemma4):
    """Its text model alone."""

    base_prefix = "model.language_model."
    unused_prefixes = (
        "model.vision_tower.",
        "model.audio_tower.",
        "model.embed_vision.",
        "model.embed_audio.",
    )
    reads_text_config = True
