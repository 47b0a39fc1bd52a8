"""Adding up the ranks' terms of a layer's result."""

import torch
from torch import Tensor

from stoker.ops.operands import Activations, Norm
from stoker.ops.reference import ReferenceOps
from stoker.parallel.groups import Group


class Term:
    """This rank's part of a sum over the stage. It is no tensor, lest it be taken for one."""

    def __init__(self, values: Tensor) -> None:
        self.values = values  # [tokens, hidden], or [parts, tokens, hidden] to be added up.

    def __add__(self, other: "Term") -> "Term":
        return Term(self.joined() + other.joined())

    @property
    def ndim(self) -> int:
        return self.values.ndim

    def __getitem__(self, part: int) -> "Term":
        return Term(self.values[part])

    def add_(self, other: "Term") -> None:
        self.values.add_(other.values)

    def addcmul_(self, other: "Term", gains: Tensor) -> None:
        self.values.addcmul_(other.values, gains)

    def joined(self) -> Tensor:
        return self.values.sum(0) if self.values.ndim == 3 else self.values


class Reducer:
    def __init__(self, group: Group, ops: ReferenceOps) -> None:
        self._group, self._ops = group, ops

    def total(self, term: Term) -> Tensor:
        values = term.joined().to(self._ops.dtype, memory_format=torch.contiguous_format)
        self._group.all_reduce(values)
        return values

    def add_norm(self, term: Term, residual: Tensor, norm: Norm) -> tuple[Activations, Tensor]:
        is_alone = type(self._group) is Group  # Then, as when fused, the norm adds up the parts.
        return self._ops.add_norm(term.values if is_alone else self.total(term), residual, norm)

    def close(self) -> None:
        """Any thread may call it, to free a device that waits."""
