"""A front end's copy of what is being served. Every request finds its model here."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any
from weakref import WeakValueDictionary

from stoker.core.checks import quoted
from stoker.core.errors import EngineError, RequestError
from stoker.core.lora import Adapter, LoRARequest, RoutedLoRARequest
from stoker.core.status import EngineInfo
from stoker.engine.wire import Beat, CheckAdapter, Wiring
from stoker.protocols.job import UnknownModelError
from stoker.protocols.refusals import QueueError
from stoker.server.access.caller import Caller
from stoker.server.access.quotas import Quotas
from stoker.server.metrics import counters as columns
from stoker.server.metrics.counters import Counters
from stoker.server.models import tickets
from stoker.server.models.control import (
    AdaptersInUse,
    Call,
    Link,
    Lose,
    Prepare,
    Publish,
    Release,
    SetAdapters,
    Stop,
)
from stoker.server.models.loaded import LoadedModel, Route
from stoker.server.models.queues import Deadlines, check_queue, queue_deadline
from stoker.server.models.replica import Replica
from stoker.server.models.specs import ModelSpec
from stoker.server.models.tickets import Ticket
from stoker.server.recorder import Recorder
from stoker.server.settings import ServerSettings
from stoker.text.model_text import ModelText


class Directory:
    def __init__(self, settings: ServerSettings, index: int) -> None:
        self.supervisor = Link(self._obey)
        self.published: dict[str, dict[int, LoadedModel]] = {}  # By name and version.
        self.is_starting = True
        self.adapters: dict[str, LoRARequest] = {}  # Of a lone model, by name.
        self.folder = settings.folder
        self.failure: asyncio.Future[EngineError] = asyncio.get_running_loop().create_future()
        # Open requests, by model, the id that their client gave, and tenant.
        self.stoppable: dict[tuple[str, str, str], set[asyncio.Future[None]]] = {}
        self._settings = settings
        self._index = index
        self._has_loaded_all = False
        self._hub_problem: str | None = None
        self._quotas = Quotas(settings)
        self._recorder = Recorder(settings.options)
        self._models: dict[int, LoadedModel] = {}  # Also those that are loading or draining.
        self._replicas: dict[int, Replica] = {}
        self._routes: dict[tuple[str, int | None], Route] = {}
        self._texts: WeakValueDictionary[object, ModelText] = WeakValueDictionary()
        self._changed = asyncio.Event()

    @property
    def is_ready(self) -> bool:
        return self.why_not_ready() is None

    def why_not_ready(self) -> str | None:
        if self.failure.done():
            return str(self.failure.result())
        if self.is_starting:
            return "The model is still loading."
        if not self._has_loaded_all:
            return "A model or one of its steps is not loaded. The server's log has the cause."
        if any(model.replicas and not model.working_replicas for model in self.every_model()):
            return "An engine has died, and is being started again."
        return self._hub_problem or self.why_not_live()

    def why_not_live(self) -> str | None:
        limit = self._settings.options.limits.max_step_seconds
        is_stuck = bool(self.silent_engine_ids())
        return f"An engine has made no progress for {limit:g} seconds." if is_stuck else None

    def silent_engine_ids(self) -> list[int]:
        """Once it has loaded, even an idle engine is heard from twice a second."""
        since = perf_counter() - self._settings.options.limits.max_step_seconds
        return [
            engine_id
            for engine_id, replica in self._replicas.items()
            if (client := replica.client).info
            and not client.failure.done()
            and client.last_heard_time < since
        ]

    async def check_adapter(self, name: str, adapter: Adapter) -> None:
        """Has a lone model's engine read the tensors."""
        replica = next(x for x in reversed(self._replicas.values()))
        try:
            await replica.client.ask(CheckAdapter(adapter))
        except RequestError as error:
            raise RequestError(f"The adapter {quoted(name)} cannot be used. {error}") from None

    def every_model(self) -> list[LoadedModel]:
        return [model for versions in self.published.values() for model in versions.values()]

    def find(self, name: str, version: int | None = None) -> Route:
        if (name, version) not in self._routes:
            adapter = self.adapters.get(name)
            model = self._find_one("ensemble" if adapter else name, version)
            try:
                steps = [self._find_one(step.name, step.version) for step in model.spec.steps]
            except UnknownModelError as error:
                raise EngineError(f"A step of {quoted(name)} is not loaded. {error}") from None
            self._routes[name, version] = Route([model, *steps], adapter)
        return self._routes[name, version]

    async def wait_until_started(self) -> None:
        while self.is_starting and not self.failure.done():
            await self._changed.wait()
        self.raise_if_failed()

    async def admit(
        self,
        find: Callable[[], Route],
        caller: Caller,
        arrival: float,
        timeout_seconds: float = 0.0,
        deadline_seconds: float | None = None,
        *,
        is_routed: bool = False,
    ) -> Ticket:
        """Waits for start-up, and while the model's engine is being replaced.

        A routed request has passed the limits of its router's queue, which knows its tenant.
        """
        await self.wait_until_started()
        route, limits, tenant = find(), self._settings.options.limits, caller.tenant
        deadlines = Deadlines(None, deadline_seconds and arrival + deadline_seconds)
        try:
            if route.engine and not is_routed:
                size = route.engine.spec.queue.max_size or limits.max_queue_size
                if not self._quotas.is_light(tenant, size):
                    check_queue(route.engine, size)
                to_start = queue_deadline(route.engine, limits, arrival, timeout_seconds)
                deadlines = deadlines._replace(to_start=to_start)
            self._quotas.enter(tenant)
        except QueueError as error:
            tickets.count_failure(route, error, arrival)
            raise
        try:
            while route.engine and (route.engine.is_held or not route.engine.working_replicas):
                await self._wait_for_change(route.engine.counters, deadlines)
                route = find()
        except BaseException as error:
            self._quotas.leave(tenant)
            tickets.count_failure(route, error, arrival)
            raise
        return Ticket(route, caller, arrival, deadlines, self._quotas, self._recorder)

    def raise_if_failed(self) -> None:
        if self.failure.done():
            raise EngineError(str(self.failure.result()))

    def fail(self, message: str) -> None:
        """Ends every open request with this error, and refuses new ones."""
        if not self.failure.done():
            self.failure.set_result(EngineError(message))
            for replica in self._replicas.values():
                replica.client.fail(message)
            self._changed.set()

    def close(self) -> None:
        self._recorder.close()
        while self._replicas:
            self._replicas.popitem()[1].client.close()

    def _find_one(self, name: str, version: int | None) -> LoadedModel:
        if not (versions := self.published.get(name)):
            raise UnknownModelError(f"Request for unknown model: {quoted(name)} is not found")
        if version is not None and version not in versions:
            raise UnknownModelError(
                f"Request for unknown model: {quoted(name)} version {version} is not found"
            )
        return versions[max(versions) if version is None else version]

    async def _wait_for_change(self, counters: Counters, deadlines: Deadlines) -> None:
        deadline = min(filter(None, deadlines), default=None)
        counters.add(columns.HELD)
        try:
            async with asyncio.timeout(deadline and deadline - perf_counter()):
                await self._changed.wait()
        except TimeoutError:
            raise deadlines.error_at(deadline) from None
        finally:
            counters.add(columns.HELD, -1)
        self.raise_if_failed()

    async def _obey(self, call: Call) -> Any:
        match call:
            case Prepare():
                return await self._prepare(call)
            case Publish():
                self._publish(call)
            case Release():
                await self._release(call.id)
            case Stop():
                for stopped in self.stoppable.get((call.model, call.request_id, call.tenant), ()):
                    if not stopped.done():
                        stopped.set_result(None)
            case SetAdapters():
                self._set_adapters(call.folders)
            case AdaptersInUse():
                return self._adapters_in_use()
            case Lose() if replica := self._replicas.get(call.engine_id):
                replica.client.fail(call.message)
        return None

    def _set_adapters(self, folders: dict[str, str | None]) -> None:
        self._routes = {}
        for name, folder in folders.items():
            if folder is None:
                self.adapters.pop(name, None)
            else:
                self.adapters[name] = LoRARequest(name, 0, folder)

    def _follow_hub(self, beat: Beat) -> None:
        self._hub_problem = beat.problem
        if beat.adapter_names != list(self.adapters) and not beat.problem:
            self.adapters = {name: RoutedLoRARequest(name, 0, name) for name in beat.adapter_names}
            self._routes = {}

    def _adapters_in_use(self) -> set[tuple[str, str, bool]]:
        return {
            (model.spec.name, name, follower.has_started)
            for model in self.every_model()
            for replica in model.replicas
            for follower in set(replica.followers.values())
            for name in follower.adapter_names()
        }

    async def _prepare(self, call: Prepare) -> list[EngineInfo]:
        spec, settings = call.spec, self._settings
        model = LoadedModel(spec, Counters(Path(call.counters_path), self._index))
        self._models[call.id] = model
        if spec.text is None:
            return []
        text = await self._load_text(spec)
        self.raise_if_failed()
        if call.id not in self._models:  # Another front end has failed to prepare it.
            return []
        model.set_text(text)
        for engine_id, config in zip(call.engine_ids, spec.replicas, strict=True):
            if engine_id not in self._replicas:
                wiring = Wiring(settings.folder, settings.num_frontends, engine_id)
                self._replicas[engine_id] = Replica(
                    wiring, self._index, config, text, model.counters
                )
                if settings.options.router:
                    self._replicas[engine_id].client.on_beat = self._follow_hub
            model.replicas.append(self._replicas[engine_id])
        infos = [await replica.client.wait_until_ready() for replica in model.replicas]
        model.info = infos[0] if infos else None
        return infos

    async def _load_text(self, spec: ModelSpec) -> ModelText:
        assert spec.text is not None
        key = spec.text, spec.files_stamp
        text = self._texts.get(key) or await asyncio.to_thread(ModelText, spec.text)
        return self._texts.setdefault(key, text)

    def _publish(self, call: Publish) -> None:
        self.published, self._routes = {}, {}
        for model_id, load_seconds in call.load_seconds.items():
            model = self._models[model_id]
            model.load_seconds, model.is_held = load_seconds, model_id in call.held_ids
            self.published.setdefault(model.spec.name, {})[model.spec.version] = model
        self.is_starting, self._has_loaded_all = call.is_starting, call.is_ready
        if not self.failure.done():
            self._changed.set()
            self._changed = asyncio.Event()

    async def _release(self, model_id: int) -> None:
        model = self._models[model_id]
        while model.num_users:
            model.is_idle.clear()
            await model.is_idle.wait()
        del self._models[model_id]  # A held one stays published, without its engines.
        replicas, model.replicas = model.replicas, []
        for replica in replicas:
            if not any(replica in other.replicas for other in self._models.values()):
                self._replicas.pop(replica.id, None)
                replica.client.fail("The model has been unloaded.")
                replica.client.close()
