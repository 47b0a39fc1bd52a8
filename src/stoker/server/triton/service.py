"""What each of Triton's calls means, whichever transport it came by. Answers are in JSON's form."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import partial
from time import perf_counter

import stoker
from stoker.core.checks import Checks, quoted
from stoker.core.errors import RequestError, StokerError
from stoker.protocols.job import Json, UnknownModelError
from stoker.protocols.terms import MAX_PRIORITY
from stoker.protocols.triton.errors import UnsupportedError
from stoker.protocols.triton.inference import Inference, Send, run_step
from stoker.protocols.triton.prompts import GUIDE, read_prompts
from stoker.protocols.triton.responses import Facts
from stoker.protocols.triton.signature import Declared, Row
from stoker.protocols.triton.tensors import InferRequest
from stoker.protocols.unused_fields import UnusedFields
from stoker.server.access.caller import Caller, request_id_from
from stoker.server.access.quotas import sender_for
from stoker.server.adapters.tasks import task_adapter
from stoker.server.encoding import compute
from stoker.server.metrics.requests import statistics
from stoker.server.models.control import Index, Load, Stop, Unload
from stoker.server.models.directory import Directory
from stoker.server.models.loaded import Route
from stoker.server.models.tickets import Ticket, count_failure

_EXTENSIONS = (
    *("model_repository", "model_repository(unload_dependents)", "schedule_policy"),
    *("model_configuration", "binary_tensor_data", "parameters", "statistics"),
)
# Clients send these with every request, as zero or false.
_IDLE_PARAMETERS = ("timeout", "sequence_id", "sequence_start", "sequence_end")
# The last data is itself marked as final, so there is never an empty response to enable.
_MET_PARAMETERS = ("triton_enable_empty_final_response", "priority")
# The engine chooses each draft's length, and the output is always the target's own.
_IDLE_INPUTS = ("num_draft_tokens", "use_draft_logits")

_check = Checks(RequestError)

# Given a response's leading fields and the headers for it, says how to send responses.
OpenReply = Callable[[Json, dict[str, str]], Send]


class Mode(Enum):
    INFER = auto()  # One response, and Triton refuses decoupled models.
    GENERATE = auto()  # One response.
    STREAM = auto()


def read_version(name: str, text: str) -> int | None:
    if text in ("", "-1"):
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        raise UnknownModelError(
            f"Request for unknown model: {quoted(name)} version {quoted(text)} is not found"
        )
    return int(text)


class Service:
    def __init__(self, directory: Directory, unused_fields: UnusedFields) -> None:
        self._directory = directory
        self._unused_fields = unused_fields

    def is_ready(self) -> bool:
        return self._directory.is_ready

    def is_live(self) -> bool:
        return self._directory.why_not_live() is None

    def is_model_ready(self, name: str, version: str) -> bool:
        try:
            engine = self._directory.find(name, read_version(name, version)).engine
        except StokerError:
            return False
        is_down = engine and engine.replicas and not engine.working_replicas
        return not (is_down or self._directory.failure.done())

    def server_metadata(self) -> Json:
        return {"name": "stoker", "version": stoker.__version__, "extensions": _EXTENSIONS}

    async def route(self, name: str, version: str) -> Route:
        await self._directory.wait_until_started()
        return self._directory.find(name, read_version(name, version))

    async def model_metadata(self, name: str, version: str) -> Json:
        spec = (await self.route(name, version)).model.spec
        versions = [spec.version] if version else sorted(self._directory.published[spec.name])
        signature = spec.signature

        def describe(tensors: dict[str, Declared]) -> list[Json]:
            return [
                {"name": each.name, "datatype": each.datatype, "shape": signature.full_shape(each)}
                for each in tensors.values()
            ]

        return {
            "name": name,
            "versions": list(map(str, versions)),
            "platform": spec.config["platform"] or spec.config["backend"],
            "inputs": describe(signature.inputs),
            "outputs": describe(signature.outputs),
        }

    async def model_config(self, name: str, version: str) -> Json:
        route = await self.route(name, version)
        policy = {"decoupled": route.pipeline.behaviour.is_decoupled}
        return route.model.spec.config | {"model_transaction_policy": policy}

    async def model_statistics(self, name: str, version: str) -> Json:
        await self._directory.wait_until_started()
        models = self._directory.every_model()
        if name:
            asked = self._directory.find(name, read_version(name, version)).model
            versions = self._directory.published[asked.spec.name]
            models = [asked] if version else list(versions.values())
        return {"model_stats": list(map(statistics, models))}

    async def index(self, *, only_ready: bool) -> list[Json]:
        rows = await self._directory.supervisor.call(Index())
        return [row for row in rows if not only_ready or row.get("state") == "READY"]

    async def load(self, name: str, parameters: Json) -> None:
        config = parameters.pop("config", None)
        for other in parameters:
            advice = "Copy files into the repository" if other[:5] == "file:" else "Leave it out"
            raise UnsupportedError(f"The parameter {quoted(other)} is not supported. {advice}.")
        if not isinstance(config, str | None):
            raise _check.refuse("config", "a string of JSON", config)
        await self._directory.supervisor.call(Load(name, config))

    async def unload(self, name: str, parameters: Json) -> None:
        with_steps = _check.flag("unload_dependents", parameters.pop("unload_dependents", False))
        for other in parameters:
            raise UnsupportedError(f"The parameter {quoted(other)} is not supported. Leave it out.")
        await self._directory.supervisor.call(Unload(name, with_steps))

    async def infer(
        self,
        route: Route,
        caller: Caller,
        version: str,
        request: InferRequest,
        mode: Mode,
        open_reply: OpenReply,
    ) -> None:
        """`route` is what the name meant on arrival. A swap of versions may change that."""
        arrival, name = perf_counter(), route.pipeline.signature.model
        if request.id:
            caller = caller._replace(request_id=request_id_from(request.id))
        try:
            rows, wanted = _read(route, request, mode)
            timeout_seconds, headers = self._read_parameters(route, request, rows)
            priority = _read_priority(route, request)
        except RequestError as error:
            count_failure(route, error, arrival)
            raise
        if any(row.scalar("stop") for row in rows):
            if not request.id:
                raise RequestError("A request id must be provided for request cancellation")
            await self._directory.supervisor.call(Stop(name, request.id, caller.tenant.name))
            return await open_reply(route.pipeline.response_head(request), headers)([], True)

        def find() -> Route:
            return self._directory.find(name, read_version(name, version))

        with (
            self._stoppable((name, request.id, caller.tenant.name)) as stopped,
            await self._directory.admit(find, caller, arrival, timeout_seconds) as ticket,
        ):
            if ticket.route.model is not route.model:
                rows, wanted = _read(ticket.route, request, mode)
            ticket.batch_size = len(rows)
            pipeline = ticket.route.pipeline
            send = open_reply(pipeline.response_head(request), headers)
            size_bytes = sum(row.size_bytes() for row in rows)
            if ticket.route.engine is None:
                outputs = await compute(lambda: run_step(pipeline, rows, wanted), size_bytes)
                return await send(outputs, True)
            inference = await self._submit(ticket, rows, arrival, priority, size_bytes)
            stopped.add_done_callback(lambda _: ticket.cancel())
            is_whole = mode is not Mode.STREAM or not pipeline.behaviour.is_decoupled
            facts = Facts(ticket.info.capacity.page_size, ticket.info.vocab_size, ticket.start_time)
            try:
                await inference.respond(wanted, facts, send, is_whole=is_whole)
            finally:
                ticket.output_seconds = inference.output_seconds

    async def _submit(
        self, ticket: Ticket, rows: list[Row], arrival: float, priority: int, size_bytes: int
    ) -> Inference:
        pipeline, tenant = ticket.route.pipeline, ticket.caller.tenant
        adapter_of = partial(task_adapter, self._directory.folder, ticket.route, tenant)
        read = partial(read_prompts, rows, pipeline, ticket.info, adapter_of)
        is_slow = any(row.scalar(GUIDE) or row.array("lora_weights") is not None for row in rows)
        senders = [sender_for(tenant, priority, row.scalar("cache_salt")) for row in rows]
        prompts = await compute(read, size_bytes, is_slow=is_slow)
        inference = Inference(pipeline, prompts, ticket.client, arrival, senders)
        ticket.follow(inference.streams)
        return inference

    def _read_parameters(
        self, route: Route, request: InferRequest, rows: list[Row]
    ) -> tuple[float, dict[str, str]]:
        timeout_us = _check.integer("timeout", request.parameters.get("timeout", 0), 0, 2**64)
        may_time_out = route.engine and route.engine.spec.queue.allows_shorter_timeout
        used = ("timeout", *_MET_PARAMETERS) if may_time_out else _MET_PARAMETERS
        unused = [
            name
            for name, value in request.parameters.items()
            if name not in used and (value or name not in _IDLE_PARAMETERS)
        ]
        if any(row.scalar(f"{GUIDE}_type") and row.words("stop_words") for row in rows):
            unused.append("stop")  # It could only cut a grammar's output short.
        unused += [name for name in _IDLE_INPUTS if any(row.scalar(name) for row in rows)]
        reason = f"{quoted(route.model.spec.name)} declares no such input, or has no use for it"
        return timeout_us / 1e6, self._unused_fields.report(unused, reason)

    @contextlib.contextmanager
    def _stoppable(self, key: tuple[str, str, str]) -> Iterator[asyncio.Future[None]]:
        stopped: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        table = self._directory.stoppable
        table.setdefault(key, set()).add(stopped)
        try:
            yield stopped
        finally:
            table[key].remove(stopped)
            if not table[key]:
                del table[key]


def _read(route: Route, request: InferRequest, mode: Mode) -> tuple[list[Row], list[Declared]]:
    pipeline = route.pipeline
    if mode is Mode.INFER and not pipeline.behaviour.allows_infer:
        raise UnsupportedError(
            "This end point doesn't support models with decoupled transaction policy. "
            "Use generate, generate_stream or gRPC's ModelStreamInfer."
        )
    rows = pipeline.signature.read(request, has_hook=pipeline.has_hook)
    if any(row.scalar("stream") for row in rows):
        if not pipeline.behaviour.is_decoupled:
            raise RequestError(
                "Streaming is only supported if model is deployed using decoupled mode. "
                "Set model_transaction_policy { decoupled: true } in its config."
            )
        if mode is not Mode.STREAM:
            raise RequestError(
                "This call expects model to produce exactly 1 response. To stream, use "
                "generate_stream or gRPC's ModelStreamInfer."
            )
    return rows, pipeline.signature.wanted_outputs(request)


def _read_priority(route: Route, request: InferRequest) -> int:
    """Triton's levels start at 1, the highest, and 0 stands for the model's default."""
    level = _check.integer("priority", request.parameters.get("priority", 0), 0, 2**64)
    usual = route.engine.spec.queue.default_priority_level if route.engine else 0
    return min(level, MAX_PRIORITY) - (usual or MAX_PRIORITY + 1) if level else 0
