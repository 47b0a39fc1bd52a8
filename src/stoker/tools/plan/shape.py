"""A model's sizes from its config.json, for families that Stoker cannot load as well."""

from dataclasses import dataclass
from typing import Any

from stoker.core.errors import ModelError
from stoker.layers.settings import Settings

_ALIASES = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_positions": "max_position_embeddings",
    "num_local_experts": "num_experts",
    "n_routed_experts": "num_experts",
}
_UNGATED = ("gpt2", "gpt_neox")
_TIED_BY_DEFAULT = ("gpt2", "gemma", "gemma2", "gemma3_text")


@dataclass(frozen=True, kw_only=True)
class Shape:
    """Parameters are matrix elements. Norms and biases are too few to count."""

    num_layers: int
    hidden_size: int
    context: int
    head_params: int
    embedding_params: int  # 0 when the head is the same matrix.
    shared_params: int  # Inside the layers, and met by every token.
    expert_params: int
    expert_share: float  # Of the experts, that a token meets.
    step_width: int  # The outputs of one layer's products, for a token.
    kv_width: int  # The values that a token keeps in one layer.
    attention_width: int  # Query heads x head size, in one layer.
    window: int
    num_window_layers: int

    @property
    def num_params(self) -> int:
        return self.shared_params + self.expert_params + self.head_params + self.embedding_params

    def kv_values(self, num_tokens: float) -> float:
        """What attention reads of a sequence of this length, over all layers."""
        in_windows = self.num_window_layers * min(num_tokens, self.window)
        return self.kv_width * (
            in_windows + (self.num_layers - self.num_window_layers) * num_tokens
        )

    def attention_flops(self, num_tokens: int) -> float:
        """For a prompt: two products of two operations, over each pair of tokens that meet."""
        hidden_pairs = self.num_window_layers * max(num_tokens - self.window, 0) ** 2
        return 2 * self.attention_width * (self.num_layers * num_tokens**2 - hidden_pairs)


def read_shape(stored: dict[str, Any]) -> Shape:
    values = stored | (inner if isinstance(inner := stored.get("text_config"), dict) else {})
    config = Settings({_ALIASES.get(key, key): value for key, value in values.items()})
    kind, hidden = config.text("model_type", ""), config.count("hidden_size")
    num_layers, head_params = config.count("num_hidden_layers"), config.count("vocab_size") * hidden
    attention_params, kv_width, attention_width = _attention(config, hidden)
    num_matrices = 2 if kind in _UNGATED else 3
    inner_size = config.count("intermediate_size", 4 * hidden)
    shared_params = num_layers * (attention_params + num_matrices * hidden * inner_size)
    expert_params, expert_share = 0, 0.0
    if num_experts := int(config.number("num_experts", 0)):
        one_expert = num_matrices * hidden * config.count("moe_intermediate_size", inner_size)
        num_sparse = num_layers - int(config.number("first_k_dense_replace", 0))
        always = int(config.number("n_shared_experts", 0)) * one_expert + hidden * num_experts
        always += num_matrices * hidden * int(config.number("shared_expert_intermediate_size", 0))
        shared_params += num_sparse * (always - num_matrices * hidden * inner_size)
        expert_params = num_sparse * num_experts * one_expert
        expert_share = config.count("num_experts_per_tok") / num_experts
    window, num_window_layers = _windows(config, values.get("layer_types"), num_layers)
    is_tied = config.flag("tie_word_embeddings", kind in _TIED_BY_DEFAULT)
    return Shape(
        num_layers=num_layers,
        hidden_size=hidden,
        context=config.count("max_position_embeddings"),
        head_params=head_params,
        embedding_params=0 if is_tied else head_params,
        shared_params=shared_params,
        expert_params=expert_params,
        expert_share=expert_share,
        step_width=attention_width + kv_width + 2 * hidden + (num_matrices - 1) * inner_size,
        kv_width=kv_width,
        attention_width=attention_width,
        window=window,
        num_window_layers=num_window_layers,
    )


def _attention(config: Settings, hidden: int) -> tuple[int, int, int]:
    """One layer's parameters, its KV width, and its attention width."""
    num_heads = config.count("num_attention_heads")
    if "kv_lora_rank" not in config:
        head_size = config.count("head_dim", config.count("head_size", hidden // num_heads))
        kv_width = 2 * config.count("num_key_value_heads", num_heads) * head_size
        return hidden * (2 * num_heads * head_size + kv_width), kv_width, num_heads * head_size
    # MLA keeps one latent and one rotary key, which all heads share.
    names = ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
    latent, rotary, plain, value = map(config.count, names)
    queries, query_rank = num_heads * (plain + rotary), int(config.number("q_lora_rank", 0))
    params = query_rank * (hidden + queries) if query_rank else hidden * queries
    params += hidden * (latent + rotary) + num_heads * (latent * (plain + value) + value * hidden)
    return params, latent + rotary, (queries + num_heads * value) // 2


def _windows(config: Settings, layer_types: Any, num_layers: int) -> tuple[int, int]:
    kinds = list(map(str, layer_types)) if isinstance(layer_types, list) else []
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise ModelError(
            f"config.json has layers of the type {min(others)!r}, which plan cannot size."
        )
    if "sliding_window" not in config or not config.flag("use_sliding_window", True):
        return 0, 0
    window = config.count("sliding_window")
    if kinds:
        return window, kinds.count("sliding_attention")
    usual = {"gemma2": 2, "gemma3_text": 6}.get(config.text("model_type", ""), num_layers + 1)
    num_full = num_layers // config.count("sliding_window_pattern", usual)
    return window, max(num_layers - num_full - int(config.number("max_window_layers", 0)), 0)
