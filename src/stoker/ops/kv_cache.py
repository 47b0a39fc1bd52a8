"""The KV cache's formats. A cache's dtype tells which it is in, and each layer has two scales.

An NVFP4 cache is bytes. A head takes 8 for the codes of each 16 dims, byte `i` holding dims `i`
and `i + 8` of them, and then an FP8 scale for each 16.
"""

import math

import torch
from torch import Tensor

from stoker.checkpoint.matrix import QuantizedMatrix
from stoker.core.schemes import Scheme
from stoker.ops.fp8 import widen
from stoker.ops.numbers import NUMBERS, real_weights, round_matrix
from stoker.ops.operands import FP8, Attention

CACHE_DTYPES = {"fp8": FP8, "int8": torch.int8, "nvfp4": torch.uint8}
_NVFP4 = Scheme("nvfp4", 16)


def format_name(dtype: torch.dtype) -> str:
    names = (name for name, known in CACHE_DTYPES.items() if known == dtype)
    return next(names, str(dtype).removeprefix("torch."))


def stored_width(dim: int, dtype: torch.dtype) -> int:
    """The elements of the cache that one head of one token takes."""
    return dim // 2 + dim // 16 if dtype == torch.uint8 else dim


def cache_shape(
    attention: Attention, num_pages: int, page_size: int, dtype: torch.dtype
) -> tuple[int, ...]:
    heads = attention.heads
    return attention.num_parts, num_pages, heads.num_kv, page_size, stored_width(heads.dim, dtype)


def token_bytes(attention: Attention, dtype: torch.dtype) -> int:
    """What one token adds to the cache in this layer."""
    return 0 if attention.donor else math.prod(cache_shape(attention, 1, 1, dtype)) * dtype.itemsize


def indexable(x: Tensor) -> Tensor:
    return x.view(torch.uint8) if x.dtype == FP8 else x


def to_cache(x: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """From heads [..., dim]."""
    if dtype.itemsize > 1:
        return x.to(dtype)
    x = x.float() * (1 / scale)
    if dtype != torch.uint8:
        return NUMBERS["fp8" if dtype == FP8 else "int8"].encode(x)
    matrix = round_matrix(x.flatten(0, -2), _NVFP4, global_scale=x.new_ones(1))
    low, high = matrix.codes.unflatten(1, (-1, 2, 8)).unbind(2)
    stored = torch.cat([(low | high << 4).flatten(1), matrix.scales.view(dtype)], 1)
    return stored.unflatten(0, x.shape[:-1])


def from_cache(stored: Tensor) -> Tensor:
    """In float32, and still in units of the layer's scale."""
    if stored.dtype != torch.uint8:
        return widen(stored)
    half = stored.shape[-1] * 8 // 9
    pairs, scales = stored.flatten(0, -2).tensor_split([half], 1)
    pairs = pairs.unflatten(1, (-1, 8))
    codes = torch.cat([pairs & 15, pairs >> 4], 2).flatten(1)
    matrix = QuantizedMatrix(_NVFP4, codes, scales.view(FP8))
    return real_weights(matrix).unflatten(0, stored.shape[:-1])
