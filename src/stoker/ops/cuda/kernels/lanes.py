"""Device functions for a kernel that is written thread by thread.

Every tensor here is [threads], so element `i` is a register of thread `i`. A *pair* is two 16-bit
floats in an int32. Of a warp's 32 lanes, lane `4 * member + quarter` holds, for the tensor cores:

- of the left 16 x 16 tile, a pair of depths in each of rows `member` and `member + 8`, twice;
- of the right 16 x 8 tile, the same two pairs of depths in column `member`;
- of the sums, columns `2 * quarter` and the next, in rows `member` and `member + 8`.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from stoker.ops.cuda.kernels.common import Pointer, Tensor

Registers: TypeAlias = tl.tuple


@triton.constexpr_function
def _spelled(instruction: str, operand: tl.dtype) -> str:
    return instruction.replace("HALF", "bf16" if operand.is_bf16() else "f16")


@triton.constexpr_function
def _load_instruction(count: int, is_read_once: bool) -> str:
    hints = ".nc.L1::no_allocate.L2::128B" if is_read_once else ""
    targets = ", ".join(f"${i}" for i in range(count))
    return f"ld.global{hints}.v{count}.b32 {{{targets}}}, [${count}];"


@triton.jit
def load_words(at: Pointer, COUNT: tl.constexpr, IS_READ_ONCE: tl.constexpr = False) -> Registers:
    """1, 2, 4 or 8 words of 32 bits, from an address that is a multiple of their size."""
    at = at.to(tl.pointer_type(tl.int32))
    if COUNT == 1:
        words = [tl.load(at)]
    elif COUNT == 8:
        words = load_words(at, 4) + load_words(at + 4, 4)
    else:
        words = tl.inline_asm_elementwise(
            _load_instruction(COUNT, IS_READ_ONCE),
            "=r,=r,l" if COUNT == 2 else "=r,=r,=r,=r,l",
            [at.to(tl.int64)],
            (tl.int32, tl.int32) if COUNT == 2 else (tl.int32, tl.int32, tl.int32, tl.int32),
            is_pure=False,
            pack=1,
        )
    return words


@triton.jit
def mask_and_set(bits: Tensor, mask: Tensor, ones: Tensor) -> Tensor:
    """`bits & mask | ones`, which the compiler would leave as two instructions."""
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0xea;", "=r,r,r,r", [bits, mask, ones], tl.int32, True, 1
    )


@triton.jit
def pair_of(x: Tensor, OPERAND: tl.constexpr) -> Tensor:
    """A float32, twice."""
    return tl.inline_asm_elementwise(
        _spelled("cvt.rn.HALFx2.f32 $0, $1, $1;", OPERAND), "=r,f", [x], tl.int32, True, 1
    )


@triton.jit
def fma_pairs(a: Tensor, b: Tensor, c: Tensor, OPERAND: tl.constexpr) -> Tensor:
    return tl.inline_asm_elementwise(
        _spelled("fma.rn.HALFx2 $0, $1, $2, $3;", OPERAND), "=r,r,r,r", [a, b, c], tl.int32, True, 1
    )


@triton.jit
def _multiply_tiles(
    left: Registers, right: Registers, sums: Registers, OPERAND: tl.constexpr
) -> Registers:
    """`left` is the upper and the lower row's first pair, and then their second."""
    return tl.inline_asm_elementwise(
        _spelled(
            "mma.sync.aligned.m16n8k16.row.col.f32.HALF.HALF.f32 "
            "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
            OPERAND,
        ),
        "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
        [
            left[0],
            left[1],
            left[2],
            left[3],
            right[0],
            right[1],
            sums[0],
            sums[1],
            sums[2],
            sums[3],
        ],
        (tl.float32, tl.float32, tl.float32, tl.float32),
        is_pure=False,
        pack=1,
    )


@triton.jit
def multiply_run(
    upper: Registers, lower: Registers, right: Registers, sums: Registers, OPERAND: tl.constexpr
) -> Registers:
    """Two tiles deep: four pairs of each row, and of the column."""
    for i in tl.static_range(0, 4, 2):
        left = [upper[i], lower[i], upper[i + 1], lower[i + 1]]
        sums = _multiply_tiles(left, [right[i], right[i + 1]], sums, OPERAND)
    return sums


@triton.jit
def add_warps(sums: Registers) -> Tensor:
    """The total of every warp's tile of sums, transposed: [8 columns, 16 rows]."""
    shape: tl.constexpr = (sums[0].shape[0] // 32, 32)
    by_warp = [tl.reshape(each, shape) for each in sums]
    upper_even, upper_odd, lower_even, lower_odd = tl.reduce(
        (by_warp[0], by_warp[1], by_warp[2], by_warp[3]), 0, _add_four
    )
    tile = tl.join(tl.join(upper_even, lower_even), tl.join(upper_odd, lower_odd))
    return tl.reshape(tl.permute(tl.reshape(tile, (8, 4, 2, 2)), (1, 3, 2, 0)), (8, 16))


@triton.jit
def add_quarters(upper: Tensor, lower: Tensor) -> Tensor:
    """Each row's total, over its four lanes in every warp: [1, 16 rows]."""
    shape: tl.constexpr = (upper.shape[0] // 32, 8, 4)
    upper, lower = tl.sum(tl.reshape(upper, shape), 2), tl.sum(tl.reshape(lower, shape), 2)
    return tl.reshape(tl.trans(tl.sum(tl.join(upper, lower), 0)), (1, 16))


@triton.jit
def _add_four(
    a: Tensor, b: Tensor, c: Tensor, d: Tensor, e: Tensor, f: Tensor, g: Tensor, h: Tensor
) -> Registers:
    return a + e, b + f, c + g, d + h
