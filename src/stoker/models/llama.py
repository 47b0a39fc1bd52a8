"""Llama: RMSNorm, grouped-query attention with RoPE, and a gated MLP."""

from stoker.layers.block import Block
from stoker.layers.decoder import Embedding, Family, split_heads
from stoker.layers.rotary import read_rotary
from stoker.layers.settings import Settings
from stoker.layers.source import Source
from stoker.ops.operands import Norm


class Llama(Family):
    base_prefix = "model."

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
        self.rotary = read_rotary(config, self.heads.dim, theta=config.number("rope_theta", 1e4))
        self.max_seq_len = self.rotary.max_positions
        self.eps = config.number("rms_norm_eps", 1e-6)
        self.activation = config.activation("hidden_act", "silu")
        self.attention_bias = config.flag("attention_bias", False)
        self.mlp_bias = config.flag("mlp_bias", False)
        self.tied = config.flag("tie_word_embeddings", False)

    def embedding(self, source: Source) -> Embedding:
        rows = {"model.embed_tokens.weight": self.vocab_size}
        return Embedding.load(source, self.hidden_size, rows)

    def block(self, source: Source, index: int) -> Block:
        layer = f"model.layers.{index}"
        norm = source.norm(f"{layer}.input_layernorm", self.hidden_size, self.eps)
        return self.layer(source, layer, norm, qkv_inputs=self.hidden_size)

    def layer(self, source: Source, layer: str, attention_norm: Norm, qkv_inputs: int) -> Block:
        attn, mlp, hidden = f"{layer}.self_attn", f"{layer}.mlp", self.hidden_size
        q, k, v = self.heads.widths
        return Block(
            attention_norm=attention_norm,
            qkv=source.linear(
                {f"{attn}.q_proj": q, f"{attn}.k_proj": k, f"{attn}.v_proj": v},
                qkv_inputs,
                bias=self.attention_bias,
            ),
            attention=source.attention(attn, self.heads, self.heads.dim**-0.5),
            attention_out=source.linear({f"{attn}.o_proj": hidden}, q, bias=self.attention_bias),
            mlp_norm=source.norm(f"{layer}.post_attention_layernorm", hidden, self.eps),
            mlp_in=source.gated_linear(
                f"{mlp}.gate_proj",
                f"{mlp}.up_proj",
                self.mlp_size,
                hidden,
                bias=self.mlp_bias,
                activation=self.activation,
            ),
            mlp_out=source.linear({f"{mlp}.down_proj": hidden}, self.mlp_size, bias=self.mlp_bias),
        )

    def final_norm(self, source: Source) -> Norm:
        return source.norm("model.norm", self.hidden_size, self.eps)
