"""Layers in every packed format, with random weights."""

import torch

from stoker.checkpoint.matrix import QuantizedMatrix
from stoker.core.schemes import SCHEMES, Scheme
from stoker.layers.formats import round_to_nearest, set_matrix
from stoker.ops.operands import Linear

PACKED_SCHEMES = {
    "int4": SCHEMES["int4_wo"],
    "int4-32": Scheme("int4", 32),
    "int4-rows": Scheme("int4", symmetric=False),
    "int8": SCHEMES["int8_wo"],
    "int8-64": Scheme("int8", 64, symmetric=False),
    "fp8-weights": Scheme("fp8", 128),
    "nvfp4": Scheme("nvfp4", 16),
    "mxfp4": SCHEMES["mxfp4"],
    "w8a8": SCHEMES["int8_sq"],
    "w8a8-static": Scheme("int8", inputs="int8", input_scaling="static"),
    "w4a8": SCHEMES["w4a8_awq"],
    "w4a8-int8": Scheme("int4", 64, symmetric=False, inputs="int8"),
    "fp8-block": SCHEMES["fp8_block"],
}
FP4_SCHEMES = {
    "nvfp4-native": SCHEMES["nvfp4"],
    "mxfp4-native": Scheme("mxfp4", 32, inputs="mxfp4", input_scaling="group"),
}


def random_matrix(outputs, inputs, scheme, device) -> QuantizedMatrix:
    """Rows and columns differ in size, so that a misplaced scale shows."""
    weight = torch.randn(outputs, inputs, device=device) * inputs**-0.5
    weight *= torch.rand(outputs, 1, device=device) + 0.5
    weight *= torch.linspace(0.3, 2, inputs, device=device)
    return round_to_nearest(weight, scheme, torch.tensor(5.0, device=device), torch.float16)


def packed_linear(outputs, inputs, scheme, device, **settings):
    matrix = random_matrix(outputs, inputs, scheme, device)
    return set_matrix(Linear(matrix.codes, **settings), matrix)
