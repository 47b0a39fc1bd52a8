"""Weight formats: giving a linear layer one, and joining or reordering layers of any."""

import torch
from msgspec import structs
from torch import Tensor

from stoker.checkpoint.matrix import QuantizedMatrix
from stoker.core.errors import ModelError
from stoker.core.schemes import BLOCK_ROWS, FP4_GROUP_SIZES, INPUT_RANGES, SCHEMES, Scheme
from stoker.ops.fp8 import MIN_AMAX, scale_for, to_fp8
from stoker.ops.numbers import real_weights, round_matrix
from stoker.ops.operands import Fp8Input, Heads, Linear
from stoker.ops.packed import PackedMatrix


def set_matrix(linear: Linear, matrix: QuantizedMatrix) -> Linear:
    """Make `matrix` the layer's weights."""
    is_reordered = matrix.input_gain is not None or matrix.input_order is not None
    if matrix.scheme.is_plain_fp8 and not is_reordered:
        scale = matrix.scales.flatten().float()
        linear.weight, linear.input_format = matrix.codes, Fp8Input(matrix.input_scale)
        linear.weight_scale = scale[:1].clone() if (scale == scale[0]).all() else scale
    else:
        linear.packed = matrix if isinstance(matrix, PackedMatrix) else PackedMatrix.pack(matrix)
        linear.weight = linear.packed.codes
    return linear


def matrix_of(linear: Linear) -> QuantizedMatrix | None:
    """The reverse of `set_matrix`. None if the layer is not quantized."""
    if linear.weight_scale is None or linear.input_format is None:
        return linear.packed
    scale = linear.input_format.scale
    scheme = SCHEMES["fp8_pc_pt" if scale is None else "fp8"]
    scales = linear.weight_scale.expand(len(linear.weight))[:, None]
    return QuantizedMatrix(scheme, linear.weight, scales, input_scale=scale)


def plain_weight(linear: Linear, dtype: torch.dtype) -> Tensor:
    """[outputs, inputs], whatever the layer's format."""
    if (matrix := matrix_of(linear)) is None:
        return linear.weight
    weight = real_weights(matrix.unpack())
    if matrix.input_order is not None:
        weight = weight[:, matrix.input_order.argsort()]
    return (weight if matrix.input_gain is None else weight * matrix.input_gain).to(dtype)


def round_to_nearest(
    weight: Tensor, scheme: Scheme, input_amax: Tensor | None, scale_dtype: torch.dtype
) -> QuantizedMatrix:
    block_rows = {"fp8": len(weight), "fp8_block": BLOCK_ROWS}.get(scheme.name, 1)
    matrix = round_matrix(weight, scheme, scale_dtype, block_rows=block_rows)
    set_input_scale(matrix, input_amax)
    return matrix


def needs_input_range(scheme: Scheme) -> bool:
    return scheme.input_scaling == "static" or scheme.inputs == "nvfp4"


def set_input_scale(matrix: QuantizedMatrix, input_amax: Tensor | None) -> None:
    scheme = matrix.scheme
    if scheme.inputs and needs_input_range(scheme):
        assert input_amax is not None
        amax = input_amax.float().clamp_min(MIN_AMAX).view(1)
        matrix.input_scale = amax / INPUT_RANGES[scheme.inputs]


def quantize_linear(linear: Linear, scheme: Scheme, input_amax: Tensor | None) -> None:
    """Round to nearest. A layer that FP4's groups do not divide stays as it is."""
    if scheme == SCHEMES["fp8"]:
        assert input_amax is not None
        quantize_per_tensor(linear, input_amax)
    elif scheme == SCHEMES["fp8_pc_pt"]:
        quantize_per_channel(linear)
    elif fitted := scheme.fitted_to(linear.num_inputs):
        # Scales are a good part of a 4-bit matrix, and of nothing else.
        dtype = torch.float16 if scheme.bits == 4 else torch.float32
        set_matrix(linear, round_to_nearest(linear.weight, fitted, input_amax, dtype))


def without_fp4_inputs(scheme: Scheme) -> Scheme:
    if scheme.inputs not in FP4_GROUP_SIZES:
        return scheme
    return structs.replace(scheme, inputs=None, input_scaling="token")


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
    biases = [part.bias for part in parts if part.bias is not None]
    merged = Linear(parts[0].weight, torch.cat(biases) if biases else None)
    matrices = [matrix for part in parts if (matrix := matrix_of(part))]
    if not matrices:
        merged.weight = torch.cat([part.weight for part in parts])
        return merged
    if len(matrices) < len(parts):
        raise ModelError(
            f"Only some of {', '.join(names)} are quantized. They run as one layer, "
            "so quantize all of them or none."
        )
    if not all(matrix.can_stack_on(matrices[0]) for matrix in matrices):
        raise ModelError(
            f"{', '.join(names)} differ in format or act-order. They run as one layer, "
            "so quantize them alike."
        )
    return set_matrix(merged, matrices[0].stack(matrices))


def select_outputs(linear: Linear, rows: Tensor) -> Linear:
    """A layer of only these rows, with nothing fused into it."""
    rows = rows.to(linear.weight.device)
    chosen = Linear(linear.weight, None if linear.bias is None else linear.bias[rows])
    if matrix := matrix_of(linear):
        return set_matrix(chosen, matrix.select(rows).with_used_gains())
    chosen.weight = linear.weight[rows]
    return chosen


def reorder_outputs(linear: Linear, order: Tensor) -> Linear:
    reordered = select_outputs(linear, order)
    reordered.activation, reordered.gated = linear.activation, linear.gated
    if origin := linear.origin:
        reordered.origin = origin._replace(
            order=order if origin.order is None else origin.order[order]
        )
    return reordered


def as_gated(linear: Linear, num_experts: int = 1) -> Linear:
    """From each expert's gate rows and then its up rows, to rows that alternate."""
    linear.gated = True
    rows = torch.arange(len(linear.weight)).view(num_experts, 2, -1)
    return reorder_outputs(linear, rows.mT.flatten())


def with_rope_in_halves(qkv: Linear, heads: Heads, num_rotated: int) -> Linear:
    """For RoPE that pairs neighbouring dims. Attention pairs one half's with the other's."""
    order = torch.arange(sum(heads.widths)).view(-1, heads.dim)
    rotated = order[: -heads.num_kv, :num_rotated]
    rotated.copy_(torch.cat([rotated[:, 0::2], rotated[:, 1::2]], 1))
    return reorder_outputs(qkv, order.flatten())


def stored_rows(linear: Linear) -> dict[str, Tensor]:
    """Where each of the checkpoint's layers now has its rows."""
    assert linear.origin is not None
    widths, _, order = linear.origin
    rows = torch.arange(len(linear.weight)) if order is None else order.argsort()
    return dict(zip(widths, rows.to(linear.weight.device).split([*widths.values()]), strict=True))
