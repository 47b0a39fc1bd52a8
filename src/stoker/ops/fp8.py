"""FP8 (E4M3) rounding, as every back end does it: scale in float32, saturate, round to even."""

import torch
from torch import Tensor

from stoker.ops.operands import FP8, FP8_MAX, Activations, Fp8Input, Quantized

MIN_AMAX = 1e-12  # Keeps the scale of an all-zero tensor invertible.


def scale_for(amax: Tensor) -> Tensor:
    return divided(amax.float().clamp_min(MIN_AMAX), FP8_MAX)


def divided(x: Tensor, divisor: float) -> Tensor:
    """Given a number, PyTorch on a GPU multiplies by its inverse, and ties then fall otherwise."""
    return x / x.new_full((), divisor)


def to_fp8(x: Tensor, scale: Tensor | float) -> Tensor:
    return (x.float() * (1 / scale)).clamp_(-FP8_MAX, FP8_MAX).to(FP8)


def quantize(x: Tensor, wanted: Fp8Input) -> Quantized:
    scale = scale_for(x.abs().amax(-1, keepdim=True)) if wanted.scale is None else wanted.scale
    return Quantized(to_fp8(x, scale), scale)


def widen(x: Tensor) -> Tensor:
    """To float32. PyTorch converts FP8 one element at a time on a CPU; moving bits is quicker."""
    if x.dtype != FP8 or not x.is_cpu:
        return x.float()
    # Sign, exponent and mantissa land in a float16's fields, whose exponent bias is 8 higher.
    bits = x.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).float().mul_(256)


def real_values(x: Activations) -> Tensor:
    """In float32, with any parts added up."""
    if isinstance(x, Quantized):
        return widen(x.values) * x.scale
    return x.float().sum(0) if x.ndim == 3 else x.float()
