"""`quant_method: mxfp4`: gpt-oss's layout, in which only the experts are quantized."""

import torch

from stoker.checkpoint.matrix import QuantizedMatrix, unpack_bits
from stoker.checkpoint.producers.common import Settings, StoredLayer, StoredQuantization
from stoker.core.schemes import SCHEMES

_SCHEME = SCHEMES["mxfp4"]


def read_settings(settings: Settings) -> StoredQuantization:
    return StoredQuantization("mxfp4", schemes=(_SCHEME,), read=_read, only_experts=True)


def _read(layer: StoredLayer) -> QuantizedMatrix | None:
    """Under the names that `views.with_experts_apart` gives."""
    if not layer.has("weight_packed"):
        return None
    pairs = layer.read("weight_packed", (torch.uint8,), layer.outputs, layer.inputs // 2)
    groups = _SCHEME.num_groups(layer.inputs)
    scales = layer.read("weight_scale", (torch.uint8,), layer.outputs, groups)
    return QuantizedMatrix(_SCHEME, unpack_bits(pairs, 4), scales)
