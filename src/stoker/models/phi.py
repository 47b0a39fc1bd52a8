"""Phi-1 and 2: attention and MLP side by side, after one LayerNorm. Phi-3: Llama, stored merged."""

from dataclasses import replace

from stoker.layers import Block, Norm, Settings, Source
from stoker.layers.formats import as_gated
from stoker.models.llama import Llama
from stoker.ops.operands import Linear


class Phi(Llama):
    defaults = {"partial_rotary_factor": 0.5, "hidden_act": "gelu_new"}
    head_bias = True

    def __init__(self, config: Settings) -> None:
        config.refuse("qk_layernorm")
        super().__init__(config)
        self.eps, self.qkv_bias = config.number("layer_norm_eps", 1e-5), True

    def block(self, source: Source, index: int) -> Block:
        layer, hidden = f"model.layers.{index}", self.hidden_size
        norm = self.norm(source, f"{layer}.input_layernorm", hidden)
        return Block(
            attention_norm=norm,
            qkv=self.qkv(source, f"{layer}.self_attn", hidden),
            attention=source.attention(f"{layer}.self_attn", self.heads, self.score_scale),
            attention_out=source.linear(
                {f"{layer}.self_attn.dense": hidden}, self.heads.widths[0], bias=True
            ),
            mlp_norm=replace(norm),
            mlp_in=source.linear(
                {f"{layer}.mlp.fc1": self.mlp_size}, hidden, bias=True, activation=self.activation
            ),
            mlp_out=source.linear({f"{layer}.mlp.fc2": hidden}, self.mlp_size, bias=True),
            parallel=True,
        )

    def final_norm(self, source: Source) -> Norm:
        return self.norm(source, "model.final_layernorm", self.hidden_size)

    def norm(self, source: Source, name: str, width: int) -> Norm:
        return source.norm(name, width, self.eps, centered=True)


class Phi3(Llama):
    defaults = {
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
    }

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.windows = config.windows([True] * self.num_layers)

    def qkv(self, source: Source, name: str, inputs: int) -> Linear:
        return source.linear({f"{name}.qkv_proj": sum(self.heads.widths)}, inputs)

    def mlp_in(self, source: Source, name: str, size: int) -> Linear:
        outputs = {f"{name}.gate_up_proj": 2 * size}
        return as_gated(source.linear(outputs, self.hidden_size, activation=self.activation))
