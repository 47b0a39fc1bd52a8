"""Triton's gRPC service. Every front end listens on the same port, and the kernel picks one."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

import grpc
from google.protobuf import json_format
from tritonclient.grpc import service_pb2

from stoker.checkpoint.pem import read_pem
from stoker.core.errors import ConfigError, StokerError
from stoker.protocols.job import Json, sendable
from stoker.protocols.triton import grpc_codec
from stoker.protocols.triton.errors import (
    UnsupportedError,
    message_of,
    no_settings,
    no_shared_memory,
    status_of,
)
from stoker.protocols.triton.inference import Send
from stoker.protocols.triton.tensors import Output
from stoker.server.access.caller import Caller, request_id_from
from stoker.server.access.keys import Keys
from stoker.server.access.restrictions import check_access
from stoker.server.activity import Activity
from stoker.server.listener import tls_context
from stoker.server.settings import ServerOptions, Tls
from stoker.server.triton.service import Mode, Service

logger = logging.getLogger(__name__)

_SERVICE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_MAX_DETAILS_LENGTH = 2000  # Clients drop a status whose trailer is too long.
_MAX_REQUESTS_IN_STREAM = 8192  # Then it is not read, so a client that never reads is bounded.

_Answer = Callable[[Any], Awaitable[Json]]


class GrpcServer:
    def __init__(self, service: Service, options: ServerOptions, activity: Activity) -> None:
        self._service = service
        self._options = options
        self._keys = Keys(options.access)
        self._activity = activity

    async def start(self, target: str) -> None:
        self._server = grpc.aio.server(
            options=[
                ("grpc.so_reuseport", 1),
                ("grpc.max_receive_message_length", min(self._options.max_input_bytes, 2**31 - 1)),
                # gRPC's default refuses a burst of new streams that Python has yet to take.
                ("grpc.server.max_pending_requests", 2**16),
                ("grpc.server.max_pending_requests_hard_limit", 2**16),
                *self._options.grpc_arguments.items(),
            ]
        )
        handlers = {name: self._unary(name, *how) for name, how in self._calls().items()}
        handlers["ModelInfer"] = grpc.unary_unary_rpc_method_handler(
            self._infer, service_pb2.ModelInferRequest.FromString
        )
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(
            self._stream, service_pb2.ModelInferRequest.FromString
        )
        generic = grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)
        self._server.add_generic_rpc_handlers([generic])
        tls = self._options.grpc_tls
        try:
            if tls is None:
                self._server.add_insecure_port(target)
            else:
                self._server.add_secure_port(target, _credentials(tls))
        except RuntimeError:
            if tls:
                tls_context(tls)  # gRPC gives no cause, and this names a file that is at fault.
            cause = " Check that the key and the certificate belong together." if tls else ""
            raise ConfigError(f"gRPC cannot listen on {target}.{cause}") from None
        await self._server.start()

    async def stop(self, grace_seconds: float) -> None:
        """Takes no new calls from now on. A later, shorter grace overrides an earlier one."""
        await self._server.stop(grace_seconds)

    def _calls(self) -> dict[str, tuple[str, _Answer]]:
        """By name: the group that the call belongs to, and its answer."""
        service, parameters = self._service, grpc_codec.read_parameters

        def at_once(answer: Callable[[Any], Json]) -> _Answer:
            return lambda call: asyncio.sleep(0, answer(call))

        def refuse(error: Callable[[], Exception]) -> _Answer:
            def answer(call: Any) -> Any:
                raise error()

            return answer

        async def config(call: Any) -> Json:
            return {"config": await service.model_config(call.name, call.version)}

        async def index(call: Any) -> Json:
            if call.repository_name:
                raise UnsupportedError("repository_name is not supported. Leave it out.")
            return {"models": await service.index(only_ready=call.ready)}

        async def load(call: Any) -> Json:
            await service.load(call.model_name, parameters(call.parameters))
            return {}

        async def unload(call: Any) -> Json:
            await service.unload(call.model_name, parameters(call.parameters))
            return {}

        calls: dict[str, tuple[str, _Answer]] = {
            "ServerLive": ("health", at_once(lambda _: {"live": service.is_live()})),
            "ServerReady": ("health", at_once(lambda _: {"ready": service.is_ready()})),
            "ModelReady": (
                "health",
                at_once(lambda call: {"ready": service.is_model_ready(call.name, call.version)}),
            ),
            "ServerMetadata": ("metadata", at_once(lambda _: service.server_metadata())),
            "ModelMetadata": ("metadata", lambda c: service.model_metadata(c.name, c.version)),
            "ModelConfig": ("model-config", config),
            "ModelStatistics": (
                "statistics",
                lambda c: service.model_statistics(c.name, c.version),
            ),
            "RepositoryIndex": ("model-repository", index),
            "RepositoryModelLoad": ("model-repository", load),
            "RepositoryModelUnload": ("model-repository", unload),
            "TraceSetting": ("trace", refuse(no_settings)),
            "LogSettings": ("logging", refuse(no_settings)),
        }
        shared = (name for name in _SERVICE.methods_by_name if "SharedMemory" in name)
        return calls | dict.fromkeys(shared, ("shared-memory", refuse(no_shared_memory)))

    def _unary(self, name: str, api: str, answer: _Answer) -> Any:
        method = _SERVICE.methods_by_name[name]
        reply_type = getattr(service_pb2, method.output_type.name)

        async def handle(call: Any, context: Any) -> bytes:
            try:
                self._check_access(api, context)
                with self._activity:
                    reply = await answer(call)
                return json_format.ParseDict(reply, reply_type()).SerializeToString()
            except Exception as error:
                return await _abort(context, error)

        read = getattr(service_pb2, method.input_type.name).FromString
        return grpc.unary_unary_rpc_method_handler(handle, read)

    async def _infer(self, call: Any, context: Any) -> bytes:
        replies = []

        def open_reply(head: Json, headers: dict[str, str]) -> Send:
            async def keep(outputs: Sequence[Output], is_final: bool) -> None:
                replies.append(grpc_codec.ResponseWriter(head).unary(outputs))

            return keep

        try:
            caller, version = self._check_access("inference", context), call.model_version
            with self._activity:
                route = await self._service.route(call.model_name, version)
                request = grpc_codec.read_request(call)
                await self._service.infer(route, caller, version, request, Mode.INFER, open_reply)
        except Exception as error:
            _log_refusal(self._options, call.id, context, error)
            return await _abort(context, error)
        return replies[0]

    async def _stream(self, calls: AsyncIterator[Any], context: Any) -> None:
        room = asyncio.Semaphore(_MAX_REQUESTS_IN_STREAM)
        try:
            caller = self._check_access("inference", context)
            stream = _Stream(self._service, self._activity, self._options, context, caller)
            async with asyncio.TaskGroup() as requests:
                async for call in calls:
                    await room.acquire()
                    task = requests.create_task(stream.answer(call))
                    task.add_done_callback(lambda _: room.release())
        except ExceptionGroup as failures:
            if not context.done():
                await _abort(context, failures.exceptions[0])
        except StokerError as error:
            _log_refusal(self._options, "", context, error)
            await _abort(context, error)

    def _check_access(self, api: str, context: Any) -> Caller:
        metadata = dict(context.invocation_metadata())
        tenant = self._keys.identify(api, metadata)
        check_access(self._options.grpc_restrictions, api, metadata)
        return Caller.of(tenant, metadata)


class _Stream:
    """Many requests may share it. One that fails does not end it, unless the client asked."""

    def __init__(
        self,
        service: Service,
        activity: Activity,
        options: ServerOptions,
        context: Any,
        caller: Caller,
    ) -> None:
        self._caller, self._options = caller, options
        self._service = service
        self._activity = activity
        self._context = context
        self._ends_on_error = dict(context.invocation_metadata()).get("triton_grpc_error") == "true"
        self._writing = asyncio.Lock()  # gRPC allows one write at a time.
        self._last_in_order: asyncio.Task[Any] | None = None

    async def answer(self, call: Any) -> None:
        before = None

        def open_reply(head: Json, headers: dict[str, str]) -> Send:
            writer = grpc_codec.ResponseWriter(head)

            async def send(outputs: Sequence[Output], is_final: bool) -> None:
                await self._write(writer.streamed(outputs, is_final), before)

            return send

        try:
            with self._activity:
                route = await self._service.route(call.model_name, call.model_version)
                if not route.pipeline.behaviour.is_decoupled:  # Triton keeps these in order.
                    before, self._last_in_order = self._last_in_order, asyncio.current_task()
                request = grpc_codec.read_request(call)
                await self._service.infer(
                    route, self._caller, call.model_version, request, Mode.STREAM, open_reply
                )
        except Exception as error:
            _log_refusal(self._options, call.id, self._context, error)
            if self._ends_on_error or self._context.done():
                raise
            await self._write(grpc_codec.stream_error(call.id, _logged(error)), before)

    async def _write(self, data: bytes, after: "asyncio.Task[Any] | None") -> None:
        if after is not None:
            await asyncio.wait([after])
        async with self._writing:
            try:
                await self._context.write(data)
            except (grpc.aio.BaseError, grpc.RpcError, asyncio.InvalidStateError):
                raise asyncio.CancelledError from None  # The client has left.


def _log_refusal(options: ServerOptions, call_id: str, context: Any, error: Exception) -> None:
    """Not the message, which may quote a prompt."""
    if options.logs_requests:
        given = call_id or dict(context.invocation_metadata()).get("x-request-id")
        fields = {"request_id": request_id_from(given), "status": status_of(error)[1]}
        logger.info("A request got an error.", extra={"fields": fields})


def _logged(error: Exception) -> str:
    if not isinstance(error, StokerError):
        logger.error("A gRPC request failed.", exc_info=error)
    return message_of(error)


async def _abort(context: Any, error: Exception) -> Any:
    details = sendable(_logged(error))[:_MAX_DETAILS_LENGTH]
    await context.abort(grpc.StatusCode[status_of(error)[1]], details)


def _credentials(tls: Tls) -> Any:
    pair = read_pem(tls.key), read_pem(tls.certificate)
    root = read_pem(tls.root) if tls.root else None
    return grpc.ssl_server_credentials([pair], root, require_client_auth=root is not None)
