"""A Hugging Face config from the settings of NeMo 1, NeMo 2, Megatron Bridge or Megatron-LM."""

from pathlib import Path
from typing import Any

import yaml

from stoker.checkpoint.files import read_text
from stoker.checkpoint.megatron.pickles import read_pickle
from stoker.core.errors import ModelError

Settings = dict[str, Any]

# Each file, and the key in it that holds the model's settings.
YAML_FILES = {"model_config.yaml": None, "context/model.yaml": "config", "run_config.yaml": "model"}
ARGUMENTS_FILE = "common.pt"

# What would change the mathematics, with the values that do not.
_PLAIN: dict[str, tuple[object, ...]] = {
    "position_embedding_type": ("rope",),
    "normalization": ("rmsnorm", "RMSNorm"),
    "activation": ("swiglu", "fast-swiglu"),
    "transformer_block_type": ("pre_ln",),
    "mcore_gpt": (True,),
    "swiglu": (True,),
    "gated_linear_unit": (True,),
    "softmax_type": ("vanilla",),
    "rotary_percent": (1,),
    "rotary_percentage": (1,),
    **dict.fromkeys(
        (
            *("rotary_interleaved", "layernorm_zero_centered_gamma", "apply_layernorm_1p"),
            *("apply_residual_connection_post_layernorm", "window_size", "softmax_scale"),
            *("num_moe_experts", "num_experts", "multi_latent_attention", "no_rope_freq"),
            *("qk_l2_norm", "apply_embedding_scaling", "attention_chunk_size", "use_mup"),
            *("activation_func_clamp_value", "glu_linear_offset", "attention_output_gate"),
        ),
        (False,),
    ),
}


def read_settings(root: Path) -> Settings:
    for name, key in YAML_FILES.items():
        if (root / name).is_file():
            settings = yaml.safe_load(read_text(root / name))
            return settings[key] if key else settings
    if not (root / ARGUMENTS_FILE).is_file():
        raise ModelError(f"It has none of {', '.join(YAML_FILES)} and {ARGUMENTS_FILE} at its top.")
    saved = read_pickle(root / ARGUMENTS_FILE)
    return (saved if isinstance(saved, dict) else saved.state)["args"].state


def llama_config(settings: Settings) -> Settings:
    """Without the vocabulary's size and the tying of the head, which the tensors show."""

    def number(*names: str, default: float | None = None) -> Any:
        values = (settings.get(name) for name in names)
        # YAML 1.1 reads 1e-05 as text. Other text is a reference to one of the later names.
        values = (float(x) if isinstance(x, str) and x[:1].isdigit() else x for x in values)
        if (found := next((x for x in values if type(x) in (int, float)), default)) is None:
            raise ModelError(f"Its settings have no {names[0]}.")
        return found

    _refuse_other_mathematics(settings)
    hidden_size, num_heads = number("hidden_size"), number("num_attention_heads")
    is_grouped = settings.get("group_query_attention", True)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_act": "silu",
        "hidden_size": hidden_size,
        "intermediate_size": number("ffn_hidden_size"),
        "num_hidden_layers": number("num_layers"),
        "num_attention_heads": num_heads,
        "num_key_value_heads": number("num_query_groups", default=num_heads)
        if is_grouped
        else num_heads,
        "head_dim": number("kv_channels", default=hidden_size // num_heads),
        "max_position_embeddings": number(
            "max_position_embeddings", "encoder_seq_length", "seq_length"
        ),
        "rms_norm_eps": number("layernorm_epsilon", "norm_epsilon", default=1e-5),
        "rope_theta": number("rotary_base", default=1e4),
    }
    switches = ("rope_scaling", "use_rope_scaling", "scale_positional_embedding", "old_context_len")
    if any(map(settings.get, switches)):
        config["rope_scaling"] = {
            "rope_type": "llama3",
            "factor": number("scale_factor", "rope_scaling_factor", default=8.0),
            "low_freq_factor": number("low_freq_factor", default=1.0),
            "high_freq_factor": number("high_freq_factor", default=4.0),
            "original_max_position_embeddings": number("old_context_len", default=8192),
        }
    names = ("seq_len_interpolation_factor", "rotary_seq_len_interpolation_factor")
    if (factor := number(*names, default=1)) != 1:
        if "rope_scaling" in config:
            raise ModelError(f"It sets {names[0]} as well as Llama 3's scaling of RoPE.")
        config["rope_scaling"] = {"rope_type": "linear", "factor": factor}
    return config


def _refuse_other_mathematics(settings: Settings) -> None:
    for name, plain in _PLAIN.items():
        if (value := settings.get(name)) is not None and value not in plain:
            raise ModelError(f"It sets {name} to {value!r}. Only Llama-style models are imported.")
    function = settings.get("activation_func")
    if isinstance(function, dict):
        function = str(function.get("_target_"))
    if isinstance(function, str) and not function.endswith("silu"):
        raise ModelError(f"Its activation_func is {function}, and a Llama's is silu.")
    if "activation" not in settings and not {"swiglu", "gated_linear_unit"} & settings.keys():
        raise ModelError("Its settings do not say that it has SwiGLU, as a Llama does.")
