"""Requests and tensors as both transports carry them, and their little-endian encoding.

Errors begin with Triton's own words, which clients match.
"""

import math
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.core.checks import quoted
from stoker.core.errors import RequestError
from stoker.protocols.triton.errors import UnsupportedError, no_shared_memory

Array = NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BF16": np.dtype("<u2"),  # Only its size matters: no input that Stoker reads has this type.
    "BYTES": np.dtype(object),
}

_LENGTH = struct.Struct("<I")
# By NumPy's kind: the Python types that may fill a tensor.
_VALUE_TYPES: dict[str, set[type]] = {
    "b": {bool},
    "i": {int},
    "u": {int},
    "f": {int, float},
    "O": {str, bytes},
}


@dataclass(slots=True)
class Input:
    """As it arrived. Nothing has been checked."""

    name: str
    datatype: str
    shape: Sequence[int]
    data: bytes | Sequence[Any]  # Raw bytes, or flat values.


@dataclass(slots=True)
class InferRequest:
    id: str = ""
    inputs: list[Input] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)  # Empty asks for all.
    parameters: dict[str, Any] = field(default_factory=dict)

    def error(self, message: str) -> RequestError:
        shown_id = quoted(self.id)[1:-1] or "<id_unknown>"
        return RequestError(f"[request id: {shown_id}] {message}")


@dataclass(slots=True)
class Output:
    name: str
    datatype: str
    shape: tuple[int, ...]
    values: Sequence[Any] | Array  # Flat. Those of BYTES are str.

    def raw(self) -> bytes:
        if self.datatype != "BYTES":
            return np.asarray(self.values, DTYPES[self.datatype]).tobytes()
        return b"".join([_LENGTH.pack(len(data)) + data for data in map(str.encode, self.values)])

    def listed(self) -> Sequence[Any]:
        return self.values.tolist() if isinstance(self.values, np.ndarray) else self.values


def refuse_tensor_parameters(names: Iterable[str], tensor: str) -> None:
    for name in names:
        if name.startswith("shared_memory"):
            raise no_shared_memory()
        raise UnsupportedError(
            f"The parameter {quoted(name)} of {quoted(tensor)} is not supported. Leave it out."
        )


def decode(tensor: Input, request: InferRequest, model: str) -> Array:
    """The flat values of a tensor whose type and shape are known to be legal."""
    dtype, count = DTYPES[tensor.datatype], math.prod(tensor.shape)
    where = f"input {quoted(tensor.name)} for model {quoted(model)}"
    if not isinstance(tensor.data, bytes):
        return _from_values(tensor, count, where)
    if tensor.datatype == "BYTES":
        return np.array(_split_strings(tensor.data, count, request, where), dtype)
    if len(tensor.data) != count * dtype.itemsize:
        raise request.error(
            f"input byte size mismatch for {where}. "
            f"Expected {count * dtype.itemsize}, got {len(tensor.data)}"
        )
    return np.frombuffer(tensor.data, dtype)


def _from_values(tensor: Input, count: int, where: str) -> Array:
    values, dtype = tensor.data, DTYPES[tensor.datatype]
    if len(values) != count:
        raise RequestError(
            "Unable to parse 'data': Shape does not match true shape of 'data' field. "
            f"Expected {count} elements in {where}, got {len(values)}"
        )
    legal = _VALUE_TYPES[dtype.kind]
    if not legal.issuperset(map(type, values)):
        wrong = next(value for value in values if type(value) not in legal)
        raise RequestError(
            f"Unable to parse 'data': {where} is {tensor.datatype}, but holds {quoted(wrong)}"
        )
    try:
        with np.errstate(over="raise"):
            return np.array(values, dtype)
    except (OverflowError, FloatingPointError):
        raise RequestError(
            f"Unable to parse 'data': {where} holds a number out of {tensor.datatype}'s range"
        ) from None


def _split_strings(data: bytes, count: int, request: InferRequest, where: str) -> list[bytes]:
    strings: list[bytes] = []
    position = 0
    while position < len(data) and len(strings) <= count:
        if len(data) - position < _LENGTH.size:
            raise request.error(
                f"incomplete string length indicator for inference {where}, expecting 4 bytes "
                f"but only {len(data) - position} bytes available"
            )
        (length,) = _LENGTH.unpack_from(data, position)
        position += _LENGTH.size
        if len(data) - position < length:
            raise request.error(
                f"incomplete string data for inference {where}, expecting string of length "
                f"{length} but only {len(data) - position} bytes available"
            )
        strings.append(data[position : position + length])
        position += length
    if len(strings) != count:
        raise request.error(
            f"unexpected number of string elements {len(strings)} for inference {where}, "
            f"expecting {count}"
        )
    return strings
