"""`quant_method: mxfp4`: gpt-oss's layout, in which only the experts are quantized."""

import torch

from stoker.checkpoint.matrix import QuantizedMatrix
from stoker.checkpoint.producers.common import Settings, StoredQuantization
from stoker.checkpoint.stored_layer import StoredLayer
from stoker.core.schemes import SCHEMES

_SCHEME = SCHEMES["mxfp4"]


def read_settings(settings: Settings) -> StoredQuantization:
    return StoredQuantization("mxfp4", schemes=(_SCHEME,), read=_read, only_experts=True)


def _read(layer: StoredLayer) -> QuantizedMatrix | None:
    """Under the names that `views.with_experts_apart` gives."""
    if not layer.has("weight_packed"):
        return None
    codes = layer.packed_by_input("weight_packed", (torch.uint8,), 4)
    scales = layer.table("weight_scale", (torch.uint8,), _SCHEME.group_size)
    return QuantizedMatrix(_SCHEME, codes, scales)
