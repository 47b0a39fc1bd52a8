"""What the producers' readers share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec import structs

from stoker.checkpoint.matrix import FP8, QuantizedMatrix
from stoker.checkpoint.stored_layer import StoredLayer
from stoker.checkpoint.weights import Weights
from stoker.core.schemes import SCHEMES, Scheme

Settings = dict[str, Any]


class UnsupportedError(Exception):
    """Carries the name of a scheme that cannot run."""


# Gives None for a layer that the producer left as it was.
LayerReader = Callable[[StoredLayer], QuantizedMatrix | None]


def read_bytewide(
    layer: StoredLayer, scheme: Scheme, scale_name: str = "weight_scale", block_rows: int = 1
) -> QuantizedMatrix | None:
    """FP8 or INT8 codes in the place of the weight, which most producers store alike."""
    dtype = FP8 if scheme.weights == "fp8" else torch.int8
    if not layer.holds("weight", dtype):
        return None
    codes = layer.table("weight", (dtype,), transposed=layer.transposed)
    matrix = QuantizedMatrix(scheme, codes, layer.scales(scale_name, scheme, block_rows))
    if scheme.input_scaling == "static":
        matrix.input_scale = layer.scalar("input_scale")
    return matrix


def read_undeclared_fp8(layer: StoredLayer) -> QuantizedMatrix | None:
    return read_bytewide(layer, SCHEMES["fp8" if layer.has("input_scale") else "fp8_pc_pt"])


@dataclass(frozen=True)
class StoredQuantization:
    """How a checkpoint's tensors were quantized."""

    name: str | None  # As `--qformat` spells it. None leaves the linears unquantized.
    kv_cache_dtype: str = "auto"  # The cache that the checkpoint's KV scales are for.
    schemes: tuple[Scheme, ...] = field(default=(), compare=False)
    read: LayerReader = field(default=read_undeclared_fp8, compare=False)
    # The weights are still in 16 bits, and are to be rounded as they load.
    is_deferred: bool = field(default=False, compare=False)
    only_experts: bool = field(default=False, compare=False)
    has_kv_scales: bool = field(default=True, compare=False)  # Or any that it holds are unusable.
    # Gives `read` every tensor that it needs under its layer's name.
    rearrange: Callable[[Weights], Weights] | None = field(default=None, compare=False)


def runnable(scheme: Scheme, producer: str) -> Scheme:
    if not scheme.can_run:
        raise UnsupportedError(f"{producer} {scheme}")
    return scheme


def with_group_size(scheme: Scheme, size: object, producer: str) -> Scheme:
    if type(size) is not int or size < -1:
        raise UnsupportedError(f"{producer} groups of size {size!r}")
    return runnable(structs.replace(scheme, group_size=max(size, 0)), producer)


def block_shape(shape: object) -> tuple[int, int]:
    sizes = shape.split("x") if isinstance(shape, str) else shape
    if not isinstance(sizes, list) or len(sizes) != 2 or not all(str(n).isdecimal() for n in sizes):
        raise UnsupportedError(f"FP8 in blocks of {shape!r}")
    return max(int(sizes[0]), 1), int(sizes[1])


def section(settings: Settings, key: str) -> Settings:
    found = settings.get(key) or {}
    if not isinstance(found, dict):
        raise UnsupportedError(f"`{key}` as {found!r} instead of an object")
    return found


def describe(arguments: Settings) -> str:
    """In words, from compressed-tensors' way to state a quantization."""
    if not arguments:
        return "unquantized"
    dynamic = "dynamic " if arguments.get("dynamic") else ""
    asymmetric = "" if arguments.get("symmetric", True) else "asymmetric "
    number = f"{arguments.get('type', 'int')}{arguments.get('num_bits', 8)}"
    return f"{dynamic}{asymmetric}per-{arguments.get('strategy') or 'tensor'} {number}"


def kv_cache_dtype(scheme: object) -> str:
    if not scheme:
        return "auto"
    if not isinstance(scheme, dict):
        if str(scheme).upper() in ("FP8", "INT8", "NVFP4"):
            return str(scheme).lower()
        raise UnsupportedError(f"a KV cache in {scheme}")
    known = {"per-tensor float8": "fp8", "per-tensor int8": "int8"}
    if scheme.get("group_size") == 16:
        known = {f"{d}per-tensor_group float4": "nvfp4" for d in ("", "dynamic ")}
    if describe(scheme) not in known:
        raise UnsupportedError(f"a KV cache in {describe(scheme)}")
    return known[describe(scheme)]
