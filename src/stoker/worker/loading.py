"""Builds a decoder one block at a time, so that only its final format has to fit in memory."""

import logging
from collections.abc import Iterator
from copy import copy
from dataclasses import replace

import torch

from stoker.checkpoint.quantization import StoredQuantization
from stoker.core.errors import ModelError
from stoker.core.schemes import KV_CACHE_RANGES, Scheme
from stoker.layers.block import Block
from stoker.layers.census import Census
from stoker.layers.decoder import Decoder, Embedding, Family
from stoker.layers.formats import needs_input_range, quantize_linear, without_fp4_inputs
from stoker.layers.resizing import resize_vocabulary
from stoker.layers.rotary import RotaryTables
from stoker.layers.source import Source
from stoker.ops.cpu.matmul import has_half_weight_gemm
from stoker.ops.operands import Attention, Linear
from stoker.ops.reference import ReferenceOps
from stoker.worker.blueprint import Blueprint
from stoker.worker.caches import narrow_window
from stoker.worker.calibration import (
    HEADROOM,
    ROW_LENGTH,
    Calibration,
    calibration_ids,
    warn_of_harmful_cache,
)
from stoker.worker.memory import check_weights_fit

logger = logging.getLogger(__name__)


def estimate_weight_bytes(
    family: Family,
    device: torch.device,
    dtype: torch.dtype,
    quantized_bytes: float,
    narrows: bool = True,
) -> int:
    """`quantized_bytes` is for each weight inside the layers, or 0.

    `narrows` says that the weights fit 16 bits, in which a CPU then keeps its matrices.
    """
    census = Census(family)
    is_packed = narrows and device.type == "cpu" and has_half_weight_gemm()
    itemsize = 2 if is_packed else dtype.itemsize
    # Packing makes a copy, even of a tied head.
    head = 0 if family.tied and not is_packed else family.vocab_size * family.hidden_size
    in_formats = sum(census.in_matrix(x) for block in census.blocks for x in block.linears)
    wide = (census.in_blocks - in_formats + head) * itemsize
    return (
        census.in_embedding * dtype.itemsize
        + int(in_formats * (quantized_bytes or itemsize))
        + wide
    )


def load_blocks(
    blueprint: Blueprint,
    source: Source,
    embedding: Embedding,
    *,
    multiplies_fp4: bool,
    blocks: Iterator[Block] | None = None,
    first_index: int = 0,
) -> Iterator[Block]:
    """Each in its final formats, with its fusions chosen. `blocks` replaces all of the family's."""
    family, kv_cache_dtype = blueprint.family, blueprint.kv_cache_dtype
    context = blueprint.config.max_seq_len or family.max_seq_len
    tables = RotaryTables(context, max(context, ROW_LENGTH), source.device)
    scheme = blueprint.scheme_to_apply
    if scheme and not multiplies_fp4:
        scheme = without_fp4_inputs(scheme)
    calibration, layers = None, list[Attention]()
    blocks = blocks or (family.block(source, index) for index in range(family.num_layers))
    for index, block in enumerate(blocks):
        attention = block.attention
        attention.rotary = tables.of(block.rotary or family.rotary)
        _convert_kv_scales(attention, blueprint)
        if index in family.donors:
            attention.donor = layers[family.donors[index]]
            attention.kv_scales = attention.donor.kv_scales
        narrow_window(attention, blueprint.config.kv_cache_config, first_index + index, context)
        layers.append(attention)
        lacks_kv_scales = kv_cache_dtype != "auto" and attention.kv_scales is None
        if index == 0 and (lacks_kv_scales or (scheme and needs_input_range(scheme))):
            ids = calibration_ids(blueprint.stored.folder, family.vocab_size)
            calibration = Calibration(ids, family, embedding, kv_cache_dtype)
        for linear in block.linears:
            if linear.num_experts or not multiplies_fp4:
                keep_inputs_wide(linear)
        input_amax = calibration.observe(block) if calibration else {}
        for linear in block.linears:
            is_spared = blueprint.quantizes_only_experts and not linear.num_experts
            if scheme and not linear.is_quantized and not is_spared:
                own = without_fp4_inputs(scheme) if linear.num_experts else scheme
                _quantize(linear, own, input_amax.get(linear), warn=index == 0)
            if linear.num_experts and linear.packed and linear.packed.gain_of_row is not None:
                raise ModelError("Experts whose inputs were each scaled apart are not supported.")
        block.fuse()
        yield block
    if calibration:
        warn_of_harmful_cache(calibration.cache_error, kv_cache_dtype)


def needs_calibration(blueprint: Blueprint, first: Block) -> bool:
    """For its cache's sake. `first` is as the family made it."""
    attention = copy(first.attention)
    _convert_kv_scales(attention, blueprint)
    return blueprint.kv_cache_dtype != "auto" and attention.kv_scales is None


def load_decoder(
    blueprint: Blueprint, source: Source, ops: ReferenceOps, vocab_size: int | None = None
) -> Decoder:
    """`vocab_size` replaces the model's own."""
    family = blueprint.family
    if not ops.multiplies_fp4 and any(s != without_fp4_inputs(s) for s in blueprint.schemes):
        logger.info("Only Blackwell multiplies in FP4, so here activations are not rounded to it.")
    embedding = family.embedding(source)
    blocks: list[Block] = []
    for block in load_blocks(blueprint, source, embedding, multiplies_fp4=ops.multiplies_fp4):
        for linear in block.linears + block.gates:
            ops.prepare(linear)
        # Only the values show that weights need all 32 bits, and Linux kills rather than refuses.
        if not blocks and all(linear.weight.dtype == torch.float32 for linear in block.linears):
            needed = estimate_weight_bytes(family, source.device, source.dtype, 0, False)
            loaded = embedding.tokens.nbytes + sum(x.weight.nbytes for x in block.linears)
            loaded += sum(x.nbytes for x in block.extras.values())
            check_weights_fit(needed, source.device, False, loaded)
        blocks.append(block)
    head = family.head(source, embedding)
    model = Decoder(embedding, blocks, family.final_norm(source), head, family.logit_cap)
    source.refuse_left_overs(family.unused_prefixes)
    if vocab_size and vocab_size != family.vocab_size:
        resize_vocabulary(model, vocab_size)
    if not ops.multiplies_fp4:
        keep_inputs_wide(model.head)
    ops.prepare(model.head)
    return model


def _quantize(linear: Linear, scheme: Scheme, input_amax: torch.Tensor | None, warn: bool) -> None:
    if input_amax is not None and scheme.inputs in HEADROOM:
        input_amax = input_amax * HEADROOM[scheme.inputs]
    quantize_linear(linear, scheme, input_amax)
    if warn and not linear.is_quantized:
        logger.warning(
            "Layers of %d inputs stay unquantized: groups of %d do not divide them.",
            linear.num_inputs,
            scheme.group_size,
        )


def keep_inputs_wide(linear: Linear) -> None:
    if linear.packed is not None:
        linear.packed = replace(linear.packed, scheme=without_fp4_inputs(linear.packed.scheme))


def _convert_kv_scales(attention: Attention, blueprint: Blueprint) -> None:
    """A checkpoint's scales serve any cache but INT8, which cannot afford their spare range."""
    stored = blueprint.stored.quantization or StoredQuantization(None)
    given = "fp8" if stored.kv_cache_dtype == "auto" else stored.kv_cache_dtype
    wanted = blueprint.kv_cache_dtype
    if not stored.has_kv_scales or wanted == "auto" or (wanted == "int8" and given != "int8"):
        attention.kv_scales = None
    elif attention.kv_scales is not None:
        key, value = attention.kv_scales
        ratio = KV_CACHE_RANGES[given] / KV_CACHE_RANGES[wanted]
        attention.kv_scales = key * ratio, value * ratio
