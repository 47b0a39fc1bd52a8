"""AutoAWQ's GEMM layout, and GPTQ's. Both store a matrix transposed, in 32-bit words."""

import re
from functools import partial

import torch
from torch import Tensor

from stoker.checkpoint.matrix import QuantizedMatrix, to_signed, unpack_bits
from stoker.checkpoint.producers.common import (
    Settings,
    StoredQuantization,
    UnsupportedError,
    with_group_size,
)
from stoker.checkpoint.stored_layer import FLOATS, StoredLayer
from stoker.checkpoint.views import renamed
from stoker.checkpoint.weights import Weights
from stoker.core.schemes import Scheme

_AWQ_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]
_WORDS = (torch.int32,)
# Where an MLP has no gate to fold its factors into, AutoAWQ has its activation divide by them.
_ACTIVATION_SCALES = re.compile(r"\.(act|gelu_impl)\.scales$")
_LAYERS_AFTER_ACTIVATION = ("dense_4h_to_h", "fc_out", "c_proj", "down_proj")


def read_awq_settings(settings: Settings) -> StoredQuantization:
    bits = settings.get("bits", settings.get("w_bit", 4))
    version = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if bits != 4 or version != "gemm" or not settings.get("zero_point", True):
        zeros = "" if settings.get("zero_point", True) else " without zero points"
        raise UnsupportedError(f"{bits}-bit AWQ in the {version} layout{zeros}")
    size = settings.get("group_size", settings.get("q_group_size", 128))
    scheme = with_group_size(Scheme("int4", symmetric=False), size, "AWQ")
    read = partial(_read_awq, scheme)
    return StoredQuantization("int4_awq", "auto", (scheme,), read, rearrange=_with_input_divisors)


def read_gptq_settings(settings: Settings) -> StoredQuantization:
    bits = settings.get("bits")
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if bits not in (4, 8) or layout not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        raise UnsupportedError(f"{bits}-bit GPTQ in the {layout} layout")
    if settings.get("dynamic") and any(key[:2] != "-:" for key in settings["dynamic"]):
        raise UnsupportedError("GPTQ with settings for each layer (dynamic)")
    # A config's `sym` is not always true of its zero points, so they are always read.
    scheme = Scheme("int4" if bits == 4 else "int8", symmetric=False)
    scheme = with_group_size(scheme, settings.get("group_size", 128), "GPTQ")
    read = partial(_read_gptq, scheme, layout == "gptq")
    return StoredQuantization(f"int{bits}_gptq", "auto", (scheme,), read)


def _read_awq(scheme: Scheme, layer: StoredLayer) -> QuantizedMatrix | None:
    if not layer.has("qweight"):
        return None

    def integers(suffix: str, group_size: int) -> Tensor:
        fields = layer.packed_by_output(
            suffix, _WORDS, 4, group_size, transposed=True, unpack=_unpack_awq
        )
        return to_signed(fields, 4)

    scales = layer.table("scales", FLOATS, scheme.group_size, transposed=True)
    codes, zeros = integers("qweight", 1), integers("qzeros", scheme.group_size)
    matrix = QuantizedMatrix(scheme, codes, scales, zeros)
    if layer.has("input_divisors"):
        divisors = layer.read("input_divisors", FLOATS, layer.inputs)
        matrix.input_gain = 1 / divisors[layer.columns].float()
    return matrix


def _with_input_divisors(weights: Weights) -> Weights:
    """Names an activation's factors as part of the layer that reads it."""
    for found in filter(None, map(_ACTIVATION_SCALES.search, weights.names())):
        for layer in _LAYERS_AFTER_ACTIVATION:
            if f"{found.string[: found.start()]}.{layer}.qweight" in weights:
                return renamed(weights, {_ACTIVATION_SCALES.pattern: f".{layer}.input_divisors"})
    return weights


def _unpack_awq(words: Tensor, bits: int) -> Tensor:
    return unpack_bits(words, bits).view(len(words), -1, 8)[:, :, _AWQ_NIBBLE_OF_COLUMN].flatten(1)


def _read_gptq(scheme: Scheme, zeros_are_low: bool, layer: StoredLayer) -> QuantizedMatrix | None:
    if not layer.has("qweight"):
        return None
    layer, bits, size = layer.in_act_order("g_idx", scheme), scheme.bits, scheme.group_size
    codes = to_signed(layer.packed_by_input("qweight", _WORDS, bits, transposed=True), bits)
    unpack = _unpack_low if zeros_are_low else unpack_bits
    zeros = layer.packed_by_output("qzeros", _WORDS, bits, size, transposed=True, unpack=unpack)
    scales = layer.table("scales", FLOATS, size, transposed=True)
    order = layer.input_order
    return QuantizedMatrix(scheme, codes, scales, to_signed(zeros, bits), input_order=order)


def _unpack_low(words: Tensor, bits: int) -> Tensor:
    """One was taken from each field, and a field of zero borrowed from the next."""
    return unpack_bits(words + (0x11111111 if bits == 4 else 0x01010101), bits)
