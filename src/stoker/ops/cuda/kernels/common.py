"""Device functions that several kernels share."""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from stoker.ops.operands import CLAMP

Tensor: TypeAlias = tl.tensor
Pointer: TypeAlias = tl.tensor

FP8_MAX = tl.constexpr(448.0)
LOG2_E = tl.constexpr(1.4426950408889634)
_CLAMP = tl.constexpr(CLAMP)


@triton.jit
def await_inputs(HOPPER: tl.constexpr) -> None:
    if HOPPER:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def leave_idle(HOPPER: tl.constexpr) -> None:
    """For a program with nothing to do. Waiting, it would keep later kernels from its SM."""
    if tl.program_id(0) == 0:
        await_inputs(HOPPER)


@triton.jit
def await_all_earlier(HOPPER: tl.constexpr) -> None:
    """As `await_inputs`, and no later kernel starts until the earlier ones have ended."""
    if HOPPER:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(address: Pointer, size_bytes: Tensor, threads: tl.constexpr) -> None:
    """Start moving memory into L2, from each of the first `threads`. Hopper; 16-byte multiples."""
    tl.inline_asm_elementwise(
        """{
        .reg .pred chosen;
        mov.u32 $0, %tid.x;
        setp.lt.u32 chosen, $0, $3;
        @chosen cp.async.bulk.prefetch.L2.global [$1], $2;
        }""",
        "=&r,l,r,r",
        [address.to(tl.int64), size_bytes, threads],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def inverse_scale(scale: Pointer) -> Tensor:
    inverse = 1.0
    if scale is not None:
        inverse = tl.div_rn(1.0, tl.load(scale))
    return inverse


@triton.jit
def _times_sigmoid(x: Tensor, SLOPE: tl.constexpr, COARSE: tl.constexpr) -> Tensor:
    if COARSE:
        x *= 0.5
        y = x + x * tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [x * SLOPE], tl.float32, True, 1
        )
    else:
        y = tl.fdiv(x, 1 + tl.exp2(x * (-SLOPE * LOG2_E)))
    return y


@triton.jit
def activate(
    x: Tensor, ACTIVATION: tl.constexpr, GATED: tl.constexpr, COARSE: tl.constexpr
) -> Tensor:
    """`x` is [rows, columns]. When gated, its columns alternate gate and up.

    `COARSE` allows the GPU's own tanh, whose 11 bits are enough for bfloat16 and FP8 results.
    """
    if GATED:
        x, up = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    if ACTIVATION == "silu":
        x = _times_sigmoid(x, 1.0, COARSE)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "relu":
        x = tl.maximum(x, 0.0)
    elif ACTIVATION == "relu2":
        x = tl.maximum(x, 0.0) * x
    elif ACTIVATION == "clamped_silu":
        x, up = tl.minimum(x, _CLAMP), tl.minimum(tl.maximum(up, -_CLAMP), _CLAMP) + 1
        x = _times_sigmoid(x, 1.702, COARSE)
    if GATED:
        x *= up
    return x
