"""Writes an engine's weights: a folder for each rank, as `layers.pieces` reads them."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from stoker.checkpoint.manifest import Manifest, weights_of
from stoker.checkpoint.writing import ShardWriter
from stoker.core.layout import Place
from stoker.layers.cuts import Cut, cut_linear
from stoker.layers.formats import matrix_of, stored_rows
from stoker.layers.pieces import KEPT_COLUMNS, KEPT_ROWS
from stoker.ops.operands import Linear, Origin
from stoker.parallel.sketch import rows_by_part, stored_places
from stoker.parallel.splitting import cuts_of, vocabulary_cut
from stoker.tools import export
from stoker.worker.blueprint import Blueprint
from stoker.worker.loading import load_blocks


@torch.inference_mode()
def write_weights(
    blueprint: Blueprint, device: torch.device, dtype: torch.dtype, manifest: Manifest, folder: Path
) -> None:
    family, source = blueprint.family, blueprint.open_source(device, dtype)
    writers = {
        Place(manifest.layout, rank): ShardWriter(folder / weights_of(rank))
        for rank in range(manifest.layout.world_size)
    }
    embedding = family.embedding(source)
    # FP4 activations keep their scales, for whichever GPU runs the engine.
    blocks = enumerate(load_blocks(blueprint, source, embedding, multiplies_fp4=True))
    for index, block in export.with_progress(blocks, family.num_layers, "Packing"):
        small = block.named_tensors() | export.kv_scale_tensors(block.attention)
        for place, writer in writers.items():
            writer.add(small)
            if index in place.layers(family.num_layers):
                for linear, cut in cuts_of(block, place).items():
                    writer.add(dict(_layer_tensors(linear, cut, manifest)))

    if draft := family.draft_layer(source):  # Whoever drafts reads it whole, in the first folder.
        writer = next(iter(writers.values()))
        writer.add(draft.named_tensors())
        for linear in draft.linears:
            writer.add(dict(_layer_tensors(linear, Cut(), manifest)))

    small = export.norm_tensors(family.final_norm(source)) | embedding.named_tensors()
    name, head = embedding.names[0], family.head(source, embedding)
    table = Linear(
        small.pop(name), origin=Origin({name.removesuffix(".weight"): family.vocab_size})
    )
    is_tied = head.weight is embedding.tokens
    if head.bias is not None and (is_tied or family.tied):
        small[f"{family.head_name}.bias"] = head.bias
    source.refuse_left_overs(family.unused_prefixes)
    for place, writer in writers.items():
        held = [table] if place.is_first_stage or (is_tied and place.is_last_stage) else []
        if place.is_last_stage and not is_tied:
            held.append(head)
        writer.add(small)
        cut = vocabulary_cut(family.vocab_size, place)
        for linear in held:
            writer.add(dict(_layer_tensors(linear, cut, manifest)))
        writer.finish()


def _layer_tensors(linear: Linear, cut: Cut, manifest: Manifest) -> Iterator[tuple[str, Tensor]]:
    """As `layers.engine_weights` reads them. Also enters the layer's scheme in the manifest."""
    assert linear.origin is not None
    now_at = stored_rows(linear)
    for name, kept in rows_by_part(linear.origin, stored_places(linear.origin, cut)).items():
        rows = now_at[name] if kept is None else now_at[name].cpu()[kept]
        part = cut_linear(linear, Cut(rows, cut.columns), linear.weight.device)
        if kept is not None:
            yield f"{name}.{KEPT_ROWS}", kept.int()
        if cut.columns is not None:
            yield f"{name}.{KEPT_COLUMNS}", torch.tensor(cut.columns, dtype=torch.int32)
        if part.bias is not None:
            yield f"{name}.bias", part.bias
        if matrix := matrix_of(part):
            if matrix.scheme not in manifest.schemes:
                manifest.schemes.append(matrix.scheme)
            manifest.layers[name] = manifest.schemes.index(matrix.scheme)
            yield from ((f"{name}.{field}", x) for field, x in matrix.tensors().items())
        else:
            yield f"{name}.weight", part.weight.T if linear.origin.transposed else part.weight
