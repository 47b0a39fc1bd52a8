"""Whole tensors, by name, from the ways in which Megatron's ranks save their shards."""

import io
import itertools
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stoker.checkpoint.files import read_json
from stoker.checkpoint.megatron.pickles import read_pickle
from stoker.core.errors import ModelError

_ZARR_DTYPES = {"bfloat16": torch.bfloat16, "<f2": torch.float16, "<f4": torch.float32}
_LEGACY = "model_weights.ckpt"


class Chunk(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    load: Callable[[], Tensor]


class Sharded(NamedTuple):
    shape: tuple[int, ...]
    chunks: list[Chunk]

    def layer(self, index: int) -> "Sharded":
        """Of a tensor that stacks all layers."""
        return Sharded(
            self.shape[1:],
            [
                Chunk(x.offsets[1:], x.sizes[1:], partial(_row, x, index - x.offsets[0]))
                for x in self.chunks
                if x.offsets[0] <= index < x.offsets[0] + x.sizes[0]
            ],
        )

    def read(self) -> Tensor:
        if sum(math.prod(chunk.sizes) for chunk in self.chunks) != math.prod(self.shape):
            raise ValueError("some of a tensor's shards are missing")
        pieces = [chunk.load().reshape(chunk.sizes) for chunk in self.chunks]
        whole = pieces[0].new_zeros(self.shape)
        for (offsets, sizes, _), piece in zip(self.chunks, pieces, strict=True):
            whole[tuple(slice(a, a + n) for a, n in zip(offsets, sizes, strict=True))] = piece
        return whole


def _row(chunk: Chunk, index: int) -> Tensor:
    return chunk.load().reshape(chunk.sizes)[index]


def list_tensors(root: Path) -> dict[str, Sharded]:
    for folder in (root / "weights", root / "model_weights", root):
        if (folder / ".metadata").is_file():
            return _distributed(folder)
        if arrays := list(folder.glob("*/.zarray")):
            return {path.parent.name: _zarr(path.parent) for path in arrays}
    if paths := sorted(root.glob(f"mp_rank_*/{_LEGACY}")) or list(root.glob(_LEGACY)):
        return _tensor_parallel(paths)
    raise ModelError(
        "It has no weights in a form that Stoker reads: a torch_dist or zarr checkpoint, or "
        f"{_LEGACY} files without pipeline stages."
    )


def _distributed(folder: Path) -> dict[str, Sharded]:
    metadata = read_pickle(folder / ".metadata").state
    places = {
        (index.state["fqn"], _size(index.state["offset"])): place.state
        for index, place in metadata["storage_data"].items()
        if index.state.get("offset") is not None
    }
    tensors = {}
    for name, record in metadata["state_dict_metadata"].items():
        if "chunks" in record.state:
            boxes = [
                (_size(x.state["offsets"]), _size(x.state["sizes"])) for x in record.state["chunks"]
            ]
            chunks = [
                Chunk(at, n, partial(_load_chunk, folder, places[name, at])) for at, n in boxes
            ]
            tensors[name] = Sharded(_size(record.state["size"]), chunks)
    return tensors


def _size(record: Any) -> tuple[int, ...]:
    return tuple(record.arguments[0])


def _load_chunk(folder: Path, place: dict[str, Any]) -> Tensor:
    if Path(name := place["relative_path"]).name != name or place.get("transform_descriptors"):
        raise ValueError(f"the shard {name!r} is compressed, or is not in the checkpoint's folder")
    with (folder / name).open("rb") as file:
        file.seek(place["offset"])
        return torch.load(io.BytesIO(file.read(place["length"])), "cpu", weights_only=True)


def _zarr(folder: Path) -> Sharded:
    facts = read_json(folder / ".zarray")
    shape, sizes = tuple(facts["shape"]), tuple(facts["chunks"])

    def load(place: tuple[int, ...]) -> Tensor:
        if facts.get("compressor") or facts.get("filters") or facts.get("order", "C") != "C":
            raise ValueError(f"{folder.name} is compressed or transposed")
        data = bytearray((folder / ".".join(map(str, place))).read_bytes())
        return torch.frombuffer(data, dtype=_ZARR_DTYPES[facts["dtype"]])

    grid = itertools.product(*(range(n // size) for n, size in zip(shape, sizes, strict=True)))
    starts = ((tuple(i * n for i, n in zip(at, sizes, strict=True)), at) for at in grid)
    return Sharded(shape, [Chunk(start, sizes, partial(load, at)) for start, at in starts])


def _tensor_parallel(paths: list[Path]) -> dict[str, Sharded]:
    with torch.serialization.safe_globals([io.BytesIO, bytes]):  # Transformer Engine's extra state.
        ranks = [torch.load(path, "cpu", weights_only=True, mmap=True) for path in paths]
    names = (name for name, value in ranks[0].items() if isinstance(value, Tensor))
    return {name: _joined(name, [rank[name] for rank in ranks]) for name in names}


def _joined(name: str, pieces: list[Tensor]) -> Sharded:
    if "norm" in name or not pieces[0].ndim:
        pieces = pieces[:1]
    elif name.endswith("linear_fc1.weight"):  # Each rank has its gate's rows, and then its up's.
        pieces = [
            half for halves in zip(*(x.chunk(2) for x in pieces), strict=True) for half in halves
        ]
    axis = int(name.endswith(("linear_proj.weight", "linear_fc2.weight")))
    shape = tuple(n * len(pieces) if i == axis else n for i, n in enumerate(pieces[0].shape))
    return Sharded(shape, [Chunk((0,) * len(shape), shape, partial(torch.cat, pieces, axis))])
