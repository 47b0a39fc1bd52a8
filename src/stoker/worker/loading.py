"""Builds a decoder one block at a time, so that only its final format has to fit in memory."""

import logging
from pathlib import Path

import torch

from stoker.layers.decoder import Decoder, Family
from stoker.layers.formats import quantize_per_channel, quantize_per_tensor
from stoker.layers.source import CountingSource, Source
from stoker.ops.cpu.matmul import has_half_weight_gemm
from stoker.ops.operands import FP8
from stoker.ops.reference import ReferenceOps
from stoker.worker.calibration import ROW_LENGTH, Calibration, calibration_ids
from stoker.worker.memory import check_weights_fit

log = logging.getLogger(__name__)

# Models that keep their perplexity show up to 10%; pythia-14m, which loses it, shows 200%.
_HARMFUL_CACHE_ERROR = 0.3


def estimate_weight_bytes(
    family: Family, device: torch.device, dtype: torch.dtype, quantized: bool, narrows: bool = True
) -> int:
    """`narrows` says that the weights fit 16 bits, in which a CPU then keeps its matrices."""
    embedding, block = CountingSource(), CountingSource()
    family.embedding(embedding)
    family.block(block, 0)
    is_packed = narrows and device.type == "cpu" and has_half_weight_gemm()
    itemsize = 2 if is_packed else dtype.itemsize
    # Packing makes a copy, even of a tied head.
    head = 0 if family.tied and not is_packed else family.vocab_size * family.hidden_size
    layers = family.num_layers * block.num_weights * (1 if quantized else itemsize)
    return embedding.num_weights * dtype.itemsize + layers + head * itemsize


def load_decoder(
    family: Family,
    source: Source,
    ops: ReferenceOps,
    *,
    folder: Path,
    quantization: str | None,
    fp8_cache: bool,
    max_seq_len: int,
) -> Decoder:
    """`quantization` applies to layers stored in 16 or 32 bits; the head keeps its precision."""
    embedding = family.embedding(source)
    num_positions = max(max_seq_len, ROW_LENGTH)
    rotary = family.rotary.table(num_positions, source.device) if family.rotary else None
    calibration = None
    blocks = []
    for index in range(family.num_layers):
        block = family.block(source, index)
        block.attention.rotary = rotary
        lacks_kv_scales = fp8_cache and block.attention.kv_scales is None
        if index == 0 and (quantization == "fp8" or lacks_kv_scales):
            calibration = Calibration(calibration_ids(folder, family.vocab_size), family, embedding)
        input_amax = calibration.observe(block) if calibration else {}
        for linear in block.linears:
            if linear.weight.dtype != FP8 and quantization == "fp8":
                quantize_per_tensor(linear, input_amax[linear])
            elif linear.weight.dtype != FP8 and quantization == "fp8_pc_pt":
                quantize_per_channel(linear)
        block.fuse()
        for linear in block.linears:
            ops.prepare(linear)
        blocks.append(block)
        # Only the values show that weights need all 32 bits, and Linux kills rather than refuses.
        if index == 0 and all(linear.weight.dtype == torch.float32 for linear in block.linears):
            needed = estimate_weight_bytes(family, source.device, source.dtype, False, False)
            loaded = embedding.tokens.nbytes + sum(x.weight.nbytes for x in block.linears)
            check_weights_fit(needed, source.device, False, loaded)
    if fp8_cache and calibration and calibration.fp8_cache_error > _HARMFUL_CACHE_ERROR:
        log.warning(
            "An FP8 KV cache changes this model's attention by up to %.0f%%, so expect much worse "
            "text. Leave --kv_cache_dtype unset.",
            100 * calibration.fp8_cache_error,
        )
    head = family.head(source, embedding)
    ops.prepare(head)
    return Decoder(embedding, blocks, family.final_norm(source), head)
