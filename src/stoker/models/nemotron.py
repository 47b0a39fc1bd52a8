"""Nemotron: Llama with LayerNorm that stores its weight less one, and an ungated squared ReLU."""

from stoker.layers import Norm, Settings, Source
from stoker.models.llama import Llama
from stoker.ops.operands import Linear


class Nemotron(Llama):
    defaults = {
        "partial_rotary_factor": 0.5,
        "hidden_act": "relu2",
        "max_position_embeddings": 4096,
    }

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.eps = config.number("norm_eps", 1e-5)

    def norm(self, source: Source, name: str, width: int) -> Norm:
        return source.norm(name, width, self.eps, centered=True, offset=1)

    def mlp_in(self, source: Source, name: str, size: int) -> Linear:
        outputs = {f"{name}.up_proj": size}
        return source.linear(
            outputs, self.hidden_size, bias=self.mlp_bias, activation=self.activation
        )
