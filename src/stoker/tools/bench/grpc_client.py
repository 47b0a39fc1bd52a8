"""Load over Triton's gRPC streams, with the tensors of TensorRT-LLM's ensemble."""

import asyncio
import contextlib
import itertools
import time
from array import array
from collections.abc import AsyncIterator
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from stoker.protocols.triton.grpc_codec import FINAL
from stoker.protocols.triton.roles import INPUTS
from stoker.protocols.triton.tensors import Output
from stoker.tools.bench.traces import Job, Sender, StreamError, Trace, printable

_METHOD = "/inference.GRPCInferenceService/ModelStreamInfer"
_OUTPUTS = ("text_output", "num_input_tokens", "num_output_tokens")
_FOR_FEWER_TENSORS = "Over gRPC, bench needs the stock ensemble's tensors. Give the HTTP URL."
# Each is a connection of its own, so that a server with several processes can spread them.
_NUM_CHANNELS = 64


def request_body(model: str, inputs: dict[str, object]) -> bytes:
    request = service_pb2.ModelInferRequest(model_name=model)
    request.parameters["triton_enable_empty_final_response"].bool_param = True
    switches = ("stream", "return_num_input_tokens", "return_num_output_tokens")
    for name, value in (inputs | dict.fromkeys(switches, True)).items():
        tensor = Output(name, INPUTS[name][0], (1, 1), [value])
        request.inputs.add(name=name, datatype=tensor.datatype, shape=tensor.shape)
        request.raw_input_contents.append(tensor.raw())
    for name in _OUTPUTS:
        request.outputs.add(name=name)
    return request.SerializeToString()


@contextlib.asynccontextmanager
async def open_sender(job: Job) -> AsyncIterator[Sender]:
    target, options = job.url.removeprefix("grpc://"), [("grpc.use_local_subchannel_pool", 1)]
    read = service_pb2.ModelStreamInferResponse.FromString
    async with contextlib.AsyncExitStack() as stack:
        channels = [
            await stack.enter_async_context(grpc.aio.insecure_channel(target, options))
            for _ in range(_NUM_CHANNELS)
        ]
        methods = itertools.cycle([each.stream_stream(_METHOD, None, read) for each in channels])

        async def send(body: bytes, trace: Trace) -> None:
            call = next(methods)(iter([body]))
            try:
                await _time_responses(call, trace, job.timeout_s)
            except grpc.aio.AioRpcError as error:
                raise StreamError(printable(f"{error.code().name}: {error.details()}")) from None
            finally:
                call.cancel()

        yield send


async def _time_responses(call: Any, trace: Trace, timeout_s: float) -> None:
    gaps_s, loop = array("f"), asyncio.get_running_loop()
    async with asyncio.timeout(timeout_s) as silence:
        while (message := await call.read()) is not grpc.aio.EOF:
            if "unexpected inference input" in message.error_message:
                raise StreamError(f"{printable(message.error_message)}. {_FOR_FEWER_TENSORS}")
            if message.error_message:
                raise StreamError(printable(message.error_message))
            now, response = time.monotonic(), message.infer_response
            if silence.when() - loop.time() < timeout_s * 0.9:  # type: ignore[operator]
                silence.reschedule(loop.time() + timeout_s)
            for tensor, data in zip(response.outputs, response.raw_output_contents, strict=False):
                if tensor.name == "num_output_tokens":
                    trace.output_tokens += int.from_bytes(data, "little")
                elif tensor.name == "num_input_tokens":
                    trace.input_tokens = int.from_bytes(data, "little")
            if response.outputs:
                if trace.first_token:
                    gaps_s.append(now - trace.last_token)
                trace.first_token, trace.last_token = trace.first_token or now, now
            if response.parameters[FINAL].bool_param:
                trace.gaps_s = gaps_s.tobytes()
                return
    raise StreamError("The stream ended before its final response.")
