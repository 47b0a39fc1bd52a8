"""A family of your own: StarCoder2. It gets batching, paging, graphs, quantization and adapters.

    python examples/starcoder2.py bigcode/starcoder2-3b "def fibonacci(n):"

For `stoker serve` and the other commands, put the class in a package with this entry point:

    [project.entry-points."stoker.models"]
    Starcoder2ForCausalLM = "starcoder2:Starcoder2"
"""

import sys
from functools import partial

import stoker
from stoker.layers import Block, Embedding, Family, Norm, Settings, Source, read_rotary, split_heads


class Starcoder2(Family):
    base_prefix = "model."

    def __init__(self, config: Settings) -> None:
        self.vocab_size = config.count("vocab_size")
        self.hidden_size = config.count("hidden_size")
        self.mlp_size = config.count("intermediate_size")
        self.num_layers = config.count("num_hidden_layers")
        num_heads, num_kv = config.count("num_attention_heads"), config.count("num_key_value_heads")
        self.heads = split_heads(self.hidden_size, num_heads, num_kv)
        self.rotary = read_rotary(config, self.heads.dim, theta=config.number("rope_theta", 1e4))
        self.max_seq_len = self.rotary.max_positions
        self.windows = config.windows([True] * self.num_layers)
        self.eps = config.number("norm_epsilon", 1e-5)
        self.activation = config.activation("hidden_act", "gelu_pytorch_tanh")
        self.bias = config.flag("use_bias", True)
        self.tied = config.flag("tie_word_embeddings", True)

    def embedding(self, source: Source) -> Embedding:
        return Embedding.load(
            source, self.hidden_size, {"model.embed_tokens.weight": self.vocab_size}
        )

    def block(self, source: Source, index: int) -> Block:
        layer, hidden = f"model.layers.{index}", self.hidden_size
        attn, linear = f"{layer}.self_attn", partial(source.linear, bias=self.bias)
        q, k, v = self.heads.widths
        attention = source.attention(attn, self.heads, score_scale=self.heads.dim**-0.5)
        attention.window = self.windows[index]
        return Block(
            attention_norm=self.norm(source, f"{layer}.input_layernorm"),
            qkv=linear({f"{attn}.q_proj": q, f"{attn}.k_proj": k, f"{attn}.v_proj": v}, hidden),
            attention=attention,
            attention_out=linear({f"{attn}.o_proj": hidden}, q),
            mlp_norm=self.norm(source, f"{layer}.post_attention_layernorm"),
            mlp_in=linear({f"{layer}.mlp.c_fc": self.mlp_size}, hidden, activation=self.activation),
            mlp_out=linear({f"{layer}.mlp.c_proj": hidden}, self.mlp_size),
        )

    def final_norm(self, source: Source) -> Norm:
        return self.norm(source, "model.norm")

    def norm(self, source: Source, name: str) -> Norm:
        return source.norm(name, self.hidden_size, self.eps, centered=True)


if __name__ == "__main__":
    stoker.register_model("Starcoder2ForCausalLM", Starcoder2)
    with stoker.LLM(sys.argv[1]) as llm:
        print(llm.generate(sys.argv[2]).outputs[0].text)
