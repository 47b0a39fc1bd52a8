"""Linear layers on a GPU: the tactics that can run one, and how each is launched."""

from functools import partial
from typing import Any

import torch
from msgspec import structs
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from stoker.ops.cuda.gpu import Gpu
from stoker.ops.cuda.kernels import gemm, rowwise
from stoker.ops.cuda.sizes import cdiv, next_power_of_2
from stoker.ops.cuda.tactics import Tactic
from stoker.ops.operands import FP8, Activations, Linear, Quantized

CUBLAS = Tactic("cublas")

_Shape = tuple[int, int, int, int]  # Rows, outputs, bytes of each at a time, and stages.
_ONE_TO_AN_SM, _TWO_TO_AN_SM = (64, 64, 256, 6), (64, 64, 256, 3)
_OTHER_SHORT_SHAPES = (64, 128, 256, 4), (128, 64, 256, 4), (128, 128, 128, 3)


def _per_token(linear: Linear) -> bool:
    return linear.input_format is not None and linear.input_format.scale is None


def _per_channel(linear: Linear) -> bool:
    return linear.weight_scale is not None and len(linear.weight_scale) > 1


def site_of(linear: Linear, dtype: torch.dtype) -> str:
    outputs, inputs = linear.weight.shape
    words = [f"linear {outputs}x{inputs}", str(dtype).removeprefix("torch.")]
    if linear.weight.dtype == FP8:
        words.append("fp8-rowwise" if _per_token(linear) or _per_channel(linear) else "fp8")
    if linear.activation:
        words.append(f"gated-{linear.activation}" if linear.gated else linear.activation)
    if linear.reader != "any":
        words.append(f"to-{linear.reader}")
    return " ".join(words)


def _is_aligned(linear: Linear) -> bool:
    return linear.weight.shape[1] % 16 == 0 and linear.output_width % 16 == 0


def _suits_cublas(linear: Linear, dtype: torch.dtype) -> bool:
    if linear.weight.dtype != FP8:
        return linear.reader != "sampler" or linear.bias is None
    return _is_aligned(linear) and linear.reader != "sampler" and dtype != torch.float32


def suits_tiles(gpu: Gpu, linear: Linear, dtype: torch.dtype) -> bool:
    return gpu.hopper and _is_aligned(linear) and linear.reader != "sampler" and dtype.itemsize == 2


def _may_prefetch(gpu: Gpu, linear: Linear) -> bool:
    return gpu.hopper and linear.weight.shape[1] % 16 == 0


def _skinny_rows(rows: int) -> int:
    return min(max(next_power_of_2(rows), 16), 128)


def one_row_tactic(linear: Linear, kernel: str = "gemv") -> Tactic:
    inputs, itemsize = linear.weight.shape[1], linear.weight.itemsize
    depth = min(2048 // itemsize, next_power_of_2(inputs))
    return Tactic(kernel, 1, 2, depth, num_warps=max(depth * itemsize // 512, 1))


def one_row_candidates(linear: Linear, kernel: str = "gemv") -> list[Tactic]:
    inputs, itemsize = linear.weight.shape[1], linear.weight.itemsize
    # Rows, bytes of each at a time, and warps.
    shapes = [(n, 512 * warps, warps) for n in (2, 4, 8) for warps in (1, 2, 4)]
    return [
        Tactic(kernel, 1, block_n, depth // itemsize, warps)
        for block_n, depth, warps in [*shapes, (2, 4096, 4), (4, 4096, 8)]
        if inputs / 32 <= depth // itemsize <= next_power_of_2(inputs)
    ]


def few_rows_tactic(gpu: Gpu, linear: Linear, rows: int) -> Tactic:
    outputs, inputs = linear.weight.shape
    # Too few programs to fill the card: give each a deeper pipeline, and split K if possible.
    is_narrow = cdiv(outputs, 64) * cdiv(rows, 64) < gpu.num_sms and inputs > 2047
    depth_bytes, stages = (128, 4) if not gpu.hopper else (512, 3) if is_narrow else (256, 4)
    parts = 2 if is_narrow and linear.reader == "norm" else 1
    block_m = min(_skinny_rows(rows), 64)
    return Tactic("skinny", block_m, 64, depth_bytes // linear.weight.itemsize, 4, stages, parts)


def tiled_tactic(linear: Linear, rows: int) -> Tactic:
    block_n, warps, stages = (128, 4, 3) if rows < 2048 else (256, 8, 4)
    return Tactic("tiled", 128, block_n, 128 // linear.weight.itemsize, warps, stages)


def _short_tactic(gpu: Gpu, linear: Linear, rows: int, shape: _Shape, prefetch: int) -> Tactic:
    """For steps that wait for weights. K is split until there is a program for most SMs."""
    (block_m, block_n, depth_bytes, stages), (outputs, inputs) = shape, linear.weight.shape
    num_tiles = cdiv(rows, block_m) * cdiv(outputs, block_n)
    splits = (2, 4) if linear.reader == "norm" and inputs > 2047 else ()
    parts = max((count for count in splits if num_tiles * count <= gpu.num_sms), default=1)
    depth = depth_bytes // linear.weight.itemsize
    return Tactic("tiled", block_m, block_n, depth, 4, stages, parts, prefetch)


def default_tactic(gpu: Gpu, linear: Linear, dtype: torch.dtype, rows: int) -> Tactic:
    """Rules that follow what wins on Hopper, with smaller tiles for other cards."""
    if rows == 1:
        return one_row_tactic(linear)
    if 32 < rows <= 64 and suits_tiles(gpu, linear, dtype):
        is_narrow = cdiv(len(linear.weight), 64) <= gpu.num_sms
        return _short_tactic(gpu, linear, rows, _ONE_TO_AN_SM if is_narrow else _TWO_TO_AN_SM, 1024)
    few_rows = 64 if gpu.hopper else 32
    if (rows <= few_rows and linear.weight.itemsize < 4) or not _suits_cublas(linear, dtype):
        return few_rows_tactic(gpu, linear, rows)
    if linear.activation and suits_tiles(gpu, linear, dtype):
        return tiled_tactic(linear, rows)
    return CUBLAS


def candidate_tactics(gpu: Gpu, linear: Linear, dtype: torch.dtype, rows: int) -> list[Tactic]:
    outputs, itemsize = len(linear.weight), linear.weight.itemsize
    found = [default_tactic(gpu, linear, dtype, rows)]
    if _suits_cublas(linear, dtype):
        found.append(CUBLAS)
    may_prefetch = _may_prefetch(gpu, linear)
    if rows == 1:
        found += [
            structs.replace(tactic, prefetch=size_bytes)
            for tactic in one_row_candidates(linear)
            for size_bytes in ((0, 4096) if may_prefetch else (0,))
        ]
    if rows <= 256 and itemsize < 4:
        block_m, narrow = _skinny_rows(rows), outputs < 128 * gpu.num_sms
        all_parts = (2, 4) if linear.reader == "norm" and narrow else (1,)
        shapes = [
            (64, 128, 4),
            (64, 256, 4),
            (64, 256, 3),
            (64, 512, 3) if narrow else (128, 128, 4),
        ]
        prefetches = (0, 1024 if narrow else 512) if rows <= 16 and may_prefetch else (0,)
        found += [
            Tactic("skinny", block_m, block_n, depth // itemsize, 4, stages, parts, prefetch)
            for block_n, depth, stages in shapes
            for parts in all_parts
            for prefetch in prefetches
        ]
    if 16 < rows <= 256 and suits_tiles(gpu, linear, dtype):
        found += [
            _short_tactic(gpu, linear, rows, shape, prefetch)
            for shape in (_ONE_TO_AN_SM, _TWO_TO_AN_SM, *_OTHER_SHORT_SHAPES)
            if rows > 64 or shape[0] == 64
            for prefetch in (0, 1024)
        ]
    if rows > 32 and suits_tiles(gpu, linear, dtype):
        tiles = [(128, 256, 8, 4), (256, 128, 8, 4), (128, 128, 8, 6), (128, 128, 4, 3)]
        tiles += [(64, 128, 4, 8), (128, 64, 4, 8), (64, 256, 4, 5)] if rows <= 512 else []
        found += [Tactic("tiled", m, n, 128 // itemsize, w, stages) for m, n, w, stages in tiles]
    return list(dict.fromkeys(found))


def adds_in_place(tactic: Tactic, linear: Linear) -> bool:
    """Whether `run_linear` adds a result that is bound for a norm to the `out` it is given."""
    is_plain = linear.weight.dtype != FP8 and linear.bias is None
    is_tiled = tactic.kernel == "tiled" and tactic.parts == 1
    return linear.reader == "norm" and (is_tiled or (tactic == CUBLAS and is_plain))


def new_output(x: Tensor, linear: Linear, dtype: torch.dtype, tactic: Tactic) -> Tensor:
    parts = tactic.parts
    # Narrow parts halve what many rows move. In float16, one could overflow though the sum fits.
    has_narrow_parts = tactic.kernel == "tiled" and dtype == torch.bfloat16
    is_wide = (parts > 1 and not has_narrow_parts) or linear.reader == "sampler"
    out_dtype = torch.float32 if is_wide else dtype if linear.output_format is None else FP8
    return x.new_empty(*[parts] * (parts > 1), len(x), linear.output_width, dtype=out_dtype)


def product_options(linear: Linear, tactic: Tactic) -> dict[str, Any]:
    return {
        "PER_TOKEN": _per_token(linear),
        "PER_CHANNEL": _per_channel(linear),
        "ACTIVATION": linear.activation,
        "GATED": linear.gated,
        "num_warps": tactic.num_warps,
        "num_stages": tactic.num_stages,
    }


def run_linear(
    gpu: Gpu,
    tactic: Tactic,
    x: Activations,
    linear: Linear,
    dtype: torch.dtype,
    out: Tensor | None = None,
) -> Tensor:
    """`x` is already in the layer's input format. The result is in its output format."""
    values, x_scale = x if isinstance(x, Quantized) else (x, None)
    (rows, inputs), outputs = values.shape, len(linear.weight)
    out_scale = linear.output_format.scale if linear.output_format else None
    adds = out is not None and adds_in_place(tactic, linear)
    if tactic.kernel == "cublas":
        if out is not None and adds:
            return out.addmm_(values, linear.weight.T)
        return activate(gpu, _cublas_product(gpu, x, linear, dtype, out), linear)
    if out is None:
        out = new_output(values, linear, dtype, tactic)

    factors = (x_scale, linear.weight_scale, linear.bias, out_scale)
    options = product_options(linear, tactic)
    down, across = cdiv(rows, tactic.block_m), cdiv(outputs, tactic.block_n)
    if tactic.kernel == "tiled":
        store_n = min(tactic.block_n // (1 + linear.gated), 128)
        if tactic.block_m * store_n * out.itemsize > 32768 or tactic.num_stages <= 3:
            store_n = tactic.block_n // 2
        tiles = (
            TensorDescriptor.from_tensor(values, [tactic.block_m, tactic.block_k]),
            TensorDescriptor.from_tensor(linear.weight, [tactic.block_n, tactic.block_k]),
            TensorDescriptor.from_tensor(out, [1, tactic.block_m, store_n][-out.ndim :]),
        )
        # With few stages two programs share an SM, and one computes while the other stores.
        grid = min(down * across * tactic.parts, gpu.num_sms * (2 if tactic.num_stages <= 3 else 1))
        options.update(ADDS=adds, PARTS=tactic.parts, PREFETCH=tactic.prefetch)
        sizes = (rows, outputs, inputs)
        gpu.launch(gemm.tiled_gemm, (grid,), *tiles, linear.weight, *factors, *sizes, **options)
        return out

    operands = (values, linear.weight, out, *factors)
    options.update(N=outputs, K=inputs, BLOCK_N=tactic.block_n, BLOCK_K=tactic.block_k)
    options.update(PREFETCH=tactic.prefetch)
    if tactic.kernel == "gemv":
        gpu.launch(gemm.gemv, (across,), *operands, **options)
    else:
        options.update(BLOCK_M=tactic.block_m, PARTS=tactic.parts)
        gpu.launch(gemm.skinny_gemm, (down, across, tactic.parts), *operands, rows, **options)
    return out


def activate(gpu: Gpu, product: Tensor, linear: Linear) -> Tensor:
    """The activation and the output format, after a product that has neither."""
    out_scale = linear.output_format.scale if linear.output_format else None
    if linear.activation is None and out_scale is None:
        return product
    (rows, outputs), out = product.shape, new_output(product, linear, product.dtype, CUBLAS)
    settings = (outputs, 2048, linear.activation, linear.gated)
    blocks = (rows, cdiv(outputs, 2048))
    gpu.launch(rowwise.activation, blocks, product, out, out_scale, *settings)
    return out


def _fp8_product(gpu: Gpu, x: Quantized, linear: Linear, dtype: torch.dtype) -> Tensor:
    assert linear.weight_scale is not None
    multiply = partial(torch._scaled_mm, x.values, linear.weight.T, use_fast_accum=True)
    if not (_per_token(linear) or _per_channel(linear)):
        return multiply(x.scale, linear.weight_scale, linear.bias, out_dtype=dtype)
    if gpu.hopper and dtype == torch.bfloat16:
        x_scale = x.scale.expand(len(x.values), 1).contiguous()
        weight_scale = linear.weight_scale.expand(1, len(linear.weight)).contiguous()
        return multiply(x_scale, weight_scale, linear.bias, out_dtype=dtype)
    # Elsewhere the library takes no scales by row. Unscaled sums need bfloat16's range.
    one = x.scale.new_ones(1)
    y = multiply(one, one, out_dtype=torch.bfloat16).mul_(x.scale).mul_(linear.weight_scale)
    return (y if linear.bias is None else y.add_(linear.bias)).to(dtype)


def _cublas_product(
    gpu: Gpu, x: Activations, linear: Linear, dtype: torch.dtype, logits: Tensor | None
) -> Tensor:
    if isinstance(x, Quantized):
        return _fp8_product(gpu, x, linear, dtype)
    weight = linear.weight.T
    if linear.reader != "sampler" or dtype == torch.float32:
        if linear.bias is not None:
            return torch.addmm(linear.bias, x, weight, out=logits)
        return torch.mm(x, weight, out=logits)
    if logits is None:
        logits = x.new_empty(len(x), weight.shape[1], dtype=torch.float32)
    return torch.mm(x, weight, out_dtype=torch.float32, out=logits)
