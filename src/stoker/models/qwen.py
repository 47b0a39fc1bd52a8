"""Qwen2 adds biases to Llama's queries, keys and values. Qwen3 norms each head instead.

Qwen3-MoE has experts in place of each MLP.
"""

from stoker.layers import Block, Mlp, Settings, Source
from stoker.models.llama import Llama


class _Qwen(Llama):
    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        if config.flag("use_sliding_window", False):
            first = config.number("max_window_layers", 28)
            self.windows = config.windows([index >= first for index in range(self.num_layers)])


class Qwen2(_Qwen):
    defaults = {"sliding_window": 4096, "max_position_embeddings": 32768}

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.qkv_bias, self.attention_bias = True, False


class Qwen3(_Qwen):
    defaults = Qwen2.defaults | {"head_dim": 128}

    def block(self, source: Source, index: int) -> Block:
        block = super().block(source, index)
        block.head_norms = self.head_norms(source, block)
        return block


class Qwen3Moe(Qwen3):
    defaults = Qwen2.defaults | {"num_key_value_heads": 4}

    def __init__(self, config: Settings) -> None:
        config.refuse("mlp_only_layers", "use_sliding_window")
        if config.count("decoder_sparse_step", 1) != 1:
            config.refuse("decoder_sparse_step")
        super().__init__(config)
        key = "num_local_experts" if "num_local_experts" in config else "num_experts"
        self.num_experts, self.top_k = config.count(key), config.count("num_experts_per_tok", 8)
        self.mlp_size = config.count("moe_intermediate_size")
        self.normalizes = config.flag("norm_topk_prob", False)

    def mlp(self, source: Source, layer: str) -> Mlp:
        name, hidden = f"{layer}.mlp", self.hidden_size
        return Mlp(
            *self.stacked_experts(source, name, self.mlp_size),
            source.router(f"{name}.gate", self.num_experts, hidden, self.top_k, self.normalizes),
        )
