"""`x @ weight.T` for several rows and packed weights. `packed_parts` describes the arguments."""

import triton
import triton.language as tl

from stoker.ops.cuda.kernels.common import Pointer, Tensor, await_inputs
from stoker.ops.cuda.kernels.narrow import load_steps, offset_of
from stoker.ops.cuda.kernels.nibbles import gains
from stoker.ops.cuda.kernels.packed_parts import (
    find_groups,
    finish,
    input_at,
    lifted,
    load_line,
    run_of,
)


@triton.constexpr_function
def fp4_widening(plane: int) -> str:
    """PTX that makes two codes their values over 2**126. One product moves signs and magnitudes."""
    low = plane % 2 * 4
    return f"""{{
        .reg .b32 bits;
        shr.b32 bits, $1, {plane // 2 * 8};
        and.b32 bits, bits, {0xF000F << low};
        mul.lo.s32 bits, bits, {0x1040 >> low};
        and.b32 $0, bits, 0x81C081C0;
        }}"""


@triton.constexpr_function
def _widens_in_pairs(number: str | None, operand: tl.dtype, hopper: bool) -> bool:
    return hopper and number == "mxfp4" and operand.is_bf16()


@triton.constexpr_function
def sums_gain(number: str | None, operand: tl.dtype, hopper: bool) -> float:
    """What is left to multiply the products of `wide_weights` by."""
    return gains("mxfp4", operand)[1] if _widens_in_pairs(number, operand, hopper) else 1.0


@triton.jit
def _fp4_as_bfloat16(words: Tensor, PLANE: tl.constexpr) -> Tensor:
    """Two at a time, which is far quicker than the way through float32. Exact, as MXFP4 is."""
    return tl.inline_asm_elementwise(fp4_widening(PLANE), "=r,r", [words], tl.bfloat16, True, 2)


@triton.jit
def _planes(
    words: Tensor, NUMBER: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr
) -> Tensor:
    """Lifted, and side by side. In the tensor cores' layout, that only renames registers."""
    if COUNT == 1 and NUMBER == "bf16":
        values = _fp4_as_bfloat16(words, FIRST)
    elif COUNT == 1:
        values = lifted(words, NUMBER, FIRST)
    else:
        low = _planes(words, NUMBER, FIRST, COUNT // 2)
        high = _planes(words, NUMBER, FIRST + COUNT // 2, COUNT // 2)
        values = tl.reshape(tl.permute(tl.join(low, high), (0, 2, 1)), (low.shape[0], COUNT * 32))
    return values


@triton.jit
def _spread(by_run: Tensor, RUN: tl.constexpr) -> Tensor:
    """Repeats each column."""
    if by_run.shape[1] > 1:
        repeated = tl.broadcast_to(by_run[:, :, None], (by_run.shape[0], by_run.shape[1], RUN))
        by_run = tl.reshape(repeated, (by_run.shape[0], by_run.shape[1] * RUN))
    return by_run


@triton.jit
def wide_weights(
    words: Tensor,
    scales: Pointer,
    zeros: Pointer,
    outputs: Tensor,
    k: Tensor,
    K: tl.constexpr,
    NUMBER: tl.constexpr,
    GROUP: tl.constexpr,
    OPERAND: tl.constexpr,
    HOPPER: tl.constexpr,
) -> Tensor:
    """A chunk of weights from input `k`, scaled."""
    RUN: tl.constexpr = run_of(GROUP, 128)
    groups, exist = find_groups(outputs, k + tl.arange(0, 128 // RUN)[None, :] * RUN, K, GROUP)
    if _widens_in_pairs(NUMBER, OPERAND, HOPPER):
        steps = load_steps(scales, groups, exist, NUMBER) * gains(NUMBER, OPERAND)[0]
        weights = _planes(words, "bf16", 0, 4) * _spread(steps.to(OPERAND), RUN)
    else:
        gain, shift = load_line(scales, zeros, groups, exist, NUMBER)
        weights = _planes(words, NUMBER, 0, 4 if words.shape[1] == 32 else 1) * _spread(gain, RUN)
        if offset_of(NUMBER) > 0:
            weights -= _spread(shift, RUN)
    return weights.to(OPERAND)


@triton.jit
def first_tiles(
    x: Pointer, codes: Pointer, rows: Tensor, outputs: Tensor, K: tl.constexpr, GROUP: tl.constexpr
) -> tuple[Pointer, Pointer]:
    """Where `multiply` starts to read the weights of `outputs` [n, 1] and `rows` [1, m] of `x`."""
    IN_PLANES: tl.constexpr = codes.dtype.element_ty.primitive_bitwidth == 16
    # The depth of one product.
    STEP: tl.constexpr = run_of(GROUP, 128) if x.dtype.element_ty.primitive_bitwidth == 8 else 128
    WIDTH: tl.constexpr = triton.cdiv(K, 128) * 32 if IN_PLANES else K
    tiles = codes + outputs.to(tl.int64) * WIDTH + tl.arange(0, 32 if IN_PLANES else STEP)[None, :]
    return tiles, x + rows.to(tl.int64) * K + tl.arange(0, STEP)[:, None]


@triton.jit
def multiply(
    tiles: Pointer,
    inputs: Pointer,
    scales: Pointer,
    zeros: Pointer,
    x_scale: Pointer,
    outputs: Tensor,
    rows: Tensor,
    is_row: Tensor,
    part: Tensor,
    K: tl.constexpr,
    NUMBER: tl.constexpr,
    GROUP: tl.constexpr,
    X_SCALING: tl.constexpr,
    PARTS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> Tensor:
    """Tensor cores in the type of `x`, with the weights on the left, where registers may feed them.

    Wide weights are scaled before the product. 8-bit ones cannot be, so each group's sum is.
    """
    OPERAND: tl.constexpr = inputs.dtype.element_ty
    IS_NARROW: tl.constexpr = OPERAND.primitive_bitwidth == 8
    IN_PLANES: tl.constexpr = tiles.dtype.element_ty.primitive_bitwidth == 16
    STEP: tl.constexpr = run_of(GROUP, 128) if IS_NARROW else 128
    SPAN: tl.constexpr = triton.cdiv(K, PARTS * 128) * 128
    IS_EVEN: tl.constexpr = SPAN * PARTS == K
    depth = tl.arange(0, STEP)
    sums = tl.zeros((outputs.shape[0], rows.shape[1]), tl.float32)
    for chunk in range(part * (SPAN // 128), (part + 1) * (SPAN // 128)):
        if IN_PLANES:
            inside = IS_EVEN | (chunk * 128 < K)
            words = tl.load(tiles + chunk * 32, inside, 0, eviction_policy="evict_first")
        for step in tl.static_range(128 // STEP):
            k = chunk * 128 + step * STEP
            within = IS_EVEN | (k + depth < K)
            if not IN_PLANES:
                words = tl.load(tiles + k, within[None, :], 0.0, eviction_policy="evict_first")
            right = tl.load(inputs + k, within[:, None] & is_row, 0.0)
            if IS_NARROW:
                groups, exist = find_groups(outputs, k + tl.zeros((1, 1), tl.int32), K, GROUP)
                left = words
                if IN_PLANES:
                    gain, shift = load_line(None, zeros, groups, exist, NUMBER)
                    left = _planes(words, NUMBER, step * STEP // 32, STEP // 32) * gain
                    left = (left - shift if offset_of(NUMBER) > 0 else left).to(OPERAND)
                product = tl.dot(left, right).to(tl.float32)
                if scales is not None:
                    product *= load_steps(scales, groups, exist, NUMBER)
                if X_SCALING == "group":
                    product *= tl.load(
                        x_scale + find_groups(rows, k, K, GROUP)[0], exist & is_row, 0.0
                    )
                sums += product
            else:
                left = wide_weights(
                    words, scales, zeros, outputs, k, K, NUMBER, GROUP, OPERAND, HOPPER
                )
                sums = tl.dot(left, right, sums, input_precision="ieee")
    return sums * sums_gain(NUMBER, OPERAND, HOPPER)


@triton.jit(do_not_specialize=["M"])
def packed_gemm(
    x: Pointer,
    codes: Pointer,
    scales: Pointer,
    zeros: Pointer,
    out: Pointer,  # [PARTS, M, outputs]
    x_scale: Pointer,
    row_scales: Pointer,
    bias: Pointer,
    out_scale: Pointer,
    M: int,
    N: tl.constexpr,
    K: tl.constexpr,
    NUMBER: tl.constexpr,
    GROUP: tl.constexpr,
    X_SCALING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PARTS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    rows, part = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :], tl.program_id(2)
    outputs = tl.minimum(tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N), N - 1)[:, None]
    tiles, inputs = first_tiles(x, codes, rows, outputs, K, GROUP)
    await_inputs(HOPPER)
    sums = multiply(
        tiles, inputs, scales, zeros, x_scale, outputs, rows, rows < M, part,
        K, NUMBER, GROUP, X_SCALING, PARTS, HOPPER,
    )  # fmt: skip
    finish(
        tl.trans(sums), tl.ravel(rows), tl.program_id(1), part, out, x_scale, row_scales, bias,
        out_scale, M, N, X_SCALING, ACTIVATION, GATED,
    )  # fmt: skip


@triton.jit
def widen(
    codes: Pointer,
    scales: Pointer,
    zeros: Pointer,
    out: Pointer,  # [N, K]
    row_scales: Pointer,
    N: tl.constexpr,
    K: tl.constexpr,
    NUMBER: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """The whole matrix, for a product of so many rows that this pass is small beside it."""
    PLANES: tl.constexpr = codes.dtype.element_ty.primitive_bitwidth // 16 * 3 + 1
    WIDTH: tl.constexpr = K if PLANES == 1 else triton.cdiv(K, 128) * 32
    row = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * BLOCK
    index = first + tl.arange(0, BLOCK)[None, :]
    runs = first + tl.arange(0, BLOCK // 16)[None, :] * 16
    words = tl.load(codes + row * WIDTH + index, index < WIDTH, 0)
    await_inputs(HOPPER)
    for plane in tl.static_range(PLANES):
        groups, exist = find_groups(row, input_at(runs, plane, PLANES), K, GROUP)
        gain, shift = load_line(scales, zeros, groups, exist, NUMBER)
        weights = lifted(words, NUMBER, plane) * _spread(gain, 16) - _spread(shift, 16)
        if row_scales is not None:
            weights *= tl.load(row_scales + row)
        inputs = tl.max_contiguous(tl.multiple_of(input_at(index, plane, PLANES), (1, 8)), (1, 8))
        tl.store(out + row * K + inputs, weights, inputs < K)
