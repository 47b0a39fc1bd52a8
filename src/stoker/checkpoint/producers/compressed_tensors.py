"""compressed-tensors, which llm-compressor writes, and so does `stoker quantize`."""

import re
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stoker.checkpoint.matrix import (
    FP8,
    QuantizedMatrix,
    pack_bits,
    to_signed,
    to_unsigned,
)
from stoker.checkpoint.producers.common import (
    Settings,
    StoredQuantization,
    UnsupportedError,
    block_shape,
    describe,
    kv_cache_dtype,
    read_bytewide,
    section,
    with_group_size,
)
from stoker.checkpoint.stored_layer import StoredLayer
from stoker.core.schemes import BLOCK_ROWS, FP4_GROUP_SIZES, Scheme

_NUMBERS = {("float", 8): "fp8", ("int", 8): "int8", ("int", 4): "int4"}
_PACKED_FORMATS = ("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized")
_BYTEWIDE_FORMATS = ("float-quantized", "int-quantized", "naive-quantized")
# It has no agreed way to declare an NVFP4 cache.
_KV_CACHES = ("fp8", "int8")


class _Group(NamedTuple):
    targets: list[str]
    scheme: Scheme
    block_rows: int


def read_settings(settings: Settings) -> StoredQuantization:
    sparsity = section(settings, "sparsity_config").get("format", "dense")
    if sparsity != "dense":
        raise UnsupportedError(f"compressed-tensors {sparsity} sparsity")
    if section(settings, "transform_config"):
        raise UnsupportedError("compressed-tensors with rotations (transform_config)")
    named = section(settings, "config_groups")
    groups = [_read_group(section(named, key), settings.get("format")) for key in named]
    schemes = tuple(group.scheme for group in groups)
    kv_cache = kv_cache_dtype(settings.get("kv_cache_scheme"))
    return StoredQuantization(
        "+".join(dict.fromkeys(scheme.name for scheme in schemes)) or None,
        kv_cache,
        schemes,
        partial(_read_layer, groups),
        has_kv_scales=kv_cache != "nvfp4",
    )


def _number(arguments: Settings) -> Any:
    key = (str(arguments.get("type", "int")), arguments.get("num_bits", 8))
    if key == ("float", 4):
        return "mxfp4" if arguments.get("group_size") == 32 else "nvfp4"
    return next((name for known, name in _NUMBERS.items() if known == key), None)


def _read_group(group: Settings, default_format: str | None) -> _Group:
    weights, inputs = section(group, "weights"), section(group, "input_activations")
    stored_format = group.get("format") or default_format
    refusal = UnsupportedError(
        f"compressed-tensors {stored_format} with {describe(weights)} weights "
        f"and {describe(inputs)} activations"
    )
    if group.get("output_activations"):
        raise UnsupportedError("compressed-tensors with quantized output_activations")
    block_rows, group_size = 1, weights.get("group_size") or 0
    if weights.get("strategy") == "block":
        block_rows, group_size = block_shape(weights.get("block_structure"))
    scaling: Any = "token"
    if inputs.get("strategy") in ("group", "tensor_group"):
        scaling = "group"
    elif inputs and not inputs.get("dynamic"):
        scaling = "static"
    symmetric = bool(weights.get("symmetric", True))
    if (
        not weights
        or not _number(weights)
        or stored_format not in _PACKED_FORMATS + _BYTEWIDE_FORMATS
        or (inputs and not (_number(inputs) and inputs.get("symmetric", True)))
        or (scaling == "group" and inputs.get("group_size") != group_size)
        or (stored_format in _BYTEWIDE_FORMATS and not symmetric)
    ):
        raise refusal
    scheme = Scheme(_number(weights), 0, symmetric, _number(inputs) if inputs else None, scaling)
    scheme = with_group_size(scheme, group_size, "compressed-tensors")
    return _Group(_read_targets(group.get("targets")), scheme, block_rows)


def _read_targets(targets: object) -> list[str]:
    """As patterns for a layer's name. A class's name gives the empty one."""
    if not isinstance(targets, list):
        raise UnsupportedError(f"compressed-tensors targets {targets!r}")
    patterns = []
    for target in map(str, targets):
        if target.startswith("re:"):
            try:
                patterns.append(re.compile(target[3:]).pattern)
            except re.error:
                raise UnsupportedError(f"the invalid target {target!r}") from None
        else:
            patterns.append("" if target in ("Linear", "Conv1D") else re.escape(target) + "$")
    return patterns


def _read_layer(groups: list[_Group], layer: StoredLayer) -> QuantizedMatrix | None:
    named = [g for g in groups if any(t and re.match(t, layer.name) for t in g.targets)]
    matching = named or [group for group in groups if "" in group.targets]
    # Targets may spell layers as transformers does in memory. The tensors show what is quantized.
    if not matching and len({group[1:] for group in groups}) == 1:
        matching = groups
    if not matching:
        return None
    _, scheme, block_rows = matching[0]
    layer = layer.in_act_order("weight_g_idx", scheme)
    if layer.has("weight_packed"):
        read = _read_fp4 if scheme.weights in FP4_GROUP_SIZES else _read_integers
        matrix: QuantizedMatrix | None = read(layer, scheme)
    else:
        matrix = read_bytewide(layer, scheme, block_rows=block_rows)
    if matrix is not None:
        matrix.input_order = layer.input_order
    return matrix


def _read_integers(layer: StoredLayer, scheme: Scheme) -> QuantizedMatrix:
    bits, words = scheme.bits, (torch.int32,)
    codes = to_signed(layer.packed_by_input("weight_packed", words, bits), bits)
    matrix = QuantizedMatrix(scheme, codes, layer.scales("weight_scale", scheme))
    if not scheme.symmetric:
        zeros = layer.packed_by_output("weight_zero_point", words, bits, scheme.group_size)
        matrix.zeros = to_signed(zeros, bits)
    if scheme.input_scaling == "static":
        matrix.input_scale = layer.scalar("input_scale")
    return matrix


def _read_fp4(layer: StoredLayer, scheme: Scheme) -> QuantizedMatrix:
    codes = layer.packed_by_input("weight_packed", (torch.uint8,), 4)
    dtype = FP8 if scheme.weights == "nvfp4" else torch.uint8
    scales = layer.table("weight_scale", (dtype,), scheme.group_size)
    matrix = QuantizedMatrix(scheme, codes, scales)
    if scheme.weights == "nvfp4":  # Its global scales divide.
        matrix.row_scales = (1 / layer.scalar("weight_global_scale")).repeat(layer.num_rows)
        if scheme.inputs:
            matrix.input_scale = 1 / layer.scalar("input_global_scale")
    return matrix


def layer_tensors(matrix: QuantizedMatrix, transposed: bool) -> dict[str, Tensor]:
    """By suffix. The scales must be as `stoker quantize` shares them among rows."""
    scheme, scales = matrix.scheme, matrix.scales
    if scheme.weights in FP4_GROUP_SIZES:
        tensors = {"weight_packed": pack_bits(matrix.codes, 4, torch.uint8), "weight_scale": scales}
        if matrix.row_scales is not None:
            tensors["weight_global_scale"] = 1 / matrix.row_scales[:1]
        if matrix.input_scale is not None:
            tensors["input_global_scale"] = 1 / matrix.input_scale
        return tensors
    if _format(scheme) in _BYTEWIDE_FORMATS:
        tensors = {"weight": matrix.codes.T if transposed else matrix.codes}
    else:
        bits = scheme.bits
        tensors = {
            "weight_packed": pack_bits(to_unsigned(matrix.codes, bits), bits, torch.int32),
            "weight_shape": torch.tensor(matrix.codes.shape),
        }
        if matrix.zeros is not None:
            fields = to_unsigned(matrix.zeros, bits).T
            tensors["weight_zero_point"] = pack_bits(fields, bits, torch.int32).T
    sharing = {"tensor": len(scales), "block": BLOCK_ROWS}.get(_strategy(scheme), 1)
    shared = scales[::sharing]
    assert torch.equal(shared.repeat_interleave(sharing, 0)[: len(scales)], scales)
    tensors["weight_scale"] = shared[0] if _strategy(scheme) == "tensor" else shared
    if matrix.input_scale is not None:
        tensors["input_scale"] = matrix.input_scale
    return tensors


def write_settings(schemes: dict[str, Scheme | None], kv_cache: str) -> Settings:
    """The `quantization_config` for linear layers with these names and schemes."""
    names: dict[Scheme, list[str]] = {}
    for name, scheme in schemes.items():
        if scheme is not None:
            names.setdefault(scheme, []).append(name)
    groups = [
        {
            "targets": targets if len(names) > 1 else ["Linear"],
            "format": _format(scheme),
            "weights": _arguments(scheme.weights, _strategy(scheme), scheme.group_size)
            | {"symmetric": scheme.symmetric},
            "input_activations": _input_arguments(scheme),
        }
        for scheme, targets in names.items()
    ]
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": groups[0]["format"],
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": [name for name, scheme in schemes.items() if scheme is None],
        "kv_cache_scheme": _arguments(kv_cache, "tensor", 0) if kv_cache in _KV_CACHES else None,
    }


def _format(scheme: Scheme) -> str:
    if scheme.weights in FP4_GROUP_SIZES:
        return f"{scheme.weights}-pack-quantized"
    if scheme.weights == "fp8":
        return "float-quantized"
    return "int-quantized" if scheme.weights == scheme.inputs == "int8" else "pack-quantized"


def _strategy(scheme: Scheme) -> str:
    if scheme.group_size:
        return {"fp8": "block", "nvfp4": "tensor_group"}.get(scheme.weights, "group")
    return "tensor" if scheme.name == "fp8" else "channel"


def _arguments(number: str, strategy: str, group_size: int) -> Settings:
    arguments: Settings = {
        "num_bits": int(number[-1]),
        "type": "int" if number.startswith("int") else "float",
        "strategy": strategy,
        "symmetric": True,
        "dynamic": False,
    }
    if strategy == "block":
        arguments["block_structure"] = [BLOCK_ROWS, group_size]
    elif group_size:
        arguments["group_size"] = group_size
    if number in FP4_GROUP_SIZES:
        arguments["scale_dtype"] = str(FP8 if number == "nvfp4" else torch.uint8)
    return arguments


def _input_arguments(scheme: Scheme) -> Settings | None:
    if scheme.inputs is None:
        return None
    if scheme.input_scaling == "static":
        return _arguments(scheme.inputs, "tensor", 0)
    if scheme.input_scaling == "token":
        return _arguments(scheme.inputs, "token", 0) | {"dynamic": True}
    if scheme.inputs == "nvfp4":
        return _arguments("nvfp4", "tensor_group", scheme.group_size) | {"dynamic": "local"}
    return _arguments(scheme.inputs, "group", scheme.group_size) | {"dynamic": True}
