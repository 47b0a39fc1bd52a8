"""Falcon, and BLOOM, from which it took its layout. BLOOM has ALiBi and norms its embeddings."""

from dataclasses import replace
from functools import partial

from stoker.layers import (
    Block,
    Embedding,
    Family,
    Norm,
    Settings,
    Source,
    alibi_slopes,
    read_rotary,
    split_heads,
)


class Falcon(Family):
    base_prefix = "transformer."

    def __init__(self, config: Settings) -> None:
        config.refuse("alibi")
        self._read_sizes(config, config.count("num_attention_heads"))
        self.num_layers = config.count("num_hidden_layers")
        is_new = config.flag("new_decoder_architecture", False)
        num_kv = 1 if config.flag("multi_query", True) else self.heads.num_query
        if is_new:
            num_kv = config.count("num_kv_heads", self.heads.num_query)
        self.heads = split_heads(self.hidden_size, self.heads.num_query, num_kv)
        self.rotary = read_rotary(config, self.heads.dim, theta=config.number("rope_theta", 1e4))
        self.max_seq_len = self.rotary.max_positions
        self.activation = config.activation("activation", "gelu")
        self.bias = config.flag("bias", False)
        self.parallel = is_new or config.flag("parallel_attn", True)
        self.norm_names = ["input_layernorm"]
        if not self.parallel:
            self.norm_names.append("post_attention_layernorm")
        if is_new and config.count("num_ln_in_parallel_attn", 2) == 2:
            self.norm_names = ["ln_attn", "ln_mlp"]

    def embedding(self, source: Source) -> Embedding:
        rows = {"transformer.word_embeddings.weight": self.vocab_size}
        return Embedding.load(source, self.hidden_size, rows)

    def block(self, source: Source, index: int) -> Block:
        layer, hidden, heads = f"transformer.h.{index}", self.hidden_size, self.heads
        attn, linear = f"{layer}.self_attention", partial(source.linear, bias=self.bias)
        norms = [self._norm(source, f"{layer}.{name}") for name in self.norm_names]
        return Block(
            attention_norm=norms[0],
            qkv=source.grouped_qkv(f"{attn}.query_key_value", heads, hidden, bias=self.bias),
            attention=source.attention(attn, heads, heads.dim**-0.5),
            attention_out=linear({f"{attn}.dense": hidden}, hidden),
            mlp_norm=replace(norms[-1]),
            mlp_in=linear(
                {f"{layer}.mlp.dense_h_to_4h": self.mlp_size}, hidden, activation=self.activation
            ),
            mlp_out=linear({f"{layer}.mlp.dense_4h_to_h": hidden}, self.mlp_size),
            parallel=self.parallel,
        )

    def final_norm(self, source: Source) -> Norm:
        return self._norm(source, "transformer.ln_f")

    def _read_sizes(self, config: Settings, num_heads: int) -> None:
        self.vocab_size = config.count("vocab_size")
        self.hidden_size = config.count("n_embed" if "n_embed" in config else "hidden_size")
        self.mlp_size = config.count("ffn_hidden_size", 4 * self.hidden_size)
        self.heads = split_heads(self.hidden_size, num_heads, num_heads)
        self.eps = config.number("layer_norm_epsilon", 1e-5)
        self.tied = config.flag("tie_word_embeddings", True)

    def _norm(self, source: Source, name: str) -> Norm:
        return source.norm(name, self.hidden_size, self.eps, centered=True)


class Bloom(Falcon):
    def __init__(self, config: Settings) -> None:
        config.refuse("apply_residual_connection_post_layernorm")
        self._read_sizes(
            config, config.count("n_head" if "n_head" in config else "num_attention_heads")
        )
        self.num_layers = config.count("n_layer" if "n_layer" in config else "num_hidden_layers")
        self.max_seq_len = config.count("seq_length", 2048)  # What it was trained on.
        self.activation, self.bias, self.parallel = "gelu_tanh", True, False
        self.norm_names = ["input_layernorm", "post_attention_layernorm"]

    def embedding(self, source: Source) -> Embedding:
        embedding = super().embedding(source)
        embedding.norm = self._norm(source, "transformer.word_embeddings_layernorm")
        return embedding

    def block(self, source: Source, index: int) -> Block:
        block = super().block(source, index)
        block.attention.slopes = alibi_slopes(self.heads.num_query, source.device)
        return block
