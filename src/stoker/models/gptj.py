"""GPT-J: attention and MLP side by side after one LayerNorm, and RoPE on neighbouring dims."""

from dataclasses import replace

from stoker.layers import (
    Block,
    Embedding,
    Family,
    Norm,
    Settings,
    Source,
    read_rotary,
    split_heads,
)
from stoker.layers.formats import with_rope_in_halves


class GptJ(Family):
    base_prefix = "transformer."
    head_bias = True

    def __init__(self, config: Settings) -> None:
        self.vocab_size, self.hidden_size = config.count("vocab_size"), config.count("n_embd")
        self.mlp_size = config.count("n_inner", 4 * self.hidden_size)
        self.num_layers = config.count("n_layer")
        self.max_seq_len = config.count("n_positions", 2048)
        self.heads = split_heads(self.hidden_size, config.count("n_head"), config.count("n_head"))
        self.rotated = config.count("rotary_dim", 64)
        share = (self.rotated + 0.5) / self.heads.dim  # The half keeps it from rounding down.
        self.rotary = read_rotary(config, self.heads.dim, theta=1e4, share=share)
        self.eps = config.number("layer_norm_epsilon", 1e-5)
        self.activation = config.activation("activation_function", "gelu_new")
        self.tied = config.flag("tie_word_embeddings", False)

    def embedding(self, source: Source) -> Embedding:
        return Embedding.load(source, self.hidden_size, {"transformer.wte.weight": self.vocab_size})

    def block(self, source: Source, index: int) -> Block:
        layer, hidden = f"transformer.h.{index}", self.hidden_size
        norm = source.norm(f"{layer}.ln_1", hidden, self.eps, centered=True)
        qkv = source.linear({f"{layer}.attn.{x}_proj": hidden for x in "qkv"}, hidden)
        return Block(
            attention_norm=norm,
            qkv=with_rope_in_halves(qkv, self.heads, self.rotated),
            attention=source.attention(f"{layer}.attn", self.heads, self.heads.dim**-0.5),
            attention_out=source.linear({f"{layer}.attn.out_proj": hidden}, hidden),
            mlp_norm=replace(norm),
            mlp_in=source.linear(
                {f"{layer}.mlp.fc_in": self.mlp_size}, hidden, bias=True, activation=self.activation
            ),
            mlp_out=source.linear({f"{layer}.mlp.fc_out": hidden}, self.mlp_size, bias=True),
            parallel=True,
        )

    def final_norm(self, source: Source) -> Norm:
        return source.norm("transformer.ln_f", self.hidden_size, self.eps, centered=True)
