"""Tiny random models of every family and variant, as transformers saves them."""

import shutil

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GPT2Config,
    GPTNeoXConfig,
    LlamaConfig,
)

COMMON = {"vocab_size": 128, "initializer_range": 0.2, "bos_token_id": None, "eos_token_id": None}
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
}


def llama(**changes):
    return LlamaConfig(**COMMON | SHAPE | changes)


def scaled_llama(rope_type, **parameters):
    return llama(rope_parameters={"rope_type": rope_type, "rope_theta": 1000.0} | parameters)


def yarn(**parameters):
    return scaled_llama("yarn", factor=4.0, original_max_position_embeddings=32, **parameters)


def neox(**changes):
    return GPTNeoXConfig(**COMMON | SHAPE | changes)


def gpt2(**changes):
    return GPT2Config(**COMMON | {"n_embd": 64, "n_layer": 3, "n_head": 4} | changes)


def kin(model_type, **changes):
    """Llama's relatives, whose defaults assume a real vocabulary and many heads."""
    own = {"pad_token_id": None, "num_key_value_heads": 2}
    return AutoConfig.for_model(model_type, **COMMON | SHAPE | own | changes)


def gemma(model_type, **changes):
    own = {"head_dim": 32, "sliding_window": 11, "query_pre_attn_scalar": 20}
    return kin(model_type, **own | changes)


def phi3_long(original):
    factors = {"short_factor": [1.0 + i / 8 for i in range(8)], "long_factor": list(range(2, 10))}
    rope = {"rope_type": "longrope", "rope_theta": 1000.0} | factors
    return kin("phi3", rope_parameters=rope, original_max_position_embeddings=original)


def qwen3_moe(**changes):
    sizes = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
    return kin("qwen3_moe", **sizes | changes)


def deepseek(version, **changes):
    own = {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 48, "v_head_dim": 24}
    own |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "first_k_dense_replace": 1}
    own |= {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
    own |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
    return kin(f"deepseek_v{version}", **own | changes)


def llama4(**changes):
    own = {"head_dim": 16, "intermediate_size": 32, "intermediate_size_mlp": 96}
    own |= {"num_local_experts": 4, "attention_chunk_size": 12, "no_rope_layer_interval": 2}
    return kin("llama4_text", **own | {"floor_scale": 8, "attn_scale": 0.5} | changes)


def gemma4(**changes):
    own = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 11, "layer_types": MIXED}
    own |= {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 0, "pad_token_id": 0}
    return kin("gemma4_text", **own | changes)


def qwen3_5(model_type, **changes):
    own = {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
    own |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    return kin(
        model_type, **own | {"linear_key_head_dim": 16, "linear_value_head_dim": 32} | changes
    )


def falcon(**changes):
    sizes = {key: value for key, value in SHAPE.items() if key != "intermediate_size"}
    return AutoConfig.for_model("falcon", **COMMON | sizes | changes)


def bloom(**changes):
    return AutoConfig.for_model("bloom", **COMMON | {"n_layer": 2} | changes)


MIXED = ["sliding_attention", "full_attention"]
DEEPSEEK_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
DEEPSEEK_YARN |= {"mscale": 1.0, "mscale_all_dim": 0.7, "rope_theta": 1000.0}
CONFIGS = {
    "llama": llama(),
    "llama-grouped-queries": llama(num_key_value_heads=2),
    "llama-one-kv-head": llama(num_key_value_heads=1),
    "llama-tied": llama(tie_word_embeddings=True),
    "llama-head-dim": llama(head_dim=24, num_key_value_heads=2),
    "llama-biases": llama(attention_bias=True, mlp_bias=True),
    "llama-gelu": llama(hidden_act="gelu", rms_norm_eps=0.01),
    "rope-linear": scaled_llama("linear", factor=4.0),
    "rope-llama3": scaled_llama(
        "llama3",
        factor=8.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=32,
    ),
    "rope-yarn": yarn(),
    "rope-yarn-ramp": yarn(beta_fast=4.0, beta_slow=0.5, truncate=False, attention_factor=1.3),
    "rope-yarn-mscale": yarn(mscale=2.0, mscale_all_dim=0.5),
    "neox-parallel": neox(),
    "neox-serial": neox(use_parallel_residual=False),
    "neox-whole-rotary": neox(rotary_pct=1.0, rotary_emb_base=500),
    "neox-tied-no-bias": neox(tie_word_embeddings=True, attention_bias=False, hidden_act="relu"),
    "gpt2": gpt2(),
    "gpt2-scaled-by-depth": gpt2(scale_attn_by_inverse_layer_idx=True),
    "gpt2-unscaled": gpt2(scale_attn_weights=False, n_inner=80, activation_function="gelu"),
    "gpt2-untied": gpt2(tie_word_embeddings=False, layer_norm_epsilon=0.01),
    "mistral": kin("mistral", sliding_window=11),
    "mistral-no-window": kin("mistral", sliding_window=None, head_dim=32),
    "mixtral": kin("mixtral", num_local_experts=4),
    "mixtral-window": kin("mixtral", num_local_experts=3, num_experts_per_tok=1, sliding_window=9),
    "qwen3-moe": qwen3_moe(norm_topk_prob=True),
    "qwen3-moe-raw-shares": qwen3_moe(),
    "deepseek-v2": deepseek(2, topk_method="group_limited_greedy"),
    "deepseek-v2-lite": deepseek(2, q_lora_rank=None, rope_parameters=DEEPSEEK_YARN),
    "deepseek-v3": deepseek(3, rope_parameters=DEEPSEEK_YARN),
    "deepseek-v3-halves": deepseek(3, rope_interleave=False, attention_bias=True, n_group=2),
    "gpt-oss": kin(
        "gpt_oss",
        head_dim=16,
        sliding_window=11,
        num_local_experts=4,
        num_experts_per_tok=2,
        initializer_range=0.4,  # So that the clamps act.
        rope_parameters={
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    ),
    "llama4": llama4(),
    "llama4-interleaved": llama4(
        interleave_moe_layer_step=2, use_qk_norm=False, num_experts_per_tok=2
    ),
    "gemma4": gemma4(
        attention_k_eq_v=True, num_global_key_value_heads=1, final_logit_softcapping=3.0
    ),
    "gemma4-shared": gemma4(
        num_hidden_layers=4,
        layer_types=MIXED * 2,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=16,
    ),
    "gemma4-moe": gemma4(
        enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=32
    ),
    "qwen3.5": qwen3_5("qwen3_5_text"),
    "qwen3.5-moe": qwen3_5(
        "qwen3_5_moe_text",
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        shared_expert_intermediate_size=64,
        layer_types=["full_attention", "linear_attention"],
    ),
    "qwen2": kin("qwen2", tie_word_embeddings=True),
    "qwen2-window": kin("qwen2", use_sliding_window=True, sliding_window=5, max_window_layers=1),
    "qwen3": kin("qwen3", head_dim=32),
    "gemma": kin("gemma", head_dim=32),
    "gemma2": gemma("gemma2", attn_logit_softcapping=2.0, final_logit_softcapping=3.0),
    "gemma3": gemma("gemma3_text", layer_types=MIXED),
    "gemma3-scaled": gemma(
        "gemma3_text",
        layer_types=MIXED,
        rope_parameters={
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0},
        },
    ),
    "phi": kin("phi"),
    "phi3": kin("phi3", sliding_window=20),
    "phi3-partial-rotary": kin("phi3", partial_rotary_factor=0.75, tie_word_embeddings=True),
    "nemotron": kin("nemotron"),
    "gptj": AutoConfig.for_model("gptj", n_embd=64, n_layer=2, n_head=4, rotary_dim=8, **COMMON),
    "falcon-7b": falcon(),
    "falcon-40b": falcon(new_decoder_architecture=True, num_kv_heads=2),
    "falcon-11b": falcon(new_decoder_architecture=True, num_kv_heads=2, num_ln_in_parallel_attn=1),
    "falcon-serial": falcon(multi_query=False, parallel_attn=False, bias=True),
    "bloom": bloom(hidden_size=64, n_head=4),
    "bloom-six-heads": bloom(hidden_size=96, n_head=6),
}

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
_ADAPTER = dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16)
# By `model_type`: the text model, and the encoder's settings.
WITH_VISION = {
    "gemma3": ("gemma3", _TOWER),
    "gemma4": ("gemma4-shared", _TOWER | {"num_key_value_heads": 2}),
    "llama4": ("llama4", _TOWER | _ADAPTER),
    "llava": ("llama", _TOWER | {"model_type": "clip_vision_model"}),
    "qwen3_5": ("qwen3.5", _TOWER | {"depth": 1, "out_hidden_size": 64}),
}


def with_vision(model_type, **changes):
    name, tower = WITH_VISION[model_type]
    parts = {"text_config": CONFIGS[name].to_dict(), "vision_config": dict(tower)}
    own = {"mm_tokens_per_image": 4} if model_type == "gemma3" else {}
    return AutoConfig.for_model(model_type, **parts | own | changes)


@torch.no_grad()
def save_random_model(config, folder, **saving):
    kind = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = kind.from_config(config, attn_implementation="eager").eval()
        for name, weight in model.state_dict().items():
            # Norms start at one and biases at zero, which would hide faults.
            if weight.ndim == 1 or name.endswith("_bias"):
                weight.add_(0.2 * torch.randn_like(weight))
            if name.endswith("A_log"):  # Or states would forget all within a few tokens.
                weight.sub_(5)
            if (
                config.model_type == "gemma4_text" and "q_norm" in name
            ):  # Nothing else scales scores.
                weight.div_(4)
    model.save_pretrained(folder, **saving)
    return model


def save_calm_model(name, folder, tokenizer_from=None, **changes):
    """With smaller weights, which do not magnify rounding."""
    config, calm = CONFIGS[name], {"initializer_range": 0.05, "vocab_size": 320}
    save_random_model(type(config).from_dict(config.to_dict() | calm | changes), folder)
    if tokenizer_from:
        shutil.copy(tokenizer_from / "tokenizer.json", folder)
    return folder
