"""Weight formats: turning a linear layer into FP8, and joining or reordering layers of any."""

import torch
from torch import Tensor

from stoker.core.errors import ModelError
from stoker.ops.fp8 import scale_for, to_fp8
from stoker.ops.operands import Fp8Input, Linear


def quantize_per_tensor(linear: Linear, input_amax: Tensor) -> None:
    linear.weight_scale = scale_for(linear.weight.abs().amax()).view(1)
    linear.weight = to_fp8(linear.weight, linear.weight_scale)
    linear.input_format = Fp8Input(scale_for(input_amax).view(1))


def quantize_per_channel(linear: Linear) -> None:
    linear.weight_scale = scale_for(linear.weight.abs().amax(1))
    linear.weight = to_fp8(linear.weight, linear.weight_scale[:, None])
    linear.input_format = Fp8Input(None)


def merge_linears(parts: list[Linear], names: list[str]) -> Linear:
    """Stack layers that read one input. Differing scales become per-channel: nothing re-rounds."""
    if len(parts) == 1:
        return parts[0]
    if len({part.weight.dtype for part in parts}) > 1:
        raise ModelError(
            f"Only some of {', '.join(names)} are quantized. They run as one layer, "
            "so quantize all of them or none."
        )
    merged = Linear(torch.cat([part.weight for part in parts]))
    if biases := [part.bias for part in parts if part.bias is not None]:
        merged.bias = torch.cat(biases)
    scales = [p.weight_scale.expand(len(p.weight)) for p in parts if p.weight_scale is not None]
    if scales:
        scale = torch.cat(scales)
        merged.weight_scale = scale[:1].clone() if (scale == scale[0]).all() else scale
        static = [p.input_format.scale for p in parts if p.input_format is not None]
        known = [scale for scale in static if scale is not None]
        merged.input_format = Fp8Input(torch.stack(known).amax(0) if known else None)
    return merged


def reorder_outputs(linear: Linear, order: Tensor) -> Linear:
    order = order.to(linear.weight.device)
    linear.weight = linear.weight.view(torch.uint8)[order].view(linear.weight.dtype)
    if linear.bias is not None:
        linear.bias = linear.bias[order]
    if linear.weight_scale is not None and len(linear.weight_scale) > 1:
        linear.weight_scale = linear.weight_scale[order]
    return linear
