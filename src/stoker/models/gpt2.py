"""GPT-2: learned positions, LayerNorm, and weights stored transposed."""

from functools import partial

from stoker.layers import Block, Embedding, Family, Norm, Settings, Source, split_heads


class Gpt2(Family):
    base_prefix = "transformer."

    def __init__(self, config: Settings) -> None:
        self.vocab_size = config.count("vocab_size")
        self.hidden_size = config.count("n_embd")
        self.mlp_size = config.count("n_inner", 4 * self.hidden_size)
        self.num_layers = config.count("n_layer")
        self.heads = split_heads(self.hidden_size, config.count("n_head"), config.count("n_head"))
        self.max_seq_len = config.count("n_positions", 1024)
        self.eps = config.number("layer_norm_epsilon", 1e-5)
        self.activation = config.activation("activation_function", "gelu_new")
        self.score_scale = self.heads.dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0
        self.scale_by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
        self.tied = config.flag("tie_word_embeddings", True)

    def embedding(self, source: Source) -> Embedding:
        rows = {
            "transformer.wte.weight": self.vocab_size,
            "transformer.wpe.weight": self.max_seq_len,
        }
        return Embedding.load(source, self.hidden_size, rows)

    def block(self, source: Source, index: int) -> Block:
        layer, hidden = f"transformer.h.{index}", self.hidden_size
        linear = partial(source.linear, bias=True, transposed=True)
        depth = index + 1 if self.scale_by_depth else 1
        return Block(
            attention_norm=self._norm(source, f"{layer}.ln_1"),
            qkv=linear({f"{layer}.attn.c_attn": 3 * hidden}, hidden),
            attention=source.attention(f"{layer}.attn", self.heads, self.score_scale / depth),
            attention_out=linear({f"{layer}.attn.c_proj": hidden}, hidden),
            mlp_norm=self._norm(source, f"{layer}.ln_2"),
            mlp_in=linear({f"{layer}.mlp.c_fc": self.mlp_size}, hidden, activation=self.activation),
            mlp_out=linear({f"{layer}.mlp.c_proj": hidden}, self.mlp_size),
        )

    def final_norm(self, source: Source) -> Norm:
        return self._norm(source, "transformer.ln_f")

    def _norm(self, source: Source, name: str) -> Norm:
        return source.norm(name, self.hidden_size, self.eps, centered=True)
