"""Matrix products on a CPU, chosen by the CPU, the weights and the number of rows.

A few rows run at the speed at which weights can be read, so weights should be narrow. Many rows run
at the speed of arithmetic, which in 16 bits is very slow unless the CPU has it natively.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# About what a float32 dot product loses anyway. bfloat16 weights meet it: float16 holds them
# exactly, but for the few that are very near zero.
_MAX_NARROWING_ERROR = 2**-20
_MIN_ONEDNN_ELEMENTS = 2**17  # Below this, oneDNN's cost for a call outweighs its speed.
_MAX_ROWS_WITHOUT_WIDENING = 4
_WIDENED_ELEMENTS = 2**20  # Weights are widened a block at a time, which stays in the cache.


class Matmul(NamedTuple):
    """`multiply(x)` is `x @ weight.T + bias`, in the weight's dtype or in float32."""

    multiply: Callable[[Tensor], Tensor]
    packed_dtype: torch.dtype | None  # Set if it reads a copy of its own, and not the weight.
    name: str


def direct_call(op: Any) -> Callable[..., Tensor]:
    """`op`, without the search for `__torch_function__`, which on packed weights takes 15 us."""
    try:
        return partial(torch._C._dispatch_call_boxed, op._handle)
    except AttributeError:  # Both are private.
        return op


@cache
def has_half_weight_gemm() -> bool:
    """Whether FBGEMM's float32 product with float16 weights runs here: x86 with AVX2."""
    try:
        _half_weights(torch.ones(1, 1), None).multiply(torch.ones(1, 1))
    except (AttributeError, RuntimeError):
        return False
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@cache
def has_native_bfloat16() -> bool:
    # oneDNN alone would also accept AVX-512 without bfloat16, which it emulates slowly.
    return (
        torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        and torch.cpu._is_avx512_bf16_supported()
    )


def choose_matmul(weight: Tensor, bias: Tensor | None) -> Matmul:
    is_large = weight.numel() >= _MIN_ONEDNN_ELEMENTS
    if weight.dtype == torch.bfloat16 and has_native_bfloat16() and is_large:
        return _onednn(weight, bias)
    if has_half_weight_gemm() and _fits_float16(weight):
        return _half_weights(weight, bias)
    if weight.dtype != torch.float32:
        return _widening(weight, bias)
    if is_large and torch.backends.cpu.get_cpu_capability() == "AVX512":
        return _onednn(weight, bias)
    return Matmul(lambda x: F.linear(x, weight, bias), None, "PyTorch")


def _row_blocks(weight: Tensor) -> tuple[Tensor, ...]:
    return weight.split(max(1, _WIDENED_ELEMENTS // weight.shape[1]))


def _fits_float16(weight: Tensor) -> bool:
    return all(
        torch.dist(block.half().float(), block) <= _MAX_NARROWING_ERROR * block.norm()
        for block in map(Tensor.float, _row_blocks(weight))
    )


def _half_weights(weight: Tensor, bias: Tensor | None) -> Matmul:
    """Float32 inputs and arithmetic, at half the memory traffic."""
    ops = torch.ops.quantized
    packed = ops.linear_prepack_fp16(weight.float(), None if bias is None else bias.float())
    product = direct_call(ops.linear_dynamic_fp16.default)
    return Matmul(lambda x: product(x.float(), packed), torch.float16, "FBGEMM, float16 weights")


def _onednn(weight: Tensor, bias: Tensor | None) -> Matmul:
    """Packed once, where `F.linear` would pack on every call."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
    product = torch.ops.mkldnn._linear_pointwise.default
    return Matmul(lambda x: product(x, packed, bias, "none", [], ""), weight.dtype, "oneDNN")


def _widening(weight: Tensor, bias: Tensor | None) -> Matmul:
    """16-bit weights on any CPU: as they are for a few rows, and through float32 for more."""
    blocks = _row_blocks(weight)

    def multiply(x: Tensor) -> Tensor:
        if len(x) <= _MAX_ROWS_WITHOUT_WIDENING:
            return F.linear(x, weight, bias)
        x = x.float()
        y = torch.cat([F.linear(x, block.float()) for block in blocks], 1)
        return y if bias is None else y.add_(bias)

    return Matmul(multiply, None, "PyTorch, widened for many rows")
