"""Gemma: Llama with scaled embeddings and norms that store their weight less one.

Gemma 2 also norms each half's result, caps scores and logits, and gives some layers a window.
Gemma 3 norms each head instead of capping it, and turns windowed layers by a RoPE of their own.
"""

from stoker.layers import Block, Embedding, Norm, Settings, Source, read_rotary
from stoker.models.llama import Llama
from stoker.models.llava import LLAVA_RENAMES


class Gemma(Llama):
    defaults = {
        "head_dim": 256,
        "hidden_act": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    }

    def __init__(self, config: Settings) -> None:
        config.refuse("use_bidirectional_attention")
        super().__init__(config)

    def embedding(self, source: Source) -> Embedding:
        embedding = super().embedding(source)
        embedding.scale = self.hidden_size**0.5
        return embedding

    def norm(self, source: Source, name: str, width: int) -> Norm:
        return source.norm(name, width, self.eps, offset=1)


class Gemma2(Gemma):
    defaults = Gemma.defaults | {
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "sliding_window_pattern": 2,
        "final_logit_softcapping": 30.0,
        "attn_logit_softcapping": 50.0,
    }
    mlp_norm_name = "pre_feedforward_layernorm"

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.activation = config.activation("hidden_activation", "gelu_pytorch_tanh")
        self.score_scale = config.count("query_pre_attn_scalar", 256) ** -0.5
        self.score_cap = config.number("attn_logit_softcapping", 0) or None
        self.logit_cap = config.number("final_logit_softcapping", 0) or None
        period = config.count("sliding_window_pattern")
        self.windows = config.windows([(i + 1) % period > 0 for i in range(self.num_layers)])

    def block(self, source: Source, index: int) -> Block:
        block, layer = super().block(source, index), f"{self.base_prefix}layers.{index}"
        block.attention.score_cap = self.score_cap
        block.result_norms = (
            self.norm(source, f"{layer}.post_attention_layernorm", self.hidden_size),
            self.norm(source, f"{layer}.post_feedforward_layernorm", self.hidden_size),
        )
        return block


class Gemma3(Gemma2):
    # The multimodal models' configs leave out whatever has its default.
    defaults = Gemma.defaults | {
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "max_position_embeddings": 2**17,
        "rope_theta": 1e6,
    }

    def __init__(self, config: Settings) -> None:
        config.refuse("attn_logit_softcapping")
        by_kind = config.section("rope_parameters")
        super().__init__(config.replace(rope_parameters=by_kind.get("full_attention")))
        local = config.replace(rope_parameters=by_kind.get("sliding_attention"), rope_scaling=None)
        theta = config.number("rope_local_base_freq", 1e4)
        self.local_rotary = read_rotary(local, self.heads.dim, theta=theta)

    def block(self, source: Source, index: int) -> Block:
        block = super().block(source, index)
        block.head_norms = self.head_norms(source, block)
        block.rotary = self.local_rotary if self.windows[index] else None
        return block


class Gemma3WithVision(Gemma3):
    """Its text model alone."""

    base_prefix, head_name = "language_model.model.", "language_model.lm_head"
    unused_prefixes = ("vision_tower.", "multi_modal_projector.")
    reads_text_config = True
    renames = LLAVA_RENAMES
