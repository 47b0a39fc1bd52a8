"""NVIDIA's ModelOpt. TensorRT-LLM's checkpoints hold the same tensors under other names."""

from functools import partial

import torch
from torch import Tensor

from stoker.checkpoint.matrix import FP8, QuantizedMatrix, pack_bits, to_signed
from stoker.checkpoint.producers.common import (
    Settings,
    StoredQuantization,
    UnsupportedError,
    kv_cache_dtype,
    read_bytewide,
    section,
    with_group_size,
)
from stoker.checkpoint.stored_layer import FLOATS, StoredLayer
from stoker.core.schemes import SCHEMES, Scheme

_BYTES = (torch.uint8, torch.int8)
# By `quant_algo`: its name here, and its scheme with the default group size.
ALGORITHMS = {
    "FP8": ("fp8", SCHEMES["fp8"]),
    "FP8_PER_CHANNEL_PER_TOKEN": ("fp8_pc_pt", SCHEMES["fp8_pc_pt"]),
    "FP8_PB_WO": ("fp8_block", Scheme("fp8", 128)),
    "W8A16": ("int8_wo", SCHEMES["int8_wo"]),
    "W8A8_SQ_PER_CHANNEL": ("int8_sq", Scheme("int8", inputs="int8", input_scaling="static")),
    "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN": ("int8_sq", SCHEMES["int8_sq"]),
    "W4A16_AWQ": ("int4_awq", Scheme("int4", 128)),
    "W4A8_AWQ": ("w4a8_awq", Scheme("int4", 128, inputs="fp8", input_scaling="static")),
    "NVFP4": ("nvfp4", SCHEMES["nvfp4"]),
    "NVFP4_AWQ": ("nvfp4", SCHEMES["nvfp4"]),
    "W4A16_NVFP4": ("nvfp4", Scheme("nvfp4", 16)),
}


def read_settings(settings: Settings) -> StoredQuantization:
    settings = section(settings, "quantization") or settings
    if "quant_algo" not in settings and "kv_cache_quant_algo" not in settings:
        raise UnsupportedError("ModelOpt quantization with no quant_algo")
    kv_cache = kv_cache_dtype(
        settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
    )
    algorithm = str(settings.get("quant_algo") or "").upper()
    # Its releases disagree on what an INT8 cache's scale means.
    stored = partial(StoredQuantization, has_kv_scales=kv_cache != "int8")
    if not algorithm:
        return stored(None, kv_cache)
    if algorithm not in ALGORITHMS:
        raise UnsupportedError(f"{algorithm} quantization")
    name, scheme = ALGORITHMS[algorithm]
    if scheme.weights in ("int4", "fp8") and scheme.group_size:
        if settings.get("has_zero_point"):
            raise UnsupportedError(f"{algorithm} with zero points")
        # config.json keeps the size where compressed-tensors would.
        group = section(section(section(settings, "config_groups"), "group_0"), "weights")
        size = settings.get("group_size") or group.get("group_size") or scheme.group_size
        scheme = with_group_size(scheme, size, algorithm)
    return stored(name, kv_cache, (scheme,), partial(_read_layer, scheme))


def _read_layer(scheme: Scheme, layer: StoredLayer) -> QuantizedMatrix | None:
    matrix: QuantizedMatrix | None
    if scheme.bits == 8:
        matrix = read_bytewide(layer, scheme, block_rows=scheme.group_size or 1)
    elif layer.holds("weight", *_BYTES):
        matrix = (_read_int4 if scheme.weights == "int4" else _read_nvfp4)(layer, scheme)
        if scheme.inputs:
            matrix.input_scale = layer.scalar("input_scale")
    else:
        matrix = None
    if matrix is not None and layer.has("pre_quant_scale"):
        gain = layer.read("pre_quant_scale", FLOATS, layer.inputs).float()
        matrix.input_gain = None if (gain == 1).all() else gain[layer.columns].clone()
    return matrix


def _read_int4(layer: StoredLayer, scheme: Scheme) -> QuantizedMatrix:
    """A byte holds two outputs' weights, in two's complement."""
    codes = to_signed(layer.packed_by_output("weight", _BYTES, 4) ^ 8, 4)
    return QuantizedMatrix(scheme, codes, layer.scales("weight_scale", scheme))


def _read_nvfp4(layer: StoredLayer, scheme: Scheme) -> QuantizedMatrix:
    codes = layer.packed_by_input("weight", _BYTES, 4)
    scales = layer.table("weight_scale", (FP8,), scheme.group_size)
    row_scales = layer.scalar("weight_scale_2").repeat(layer.num_rows)
    return QuantizedMatrix(scheme, codes, scales, row_scales=row_scales)


def layer_tensors(matrix: QuantizedMatrix) -> dict[str, Tensor]:
    """By suffix, for a matrix in one of the schemes above."""
    scheme = matrix.scheme
    tensors = {"weight": matrix.codes, "weight_scale": matrix.scales.float()}
    if scheme.weights == "int4":
        nibbles = matrix.codes.view(torch.uint8) & 15
        tensors["weight"] = pack_bits(nibbles.T, 4, torch.int8).T
    elif matrix.row_scales is not None:
        tensors["weight"] = pack_bits(matrix.codes, 4, torch.uint8)
        tensors |= {"weight_scale": matrix.scales, "weight_scale_2": matrix.row_scales[:1]}
    elif scheme.name == "fp8":
        tensors["weight_scale"] = matrix.scales[0].float()
    if matrix.input_scale is not None:
        tensors["input_scale"] = matrix.input_scale
    return tensors
