"""Adapters on a GPU: a step's list of tiles, and how the two kernels are launched."""

import numpy as np
import torch
from torch import Tensor

from stoker.core.lora import LoraConfig
from stoker.ops.cuda.gpu import Gpu
from stoker.ops.cuda.kernels import low_rank
from stoker.ops.cuda.sizes import cdiv
from stoker.ops.operands import Activations, AdapterRows, Bank, Quantized
from stoker.ops.staging import Staging

_TILE, _RANKS = low_rank.TILE.value, low_rank.RANKS.value
_FEW_ROWS = 256  # Up to here, K is split so that every SM has work.


def _most_tiles(num_rows: int, num_adapters: int) -> int:
    return min(num_rows, num_rows // _TILE + num_adapters)


def plan_tiles(
    groups: list[AdapterRows], max_rows: int, config: LoraConfig, staging: Staging
) -> tuple[Tensor, int]:
    """The tiles, and how many adapters they could hold."""
    counts = [-(-len(group.rows) // _TILE) for group in groups]
    tiles = np.full((sum(counts), _TILE + config.units_per_adapter), -1, np.int32)
    first = 0
    for (units, rows), count in zip(groups, counts, strict=True):
        own = tiles[first : first + count]
        own[:, :_TILE].flat[: len(rows)] = rows
        own[:, _TILE : _TILE + len(units)] = units
        first += count
    return staging.put(tiles, _most_tiles(max_rows, config.num_units)), config.num_units


def add_low_rank(gpu: Gpu, y: Tensor, x: Activations, bank: Bank, work: tuple[Tensor, int]) -> None:
    tiles, num_adapters = work
    values, x_scale = x if isinstance(x, Quantized) else (x, None)
    (_, rank, inputs), outputs = bank.down.shape, y.shape[1]
    num_tiles, units = _most_tiles(len(y), num_adapters), tiles.shape[1] - _TILE
    looks_up = values.ndim == 1
    parts = 1 if looks_up or len(y) > _FEW_ROWS else min(cdiv(inputs, 512), 8)
    grid = (num_tiles, units * rank // _RANKS, parts)
    narrow = y.new_empty(*grid, _TILE, _RANKS, dtype=torch.float32)
    lists, sizes = (bank.ranks, tiles), (rank, units, parts)
    gpu.launch(
        low_rank.shrink, grid, values, bank.down, *lists, narrow, inputs, *sizes, 128, looks_up
    )
    per_token = x_scale is not None and x_scale.ndim == 2
    across = cdiv(outputs, 256)
    operands = (narrow, x_scale, bank.up, *lists, y)
    gpu.launch(low_rank.expand, (num_tiles, across), *operands, outputs, *sizes, 256, per_token)
