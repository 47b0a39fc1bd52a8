"""Chooses a quantized layer's product on a CPU. Each keeps the weights packed, in its own order."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from stoker.checkpoint.matrix import QuantizedMatrix
from stoker.core.schemes import Scheme
from stoker.ops.cpu.float_matmul import Fp4Matmul, Fp8Matmul
from stoker.ops.cpu.integer_matmul import IntegerMatmul, has_integer_bags
from stoker.ops.fp8 import quantize, real_values
from stoker.ops.numbers import real_inputs
from stoker.ops.operands import Activations, Linear, Quantized

Kind = type[IntegerMatmul | Fp8Matmul | Fp4Matmul]


def choose_quantized_matmul(linear: Linear) -> Kind | None:
    """None leaves the layer to the reference."""
    if (packed := linear.packed) is None:
        return Fp8Matmul
    has_short_group = packed.num_inputs % (packed.scheme.group_size or packed.num_inputs)
    if has_short_group or packed.gain_of_row is not None:
        return None
    if packed.scheme.weights in ("int4", "int8"):
        return IntegerMatmul if has_integer_bags() else None
    return Fp8Matmul if packed.scheme.weights == "fp8" else Fp4Matmul


def repack(linear: Linear, kind: Kind, rows: Tensor | slice) -> Callable[[Activations], Tensor]:
    """A product that gives the layer's outputs in the order of `rows`, with their bias."""
    multiply = kind(_matrix(linear).select(rows))
    bias = None if linear.bias is None else linear.bias[rows].float()

    def product(x: Activations) -> Tensor:
        y = multiply(_inputs(x, linear))
        return y if bias is None else y.add_(bias)

    return product


def drop_weights(linear: Linear) -> None:
    """Leaves their shapes and sizes, and what the layer does to its inputs."""
    linear.weight = torch.empty_like(linear.weight, device="meta")
    if (packed := linear.packed) is not None:
        zeros = None if packed.zeros is None else torch.empty_like(packed.zeros, device="meta")
        scales = torch.empty_like(packed.scales, device="meta")
        linear.packed = replace(packed, codes=linear.weight, scales=scales, zeros=zeros)


def _matrix(linear: Linear) -> QuantizedMatrix:
    if linear.packed is not None:
        return linear.packed.unpack()
    assert linear.weight_scale is not None
    scales = linear.weight_scale.expand(len(linear.weight))[:, None]
    return QuantizedMatrix(Scheme("fp8"), linear.weight, scales)


def _inputs(x: Activations, linear: Linear) -> Tensor:
    """`linear` is read at each call, since ranks may take over its act-order."""
    if linear.input_format is not None and not isinstance(x, Quantized):
        x = quantize(x, linear.input_format)
    return real_values(x) if linear.packed is None else real_inputs(real_values(x), linear.packed)
