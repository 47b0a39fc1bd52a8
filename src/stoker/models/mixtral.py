"""Mixtral: Mistral with several MLPs, of which a router chooses a few for each token."""

from stoker.layers import Mlp, Settings, Source
from stoker.models.mistral import Mistral


class Mixtral(Mistral):
    defaults = {
        "num_key_value_heads": 8,
        "max_position_embeddings": 2**17,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    }
    renames = {
        r"\.mlp\.": ".block_sparse_moe.",
        r"\.gate_proj\.": ".w1.",
        r"\.down_proj\.": ".w2.",
        r"\.up_proj\.": ".w3.",
    }

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.num_experts = config.count("num_local_experts", 8)
        self.top_k = config.count("num_experts_per_tok", 2)

    def mlp(self, source: Source, layer: str) -> Mlp:
        name = f"{layer}.block_sparse_moe"
        experts = [f"{name}.experts.{index}" for index in range(self.num_experts)]
        sizes = (self.mlp_size, self.hidden_size)
        return Mlp(
            *source.experts(experts, ("w1", "w3", "w2"), *sizes, self.activation),
            source.router(f"{name}.gate", self.num_experts, self.hidden_size, self.top_k, True),
        )
