"""gpt-oss: a short window in every other layer, attention sinks, and experts with biases."""

from stoker.checkpoint.views import with_experts_apart
from stoker.checkpoint.weights import Weights
from stoker.layers import Block, Mlp, Settings, Source
from stoker.models.llama import Llama
from stoker.ops.operands import CLAMP

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


class GptOss(Llama):
    defaults = {
        "head_dim": 64,
        "num_key_value_heads": 8,
        "sliding_window": 128,
        "attention_bias": True,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000,
        "max_position_embeddings": 2**17,
    }

    def __init__(self, config: Settings) -> None:
        if config.number("swiglu_limit", CLAMP) != CLAMP:
            config.refuse("swiglu_limit")
        if not config.get("rope_scaling") and not config.get("rope_parameters"):
            config = config.replace(rope_scaling=_YARN)
        super().__init__(config)
        self.windows = config.windows([index % 2 == 0 for index in range(self.num_layers)])
        self.num_experts = config.count("num_local_experts", 128)
        self.top_k = config.count("num_experts_per_tok", 4)
        self.activation, self.mlp_bias = "clamped_silu", True

    def experts_apart(self, weights: Weights) -> Weights:
        return with_experts_apart(weights, self.num_experts, transposed=True, interleaved=True)

    def block(self, source: Source, index: int) -> Block:
        block = super().block(source, index)
        name = f"{block.attention.name}.sinks"
        block.attention.sinks = block.extras[name] = source.exact(name, self.heads.num_query)
        return block

    def mlp(self, source: Source, layer: str) -> Mlp:
        sizes = (self.num_experts, self.hidden_size, self.top_k)
        return Mlp(
            *self.stacked_experts(source, f"{layer}.mlp", self.mlp_size),
            source.router(f"{layer}.mlp.router", *sizes, normalizes=True, bias=True),
        )
