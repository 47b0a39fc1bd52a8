"""Gives a quantizer's pieces TensorRT-LLM's names, and writes a file for each rank."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import stoker
from stoker.checkpoint import tensorrt_llm
from stoker.checkpoint.matrix import QuantizedMatrix
from stoker.checkpoint.producers import modelopt
from stoker.checkpoint.tensorrt_llm_ranks import Division, divide, file_of
from stoker.checkpoint.writing import new_folder, own_copy, save_tensors, write_json
from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError, ModelError
from stoker.core.schemes import Scheme
from stoker.models.llama import Llama
from stoker.models.mistral import Mistral
from stoker.parallel.fitting import check_layout
from stoker.tools.convert.quantized_input import QuantizedInput
from stoker.tools.export import copy_text, explaining_exhaustion, plain_config, with_progress
from stoker.tools.quantize.quantizer import Piece, Quantizer
from stoker.tools.quantize.recipe import CalibrationText, Recipe
from stoker.worker.blueprint import read_blueprint

logger = logging.getLogger(__name__)


@torch.inference_mode()
def convert_model(
    config: EngineConfig, recipe: Recipe, algorithm: str | None, text: CalibrationText, output: Path
) -> tuple[int, str | None]:
    """`algorithm` is the `quant_algo` that `recipe` makes. Returns the size and `quant_algo`."""
    with new_folder(output) as folder, explaining_exhaustion():
        blueprint = read_blueprint(config)
        family = blueprint.family
        is_like_llama = type(family) in (Llama, Mistral)
        if not (is_like_llama and isinstance(family, Llama)) or any(family.windows):
            raise ModelError(
                f"{config.model} is neither a Llama nor a Mistral without a window, which is all "
                "that Stoker converts. Give it straight to `stoker quantize`, `build` or `serve`."
            )
        maker: Quantizer | QuantizedInput
        if blueprint.quantization and recipe.scheme is None and recipe.kv_cache_dtype == "auto":
            check_layout(layout := config.layout(blueprint.stored.layout), blueprint)
            maker = kept = QuantizedInput(blueprint, recipe.dtype)
            scheme: Scheme | None = kept.scheme
            algorithm, kv_cache = kept.algorithm, blueprint.kv_cache_dtype
        else:
            check_layout(layout := config.layout(), blueprint)
            scheme = recipe.scheme and _for_every_layer(recipe.scheme, family)
            applied = None if algorithm in tensorrt_llm.DEFERRED_ALGORITHMS else scheme
            maker = Quantizer(config, replace(recipe, scheme=applied), text)
            kv_cache = maker.recipe.kv_cache_dtype
        copy_text(blueprint.stored, text.tokenizer, folder)
        tensors: dict[str, Tensor] = {}
        for piece in with_progress(maker.pieces(), maker.num_pieces, "Converting"):
            tensors |= _renamed(piece)
        if "lm_head.weight" not in tensors:
            tensors["lm_head.weight"] = tensors["transformer.vocab_embedding.weight"].clone()
        division = Division(layout, family.num_layers, *family.heads[:2], family.vocab_size)
        for rank, own in enumerate(divide(tensors, division)):
            save_tensors(folder / file_of(rank), own)

        quantization = {
            "quant_algo": algorithm,
            "kv_cache_quant_algo": None if kv_cache == "auto" else kv_cache.upper(),
            "group_size": scheme.group_size if scheme and scheme.group_size else 128,
            "has_zero_point": False,
            "pre_quant_scale": False,
            "exclude_modules": ["lm_head"],
        }
        settings = _spelled_out(plain_config(blueprint.stored, maker.dtype), family)
        producer = {"producer": {"name": "stoker", "version": stoker.__version__}}
        settings = tensorrt_llm.write_config(settings, quantization, layout)
        write_json(folder / "config.json", producer | settings)
    return sum(tensor.nbytes for tensor in tensors.values()), algorithm


def _for_every_layer(wanted: Scheme, family: Llama) -> Scheme:
    """The format has one group size for the whole model."""
    scheme = wanted
    for width in (family.hidden_size, family.heads.widths[0], family.mlp_size):
        fitted = scheme.fitted_to(width)
        if fitted is None or (wanted.group_size and not fitted.group_size):
            raise ConfigError(
                f"TensorRT-LLM's format has no groups that divide this model's {width} inputs. "
                "Use `stoker quantize`."
            )
        scheme = fitted
    if scheme != wanted:
        sizes = (wanted.group_size, scheme.group_size)
        logger.warning("Groups of %d do not divide this model's widths, so it gets %d.", *sizes)
    return scheme


def _spelled_out(config: dict[str, Any], family: Llama) -> dict[str, Any]:
    """With no key left to a default, since TensorRT-LLM's defaults are not transformers'."""
    parameters = config.get("rope_parameters") or {}
    rope = dict(config.get("rope_scaling") or parameters)
    theta = rope.pop("rope_theta", None) or parameters.get("rope_theta") or config.get("rope_theta")
    rope["type"] = rope.get("rope_type") or rope.get("type") or "default"
    if original := config.get("original_max_position_embeddings"):
        rope["original_max_position_embeddings"] = original
    if share := config.get("partial_rotary_factor"):
        rope.setdefault("partial_rotary_factor", share)
    context = family.settings_of(config).count("max_position_embeddings", 2048)
    is_plain = rope["type"] == "default" and rope.get("partial_rotary_factor", 1) == 1
    return config | {
        "num_key_value_heads": family.heads.num_kv,
        "head_dim": family.heads.dim,
        "max_position_embeddings": context,
        "hidden_act": config.get("hidden_act") or "silu",
        "rms_norm_eps": family.eps,
        "rope_theta": theta or 1e4,
        "rope_scaling": None if is_plain else rope,
        "attention_bias": family.attention_bias,
        "mlp_bias": family.mlp_bias,
        "tie_word_embeddings": family.tied,
    }


def _renamed(piece: Piece) -> dict[str, Tensor]:
    tensors = _with_qkv_joined(piece.tensors, torch.cat)
    for name in [name for name in tensors if name.endswith(".k_scale")]:
        key, value = tensors.pop(name), tensors.pop(name.replace("k_scale", "v_scale"))
        tensors[name.replace("k_scale", "kv_scale")] = torch.maximum(key, value).float()
    matrices = {f"{name}.": matrix for name, matrix in piece.matrices.items() if matrix}
    for prefix, matrix in _with_qkv_joined(matrices, QuantizedMatrix.stack).items():
        tensors |= {prefix + suffix: x for suffix, x in _layer_tensors(prefix, matrix).items()}
    return {tensorrt_llm.stored_name(name): own_copy(x) for name, x in tensors.items()}


def _layer_tensors(prefix: str, matrix: QuantizedMatrix) -> dict[str, Tensor]:
    tensors, scheme = modelopt.layer_tensors(matrix), matrix.scheme
    if scheme.bits == 4:
        return tensors
    scales, ones = tensors.pop("weight_scale").flatten(), torch.ones(matrix.codes.shape[1])
    if scheme.input_scaling == "static":
        tensors["weight_scale"] = scales
    else:
        tensors["per_channel_scale"] = scales[None] if scheme.weights == "int8" else scales
    # TensorRT-LLM's SmoothQuant layers expect factors, though these are all folded away.
    if scheme.weights == "int8" and scheme.input_scaling == "static":
        tensors["pre_quant_scale"] = ones
    elif scheme.weights == "int8" and prefix.endswith(("o_proj.", "down_proj.")):
        tensors["smoother"] = ones[None]
    return tensors


def _with_qkv_joined(named: dict[str, Any], join: Any) -> dict[str, Any]:
    joined = dict(named)
    for name in [name for name in named if ".q_proj." in name]:
        parts = [joined.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        joined[name.replace("q_proj", "qkv")] = join(parts)
    return joined
