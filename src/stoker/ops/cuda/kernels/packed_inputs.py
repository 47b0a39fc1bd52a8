"""Gets activations ready for a packed matrix: scaled, reordered and rounded. A program a token."""

import triton
import triton.language as tl

from stoker.ops.cuda.kernels.common import FP8_MAX, Pointer, Tensor, await_inputs, inverse_scale
from stoker.ops.cuda.kernels.narrow import fp4_codes, nvfp4_scales, round_to_int8, store_bytes
from stoker.ops.fp8 import MIN_AMAX

_MIN_AMAX = tl.constexpr(MIN_AMAX)


@triton.jit
def _load_inputs(
    source: Pointer, gain: Pointer, order: Pointer, columns: Tensor, inside: Tensor
) -> Tensor:
    if order is not None:
        columns = tl.load(order + columns, inside, 0)
    x = tl.load(source + columns, inside, 0.0).to(tl.float32)
    if gain is not None:
        x *= tl.load(gain + columns, inside, 0.0)
    return x


@triton.jit
def round_inputs(
    source: Pointer,
    gain: Pointer,
    order: Pointer,
    out: Pointer,  # In INT8, FP8 or the model's dtype.
    fixed_scale: Pointer,
    scales: Pointer,  # [tokens, groups], to be filled in
    K: tl.constexpr,
    GROUP: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    GROUPS: tl.constexpr = triton.cdiv(K, GROUP)
    token = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, triton.next_power_of_2(GROUPS))[:, None]
    members = tl.arange(0, triton.next_power_of_2(GROUP))[None, :]
    # Runs of 8 give tensors of any type one layout, so no 8-bit value moves between threads.
    columns = tl.max_contiguous(groups * GROUP + members, (1, 8))
    inside = (members < GROUP) & (columns < K)
    out_gain = inverse_scale(fixed_scale)
    await_inputs(HOPPER)

    x = _load_inputs(source + token * K, gain, order, columns, inside) * out_gain
    is_integer: tl.constexpr = out.dtype.element_ty.is_int8()
    if scales is not None:
        amax = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), _MIN_AMAX)
        scale = tl.div_rn(amax, 127.0 if is_integer else FP8_MAX)
        tl.store(scales + token * GROUPS + groups, scale, groups < GROUPS)
        x *= tl.div_rn(1.0, scale)
    tl.store(out + token * K + columns, round_to_int8(x) if is_integer else x, inside)


@triton.jit
def round_inputs_to_fp4(
    source: Pointer,
    gain: Pointer,
    order: Pointer,
    out: Pointer,  # [tokens, K / 2]
    global_scale: Pointer,  # NVFP4 has one, and MXFP4 none.
    scales: Pointer,  # [tokens, groups] in bytes
    K: tl.constexpr,
    GROUP: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    GROUPS: tl.constexpr = K // GROUP
    token = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, triton.next_power_of_2(GROUPS))[:, None]
    columns, inside = groups * GROUP + tl.arange(0, GROUP)[None, :], groups < GROUPS
    await_inputs(HOPPER)

    x = _load_inputs(source + token * K, gain, order, columns, inside)
    wanted = tl.div_rn(tl.max(tl.abs(x), 1, keep_dims=True), 6.0)
    if global_scale is not None:
        bits, steps = nvfp4_scales(tl.div_rn(wanted, tl.load(global_scale)))
        steps *= tl.load(global_scale)
    else:
        bits = tl.maximum((wanted * (6.0 / 3.5)).to(tl.int32, bitcast=True) >> 23, 1)
        steps = (bits << 23).to(tl.float32, bitcast=True)
    store_bytes(scales + token * GROUPS + groups, bits, inside)
    codes = fp4_codes(x * tl.div_rn(1.0, steps))
    even, odd = tl.split(tl.reshape(codes, (codes.shape[0], GROUP // 2, 2)))
    pairs = groups * (GROUP // 2) + tl.arange(0, GROUP // 2)[None, :]
    store_bytes(out + token * (K // 2) + pairs, even | odd << 4, inside)
