"""What the kernels for the weights of `ops.packed` share.

`NUMBER` names the codes. `scales` and `zeros` are [N, groups] for groups of `GROUP` inputs. A scale
that holds for a whole row comes as `row_scales`, and is left to the ending that `gemm` has too.
"""

import triton
import triton.language as tl

from stoker.ops.cuda.kernels.common import Pointer, Tensor, activate, inverse_scale
from stoker.ops.cuda.kernels.gemm import scale_and_shift, store_tile
from stoker.ops.cuda.kernels.narrow import (
    gain_of,
    lift_of,
    load_bytes,
    load_steps,
    offset_of,
    tiny_values,
)


@triton.constexpr_function
def run_of(group: int, most: int) -> int:
    """The longest aligned run of inputs, up to `most`, that lies within one group."""
    return min(group & -group, most)


@triton.jit
def input_at(word: Tensor, PLANE: tl.constexpr, PLANES: tl.constexpr) -> Tensor:
    """The input that a word of a row meets with one of its planes."""
    return word if PLANES == 1 else word // 32 * 128 + word % 32 + PLANE * 32


@triton.jit
def find_groups(
    rows: Tensor, inputs: Tensor, K: tl.constexpr, GROUP: tl.constexpr
) -> tuple[Tensor, Tensor]:
    """The indexes of these inputs' scales, and which of them exist."""
    groups = inputs // GROUP
    return rows * triton.cdiv(K, GROUP) + groups, groups < triton.cdiv(K, GROUP)


@triton.jit
def load_zeros(zeros: Pointer, at: Tensor, inside: Tensor, NUMBER: tl.constexpr) -> Tensor:
    zero = tl.full(at.shape, offset_of(NUMBER), tl.float32)
    if zeros is not None:
        zero += load_bytes(zeros, at, inside).to(tl.float32)
    return zero


@triton.jit
def load_line(
    scales: Pointer, zeros: Pointer, at: Tensor, inside: Tensor, NUMBER: tl.constexpr
) -> tuple[Tensor, Tensor]:
    """A weight is its lifted value times the first of these, less the second."""
    steps = tl.full(at.shape, 1.0, tl.float32)
    if scales is not None:
        steps = load_steps(scales, at, inside, NUMBER)
    return steps * gain_of(NUMBER), steps * load_zeros(zeros, at, inside, NUMBER)


@triton.jit
def lifted(words: Tensor, NUMBER: tl.constexpr, PLANE: tl.constexpr) -> Tensor:
    return tiny_values(words, NUMBER, PLANE) * lift_of(NUMBER, PLANE)


@triton.jit
def finish(
    y: Tensor,
    rows: Tensor,
    tile: Tensor,
    part: Tensor,
    out: Pointer,
    x_scale: Pointer,
    row_scales: Pointer,
    bias: Pointer,
    out_scale: Pointer,
    M: Tensor,
    N: tl.constexpr,
    X_SCALING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    if X_SCALING == "static":
        y *= tl.load(x_scale)
    columns = tile * y.shape[1] + tl.arange(0, y.shape[1])
    by_token: tl.constexpr = X_SCALING == "token"
    by_row: tl.constexpr = row_scales is not None
    y = scale_and_shift(
        y, rows, columns, x_scale, row_scales, bias, part == 0, M, N, by_token, by_row
    )
    y = activate(y, ACTIVATION, GATED, False) * inverse_scale(out_scale)
    store_tile(out + part * M * N, y, rows, tile, M, N // (1 + GATED))
