"""Sources that can read one rank's cut of a layer: from whole tensors, or from an engine's pieces.

An engine for several ranks has a folder for each. A folder holds every small tensor, and that
rank's pieces of the matrices, each with a note of the rows and columns that it keeps.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.checkpoint.patchwork import whole
from stoker.checkpoint.stored_layer import FLOATS
from stoker.core.errors import ModelError
from stoker.layers.cuts import (
    Columns,
    Cut,
    cut_bias,
    cut_linear,
    in_order,
    join_columns,
    with_even_groups,
)
from stoker.layers.formats import merge_linears, set_matrix
from stoker.layers.source import CheckpointSource, Source
from stoker.ops.operands import Attention, Heads, Linear

KEPT_ROWS, KEPT_COLUMNS = "kept_rows", "kept_columns"


class Part(NamedTuple):
    """One of a checkpoint's linear layers."""

    name: str
    outputs: int
    inputs: int
    bias: bool = False
    transposed: bool = False


class SlicingSource(CheckpointSource):
    def piece(self, part: Part, cut: Cut) -> Linear:
        """Only the cut is read. Its rows must ascend."""
        name, outputs, inputs, has_bias, transposed = part
        layer = self._layer(name, outputs, inputs, transposed)
        if layer.has("codes"):  # An engine's, which has been read whole for its hash.
            return cut_linear(self._part(*part), cut, self.device)
        layer = replace(layer, rows=cut.rows, columns=cut.span)
        bias = self.tensor(f"{name}.bias", outputs) if has_bias else None
        bias = cut_bias(bias, cut, self.device)
        if (matrix := self._read_quantized(layer)) is not None:
            matrix = with_even_groups(matrix, cut.columns) if cut.columns else matrix
            return set_matrix(Linear(matrix.codes, bias), matrix)
        shape = (inputs, outputs) if transposed else (outputs, inputs)
        if not layer.holds("weight", *FLOATS) or layer.peek("weight").shape != shape:
            return cut_linear(self._part(*part), cut, self.device)  # Or it says what is wrong.
        return Linear(layer.table("weight", FLOATS, transposed=transposed).to(self.dtype), bias)

    def dismiss(self, layers: Iterable[str]) -> None:
        """Other ranks read these layers, so their tensors are not left over."""
        self._weights.dismiss({x for n in layers for x in (n, n.removeprefix(self._base_prefix))})

    def kept(self, part: Part) -> Cut | None:
        """In a rank's folder, the cut of a layer that it holds."""
        layer = self._layer(part.name, 0, 0, False)
        if not layer.has("weight") and not layer.has("codes"):
            return None
        rows = whole(layer.peek(KEPT_ROWS)).flatten().long() if layer.has(KEPT_ROWS) else None
        if not layer.has(KEPT_COLUMNS):
            return Cut(rows)
        return Cut(rows, Columns(*layer.read(KEPT_COLUMNS, (torch.int32,), 3).tolist()))


class PiecesSource(Source):
    """With the layout that it was built for, a rank opens only its own folder."""

    def __init__(self, open_rank: Callable[[int], SlicingSource], num_ranks: int, home: int):
        self._open, self._num_ranks = cache(open_rank), num_ranks
        self._home = self._open(home)
        super().__init__(self._home.device, self._home.dtype)

    def tensor(self, name: str, *shape: int) -> Tensor:
        if len(shape) == 2 and name.endswith(".weight"):
            part = Part(name.removesuffix(".weight"), shape[0], shape[1])
            if (kept := self._home.kept(part)) is None or kept.rows is not None:
                return self._joined(part).weight
        return self._home.tensor(name, *shape)

    def exact(self, name: str, *shape: int) -> Tensor:
        return self._home.exact(name, *shape)

    def stores_linear(self, name: str) -> bool:
        """It is asked about the head, which matters only to ranks whose folders have it."""
        return self._home.stores_linear(name)

    def attention(self, name: str, heads: Heads, score_scale: float) -> Attention:
        return self._home.attention(name, heads, score_scale)

    def piece(self, part: Part, cut: Cut) -> Linear:
        kept = self._home.kept(part)
        if kept is not None and kept.columns == cut.columns and _same(kept.rows, cut.rows):
            return _read_kept(self._home, part, kept)
        return cut_linear(self._joined(part), cut, self.device)

    def dismiss(self, layers: Iterable[str]) -> None:
        """An engine's files are listed and hashed, so nothing can be left over."""

    def _part(self, name: str, outputs: int, inputs: int, bias: bool, transposed: bool) -> Linear:
        return self._joined(Part(name, outputs, inputs, bias, transposed))

    def _joined(self, part: Part) -> Linear:
        bands: dict[int, dict[int, tuple[Tensor, Linear]]] = {}  # By rows, then first column.
        for source in map(self._open, range(self._num_ranks)):
            if (kept := source.kept(part)) is not None:
                rows = torch.arange(part.outputs) if kept.rows is None else kept.rows
                band = bands.setdefault(hash(rows.numpy().tobytes()), {})
                start = kept.columns.start if kept.columns else 0
                if start not in band:
                    band[start] = rows, _read_kept(source, part, kept)
        runs = [[band[start] for start in sorted(band)] for band in bands.values()]
        wide = [join_columns([piece for _, piece in run]) for run in runs]
        places = torch.full((part.outputs,), -1)
        held = torch.cat([run[0][0] for run in runs]) if runs else places
        if 0 <= held.min() <= held.max() < part.outputs:
            places[held] = torch.arange(len(held))
        if places.min() < 0 or not all(_has_inputs(each, part.inputs) for each in wide):
            raise ModelError(f"The engine's pieces of {part.name} do not fit together. Rebuild it.")
        return in_order(merge_linears(wide, [part.name]), places)


def _has_inputs(linear: Linear, count: int) -> bool:
    order = linear.packed.input_order if linear.packed else None
    return linear.num_inputs == count and (order is None or bool(order.max() < count))


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second or (first is not None and second is not None and first.equal(second))


def _read_kept(source: SlicingSource, part: Part, kept: Cut) -> Linear:
    outputs = part.outputs if kept.rows is None else len(kept.rows)
    inputs = part.inputs if kept.columns is None else kept.columns.stop - kept.columns.start
    has_bias = part.bias and kept.keeps_bias
    return source.linear({part.name: outputs}, inputs, bias=has_bias, transposed=part.transposed)
