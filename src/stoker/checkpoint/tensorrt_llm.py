"""TensorRT-LLM's checkpoint format for Llama, as a view of the same model under other names."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from stoker.checkpoint.matrix import FP8
from stoker.checkpoint.patchwork import Stored
from stoker.checkpoint.producers import modelopt
from stoker.checkpoint.producers.common import (
    Settings,
    StoredQuantization,
    kv_cache_dtype,
    section,
    with_group_size,
)
from stoker.checkpoint.quantization import refusing_by_name
from stoker.checkpoint.tensorrt_llm_ranks import Division, open_joined
from stoker.checkpoint.weights import Weights
from stoker.core.errors import ModelError
from stoker.core.layout import Layout
from stoker.core.schemes import Scheme

ARCHITECTURE = "LlamaForCausalLM"
# TensorRT-LLM runs both as one class, and takes any window from its runtime's settings.
_READ_AS_LLAMA = ("llamaforcausallm", "mistralforcausallm")
# Its own exporter leaves these weights in 16 bits, for the build to round.
DEFERRED_ALGORITHMS = {"W8A16": Scheme("int8"), "W4A16": Scheme("int4", symmetric=False)}

# Each table maps its names to Hugging Face's.
_CONFIG_KEYS = {
    "dtype": "dtype",
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "num_hidden_layers": "num_hidden_layers",
    "num_attention_heads": "num_attention_heads",
    "num_key_value_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "max_position_embeddings": "max_position_embeddings",
    "hidden_act": "hidden_act",
    "norm_epsilon": "rms_norm_eps",
    "rotary_base": "rope_theta",
    "rotary_scaling": "rope_scaling",
    "attn_bias": "attention_bias",
    "mlp_bias": "mlp_bias",
    "tie_word_embeddings": "tie_word_embeddings",
    "bos_token_id": "bos_token_id",
    "eos_token_id": "eos_token_id",
}
_MODULES = {
    "transformer.vocab_embedding": "model.embed_tokens",
    "transformer.ln_f": "model.norm",
    "lm_head": "lm_head",
    "input_layernorm": "input_layernorm",
    "post_layernorm": "post_attention_layernorm",
    "attention": "self_attn",
    "attention.qkv": "self_attn.qkv",
    "attention.dense": "self_attn.o_proj",
    "mlp.fc": "mlp.gate_proj",
    "mlp.gate": "mlp.up_proj",
    "mlp.proj": "mlp.down_proj",
}
_SUFFIXES = {
    "weights_scaling_factor": "weight_scale",
    "weights_scaling_factor_2": "weight_scale_2",
    "activation_scaling_factor": "input_scale",
    "prequant_scaling_factor": "pre_quant_scale",
    "kv_cache_scaling_factor": "kv_scale",
    "k_cache_scaling_factor": "k_scale",
    "v_cache_scaling_factor": "v_scale",
}
# Settings that would change the model's mathematics, with the values that do not.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "position_embedding_type": ("rope_gpt_neox",),
    "rotary_pct": (1,),
    "residual_mlp": (False,),
    "qk_layernorm": (False,),
    "lm_head_bias": (False,),
    "embedding_multiplier": (1,),
    "attention_multiplier": (1,),
    "residual_multiplier": (1,),
    "output_multiplier_scale": (1,),
    "moe_num_experts": (0,),
}
# What `from_meta_ckpt` leaves unsaid when it writes only the type.
_LLAMA3_ROPE = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def is_checkpoint(config: Settings) -> bool:
    return "architecture" in config and not config.keys() & {"architectures", "model_type"}


def read_config(path: Path, config: Settings) -> tuple[Settings, StoredQuantization | None]:
    """The same model's Hugging Face config, and its quantization."""
    with refusing_by_name(path):
        changed = [key for key, kept in _NEUTRAL.items() if config.get(key) not in (None, *kept)]
        if section(config, "moe").get("num_experts"):
            changed.append("moe")
        quantization = _read_quantization(section(config, "quantization"))
        rope = section(config, "rotary_scaling")
    if str(config["architecture"]).lower() not in _READ_AS_LLAMA or changed:
        what = f"{changed[0]} {config[changed[0]]!r}" if changed else config["architecture"]
        raise ModelError(
            f"{path} is a TensorRT-LLM checkpoint with {what}. Stoker reads that format for "
            "a plain Llama or Mistral: give the Hugging Face model instead."
        )
    translated = {ours: config[key] for key, ours in _CONFIG_KEYS.items() if key in config}
    if config.get("bias"):
        translated["attention_bias"] = True
    if "llama3" in (rope.get("type"), rope.get("rope_type")):
        translated["rope_scaling"] = _LLAMA3_ROPE | rope
    defaults = {
        "architectures": [ARCHITECTURE],
        "model_type": "llama",
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": bool(config.get("share_embedding_table")),
    }
    return defaults | {k: v for k, v in translated.items() if v is not None}, quantization


def read_division(path: Path, config: Settings) -> Division:
    with refusing_by_name(path):
        mapping = section(config, "mapping")
    sizes = [mapping.get(key, 1) for key in ("tp_size", "pp_size")]
    tp_size, pp_size = (size if type(size) is int else 0 for size in sizes)
    layout = Layout(tp_size, pp_size)
    if not layout.can_exist or mapping.get("world_size", layout.world_size) != layout.world_size:
        raise ModelError(
            f"{path} has a mapping whose world_size is not tp_size times pp_size. Stoker reads no "
            "other kind of split: give the Hugging Face model instead."
        )
    heads = config.get("num_attention_heads", 0)
    return Division(
        layout,
        config.get("num_hidden_layers", 0),
        heads,
        config.get("num_key_value_heads") or heads,
        config.get("vocab_size", 0),
        int(bool(config.get("embedding_sharding_dim")))
        if config.get("use_parallel_embedding")
        else None,
    )


def _read_quantization(settings: Settings) -> StoredQuantization | None:
    algorithm, kv_algorithm = settings.get("quant_algo"), settings.get("kv_cache_quant_algo")
    if not algorithm and not kv_algorithm:
        return None
    if scheme := DEFERRED_ALGORITHMS.get(str(algorithm)):
        if scheme.bits == 4:
            scheme = with_group_size(scheme, settings.get("group_size") or 128, "W4A16")
        kv_cache = kv_cache_dtype(kv_algorithm)
        return StoredQuantization(scheme.name, kv_cache, (scheme,), is_deferred=True)
    return replace(modelopt.read_settings(settings), has_kv_scales=True)


def write_config(config: Settings, quantization: Settings, layout: Layout) -> Settings:
    """From a Hugging Face config that has every key spelled as in `_CONFIG_KEYS`."""
    translated = {key: config[ours] for key, ours in _CONFIG_KEYS.items() if ours in config}
    return {
        "architecture": ARCHITECTURE,
        "logits_dtype": "float32",
        "position_embedding_type": "rope_gpt_neox",
        **translated,
        "mapping": {name: getattr(layout, name) for name in ("world_size", "tp_size", "pp_size")},
        "quantization": quantization,
    }


def stored_name(name: str) -> str:
    """From a Hugging Face name, in which `self_attn.qkv` stands for the three projections."""
    layer, module, suffix = _split(name, "model")
    module = next(key for key, ours in _MODULES.items() if ours == module)
    suffix = next((key for key, ours in _SUFFIXES.items() if ours == suffix), suffix)
    return f"{f'transformer.layers.{layer}.' if layer else ''}{module}.{suffix}"


def open_weights(
    folder: Path, division: Division, quantization: StoredQuantization | None
) -> Weights:
    stored = open_joined(folder, division)
    schemes = quantization.schemes if quantization else ()
    if any(x.endswith("per_channel_scale") for x in stored.names()) and not any(
        scheme.inputs for scheme in schemes
    ):
        raise ModelError(
            f"{stored.source} holds weights that were shuffled for one GPU's kernels, which Stoker "
            "cannot undo. Convert the model again with `stoker convert`."
        )
    is_fp8 = any(scheme.weights == "fp8" for scheme in schemes)
    readers: dict[str, Callable[[], Stored]] = {}
    for name in stored.names():
        layer, module, suffix = _split(name, "transformer")
        if module not in _MODULES:
            raise ModelError(f"{stored.source} holds {name}, which is no part of a plain Llama.")
        read = partial(_read, stored, name, is_fp8)
        aliases = {"per_channel_scale": "weight_scale", "smoother": "pre_quant_scale"}
        suffix = (_SUFFIXES | aliases).get(suffix, suffix)
        module = f"{f'model.layers.{layer}.' if layer else ''}{_MODULES[module]}"
        if module.endswith("qkv"):
            for letter, part in _split_qkv(read, suffix, division):
                readers[f"{module.removesuffix('qkv')}{letter}_proj.{suffix}"] = part
        else:
            readers[f"{module}.{suffix}"] = read
    return Weights(stored.source, readers)


def _split(name: str, root: str) -> tuple[str | None, str, str]:
    found = re.fullmatch(rf"(?:{root}\.layers\.(\d+)\.)?(.*?)\.?([^.]*)", name, re.DOTALL)
    assert found
    return found[1], found[2], found[3]


def _read(stored: Weights, name: str, is_fp8: bool) -> Stored:
    if name.endswith("per_channel_scale"):
        return stored.read(name).flatten()
    if name.endswith("smoother"):
        return 1 / stored.read(name).float()
    tensor = stored.peek(name)
    # Its exporter wrote FP8 as bytes before safetensors had the type.
    return tensor.view(FP8) if is_fp8 and tensor.dtype == torch.int8 else tensor


def _split_qkv(
    read: Callable[[], Stored], suffix: str, division: Division
) -> Iterator[tuple[str, Callable[[], Stored]]]:
    num_query, num_kv = division.num_heads, division.num_kv_heads
    total = num_query + 2 * num_kv

    def part(first_head: int, num_heads: int) -> Stored:
        tensor = read()
        if tensor.numel() == 1 or suffix == "pre_quant_scale":
            return tensor
        first, end = (tensor.shape[0] * n // total for n in (first_head, first_head + num_heads))
        return tensor.narrow(0, first, end - first)

    yield "q", partial(part, 0, num_query)
    yield "k", partial(part, num_query, num_kv)
    yield "v", partial(part, num_query + num_kv, num_kv)
