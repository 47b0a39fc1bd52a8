"""Cutting some rows and a run of columns out of a linear layer of any format, and joining them."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from msgspec import structs
from torch import Tensor

from stoker.checkpoint.matrix import QuantizedMatrix
from stoker.core.errors import ConfigError
from stoker.layers.formats import matrix_of, select_outputs, set_matrix
from stoker.ops.operands import Linear
from stoker.ops.packed import PackedMatrix

# With act-order, a run of columns keeps whole groups, whose inputs may be any of the layer's.
_BY_COLUMN = ("codes", "input_gain", "input_order")


class Columns(NamedTuple):
    start: int
    stop: int
    alignment: int  # It divides the start of every rank's run, so that all get one format.


class Cut(NamedTuple):
    """With `columns`, the layer's result is one term of a sum, and only the first has the bias."""

    rows: Tensor | None = None  # None is all of them.
    columns: Columns | None = None

    @property
    def keeps_bias(self) -> bool:
        return self.columns is None or self.columns.start == 0


def cut_linear(linear: Linear, cut: Cut, device: torch.device) -> Linear:
    """A copy on `device`, with nothing fused into it. It touches no other part of the weights."""
    bias = linear.bias if cut.keeps_bias else None
    if bias is not None:
        bias = _take(bias, cut.rows, device)
    if (matrix := matrix_of(linear)) is None:
        columns = slice(*cut.columns[:2]) if cut.columns else slice(None)
        return Linear(_take(linear.weight[:, columns], cut.rows, device), bias)
    if cut.rows is not None:
        matrix = matrix.select(cut.rows.to(matrix.codes.device))
        if matrix.gain_of_row is not None and len(matrix.gain_of_row.unique()) == 1:
            matrix = matrix.with_gain(int(matrix.gain_of_row[0]))
    if cut.columns is not None:
        matrix = _cut_columns(matrix, cut.columns)
    copies: dict[str, Any] = {name: _take(x, None, device) for name, x in matrix.tensors().items()}
    return set_matrix(Linear(copies["codes"], bias), replace(matrix, **copies))


def join_columns(pieces: list[Linear]) -> Linear:
    """The reverse of cutting a layer into runs of columns."""
    first = pieces[0]
    matrices = [_unpacked(matrix) for piece in pieces if (matrix := matrix_of(piece))]
    if len(pieces) == 1:
        return first
    if not matrices:
        return Linear(torch.cat([piece.weight for piece in pieces], 1), first.bias)
    by_group = ("scales", "zeros") if matrices[0].scheme.group_size else ()
    joined: dict[str, Any] = {
        name: torch.cat([each.tensors()[name] for each in matrices], -1)
        for name in (*_BY_COLUMN, *by_group)
        if name in matrices[0].tensors()
    }
    return set_matrix(Linear(joined["codes"], first.bias), replace(matrices[0], **joined))


def in_order(linear: Linear, places: Tensor) -> Linear:
    """With row `places[i]` as row `i`."""
    is_sorted = torch.equal(places, torch.arange(len(linear.weight)))
    return linear if is_sorted else select_outputs(linear, places)


def _take(x: Tensor, rows: Tensor | None, device: torch.device) -> Tensor:
    if rows is not None:
        return x[rows.to(x.device)].to(device).contiguous()
    return x.to(device, copy=True, memory_format=torch.contiguous_format)


def _unpacked(matrix: QuantizedMatrix) -> QuantizedMatrix:
    return matrix.unpack() if isinstance(matrix, PackedMatrix) else matrix


def _cut_columns(matrix: QuantizedMatrix, columns: Columns) -> QuantizedMatrix:
    """A group that a cut would cross becomes smaller ones with its scale: no weight changes."""
    matrix, (start, stop, alignment) = _unpacked(matrix), columns
    changes: dict[str, Any] = {}
    for name in _BY_COLUMN:
        if (x := matrix.tensors().get(name)) is not None:
            changes[name] = x[..., start:stop]
    if stored_size := matrix.scheme.group_size:
        size = math.gcd(stored_size, alignment)
        scheme = changes["scheme"] = structs.replace(matrix.scheme, group_size=size)
        if not scheme.can_run:
            raise ConfigError(
                f"Slices of {stop - start} inputs would break up groups of {stored_size} weights. "
                "Lower --tp_size, or use --pp_size."
            )
        groups = torch.arange(start, stop, size, device=matrix.codes.device) // stored_size
        for name in ("scales", "zeros"):
            if (x := matrix.tensors().get(name)) is not None:  # FP8 cannot be indexed everywhere.
                changes[name] = (x.view(torch.uint8) if x.itemsize == 1 else x)[:, groups].view(
                    x.dtype
                )
    return replace(matrix, **changes)
