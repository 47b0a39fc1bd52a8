"""A quantized matrix with one code an element: the form that every layout is read into."""

from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor

from stoker.core.schemes import Scheme

FP8 = torch.float8_e4m3fn

_BY_ROW = ("codes", "scales", "zeros", "row_scales", "gain_of_row")


@dataclass(eq=False)
class QuantizedMatrix:
    """A weight is `(value of its code - zero) * scale * row scale`."""

    scheme: Scheme
    codes: Tensor  # [outputs, inputs]: int8 for integers, FP8, or FP4's four bits in uint8
    scales: Tensor  # [outputs, groups]: floats; FP8 for NVFP4; uint8 exponents for MXFP4
    zeros: Tensor | None = None  # [outputs, groups] in int8
    row_scales: Tensor | None = None  # [outputs]: NVFP4's second level
    input_scale: Tensor | None = None  # [1]: the static one, or NVFP4's second level
    input_gain: Tensor | None = None  # [inputs]: multiplies activations before anything else
    input_order: Tensor | None = None  # [inputs]: the activation that each column meets
    # [outputs]. Where stacked matrices were smoothed apart, `input_gain` is [gains, inputs].
    gain_of_row: Tensor | None = None

    def tensors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def unpack(self) -> "QuantizedMatrix":
        """With one code an element, which a subclass may not have."""
        return self

    def select(self, rows: Tensor | slice) -> Self:
        chosen = {
            name: _take_rows(x, rows) for name, x in self.tensors().items() if name in _BY_ROW
        }
        return replace(self, **chosen)  # type: ignore[arg-type]

    def with_used_gains(self) -> Self:
        """With a plain gain, if all its rows have the same one of several."""
        if self.gain_of_row is None or len(self.gain_of_row.unique()) > 1:
            return self
        return self.with_gain(int(self.gain_of_row[0]))

    def can_stack_on(self, other: Self) -> bool:
        ours, theirs = self.tensors(), other.tensors()
        if self.scheme != other.scheme or ours.keys() != theirs.keys():
            return False
        return self.input_order is None or torch.equal(self.input_order, theirs["input_order"])

    @classmethod
    def stack(cls, parts: list[Self]) -> Self:
        """Each part keeps its own weight scales, and the widest input scale serves them all."""
        each = [part.tensors() for part in parts]
        joined = {name: torch.cat([t[name] for t in each]) for name in _BY_ROW if name in each[0]}
        if "input_scale" in each[0]:
            joined["input_scale"] = torch.stack([t["input_scale"] for t in each]).amax(0)
        gains = [part.input_gain for part in parts if part.input_gain is not None]
        if not all(torch.equal(gain, gains[0]) for gain in gains):
            indexes = [torch.full((len(part.codes),), i) for i, part in enumerate(parts)]
            joined["input_gain"] = torch.stack(gains)
            joined["gain_of_row"] = torch.cat(indexes).to(gains[0].device)
        return replace(parts[0], **joined)  # type: ignore[arg-type]

    def with_gain(self, index: int) -> Self:
        """With one of several gains for every row."""
        assert self.input_gain is not None
        return replace(self, input_gain=self.input_gain[index], gain_of_row=None)


def _take_rows(x: Tensor, rows: Tensor | slice) -> Tensor:
    """PyTorch cannot index FP8 on every device."""
    return x.view(torch.uint8)[rows].view(FP8) if x.dtype == FP8 else x[rows]


def unpack_bits(words: Tensor, bits: int) -> Tensor:
    """The unsigned fields of each row, from the lowest bits up, in uint8."""
    octets = _reinterpret(words, torch.uint8)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def pack_bits(fields: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """The reverse of `unpack_bits`, with rows padded to whole words."""
    padding = -fields.shape[-1] % (dtype.itemsize * 8 // bits)
    fields = torch.nn.functional.pad(fields, (0, padding))
    octets = fields if bits == 8 else fields[..., 0::2] | fields[..., 1::2] << 4
    return _reinterpret(octets, dtype)


def _reinterpret(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """By way of one dimension, since `view` trips over the strides of a transposed column."""
    return rows.contiguous().view(-1).view(dtype).view(*rows.shape[:-1], -1)


def to_signed(fields: Tensor, bits: int) -> Tensor:
    """From fields that store an integer plus half their range."""
    return (fields - (1 << bits - 1)).view(torch.int8)


def to_unsigned(codes: Tensor, bits: int) -> Tensor:
    return codes.view(torch.uint8) + (1 << bits - 1)
