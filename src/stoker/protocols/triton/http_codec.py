"""The bodies of `infer`, with its binary tensors, and of `generate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from stoker.core.checks import quoted
from stoker.core.errors import RequestError
from stoker.protocols.fields import decode_object, read_item
from stoker.protocols.job import Json, encode_json
from stoker.protocols.triton.signature import Signature
from stoker.protocols.triton.tensors import InferRequest, Input, Output, refuse_tensor_parameters

JSON_SIZE_HEADER = "Inference-Header-Content-Length"


class _Input(Struct):
    name: str
    datatype: str
    shape: list[int]
    data: Any = None
    parameters: Json = {}


class _Output(Struct):
    name: str
    parameters: Json = {}


class _InferBody(Struct):
    inputs: list[_Input]
    id: str = ""
    outputs: list[_Output] = []
    parameters: Json = {}


@dataclass(slots=True)
class BinaryChoice:
    """Which outputs follow the JSON as bytes."""

    by_name: dict[str, bool]
    default: bool


def read_infer(body: bytes, json_size: str | None, model: str) -> tuple[InferRequest, BinaryChoice]:
    position = len(body) if json_size is None else _json_size(json_size, len(body))
    fields = read_item(decode_object(body[:position]), _InferBody, "")
    inputs = []
    for tensor in fields.inputs:
        size = tensor.parameters.pop("binary_data_size", None)
        refuse_tensor_parameters(tensor.parameters, tensor.name)
        if size is None:
            inputs.append(Input(tensor.name, tensor.datatype, tensor.shape, _flat(tensor.data)))
            continue
        if type(size) is not int or size < 0:
            raise RequestError(f"binary_data_size must be a count of bytes, not {quoted(size)}")
        data = body[position : position + size]
        if len(data) < size:
            raise RequestError(
                f"unexpected size for input {quoted(tensor.name)}, expecting {size - len(data)} "
                f"additional bytes for model {quoted(model)}"
            )
        inputs.append(Input(tensor.name, tensor.datatype, tensor.shape, data))
        position += size
    if position < len(body):
        raise RequestError(f"unexpected additional input data for model {quoted(model)}")
    choice = BinaryChoice({}, bool(fields.parameters.pop("binary_data_output", False)))
    for output in fields.outputs:
        choice.by_name[output.name] = bool(output.parameters.pop("binary_data", choice.default))
        refuse_tensor_parameters(output.parameters, output.name)
    return InferRequest(fields.id, inputs, list(choice.by_name), fields.parameters), choice


def write_infer(
    head: Json, outputs: Sequence[Output], choice: BinaryChoice
) -> tuple[bytes, int | None]:
    """The body, and the size of its JSON if bytes follow it."""
    described, raws = [], []
    for output in outputs:
        fields: Json = {"name": output.name, "datatype": output.datatype, "shape": output.shape}
        if choice.by_name.get(output.name, choice.default):
            raws.append(output.raw())
            fields["parameters"] = {"binary_data_size": len(raws[-1])}
        else:
            fields["data"] = output.listed()
        described.append(fields)
    text = encode_json(head | {"outputs": described})
    return b"".join([text, *raws]), len(text) if raws else None


def read_generate(body: bytes, signature: Signature) -> InferRequest:
    """Keys that name an input become tensors, and the others become parameters."""
    fields = decode_object(body)
    nested = fields.pop("parameters", None) or {}
    request_id = fields.pop("id", None) or ""
    if not isinstance(nested, dict) or not isinstance(request_id, str):
        raise RequestError("parameters must be an object, and id a string")
    request = InferRequest(request_id)
    for name, value in (*fields.items(), *nested.items()):
        if value is None:
            continue
        if expected := signature.find_input(name):
            values = _flat(value)
            shape = signature.shape_for(expected, len(values))
            request.inputs.append(Input(name, expected.datatype, shape, values))
        elif isinstance(value, list | dict):
            raise RequestError(
                f"parameter {quoted(name)} has invalid type. It should be either 'int', 'bool', "
                f"or 'string'. The model {quoted(signature.model)} has no input of that name."
            )
        else:
            request.parameters[name] = value
    return request


def write_generate(head: Json, outputs: Sequence[Output]) -> bytes:
    fields = head.copy()
    for output in outputs:
        values = output.listed()
        fields[output.name] = values[0] if len(values) == 1 else values
    return encode_json(fields)


def _json_size(header: str, body_size: int) -> int:
    size = int(header) if header.isascii() and header.isdigit() and len(header) < 20 else -1
    if not 0 <= size <= body_size:
        raise RequestError(
            f"inference header size should be in range (0, {body_size}), "
            f"got: {quoted(header)[1:-1]}"
        )
    return size or body_size


def _flat(data: object) -> list[Any]:
    values: list[Any] = data if isinstance(data, list) else [] if data is None else [data]
    while values and all(isinstance(value, list) for value in values):
        values = [inner for value in values for inner in value]
    return values
