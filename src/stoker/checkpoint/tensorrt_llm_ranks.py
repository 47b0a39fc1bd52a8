"""How TensorRT-LLM divides a checkpoint into one file for each rank, in both directions.

Its rank 0 is in the first stage, and each stage numbers its layers from 0.
"""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.checkpoint.patchwork import Patchwork, Stored
from stoker.checkpoint.weights import Weights, open_weight_file
from stoker.core.errors import ConfigError, ModelError
from stoker.core.layout import Layout, even_part

_LAYER = re.compile(r"transformer\.layers\.(\d+)\.(.*)", re.DOTALL)
_EMBEDDING, _HEAD = "transformer.vocab_embedding.weight", "lm_head."
_BY_OUTPUTS = ("attention.qkv.", "mlp.fc.", "mlp.gate.", _HEAD)
_BY_INPUTS = ("attention.dense.", "mlp.proj.")
_INPUT_FACTORS = ("prequant_scaling_factor", "smoother")


class Division(NamedTuple):
    layout: Layout
    num_layers: int
    num_heads: int
    num_kv_heads: int
    vocab_size: int
    embedding_axis: int | None = None  # None if every rank of the first stage has all of it.


def file_of(rank: int) -> str:
    return f"rank{rank}.safetensors"


def divide(tensors: dict[str, Tensor], division: Division) -> Iterator[dict[str, Tensor]]:
    """Each rank's tensors in turn."""
    layout = division.layout
    for stage in range(layout.pp_size):
        names = {name: own for name in tensors if (own := _name_in(stage, name, division))}
        for index in range(layout.tp_size):
            yield {own: _part(name, tensors[name], index, division) for name, own in names.items()}


def open_joined(folder: Path, division: Division) -> Weights:
    """As if it had been written for one rank."""
    layout = division.layout
    files = [open_weight_file(folder / file_of(rank)) for rank in range(layout.world_size)]
    if len(files) == 1:
        return files[0]

    @lru_cache(2)  # Readers look at a tensor several times in a row.
    def read(stage: int, name: str) -> Stored:
        own = files[stage * layout.tp_size :][: layout.tp_size]
        return _joined(name, [file.read(name) for file in own], division)

    readers: dict[str, Callable[[], Stored]] = {}
    for stage in range(layout.pp_size):
        first = even_part(division.num_layers, layout.pp_size, stage).start
        for name in files[stage * layout.tp_size].names():
            found = _LAYER.fullmatch(name)
            whole = f"transformer.layers.{first + int(found[1])}.{found[2]}" if found else name
            readers[whole] = partial(read, stage, name)
    return Weights(folder, readers)


def _name_in(stage: int, name: str, division: Division) -> str | None:
    num_stages = division.layout.pp_size
    if found := _LAYER.fullmatch(name):
        layers, index = even_part(division.num_layers, num_stages, stage), int(found[1])
        return f"transformer.layers.{index - layers.start}.{found[2]}" if index in layers else None
    return name if stage == (0 if name == _EMBEDDING else num_stages - 1) else None


def _axis(name: str, x: Tensor, division: Division) -> int | None:
    """The one along which ranks divide a tensor, if they do."""
    if name == _EMBEDDING:
        return division.embedding_axis
    suffix = name.rpartition(".")[2]
    if x.numel() == 1 or division.layout.tp_size == 1:
        return None
    if any(module in name for module in _BY_OUTPUTS):
        return None if suffix in _INPUT_FACTORS else -1 if suffix == "per_channel_scale" else 0
    is_by_input = suffix in _INPUT_FACTORS or (x.ndim == 2 and suffix != "per_channel_scale")
    return -1 if is_by_input and any(module in name for module in _BY_INPUTS) else None


def _part(name: str, x: Tensor, index: int, division: Division) -> Tensor:
    axis, count = _axis(name, x, division), division.layout.tp_size
    if axis is None:
        return x
    x = x.movedim(axis, 0)
    if "attention.qkv." in name:
        heads, num_kv = division.num_heads, division.num_kv_heads
        q, k, v = x.unflatten(0, (heads + 2 * num_kv, -1)).split([heads, num_kv, num_kv])
        kept = slice(index * num_kv // count, -(-(index + 1) * num_kv // count))
        x = torch.cat([q.chunk(count)[index], k[kept], v[kept]]).flatten(0, 1)
    elif name.startswith(_HEAD):
        x = F.pad(x, (0, 0) * (x.ndim - 1) + (0, -len(x) % count)).chunk(count)[index]
    elif len(x) % count:
        raise ConfigError(
            f"TensorRT-LLM's format cannot divide {name} among {count} ranks. Choose a smaller "
            "--tp-size or --group-size, or give the model straight to `stoker build`."
        )
    else:
        x = x.chunk(count)[index]
    return x.movedim(0, axis).contiguous()


def _joined(name: str, parts: list[Tensor], division: Division) -> Stored:
    axis = _axis(name, parts[0], division)
    if axis is None:
        # Comparing tables would have each rank read them all.
        first, *others = (x.flatten().view(torch.uint8) for x in parts)
        if name != _EMBEDDING and not all(map(first.equal, others)):
            raise _misfit(f"copies of {name} differ")
        return parts[0]
    if len({(part.dtype, part.select(axis, 0).shape) for part in parts}) > 1:
        raise _misfit(f"parts of {name} differ in type or shape")
    if "attention.qkv." in name:
        count, num_kv = len(parts), division.num_kv_heads
        heads = [division.num_heads // count, *[max(num_kv // count, 1)] * 2]
        sizes = [n * parts[0].shape[axis] // sum(heads) for n in heads]
        q, k, v = zip(*(part.split(sizes, axis) for part in parts), strict=True)
        step = max(count // num_kv, 1)
        parts = [*q, *k[::step], *v[::step]]
    joined = Patchwork(parts, axis % 2) if parts[0].ndim == 2 else torch.cat(parts, axis)
    is_padded = name.startswith(_HEAD) or (name == _EMBEDDING and axis == 0)
    if is_padded and joined.shape[0] > division.vocab_size:
        return joined.narrow(0, 0, division.vocab_size)
    return joined


def _misfit(cause: str) -> ModelError:
    return ModelError(
        f"The ranks' {cause}, so the checkpoint cannot be put together. Convert the model again "
        "with `stoker convert`."
    )
