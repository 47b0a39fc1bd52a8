"""Loads one rank's share of a decoder.

Usually it reads nothing else. A model that is quantized or calibrated as it loads passes through
whole, a block at a time, so that its scales are those that one process would find.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from stoker.core.layout import Place
from stoker.layers.block import Block
from stoker.layers.cuts import Cut, cut_linear
from stoker.layers.decoder import Decoder, Embedding
from stoker.layers.source import RandomSource, Source
from stoker.ops.operands import Linear
from stoker.ops.reference import ReferenceOps
from stoker.parallel.sketch import Sketch, cut_in_place, is_stand_in, stand_in
from stoker.parallel.splitting import cuts_of, narrow, vocabulary_cut
from stoker.worker.blueprint import Blueprint
from stoker.worker.loading import keep_inputs_wide, load_blocks, needs_calibration


@dataclass
class Slices:
    """All that a rank holds, and an outline of the whole model that says where it belongs."""

    outline: Decoder  # Of stand-ins.
    embedding: Embedding  # Its table is a stand-in.
    table: Embedding | None  # The rank's rows of that table, in the first stage.
    blocks: dict[int, Block]
    head: Linear | None  # In the last stage.


def load_slices(blueprint: Blueprint, source: Source, ops: ReferenceOps, place: Place) -> Slices:
    family, cut = blueprint.family, vocabulary_cut(blueprint.family.vocab_size, place)
    is_random = isinstance(source, RandomSource)  # Whose draws must keep their order.
    sketch = Sketch(RandomSource(source.device, source.dtype) if is_random else source, family)
    outline = outline_of(blueprint, sketch)
    reads_whole = is_random or bool(blueprint.scheme_to_apply)
    reads_whole |= needs_calibration(blueprint, outline.blocks[0])
    embedding = family.embedding(source) if reads_whole else sketch.embedding()

    blocks = {}
    for index, block in _own_blocks(blueprint, source, sketch, embedding, reads_whole, ops, place):
        for linear in block.linears + block.gates:
            ops.prepare(linear)
        blocks[index] = block
    blocks[min(blocks)].put_first()

    table = head = None
    if place.is_last_stage:
        head = family.head(source if reads_whole else sketch, embedding)
        sketch.widen(head)
    is_tied = head is not None and head.weight is embedding.tokens
    if place.is_first_stage or is_tied:
        table = Embedding(_table_rows(embedding, cut, sketch), names=embedding.names[:1])
    if head is not None:
        _cut_head(head, table if family.tied else None, is_tied, cut, sketch)
        if not ops.multiplies_fp4:
            keep_inputs_wide(head)
        ops.prepare(head)
    if is_random:
        outline.norm = family.final_norm(source)
    sketch.refuse_left_overs(family.unused_prefixes)
    embedding.tokens = stand_in(embedding.tokens.shape, source.device, source.dtype)
    return Slices(outline, embedding, table if place.is_first_stage else None, blocks, head)


def outline_of(blueprint: Blueprint, sketch: Sketch) -> Decoder:
    family, embedding = blueprint.family, sketch.embedding()
    blocks = [_sketched_block(blueprint, sketch, index) for index in range(family.num_layers)]
    head = family.head(sketch, embedding)
    sketch.widen(head)
    return Decoder(embedding, blocks, family.final_norm(sketch), head, family.logit_cap)


def _sketched_block(blueprint: Blueprint, sketch: Sketch, index: int) -> Block:
    block = blueprint.family.block(sketch, index)
    for linear in block.linears + block.gates:
        sketch.widen(linear)
    return block


def _own_blocks(
    blueprint: Blueprint,
    source: Source,
    sketch: Sketch,
    embedding: Embedding,
    reads_whole: bool,
    ops: ReferenceOps,
    place: Place,
) -> Iterator[tuple[int, Block]]:
    def cut(block: Block) -> Block:
        for linear, each in cuts_of(block, place).items():
            sketch.fill(linear, each)
        narrow(block, place)
        return block

    own, fp4 = place.layers(blueprint.family.num_layers), ops.multiplies_fp4
    if reads_whole:
        wholes = (blueprint.family.block(source, index) for index in range(own.stop))
        blocks = load_blocks(blueprint, source, embedding, multiplies_fp4=fp4, blocks=wholes)
        return ((index, cut(block)) for index, block in enumerate(blocks) if index in own)
    slices = (cut(_sketched_block(blueprint, sketch, index)) for index in own)
    blocks = load_blocks(
        blueprint, source, embedding, multiplies_fp4=fp4, blocks=slices, first_index=own.start
    )
    return zip(own, blocks, strict=True)


def _table_rows(embedding: Embedding, cut: Cut, sketch: Sketch) -> torch.Tensor:
    if not is_stand_in(embedding.tokens):
        return cut_linear(Linear(embedding.tokens), cut, sketch.device).weight
    return sketch.piece(embedding.names[0].removesuffix(".weight"), cut).weight


def _cut_head(
    head: Linear, table: Embedding | None, is_tied: bool, cut: Cut, sketch: Sketch
) -> None:
    """`table` is given if the head may be the same matrix."""
    if is_tied:
        cut_in_place(head, cut)  # For its bias.
    else:
        sketch.fill(head, cut)
    if table and (is_tied or (not head.is_quantized and torch.equal(head.weight, table.tokens))):
        head.weight = table.tokens
