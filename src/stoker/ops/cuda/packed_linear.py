"""Packed linear layers on a GPU. It has the functions of `ops.cuda.linear`, and builds on them."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from stoker.ops.cuda import linear as plain
from stoker.ops.cuda.gpu import Gpu
from stoker.ops.cuda.kernels import (
    fp4_gemm,
    lane_gemm,
    lane_gemv,
    nibbles,
    packed_gemm,
    packed_gemv,
    packed_inputs,
    rowwise,
)
from stoker.ops.cuda.sizes import cdiv, next_power_of_2
from stoker.ops.cuda.tactics import Tactic
from stoker.ops.operands import FP8, Activations, Fp8Input, Linear, Quantized
from stoker.ops.packed import CHUNK, PackedMatrix

WIDENED = Tactic("widened")  # The 16-bit path, on a copy that lasts for one product.
EACH_GAIN = Tactic("each-gain")  # A product for each of the matrix's input gains.

_INPUT_DTYPES = {"fp8": FP8, "int8": torch.int8}
_MAX_FUSED_ROWS = 256  # Beyond this, widening a weight for each tile of rows costs more.


def _matrix(linear: Linear) -> PackedMatrix:
    assert linear.packed is not None
    return linear.packed


def _is_plain_int8(matrix: PackedMatrix) -> bool:
    """Then the FP8 kernels serve, with integer sums."""
    return matrix.scheme.weights == matrix.scheme.inputs == "int8" and not matrix.scheme.group_size


def _as_plain_int8(linear: Linear) -> Linear:
    matrix = _matrix(linear)
    scales, wanted = matrix.scales.view(-1), Fp8Input(matrix.input_scale)
    return replace(linear, packed=None, weight_scale=scales, input_format=wanted)


def _may_widen(linear: Linear) -> bool:
    return _matrix(linear).scheme.inputs is None and linear.reader != "sampler"


def _suits_lanes(matrix: PackedMatrix, dtype: torch.dtype) -> bool:
    scheme, step = matrix.scheme, nibbles.STEP.value
    group = scheme.group_size or matrix.num_inputs
    is_regular = (
        matrix.num_inputs % max(step, group) == 0 and max(step, group) % min(step, group) == 0
    )
    return scheme.bits == 4 and scheme.inputs is None and dtype.itemsize == 2 and is_regular


def site_of(linear: Linear, dtype: torch.dtype) -> str:
    matrix = _matrix(linear)
    scheme = matrix.scheme
    words = [f"{scheme.weights}-g{scheme.group_size}" + ("" if scheme.symmetric else "-zeros")]
    if scheme.inputs:
        words.append(f"{scheme.input_scaling}-{scheme.inputs}")
    if matrix.gain_of_row is not None:
        words.append("gains")
    shape = torch.empty(len(linear.weight), linear.num_inputs, device="meta")
    return " ".join([plain.site_of(replace(linear, weight=shape, packed=None), dtype), *words])


def _gemv_tactic(matrix: PackedMatrix, block_n: int, most_warps: int) -> Tactic:
    warps = min(next_power_of_2(cdiv(matrix.codes.shape[1], 8 * 32)), most_warps)
    return Tactic("packed-gemv", 1, block_n, num_warps=warps)


def _lane_rows(rows: int) -> int:
    return 1 if rows == 1 else 8 if rows <= 8 else 16


def _default_lanes(linear: Linear, rows: int) -> Tactic:
    num_steps = linear.num_inputs // nibbles.STEP.value
    if rows == 1:
        return Tactic("lanes", 1, 16, 0, 8 if num_steps >= 8 else 2, 1 + (8 < num_steps <= 16))
    parts = 2 if linear.reader == "norm" and num_steps >= 8 else 1
    return Tactic("lanes", _lane_rows(rows), 32, 0, 4, 1, parts)


def _lane_tactics(linear: Linear, rows: int) -> list[Tactic]:
    # Outputs, warps, and steps in a turn.
    shapes = [(32, 2, 1), (32, 4, 1), (32, 8, 1), (16, 4, 1), (16, 8, 1)]
    if rows == 1:
        shapes = [(16, 4, 1), (16, 4, 2), (16, 8, 1), (16, 8, 2), (16, 16, 1), (16, 4, 4)]
    all_parts = (1, 2, 4) if linear.reader == "norm" else (1,)
    return [
        Tactic("lanes", _lane_rows(rows), block_n, 0, warps, depth, parts)
        for block_n, warps, depth in shapes
        for parts in all_parts
        if depth * warps * parts * nibbles.STEP.value <= linear.num_inputs
    ]


def default_tactic(gpu: Gpu, linear: Linear, dtype: torch.dtype, rows: int) -> Tactic:
    matrix = _matrix(linear)
    if matrix.gain_of_row is not None:
        return EACH_GAIN
    if matrix.in_pairs:
        return Tactic("fp4", 128, 128, 256, 4, 3)
    if rows <= 32 and _suits_lanes(matrix, dtype):
        return _default_lanes(linear, rows)
    if rows == 1:
        # Small groups bring four times the scales, and eight outputs' would fill the registers.
        return _gemv_tactic(matrix, 4 if 0 < matrix.scheme.group_size <= 32 else 8, 4)
    if _is_plain_int8(matrix):
        view = _as_plain_int8(linear)
        if rows <= 64:
            return plain.few_rows_tactic(gpu, view, rows)
        if plain.suits_tiles(gpu, view, dtype):
            return plain.tiled_tactic(view, rows)
        return Tactic("skinny", 128, 128, 64, 8, 3)
    if rows > _MAX_FUSED_ROWS and _may_widen(linear):
        return WIDENED
    is_roomy = gpu.shared_bytes > 200_000 and dtype.itemsize == 2
    block_m = min(max(next_power_of_2(rows), 16), 128 if is_roomy else 32)
    if block_m == 128 and rows > _MAX_FUSED_ROWS:
        return Tactic("packed", 128, 128, CHUNK, 8, 3)
    programs = cdiv(len(linear.weight), 64) * cdiv(rows, block_m)
    splits = linear.reader == "norm" and programs < gpu.num_sms and linear.num_inputs > 2047
    stages = 2 if dtype.itemsize == 4 else 5 if block_m <= 32 and is_roomy else 3
    return Tactic("packed", block_m, 64, CHUNK, 4, stages, 4 if splits else 1)


def candidate_tactics(gpu: Gpu, linear: Linear, dtype: torch.dtype, rows: int) -> list[Tactic]:
    matrix, found = _matrix(linear), [default_tactic(gpu, linear, dtype, rows)]
    if matrix.gain_of_row is not None or matrix.in_pairs:
        return found
    if rows == 1:
        found += [_gemv_tactic(matrix, n, warps) for n in (4, 8, 16) for warps in (2, 4)]
    if rows <= 64 and _suits_lanes(matrix, dtype):
        found += _lane_tactics(linear, rows)
        if rows <= 16:
            return list(dict.fromkeys(found))
    if _is_plain_int8(matrix):
        theirs = plain.candidate_tactics(gpu, _as_plain_int8(linear), dtype, rows)
        found += [tactic for tactic in theirs if tactic.kernel in ("skinny", "tiled")]
        return list(dict.fromkeys(found))
    if rows > 64 and _may_widen(linear):
        found.append(WIDENED)
    if rows <= 2 * _MAX_FUSED_ROWS or not _may_widen(linear):
        block_m = min(max(next_power_of_2(rows), 16), 128)
        is_narrow = len(linear.weight) * cdiv(rows, block_m) < 128 * gpu.num_sms
        found += [
            Tactic("packed", block_m, block_n, CHUNK, block_n // 16, stages, parts)
            for block_n in (64, 128)
            for stages in ((4, 6) if block_m <= 32 else (3, 4))
            for parts in ((2, 4, 8) if linear.reader == "norm" and is_narrow else (1,))
        ]
    return list(dict.fromkeys(found))


def adds_in_place(tactic: Tactic, linear: Linear) -> bool:
    if tactic == WIDENED:
        return linear.reader == "norm" and linear.bias is None
    return plain.adds_in_place(tactic, linear)


def run_linear(
    gpu: Gpu,
    tactic: Tactic,
    x: Activations,
    linear: Linear,
    dtype: torch.dtype,
    out: Tensor | None = None,
) -> Tensor:
    """`x` is in the model's dtype. The result is in the layer's output format."""
    assert isinstance(x, Tensor)
    matrix, rows, outputs = _matrix(linear), len(x), len(linear.weight)
    if tactic == EACH_GAIN:
        return _run_each_gain(gpu, x, linear, dtype, out)
    values, x_scales = round_inputs(gpu, x, matrix)
    if tactic == WIDENED:
        view = replace(linear, packed=None, weight=_widened(gpu, matrix, dtype))
        # Never a tactic for few rows: those start reading weights before they are written.
        is_fused = linear.activation is not None and plain.suits_tiles(gpu, view, dtype)
        inner = plain.tiled_tactic(view, rows) if is_fused else plain.CUBLAS
        return plain.run_linear(gpu, inner, values, view, dtype, out)
    x_scale = x_scales if x_scales is not None and not matrix.in_pairs else matrix.input_scale
    if tactic.kernel in ("skinny", "tiled"):
        assert x_scale is not None
        rounded = Quantized(values, x_scale)
        return plain.run_linear(gpu, tactic, rounded, _as_plain_int8(linear), dtype, out)

    out = plain.new_output(x, linear, dtype, tactic) if out is None else out
    multiplies_codes = tactic.kernel == "packed" and matrix.scheme.inputs is not None
    (codes, scales, zeros, row_scales), options = operands_of(matrix, not multiplies_codes)
    x_scaling = matrix.scheme.input_scaling if matrix.scheme.inputs else None
    if matrix.in_pairs:
        x_scaling = None if x_scale is None else "static"
    out_scale = linear.output_format.scale if linear.output_format else None
    ending = (out, x_scale, row_scales, linear.bias, out_scale)
    options.update(X_SCALING=x_scaling, ACTIVATION=linear.activation, GATED=linear.gated)
    options.update(BLOCK_N=tactic.block_n, num_warps=tactic.num_warps, num_stages=tactic.num_stages)
    grid = (cdiv(rows, tactic.block_m), cdiv(outputs, tactic.block_n), tactic.parts)
    if tactic.kernel == "packed-gemv":
        operands = (values, codes, scales, zeros, *ending)
        gpu.launch(
            packed_gemv.packed_gemv, grid[1:2], *operands, LANES=32 * tactic.num_warps, **options
        )
    elif tactic.kernel == "lanes":
        del options["X_SCALING"]
        options.update(PARTS=tactic.parts, num_stages=1)
        options.update(WARPS=tactic.num_warps, DEPTH=tactic.num_stages)
        tensors = (values, codes, scales, zeros, out, *ending[2:])
        if tactic.block_m == 1:
            del options["BLOCK_N"]  # Always one tile.
            gpu.launch(lane_gemv.lane_gemv, grid, *tensors, **options)
        else:
            gpu.launch(lane_gemm.lane_gemm, grid, *tensors, rows, BLOCK_M=tactic.block_m, **options)
    elif tactic.kernel == "packed":
        options.update(BLOCK_M=tactic.block_m, PARTS=tactic.parts)
        gpu.launch(
            packed_gemm.packed_gemm, grid, values, codes, scales, zeros, *ending, rows, **options
        )
    else:
        del options["NUMBER"]
        options.update(BLOCK_M=tactic.block_m, BLOCK_K=tactic.block_k)
        operands = (values, x_scales, codes, matrix.scales, *ending)
        gpu.launch(fp4_gemm.fp4_gemm, grid, *operands, rows, **options)
    return out


def operands_of(
    matrix: PackedMatrix, as_bits: bool = True
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Codes, groups' scales, zeros and rows' scales; and the settings that say how to read them."""
    scheme, codes, scales = matrix.scheme, matrix.codes, matrix.scales
    if codes.dtype == FP8 and as_bits:
        codes = codes.view(torch.int8)
    if scales.dtype == FP8:
        scales = scales.view(torch.int8)
    by_group, by_row = (scales, matrix.row_scales) if scheme.group_size else (None, scales)
    group = scheme.group_size or cdiv(matrix.num_inputs, CHUNK) * CHUNK
    settings = {"N": len(codes), "K": matrix.num_inputs, "NUMBER": scheme.weights, "GROUP": group}
    return (codes, by_group, matrix.zeros, by_row), settings


def round_inputs(gpu: Gpu, x: Tensor, matrix: PackedMatrix) -> tuple[Tensor, Tensor | None]:
    """The values, and any scales that were found for them."""
    scheme, (rows, width) = matrix.scheme, x.shape
    if scheme.inputs is None and matrix.input_gain is None and matrix.input_order is None:
        return x, None
    group = scheme.group_size if scheme.input_scaling == "group" else width
    warps = min(max(next_power_of_2(width) // 512, 1), 16)

    def launch(kernel: Any, values: Tensor, scales: Tensor | None) -> None:
        sources = (x, matrix.input_gain, matrix.input_order)
        targets = (values, matrix.input_scale if scheme.inputs else None, scales)
        gpu.launch(kernel, (rows,), *sources, *targets, width, group, num_warps=warps)

    if matrix.in_pairs:
        pairs, bits = (x.new_empty(rows, width // n, dtype=torch.uint8) for n in (2, group))
        launch(packed_inputs.round_inputs_to_fp4, pairs, bits)
        return pairs, bits.view(matrix.scales.dtype)
    values, scales = torch.empty_like(x, dtype=_INPUT_DTYPES.get(str(scheme.inputs), x.dtype)), None
    if scheme.inputs and scheme.input_scaling != "static":
        scales = x.new_empty(rows, cdiv(width, group), dtype=torch.float32)
    launch(packed_inputs.round_inputs, values, scales)
    return values, scales


def _widened(gpu: Gpu, matrix: PackedMatrix, dtype: torch.dtype) -> Tensor:
    (codes, scales, zeros, row_scales), options = operands_of(matrix)
    wide = codes.new_empty(len(codes), matrix.num_inputs, dtype=dtype)
    grid = (len(codes), cdiv(codes.shape[1], 1024))
    gpu.launch(
        packed_gemm.widen, grid, codes, scales, zeros, wide, row_scales, BLOCK=1024, **options
    )
    return wide


def _run_each_gain(
    gpu: Gpu, x: Tensor, linear: Linear, dtype: torch.dtype, out: Tensor | None
) -> Tensor:
    matrix, products = _matrix(linear), []
    assert matrix.input_gain is not None
    for index in range(len(matrix.input_gain)):
        part = Linear(linear.weight, linear.bias, packed=matrix.with_gain(index))
        products.append(run_linear(gpu, default_tactic(gpu, part, dtype, len(x)), x, part, dtype))
    out = plain.new_output(x, linear, dtype, EACH_GAIN) if out is None else out
    out_scale = linear.output_format.scale if linear.output_format else None
    outputs = len(linear.weight)
    grid, settings = (len(x), cdiv(outputs, 2048)), (2048, linear.activation, linear.gated)
    gpu.launch(
        rowwise.activation, grid, matrix.pick_by_gain(products), out, out_scale, outputs, *settings
    )
    return out
