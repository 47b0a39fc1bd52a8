"""The tensors that a model's config declares, and the checks of a request against them."""

import math
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from stoker.core.checks import quoted
from stoker.core.errors import RequestError
from stoker.protocols.triton import roles
from stoker.protocols.triton.errors import UnsupportedError
from stoker.protocols.triton.tensors import DTYPES, Array, InferRequest, Input, decode


class Declared(Struct, frozen=True):
    name: str
    datatype: str
    dims: list[int]  # Without the batch axis. -1 is any size.
    role: str
    is_optional: bool = False  # An optional output is sent only if an input asks for it.


class Row:
    """One item of a request's batch."""

    __slots__ = ("_tensors",)

    def __init__(self, tensors: dict[str, tuple[str, Array]]) -> None:
        self._tensors = tensors  # By role: the name that the client used, and the flat values.

    def array(self, role: str) -> Array | None:
        return self._tensors[role][1] if role in self._tensors else None

    def scalar(self, role: str) -> Any:
        """None if the request does not give it."""
        if role not in self._tensors:
            return None
        name, values = self._tensors[role]
        if len(values) != 1:
            raise RequestError(f"input {quoted(name)} must hold one value, not {len(values)}")
        value = values.item()
        return _text(value, name) if isinstance(value, bytes) else value

    def words(self, role: str) -> list[str]:
        """Stock clients send one empty string to mean none."""
        name, values = self._tensors.get(role, (role, ()))
        return [_text(value, name) for value in values if value]

    def size_bytes(self) -> int:
        arrays = (values for _, values in self._tensors.values())
        return sum(sum(map(len, each)) if each.dtype == object else each.size for each in arrays)

    def by_name(self) -> dict[str, Any]:
        """As a hook sees it: plain values, in a list unless there is exactly one."""
        return {
            name: self.scalar(role) if len(values) == 1 else _plain(values, name)
            for role, (name, values) in self._tensors.items()
        }


class Signature(Struct, frozen=True):
    model: str
    max_batch_size: int  # 0 means that tensors have no batch axis.
    inputs: dict[str, Declared]
    outputs: dict[str, Declared]

    def full_shape(self, tensor: Declared) -> list[int]:
        return [-1, *tensor.dims] if self.max_batch_size else tensor.dims

    def find_input(self, name: str) -> Declared | None:
        """Templates have renamed some inputs, so any spelling of a declared one will do."""
        if name in self.inputs:
            return self.inputs[name]
        role = roles.role_of(name)
        return next((each for each in self.inputs.values() if each.role == role), None)

    def read(self, request: InferRequest, *, has_hook: bool) -> list[Row]:
        declared = self._match(request)
        batch_size = self._batch_size(request)
        rows: list[dict[str, tuple[str, Array]]] = [{} for _ in range(batch_size)]
        for tensor, expected in zip(request.inputs, declared, strict=True):
            self._check(tensor, expected, request)
            values = decode(tensor, request, self.model)
            role = expected.role
            if role == roles.HOOK_ROLE and has_hook:
                role = f"{role} {expected.name}"
            elif role not in roles.INPUTS:
                _refuse_unless_neutral(tensor.name, role, values)
                continue
            if role in rows[0]:
                both = f"{quoted(rows[0][role][0])} and {quoted(tensor.name)}"
                raise request.error(f"inputs {both} are two names for one thing. Send only one")
            width = len(values) // batch_size
            for index, row in enumerate(rows):
                row[role] = tensor.name, values[index * width : (index + 1) * width]
        return list(map(Row, rows))

    def wanted_outputs(self, request: InferRequest) -> list[Declared]:
        for name in request.outputs:
            if name not in self.outputs:
                raise RequestError(
                    f"unexpected inference output {quoted(name)} for model {quoted(self.model)}"
                )
        return [self.outputs[name] for name in dict.fromkeys(request.outputs or self.outputs)]

    def _match(self, request: InferRequest) -> list[Declared]:
        matched: dict[str, Declared] = {}
        for tensor in request.inputs:
            if (expected := self.find_input(tensor.name)) is None:
                raise RequestError(
                    f"unexpected inference input {quoted(tensor.name)} "
                    f"for model {quoted(self.model)}"
                )
            if expected.name in matched:
                raise request.error(f"input {quoted(tensor.name)} already exists in request")
            matched[expected.name] = expected
        required = [name for name, each in self.inputs.items() if not each.is_optional]
        if missing := [name for name in required if name not in matched]:
            wanted = f"number of inputs between {len(required)} and {len(self.inputs)}"
            if len(required) == len(self.inputs):
                wanted = f"{len(required)} inputs"
            raise request.error(
                f"expected {wanted} but got {len(matched)} inputs for model {quoted(self.model)}. "
                f"Got input(s) {_listed(list(matched))}, but missing required input(s) "
                f"{_listed(missing)}. Please provide all required input(s)."
            )
        return list(matched.values())

    def _batch_size(self, request: InferRequest) -> int:
        if not self.max_batch_size or not request.inputs:
            return 1
        model = quoted(self.model)
        for tensor in request.inputs:
            if not tensor.shape:
                raise request.error(
                    f"input {quoted(tensor.name)} has no shape but model requires batch "
                    f"dimension for {model}"
                )
            if tensor.shape[0] != request.inputs[0].shape[0]:
                raise request.error(
                    f"input {quoted(tensor.name)} batch size does not match other inputs "
                    f"for {model}"
                )
        size = request.inputs[0].shape[0]
        if not 1 <= size <= self.max_batch_size:
            bound = f"<= {self.max_batch_size}" if size > 0 else ">= 1"
            raise request.error(f"inference request batch-size must be {bound} for {model}")
        return size

    def _check(self, tensor: Input, expected: Declared, request: InferRequest) -> None:
        name, model = tensor.name, self.model
        if tensor.datatype not in DTYPES:
            raise RequestError(f"invalid datatype for input {name}")
        if tensor.datatype != expected.datatype:
            raise request.error(
                f"inference input {quoted(name)} data-type is {quoted(tensor.datatype)}, "
                f"but model {quoted(model)} expects {quoted(expected.datatype)}"
            )
        shape = self.full_shape(expected)
        if len(tensor.shape) != len(shape) or any(
            size < 0 or wanted not in (-1, size)
            for size, wanted in zip(tensor.shape, shape, strict=True)
        ):
            hint = ". The first axis is the batch" if self.max_batch_size else ""
            raise request.error(
                f"unexpected shape for input {quoted(name)} for model {quoted(model)}. "
                f"Expected {_listed(shape)}, got {_listed(list(tensor.shape))}{hint}"
            )

    def shape_for(self, expected: Declared, count: int) -> list[int]:
        """The shape that `generate` gives to a flat list: its last open axis takes what is left."""
        shape = self.full_shape(expected)
        sizes = [max(size, 1) for size in shape]
        if -1 in shape:
            sizes[len(shape) - 1 - shape[::-1].index(-1)] = count // math.prod(sizes)
        return sizes


def _refuse_unless_neutral(name: str, role: str, values: Array) -> None:
    if len(values) == 0 or (role in roles.NEUTRAL_AT_ZERO and not values.any()):
        return
    raise UnsupportedError(f"The input {quoted(name)} is not supported. Leave it out.", name)


def _listed(items: Sequence[object]) -> str:
    return "[" + ",".join(map(quoted, items[:64])) + "]"


def _plain(values: Array, name: str) -> list[Any]:
    return [_text(v, name) for v in values] if values.dtype == object else values.tolist()


def _text(value: bytes | str, name: str) -> str:
    try:
        return value if isinstance(value, str) else value.decode()
    except UnicodeDecodeError as error:
        raise RequestError(f"input {quoted(name)} is not UTF-8 (byte {error.start})") from None
