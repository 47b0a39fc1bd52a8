"""GPTQ: rounds a column at a time, and has the columns still to come make up for its error.

Columns go in order of their inputs' size (act-order). Each group's scale is fixed beforehand, so
groups stay contiguous and running the model needs no reordering.
"""

import torch
from torch import Tensor

from stoker.checkpoint.matrix import QuantizedMatrix
from stoker.core.errors import ModelError
from stoker.ops.numbers import NUMBERS, Integers, steps_of

_BLOCK = 64  # Columns whose errors are passed on together.


def damped(products: Tensor, num_tokens: int) -> Tensor:
    """With few tokens for each channel, most of the correlations seen are chance: fade them."""
    doubt = len(products) / (len(products) + num_tokens)
    diagonal = products.diagonal()
    faded = products * (1 - doubt)
    # The median, since a few channels of a real model are thousands of times larger than the rest.
    faded.diagonal().copy_(diagonal + 0.01 * diagonal.median().clamp_min(1e-12))
    return faded


def compensate(weight: Tensor, products: Tensor, matrix: QuantizedMatrix) -> None:
    """Choose new codes for `weight` on the grid of `matrix`."""
    number = NUMBERS[matrix.scheme.weights]
    assert isinstance(number, Integers)
    order = products.diagonal().argsort(descending=True, stable=True)
    influence = _influence(products[order][:, order])
    group_of = (order // (matrix.scheme.group_size or len(order))).tolist()
    steps = steps_of(matrix).T.contiguous()
    zeros = torch.zeros_like(steps) if matrix.zeros is None else matrix.zeros.T.float().contiguous()
    columns = weight.T[order].contiguous()
    codes = torch.empty_like(columns, dtype=torch.int8)
    for first in range(0, len(columns), _BLOCK):
        end = min(first + _BLOCK, len(columns))
        errors = torch.empty_like(columns[first:end])
        for index in range(first, end):
            step, zero, done = steps[group_of[index]], zeros[group_of[index]], index - first
            column = columns[index] - influence[first:index, index] @ errors[:done]
            codes[index] = number.encode(torch.addcdiv(zero, column, step))
            errors[done] = column - (codes[index] - zero) * step
        columns[end:].addmm_(influence[first:end, end:].T, errors, alpha=-1)
    matrix.codes = codes[order.argsort()].T.contiguous()


def _influence(products: Tensor) -> Tensor:
    """Upper triangular: how much of column i's error is taken from each later column."""
    # The inverse's Cholesky factor, from one factorization of the matrix in reverse order.
    sizes = products.diagonal().sqrt()
    lower, failed = torch.linalg.cholesky_ex((products / sizes / sizes[:, None]).flip(0, 1))
    if failed:
        raise ModelError("GPTQ cannot invert the calibration statistics. Give more varied text.")
    identity = torch.eye(len(lower), device=lower.device)
    upper = torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True) / sizes
    return upper / upper.diagonal()[:, None]
