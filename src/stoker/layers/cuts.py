"""Cutting some rows and a run of columns out of a linear layer of any format, and joining them."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from msgspec import structs
from torch import Tensor

from stoker.checkpoint.matrix import QuantizedMatrix
from stoker.checkpoint.patchwork import take
from stoker.core.errors import ConfigError
from stoker.layers.formats import matrix_of, select_outputs, set_matrix
from stoker.ops.operands import Linear

# With act-order, a run of columns keeps whole groups, whose inputs may be any of the layer's.
_BY_COLUMN = ("codes", "input_gain", "input_order")
_BY_GROUP = ("scales", "zeros")


class Columns(NamedTuple):
    start: int
    stop: int
    alignment: int  # It divides the start of every rank's run, so that all get one format.


class Cut(NamedTuple):
    """With `columns`, the layer's result is one term of a sum, and only the first has the bias."""

    rows: Tensor | None = None  # None is all of them.
    columns: Columns | None = None

    @property
    def span(self) -> slice:
        return slice(None) if self.columns is None else slice(self.columns.start, self.columns.stop)

    @property
    def keeps_bias(self) -> bool:
        return self.columns is None or self.columns.start == 0


def cut_linear(linear: Linear, cut: Cut, device: torch.device) -> Linear:
    """A copy on `device`, with nothing fused into it. It touches no other part of the weights."""
    bias = cut_bias(linear.bias, cut, device)
    if (matrix := matrix_of(linear)) is None:
        return Linear(_take(linear.weight[:, cut.span], cut.rows, device), bias)
    if cut.rows is not None:
        matrix = matrix.select(cut.rows.to(matrix.codes.device)).with_used_gains()
    if cut.columns is not None:
        matrix = _cut_columns(matrix, cut.columns)
    copies: dict[str, Any] = {name: _take(x, None, device) for name, x in matrix.tensors().items()}
    return set_matrix(Linear(copies["codes"], bias), replace(matrix, **copies))


def cut_bias(bias: Tensor | None, cut: Cut, device: torch.device) -> Tensor | None:
    return _take(bias, cut.rows, device) if bias is not None and cut.keeps_bias else None


def join_columns(pieces: list[Linear]) -> Linear:
    """The reverse of cutting a layer into runs of columns."""
    first = pieces[0]
    matrices = [matrix.unpack() for piece in pieces if (matrix := matrix_of(piece))]
    if len(pieces) == 1:
        return first
    if not matrices:
        return Linear(torch.cat([piece.weight for piece in pieces], 1), first.bias)
    by_group = _BY_GROUP if matrices[0].scheme.group_size else ()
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


def _cut_columns(matrix: QuantizedMatrix, columns: Columns) -> QuantizedMatrix:
    matrix, (start, stop, _) = matrix.unpack(), columns
    spans = dict.fromkeys(_BY_COLUMN, slice(start, stop))
    if size := matrix.scheme.group_size:
        spans |= dict.fromkeys(_BY_GROUP, slice(start // size, -(-stop // size)))
    tensors = matrix.tensors().items()
    changes: dict[str, Any] = {name: x[..., spans[name]] for name, x in tensors if name in spans}
    return with_even_groups(replace(matrix, **changes), columns)


def with_even_groups(matrix: QuantizedMatrix, columns: Columns) -> QuantizedMatrix:
    """`matrix` has only `columns`, and the groups that they touch.

    A group that any rank's cut crosses becomes smaller ones with its scale: no weight changes.
    """
    (start, stop, alignment), stored_size = columns, matrix.scheme.group_size
    if not stored_size:
        return matrix
    scheme = structs.replace(matrix.scheme, group_size=math.gcd(stored_size, alignment))
    if not scheme.can_run:
        raise ConfigError(
            f"Slices of {stop - start} inputs would break up groups of {stored_size} weights. "
            "Lower --tp-size, or use --pp-size."
        )
    firsts = torch.arange(start, stop, scheme.group_size, device=matrix.codes.device)
    groups, tensors = firsts // stored_size - start // stored_size, matrix.tensors().items()
    changes: dict[str, Any] = {
        name: take(x.T, groups).T.contiguous() for name, x in tensors if name in _BY_GROUP
    }
    return replace(matrix, scheme=scheme, **changes)
