"""DeepSeek V2 and V3: multi-head latent attention, and many small experts beside shared ones.

V2 weighs experts by a softmax. V3 uses a sigmoid, and a learned bias that only sways the choice.
"""

import torch

from stoker.core.errors import ModelError
from stoker.layers import Block, DraftLayer, Mlp, Norm, Settings, Source, read_rotary
from stoker.layers.latent_block import LatentBlock
from stoker.layers.rotary import yarn_score_gain
from stoker.models.llama import Llama
from stoker.ops.operands import Heads, LatentAttention, Linear

_LATENT_EPS = 1e-6  # Whatever rms_norm_eps says.


class DeepseekV2(Llama):
    defaults = {"q_lora_rank": 1536, "n_shared_experts": 2, "topk_method": "greedy"}
    scoring, methods = "softmax", ("greedy", "group_limited_greedy")
    has_latents, has_plain_blocks = True, False

    def __init__(self, config: Settings) -> None:
        self.rotated = config.count("qk_rope_head_dim", 64)
        super().__init__(config.replace(head_dim=self.rotated, num_key_value_heads=None))
        self.rotary = read_rotary(config, self.rotated, theta=config.number("rope_theta", 1e4))
        self.is_interleaved = config.flag("rope_interleave", True)
        self.query_rank = int(config.number("q_lora_rank", 0))
        self.latent_dim = config.count("kv_lora_rank", 512)
        self.key_dim = config.count("qk_nope_head_dim", 128)
        self.value_dim = config.count("v_head_dim", 128)
        self.heads = Heads(self.heads.num_query, 1, self.latent_dim + self.rotated)
        self.score_scale = (self.key_dim + self.rotated) ** -0.5 * yarn_score_gain(config)
        self._read_experts(config)
        self.num_draft_layers = int(config.number("num_nextn_predict_layers", 0))
        drafts = range(self.num_layers, self.num_layers + self.num_draft_layers)
        self.unused_prefixes = tuple(f"model.layers.{index}." for index in drafts)

    def _read_experts(self, config: Settings) -> None:
        if config.text("scoring_func", self.scoring) != self.scoring:
            config.refuse("scoring_func")
        if (method := config.text("topk_method")) not in self.methods:
            config.refuse("topk_method")
        if config.count("moe_layer_freq", 1) != 1:
            config.refuse("moe_layer_freq")
        if self.scoring == "softmax":  # DeepSeek's code and transformers disagree on what it does.
            config.refuse("norm_topk_prob", "mlp_bias")
        self.num_dense_layers = int(config.number("first_k_dense_replace", 0))
        self.num_experts = config.count("n_routed_experts")
        self.top_k = config.count("num_experts_per_tok")
        self.expert_size = config.count("moe_intermediate_size")
        self.shared_size = self.expert_size * int(config.number("n_shared_experts", 0))
        self.normalizes = config.flag("norm_topk_prob", False)
        self.gain = config.number("routed_scaling_factor", 1)
        self.num_groups = 1 if method == "greedy" else config.count("n_group")
        self.top_groups = 1 if method == "greedy" else config.count("topk_group")
        size, left_over = divmod(self.num_experts, self.num_groups)
        fits = self.top_k <= size * self.top_groups and self.top_groups <= self.num_groups
        if left_over or not fits or (size < 2 and self.scoring == "sigmoid"):
            raise ModelError(
                f"config.json: {self.num_experts} experts cannot make {self.num_groups} groups "
                f"of which {self.top_groups} hold a token's {self.top_k}."
            )

    def block(self, source: Source, index: int) -> Block:
        layer, hidden, num_heads = f"model.layers.{index}", self.hidden_size, self.heads.num_query
        attn, query_width = f"{layer}.self_attn", num_heads * (self.key_dim + self.rotated)
        query = (
            {f"{attn}.q_a_proj": self.query_rank}
            if self.query_rank
            else {f"{attn}.q_proj": query_width}
        )
        if self.attention_bias and not self.query_rank:
            raise ModelError("config.json: attention_bias without q_lora_rank is not supported.")
        mlp = (
            self.experts(source, layer)
            if index >= self.num_dense_layers
            else self.mlp(source, layer)
        )
        query_norm: Norm | None = None
        query_expansion: Linear | None = None
        if self.query_rank:
            query_norm = source.norm(f"{attn}.q_a_layernorm", self.query_rank, _LATENT_EPS)
            query_expansion = source.linear({f"{attn}.q_b_proj": query_width}, self.query_rank)
        expanded = num_heads * (self.key_dim + self.value_dim)
        return LatentBlock(
            attention_norm=self.norm(source, f"{layer}.input_layernorm", hidden),
            qkv=source.linear(
                query | {f"{attn}.kv_a_proj_with_mqa": self.heads.dim},
                hidden,
                bias=self.attention_bias,
            ),
            query_norm=query_norm,
            query_expansion=query_expansion,
            attention=LatentAttention(
                **vars(source.attention(attn, self.heads, self.score_scale)),
                latent_norm=source.norm(f"{attn}.kv_a_layernorm", self.latent_dim, _LATENT_EPS),
                is_interleaved=self.is_interleaved,
            ),
            expansion=source.linear({f"{attn}.kv_b_proj": expanded}, self.latent_dim),
            key_dim=self.key_dim,
            attention_out=source.linear(
                {f"{attn}.o_proj": hidden}, num_heads * self.value_dim, bias=self.attention_bias
            ),
            mlp_norm=self.norm(source, f"{layer}.post_attention_layernorm", hidden),
            **mlp._asdict(),
        )

    def draft_layer(self, source: Source) -> DraftLayer | None:
        layer, hidden = f"model.layers.{self.num_layers}", self.hidden_size
        if not (self.num_draft_layers and source.can_give(f"{layer}.eh_proj")):
            return None
        token_norm, state_norm, last_norm = (
            self.norm(source, f"{layer}.{name}", hidden)
            for name in ("enorm", "hnorm", "shared_head.norm")
        )
        projection = source.linear({f"{layer}.eh_proj": hidden}, 2 * hidden)
        block = self.block(source, self.num_layers)
        return DraftLayer((token_norm, state_norm), projection, block, last_norm)

    def experts(self, source: Source, layer: str) -> Mlp:
        name, count, is_sigmoid = f"{layer}.mlp", self.num_experts, self.scoring == "sigmoid"
        router = source.router(f"{name}.gate", count, self.hidden_size, self.top_k, self.normalizes)
        bias_name = f"{name}.gate.e_score_correction_bias"
        extras = {bias_name: source.exact(bias_name, count)} if is_sigmoid else {}
        router = router._replace(
            is_sigmoid=is_sigmoid,
            bias=extras.get(bias_name),
            num_groups=self.num_groups,
            top_groups=self.top_groups,
            gains=torch.full((count,), self.gain, device=source.device),
        )
        shared = (
            self.shared_expert(source, f"{name}.shared_experts", self.shared_size)
            if self.shared_size
            else None
        )
        return Mlp(*self.stacked_experts(source, name, self.expert_size), router, shared, extras)


class DeepseekV3(DeepseekV2):
    defaults = {
        "q_lora_rank": 1536,
        "n_shared_experts": 1,
        "topk_method": "noaux_tc",
        "n_group": 8,
        "topk_group": 4,
        "first_k_dense_replace": 3,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "max_position_embeddings": 4096,
    }
    scoring, methods = "sigmoid", ("noaux_tc",)  # type: ignore[assignment]
