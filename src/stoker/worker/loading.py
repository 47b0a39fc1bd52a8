"""Builds a decoder one block at a time, so that only its final format has to fit in memory."""

import logging
from pathlib import Path

import torch

from stoker.layers.decoder import Decoder, Family
from stoker.layers.formats import quantize_per_channel, quantize_per_tensor
from stoker.layers.source import RandomSource, Source
from stoker.ops.operands import FP8
from stoker.ops.reference import ReferenceOps
from stoker.worker.calibration import Calibration, calibration_ids

log = logging.getLogger(__name__)

# Models that keep their perplexity show up to 10%; pythia-14m, which loses it, shows 200%.
_HARMFUL_CACHE_ERROR = 0.3


def estimate_weight_bytes(family: Family, dtype: torch.dtype, quantized: bool) -> int:
    source = RandomSource(torch.device("meta"), dtype)
    block = sum(linear.weight.numel() for linear in family.block(source, 0).linears)
    vocabulary = family.vocab_size * family.hidden_size * (1 if family.tied else 2)
    layer_itemsize = 1 if quantized else dtype.itemsize
    return family.num_layers * block * layer_itemsize + vocabulary * dtype.itemsize


def load_decoder(
    family: Family,
    source: Source,
    ops: ReferenceOps,
    *,
    folder: Path,
    quantization: str | None,
    fp8_cache: bool,
) -> Decoder:
    """`quantization` applies to layers stored in 16 or 32 bits; the head keeps its precision."""
    embedding = family.embedding(source)
    rotary = family.rotary.table(family.max_seq_len, source.device) if family.rotary else None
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
    if fp8_cache and calibration and calibration.fp8_cache_error > _HARMFUL_CACHE_ERROR:
        log.warning(
            "An FP8 KV cache changes this model's attention by up to %.0f%%, so expect much worse "
            "text. Leave --kv_cache_dtype unset.",
            100 * calibration.fp8_cache_error,
        )
    head = family.head(source, embedding)
    ops.prepare(head)
    return Decoder(embedding, blocks, family.final_norm(source), head)
