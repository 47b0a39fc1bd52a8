"""GPT-NeoX and Pythia: LayerNorm, RoPE on part of each head, attention and MLP side by side."""

from stoker.layers import Block, Embedding, Family, Norm, Settings, Source, read_rotary, split_heads


class GptNeox(Family):
    base_prefix = "gpt_neox."
    head_name = "embed_out"
    renames = {r"^lm_head\.": "embed_out."}

    def __init__(self, config: Settings) -> None:
        self.vocab_size = config.count("vocab_size")
        self.hidden_size = config.count("hidden_size")
        self.mlp_size = config.count("intermediate_size")
        self.num_layers = config.count("num_hidden_layers")
        num_heads = config.count("num_attention_heads")
        self.heads = split_heads(self.hidden_size, num_heads, num_heads)
        self.rotary = read_rotary(
            config,
            self.heads.dim,
            theta=config.number("rotary_emb_base", config.number("rope_theta", 1e4)),
            share=config.number("rotary_pct", config.number("partial_rotary_factor", 0.25)),
        )
        self.max_seq_len = self.rotary.max_positions
        self.eps = config.number("layer_norm_eps", 1e-5)
        self.activation = config.activation("hidden_act", "gelu")
        self.attention_bias = config.flag("attention_bias", True)
        self.parallel = config.flag("use_parallel_residual", True)
        self.tied = config.flag("tie_word_embeddings", False)

    def embedding(self, source: Source) -> Embedding:
        rows = {"gpt_neox.embed_in.weight": self.vocab_size}
        return Embedding.load(source, self.hidden_size, rows)

    def block(self, source: Source, index: int) -> Block:
        layer, hidden, bias = f"gpt_neox.layers.{index}", self.hidden_size, self.attention_bias
        return Block(
            attention_norm=self._norm(source, f"{layer}.input_layernorm"),
            qkv=source.grouped_qkv(
                f"{layer}.attention.query_key_value", self.heads, hidden, bias=bias
            ),
            attention=source.attention(f"{layer}.attention", self.heads, self.heads.dim**-0.5),
            attention_out=source.linear({f"{layer}.attention.dense": hidden}, hidden, bias=bias),
            mlp_norm=self._norm(source, f"{layer}.post_attention_layernorm"),
            mlp_in=source.linear(
                {f"{layer}.mlp.dense_h_to_4h": self.mlp_size},
                hidden,
                bias=True,
                activation=self.activation,
            ),
            mlp_out=source.linear({f"{layer}.mlp.dense_4h_to_h": hidden}, self.mlp_size, bias=True),
            parallel=self.parallel,
        )

    def final_norm(self, source: Source) -> Norm:
        return self._norm(source, "gpt_neox.final_layer_norm")

    def _norm(self, source: Source, name: str) -> Norm:
        return source.norm(name, self.hidden_size, self.eps, centered=True)
