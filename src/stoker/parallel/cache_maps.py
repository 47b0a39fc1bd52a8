"""Where a rank's KV lies, and which of another server's bytes belong there.

Within a page, each head's keys are one run of bytes, and so are its values. So a rank takes each
of its heads from whichever of the other server's ranks has it, however the two are divided.
"""

import zlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from stoker.core.transfer import LayerMap, RankMap, TransferError
from stoker.layers.decoder import Block, Decoder
from stoker.ops.operands import Attention

Runs = NDArray[np.uint64]  # [runs, 3]: address, size in bytes, and GPU


def map_layers(model: Decoder, drafters: list[Attention]) -> dict[Attention, LayerMap]:
    marks = {
        block.attention: (block.attention.name, _fingerprint(block))
        for block in model.blocks
        if block.attention.donor is None
    }
    marks |= {layer: (f"draft {index}", "") for index, layer in enumerate(drafters)}
    maps = {}
    for layer, (name, mark) in marks.items():
        cache = layer.cache
        scales = " ".join(f"{scale:.4g}" for scale in layer.cache_scales)
        maps[layer] = LayerMap(
            name,
            f"{cache.device.type} {cache.dtype} {list(cache.shape[3:])} {scales} {mark}",
            cache.data_ptr(),
            num_parts=cache.shape[0],
            num_pages=cache.shape[1],
            first_head=layer.first_kv_head,
            num_heads=cache.shape[2],
            head_bytes=cache[0, 0, 0].nbytes,
            is_draft=layer in drafters,
        )
    return maps


def _fingerprint(block: Block) -> str:
    """Training changes a norm, and every rank has all of it, whatever the layers' format."""
    return f"{zlib.crc32(block.attention_norm.weight.float().cpu().numpy().tobytes()):08x}"


def plan_reads(
    own: RankMap, targets: list[int], theirs: list[RankMap], sources: list[int]
) -> dict[int, tuple[Runs, Runs]]:
    """By the other server's rank: the runs to write here, and the runs to read there."""
    holders: dict[str, list[tuple[int, LayerMap]]] = {}
    for rank, each in enumerate(theirs):
        for layer in each.layers:
            holders.setdefault(layer.name, []).append((rank, layer))
    runs: dict[int, list[tuple[Runs, Runs]]] = {}
    for turn, layer in enumerate(own.layers):
        alike = [x for x in holders.get(layer.name, ()) if x[1].signature == layer.signature]
        if layer.is_draft and not alike:  # Without its KV, a drafter only guesses worse.
            continue
        for rank, source, heads in _sources_of(layer, alike, turn):
            here = _runs(layer, targets, heads, own.gpu)
            runs.setdefault(rank, []).append(
                (here, _runs(source, sources, heads, theirs[rank].gpu))
            )
    return {
        rank: (np.concatenate([x for x, _ in pairs]), np.concatenate([x for _, x in pairs]))
        for rank, pairs in runs.items()
    }


def _sources_of(
    layer: LayerMap, holders: list[tuple[int, LayerMap]], turn: int
) -> Iterator[tuple[int, LayerMap, range]]:
    head, end = layer.first_head, layer.first_head + layer.num_heads
    while head < end:
        found = [(rank, x) for rank, x in holders if 0 <= head - x.first_head < x.num_heads]
        if not found:
            raise TransferError("the servers differ in model, dtype, KV format or page size")
        rank, source = found[turn % len(found)]  # Ranks that share a head take turns.
        heads = range(head, min(end, source.first_head + source.num_heads))
        yield rank, source, heads
        head = heads.stop


def _runs(layer: LayerMap, pages: list[int], heads: range, gpu: int | None) -> Runs:
    places = (np.arange(layer.num_parts)[:, None] * layer.num_pages + pages).ravel()
    runs = np.empty((len(places), 3), np.uint64)
    firsts = places * layer.num_heads + heads.start - layer.first_head
    runs[:, 0] = layer.address + firsts * layer.head_bytes
    runs[:, 1:] = len(heads) * layer.head_bytes, gpu or 0
    return runs
