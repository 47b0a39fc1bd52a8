"""`x @ weight.T` with both sides in FP4, for Blackwell."""

import triton
import triton.language as tl

from stoker.ops.cuda.kernels.common import Pointer
from stoker.ops.cuda.kernels.packed_parts import finish

_E2M1 = tl.constexpr("e2m1")


@triton.jit(do_not_specialize=["M"])
def fp4_gemm(
    x: Pointer,  # [M, K / 2]
    x_steps: Pointer,  # [M, K / GROUP]
    codes: Pointer,  # [N, K / 2]
    scales: Pointer,
    out: Pointer,
    x_scale: Pointer,
    row_scales: Pointer,
    bias: Pointer,
    out_scale: Pointer,
    M: int,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    X_SCALING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Blackwell's tensor cores take both sides in FP4, two neighbours to a byte, with scales."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    tokens = tl.minimum(rows, M - 1).to(tl.int64)
    outputs = tl.minimum(tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N), N - 1).to(tl.int64)
    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for k in range(0, K, BLOCK_K):
        pairs = k // 2 + tl.arange(0, BLOCK_K // 2)
        groups = (k // GROUP + tl.arange(0, BLOCK_K // GROUP))[None, :]
        left = tl.load(
            codes + outputs[:, None] * (K // 2) + pairs[None, :], pairs[None, :] < K // 2, 0
        )
        right = tl.load(x + tokens[None, :] * (K // 2) + pairs[:, None], pairs[:, None] < K // 2, 0)
        inside = groups < K // GROUP
        left_steps = tl.load(scales + outputs[:, None] * (K // GROUP) + groups, inside, 0.0)
        right_steps = tl.load(x_steps + tokens[:, None] * (K // GROUP) + groups, inside, 0.0)
        sums = tl.dot_scaled(left, left_steps, _E2M1, right, right_steps, _E2M1, sums)
    finish(
        tl.trans(sums), rows, tl.program_id(1), 0, out, x_scale, row_scales, bias, out_scale,
        M, N, X_SCALING, ACTIVATION, GATED,
    )  # fmt: skip
