"""A layer in an engine: the fields of its matrix as they lie in memory, so loading only copies."""

from typing import Any

import torch

from stoker.checkpoint.manifest import Manifest
from stoker.checkpoint.matrix import QuantizedMatrix
from stoker.checkpoint.stored_layer import FLOATS, StoredLayer
from stoker.core.errors import ModelError
from stoker.layers.formats import needs_input_range
from stoker.layers.pieces import KEPT_COLUMNS
from stoker.ops.operands import FP8
from stoker.ops.packed import CHUNK, PackedMatrix

_SCALE_DTYPES = {"nvfp4": (FP8,), "mxfp4": (torch.uint8,)}


def read_layer(manifest: Manifest, layer: StoredLayer) -> QuantizedMatrix | None:
    """Kernels trust these shapes and indexes, so every one is checked."""
    if layer.name not in manifest.layers:
        return None
    scheme = manifest.schemes[manifest.layers[layer.name]]
    outputs, inputs = layer.outputs, layer.inputs
    if scheme.bits == 4:
        codes = layer.read("codes", (torch.int16,), outputs, -(-inputs // CHUNK) * CHUNK // 4)
    else:
        dtype = FP8 if scheme.weights == "fp8" else torch.int8
        codes = layer.read("codes", (dtype,), outputs, inputs)
    groups = scheme.num_groups(inputs)
    tensors: dict[str, Any] = {
        "scales": layer.read("scales", _SCALE_DTYPES.get(scheme.weights, FLOATS), outputs, groups)
    }
    if not scheme.symmetric:
        tensors["zeros"] = layer.read("zeros", (torch.int8,), outputs, groups)
    if scheme.weights == "nvfp4":
        tensors["row_scales"] = layer.read("row_scales", (torch.float32,), outputs)
    if needs_input_range(scheme):
        tensors["input_scale"] = layer.scalar("input_scale")
    if layer.has("input_gain"):
        tensors["input_gain"] = layer.read("input_gain", (torch.float32,), inputs)
    if layer.has("input_order"):
        order = tensors["input_order"] = layer.read("input_order", (torch.int32,), inputs)
        # A rank's piece names inputs of the whole layer, and is checked against the other pieces.
        if order.min() < 0 or (order.max() >= inputs and not layer.has(KEPT_COLUMNS)):
            raise ModelError(f"The tensor {layer.name}.input_order is damaged. Rebuild the engine.")
    return PackedMatrix(scheme, codes, **tensors, num_inputs=inputs)
