"""gRPC's inference messages, in tritonclient's own stubs."""

from collections.abc import Sequence
from typing import Any

from tritonclient.grpc import service_pb2

from stoker.core.errors import RequestError
from stoker.protocols.job import Json, sendable
from stoker.protocols.triton.tensors import InferRequest, Input, Output, refuse_tensor_parameters

FINAL = "triton_final_response"

_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
}


def read_request(message: Any) -> InferRequest:
    raws = message.raw_input_contents
    if raws and len(raws) != len(message.inputs):
        raise RequestError(
            f"raw_input_contents has {len(raws)} entries for {len(message.inputs)} inputs"
        )
    inputs = []
    for index, tensor in enumerate(message.inputs):
        refuse_tensor_parameters(tensor.parameters, tensor.name)
        if raws and tensor.HasField("contents"):
            raise RequestError("contents field must not be specified when using raw_input_contents")
        field = _CONTENTS.get(tensor.datatype, "bytes_contents")
        data = raws[index] if raws else list(getattr(tensor.contents, field))
        inputs.append(Input(tensor.name, tensor.datatype, list(tensor.shape), data))
    for tensor in message.outputs:
        refuse_tensor_parameters(tensor.parameters, tensor.name)
    names = [tensor.name for tensor in message.outputs]
    return InferRequest(message.id, inputs, names, read_parameters(message.parameters))


def read_parameters(parameters: Any) -> Json:
    kinds = {name: value.WhichOneof("parameter_choice") for name, value in parameters.items()}
    return {name: getattr(parameters[name], kind) for name, kind in kinds.items() if kind}


class ResponseWriter:
    """Keeps one message for all of a request's responses, since most differ only in their text."""

    def __init__(self, head: Json) -> None:
        self._message = service_pb2.ModelStreamInferResponse()
        self._response = response = self._message.infer_response
        response.model_name, response.model_version = head["model_name"], head["model_version"]
        response.id = head.get("id", "")
        for name, value in head.get("parameters", {}).items():
            kind = "bool_param" if isinstance(value, bool) else "int64_param"
            setattr(response.parameters[name], kind, value)
        self._previous: Sequence[Output] = ()
        self._is_final: bool | None = None

    def unary(self, outputs: Sequence[Output]) -> bytes:
        self._fill(outputs)
        return self._response.SerializeToString()

    def streamed(self, outputs: Sequence[Output], is_final: bool) -> bytes:
        self._fill(outputs)
        if is_final is not self._is_final:
            self._response.parameters[FINAL].bool_param = self._is_final = is_final
        return self._message.SerializeToString()

    def _fill(self, outputs: Sequence[Output]) -> None:
        response, previous = self._response, self._previous
        self._previous = outputs
        if len(outputs) == len(previous):
            for index, output in enumerate(outputs):
                if output is not (before := previous[index]):
                    if output.shape != before.shape or output.name != before.name:
                        break
                    response.raw_output_contents[index] = output.raw()
            else:
                return
        del response.outputs[:], response.raw_output_contents[:]
        for output in outputs:
            response.outputs.add(name=output.name, datatype=output.datatype, shape=output.shape)
            response.raw_output_contents.append(output.raw())


def stream_error(request_id: str, message: str) -> bytes:
    """Marked as final, so that a client which counts final responses does not wait for ever."""
    reply = service_pb2.ModelStreamInferResponse(error_message=sendable(message))
    reply.infer_response.id = request_id
    reply.infer_response.parameters[FINAL].bool_param = True
    return reply.SerializeToString()
