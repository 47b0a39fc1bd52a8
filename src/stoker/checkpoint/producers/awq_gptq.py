"""AutoAWQ's GEMM layout, and GPTQ's. Both store a matrix transposed, in 32-bit words."""

from functools import partial

import torch

from stoker.checkpoint.matrix import QuantizedMatrix, to_signed, unpack_bits
from stoker.checkpoint.producers.common import (
    FLOATS,
    Settings,
    StoredLayer,
    StoredQuantization,
    UnsupportedError,
    sort_into_groups,
    with_group_size,
)
from stoker.core.schemes import Scheme

_AWQ_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]


def read_awq_settings(settings: Settings) -> StoredQuantization:
    bits = settings.get("bits", settings.get("w_bit", 4))
    version = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if bits != 4 or version != "gemm" or not settings.get("zero_point", True):
        zeros = "" if settings.get("zero_point", True) else " without zero points"
        raise UnsupportedError(f"{bits}-bit AWQ in the {version} layout{zeros}")
    size = settings.get("group_size", settings.get("q_group_size", 128))
    scheme = with_group_size(Scheme("int4", symmetric=False), size, "AWQ")
    return StoredQuantization("int4_awq", "auto", (scheme,), partial(_read_awq, scheme))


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

    def integers(suffix: str, rows: int) -> torch.Tensor:
        nibbles = unpack_bits(layer.read(suffix, (torch.int32,), rows, layer.outputs // 8), 4)
        in_order = nibbles.view(rows, -1, 8)[:, :, _AWQ_NIBBLE_OF_COLUMN].flatten(1)
        return to_signed(in_order.T.contiguous(), 4)

    groups = scheme.num_groups(layer.inputs)
    scales = layer.read("scales", FLOATS, groups, layer.outputs).T.contiguous()
    codes, zeros = integers("qweight", layer.inputs), integers("qzeros", groups)
    return QuantizedMatrix(scheme, codes, scales, zeros)


def _read_gptq(scheme: Scheme, zeros_are_low: bool, layer: StoredLayer) -> QuantizedMatrix | None:
    if not layer.has("qweight"):
        return None
    bits, outputs, inputs = scheme.bits, layer.outputs, layer.inputs
    groups = scheme.num_groups(inputs)
    words = layer.read("qweight", (torch.int32,), -(-inputs * bits // 32), outputs)
    codes = to_signed(unpack_bits(words.T, bits)[:, :inputs], bits)
    words = layer.read("qzeros", (torch.int32,), groups, -(-outputs * bits // 32))
    if zeros_are_low:
        # One was taken from each field, and a field of zero borrowed from the next.
        words += 0x11111111 if bits == 4 else 0x01010101
    zeros = to_signed(unpack_bits(words, bits)[:, :outputs].T.contiguous(), bits)
    scales = layer.read("scales", FLOATS, groups, outputs).T.contiguous()
    matrix = QuantizedMatrix(scheme, codes, scales, zeros)
    sort_into_groups(matrix, layer, "g_idx")
    return matrix
