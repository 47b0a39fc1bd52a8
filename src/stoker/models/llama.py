"""Llama: RMSNorm, grouped-query attention with RoPE, and a gated MLP. Its kin override a part."""

from stoker.layers import (
    Block,
    Embedding,
    Family,
    Mlp,
    Norm,
    Settings,
    SharedExpert,
    Source,
    read_rotary,
    split_heads,
)
from stoker.ops.operands import Linear


class Llama(Family):
    base_prefix = "model."
    mlp_name, mlp_norm_name = "mlp", "post_attention_layernorm"

    def __init__(self, config: Settings) -> None:
        self.vocab_size = config.count("vocab_size")
        self.hidden_size = config.count("hidden_size")
        self.mlp_size = config.count("intermediate_size")
        self.num_layers = config.count("num_hidden_layers")
        num_heads = config.count("num_attention_heads")
        self.heads = split_heads(
            self.hidden_size,
            num_heads,
            config.count("num_key_value_heads", num_heads),
            config.count("head_dim") if "head_dim" in config else None,
        )
        theta, share = config.number("rope_theta", 1e4), config.number("partial_rotary_factor", 1)
        self.rotary = read_rotary(config, self.heads.dim, theta=theta, share=share)
        self.max_seq_len = self.rotary.max_positions
        self.score_scale = self.heads.dim**-0.5
        self.windows: list[int | None] = [None] * self.num_layers
        self.eps = config.number("rms_norm_eps", 1e-6)
        self.activation = config.activation("hidden_act", "silu")
        self.qkv_bias = self.attention_bias = config.flag("attention_bias", False)
        self.mlp_bias = config.flag("mlp_bias", False)
        self.tied = config.flag("tie_word_embeddings", False)

    def embedding(self, source: Source) -> Embedding:
        rows = {f"{self.base_prefix}embed_tokens.weight": self.vocab_size}
        return Embedding.load(source, self.hidden_size, rows)

    def block(self, source: Source, index: int) -> Block:
        layer = f"{self.base_prefix}layers.{index}"
        norm = self.norm(source, f"{layer}.input_layernorm", self.hidden_size)
        block = self.layer(source, layer, norm, qkv_inputs=self.hidden_size)
        block.attention.window = self.windows[index]
        return block

    def final_norm(self, source: Source) -> Norm:
        return self.norm(source, f"{self.base_prefix}norm", self.hidden_size)

    def layer(self, source: Source, layer: str, attention_norm: Norm, qkv_inputs: int) -> Block:
        attn, hidden, mlp = f"{layer}.self_attn", self.hidden_size, self.mlp(source, layer)
        mixed = self.heads.widths[0]
        return Block(
            attention_norm=attention_norm,
            qkv=self.qkv(source, attn, qkv_inputs),
            attention=source.attention(attn, self.heads, self.score_scale),
            attention_out=source.linear(
                {f"{attn}.o_proj": hidden}, mixed, bias=self.attention_bias
            ),
            mlp_norm=self.norm(source, f"{layer}.{self.mlp_norm_name}", hidden),
            **mlp._asdict(),
        )

    def mlp(self, source: Source, layer: str) -> Mlp:
        return Mlp(*self.gated_mlp(source, f"{layer}.{self.mlp_name}", self.mlp_size))

    def gated_mlp(self, source: Source, name: str, size: int) -> tuple[Linear, Linear]:
        mlp_in, down = self.mlp_in(source, name, size), {f"{name}.down_proj": self.hidden_size}
        return mlp_in, source.linear(down, size, bias=self.mlp_bias)

    def shared_expert(self, source: Source, name: str, size: int) -> SharedExpert:
        return SharedExpert(*self.gated_mlp(source, name, size))

    def stacked_experts(self, source: Source, name: str, size: int) -> tuple[Linear, Linear]:
        names = [f"{name}.experts.{index}" for index in range(self.num_experts)]
        parts = ("gate_proj", "up_proj", "down_proj")
        return source.experts(
            names, parts, size, self.hidden_size, self.activation, bias=self.mlp_bias
        )

    def norm(self, source: Source, name: str, width: int) -> Norm:
        return source.norm(name, width, self.eps)

    def head_norms(self, source: Source, block: Block) -> tuple[Norm, Norm]:
        query, key = (f"{block.attention.name}.{x}_norm" for x in "qk")
        return self.norm(source, query, self.heads.dim), self.norm(source, key, self.heads.dim)

    def qkv(self, source: Source, name: str, inputs: int) -> Linear:
        outputs = {f"{name}.{x}_proj": n for x, n in zip("qkv", self.heads.widths, strict=True)}
        return source.linear(outputs, inputs, bias=self.qkv_bias)

    def mlp_in(self, source: Source, name: str, size: int) -> Linear:
        return source.gated_linear(
            f"{name}.gate_proj",
            f"{name}.up_proj",
            size,
            self.hidden_size,
            bias=self.mlp_bias,
            activation=self.activation,
        )
