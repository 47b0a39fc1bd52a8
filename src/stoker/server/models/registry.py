"""Decides which models are loaded: at start-up, on request, and as the repository changes."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from itertools import pairwise
from pathlib import Path
from time import monotonic
from typing import Any

from stoker.core.checks import quoted
from stoker.core.errors import EngineError, ModelError, StokerError
from stoker.protocols.job import Json
from stoker.server.models.control import AdaptersInUse, Call, Index, Load, SetAdapters, Stop, Unload
from stoker.server.models.deployment import Deployment
from stoker.server.models.specs import ModelSpec, Source
from stoker.server.settings import RepositoryOptions
from stoker.text.tokenizer import have_same_tokens

logger = logging.getLogger(__name__)

_SETTLING_SECONDS = 1.0
_RESTART_WINDOW_SECONDS = 600

_Reading = list[ModelSpec] | StokerError


class Registry:
    def __init__(self, source: Source, deployment: Deployment, options: RepositoryOptions) -> None:
        self._source = source
        self._deployment = deployment
        self._options = options
        self._has_repository = bool(options.folders)
        self._lock = asyncio.Lock()
        self._stamps: dict[str, str] = {}
        self._required: set[str] = set()  # The server is ready when these are.
        self._loading: dict[str, list[int]] = {}
        self._reasons: dict[str, str] = {}  # Why a model is not being served.
        self._failed_engines: set[str] = set()  # Too slow to try again unless they change.
        self._unloaded: dict[str, list[int]] = {}

    async def start(self, finish_loading: Callable[[], Awaitable[None]]) -> None:
        """Raises `StokerError` if the server should not go on."""
        options = self._options
        async with self._lock:
            names = options.first_models
            if options.control_mode != "explicit" or "*" in names:
                names = await asyncio.to_thread(self._source.names)
            if options.control_mode == "poll":
                self._stamps = await asyncio.to_thread(self._read_stamps)
            self._required = set(names)
            await self._load(names, stops_at_error=options.exits_on_error)
            await finish_loading()
            self._deployment.is_starting = False
            await self._publish_readiness()

    def describe(self) -> str:
        names = [name for name, entries in self._deployment.serving.items() if entries]
        return ", ".join(sorted(names)) or "no model yet"

    async def poll(self) -> None:
        while self._options.control_mode == "poll":
            await asyncio.sleep(self._options.poll_seconds)
            try:
                await self._poll_once()
            except StokerError as error:  # A folder that cannot be read must not unload anything.
                logger.error("%s", error)

    async def restart_engines(self, max_restarts: int, is_leaving: Callable[[], bool]) -> None:
        """Runs for ever, or raises `EngineError` once engines have died too often."""
        times: deque[float] = deque()
        while True:
            engine = await self._deployment.deaths.get()
            cause = engine.death.result()
            async with self._lock:
                while not is_leaving() and (entries := self._deployment.entries_on(engine)):
                    while times and times[0] < monotonic() - _RESTART_WINDOW_SECONDS:
                        times.popleft()
                    if len(times) >= max_restarts:
                        limit = f" --max-restarts allows {max_restarts} in ten minutes."
                        raise EngineError(cause + limit)
                    times.append(monotonic())
                    logger.error("%s Starting it again.", cause)
                    try:
                        await self._deployment.revive(entries[0])
                        logger.info("The engine is running again.")
                    except ModelError as error:
                        cause = f"The engine could not be restarted. {error}"

    async def handle(self, call: Call) -> Any:
        if isinstance(call, Index):
            return self._index(await asyncio.to_thread(self._source.names))
        if isinstance(call, Stop | SetAdapters | AdaptersInUse):
            return await self._deployment.broadcast(call)
        if self._options.control_mode != "explicit":
            raise EngineError(
                "explicit model load / unload is not allowed if polling is enabled or the control "
                "mode is none. It needs --model-repository and --model-control-mode explicit."
            )
        assert isinstance(call, Load | Unload)
        async with self._lock:
            try:
                if isinstance(call, Load):
                    await self._load([call.name], call.config_json, stops_at_error=True)
                else:
                    await self._unload(call.name, with_steps=call.with_steps)
            except StokerError as error:
                logger.error("%s", error)
                raise
            finally:
                await self._publish_readiness()
        return None

    async def _poll_once(self) -> None:
        stamps = await asyncio.to_thread(self._read_stamps)
        if stamps == self._stamps:
            return
        await asyncio.sleep(min(_SETTLING_SECONDS, self._options.poll_seconds))
        again = await asyncio.to_thread(self._read_stamps)  # Files may still be being copied.
        async with self._lock:
            for name in self._stamps.keys() - stamps.keys() - again.keys():
                del self._stamps[name]
                await self._unload(name)
            changed = [n for n, s in stamps.items() if s == again.get(n) != self._stamps.get(n)]
            self._stamps |= {name: stamps[name] for name in changed}
            self._required.update(changed)
            if changed:  # An ensemble that failed for want of a step may work now.
                changed += [name for name in self._reasons if name not in self._failed_engines]
            await self._load(changed, stops_at_error=False)
            await self._publish_readiness()

    def _read_stamps(self) -> dict[str, str]:
        return {name: self._source.stamp(name) for name in self._source.names()}

    async def _load(
        self, names: list[str], config_json: str | None = None, *, stops_at_error: bool
    ) -> None:
        """Every config is read before any weights, so that a mistake shows at once."""
        readings: dict[str, _Reading] = {}
        for name in names:
            await self._read(name, config_json, readings)
        errors = [(name, x) for name, x in readings.items() if isinstance(x, StokerError)]
        for name, error in errors[1:] if self._has_repository else ():
            self._report(name, error, is_fatal=False)  # So that one start shows every mistake.
        for name, error in errors[:1]:
            self._report(name, error, stops_at_error)
        specs = {name: each for name, each in readings.items() if isinstance(each, list)}
        newcomers = (each for name, each in specs.items() if not self._deployment.serving.get(name))
        self._deployment.budgets.share_out([spec for each in newcomers for spec in each])
        for name, versions in sorted(specs.items(), key=lambda item: bool(item[1][0].steps)):
            try:
                await self._install(name, versions)
            except StokerError as failure:
                if versions[0].replicas:
                    self._failed_engines.add(name)
                self._report(name, failure, stops_at_error)

    async def _read(self, name: str, config_json: str | None, found: dict[str, _Reading]) -> None:
        """Also reads the model's steps, unless they are loaded already."""
        if name in found:
            return
        try:
            specs = await asyncio.to_thread(self._source.read, name, config_json)
        except StokerError as error:
            found[name] = error
            return
        found[name] = specs
        for step in specs[0].steps:
            if not self._deployment.serving.get(step.name) and not self._gave_up_on(step.name):
                await self._read(step.name, None, found)

    def _gave_up_on(self, name: str) -> bool:
        return self._options.control_mode == "poll" and name in self._failed_engines

    async def _install(self, name: str, specs: list[ModelSpec]) -> None:
        if missing := self._missing_step(specs[0]):
            raise ModelError(missing)
        coming = self._deployment.changes(name, specs)
        for level, note in dict.fromkeys(note for spec in coming for note in spec.notes):
            logger.log(level, "%s: %s", name, note)
        self._loading[name] = [spec.version for spec in coming]
        try:
            await self._deployment.install(name, specs)
        finally:
            del self._loading[name]
        self._reasons.pop(name, None)
        self._failed_engines.discard(name)
        for spec in coming if self._has_repository else ():
            await self._compare_tokenizers(spec)
            logger.info("Loaded %s, version %d.", name, spec.version)

    async def _compare_tokenizers(self, spec: ModelSpec) -> None:
        """A model that was swapped without its tokenizer_dir would write nonsense, and no error."""
        folders = {
            Path(text.tokenizer_folder): step.name
            for step in spec.steps
            for entry in self._deployment.serving.get(step.name, ())
            if step.version in (None, entry.spec.version)
            if (text := entry.spec.text) and text.tokenizer_folder
        }
        for first, second in pairwise(folders):
            if not await asyncio.to_thread(have_same_tokens, first, second):
                logger.warning(
                    "%s: Its steps %s and %s have different tokenizers, in %s and %s, so its text "
                    "may be nonsense. Check each tokenizer_dir.",
                    *(spec.name, folders[first], folders[second], first, second),
                )

    async def _unload(self, name: str, *, with_steps: bool = False) -> None:
        self._required.discard(name)
        self._reasons.pop(name, None)
        if not (entries := self._deployment.serving.get(name)):
            return
        await self._deployment.install(name, [])
        self._deployment.budgets.forget(name)
        self._unloaded[name] = [entry.spec.version for entry in entries]
        logger.info("Unloaded %s.", name)
        others = (entry for each in self._deployment.serving.values() for entry in each)
        in_use = {step.name for entry in others for step in entry.spec.steps}
        for step in entries[0].spec.steps if with_steps else ():
            if step.name not in in_use:
                await self._unload(step.name)

    def _report(self, name: str, error: StokerError, is_fatal: bool) -> None:
        if not self._has_repository:
            raise error
        if name in self._source.names():  # Other names come from the network, without limit.
            self._reasons[name] = str(error)
        message = f"failed to load {quoted(name)}: {error}"
        if is_fatal:
            raise ModelError(message) from None
        logger.error("%s", message)

    def _missing_step(self, spec: ModelSpec) -> str | None:
        for step in spec.steps:
            entries = self._deployment.serving.get(step.name, [])
            if not any(step.version in (None, entry.spec.version) for entry in entries):
                version = "" if step.version is None else f"version {step.version} of "
                return f"It depends on {version}{quoted(step.name)}, which is not loaded."
        return None

    async def _publish_readiness(self) -> None:
        serving = self._deployment.serving
        self._deployment.is_ready = not self._options.has_strict_readiness or all(
            serving.get(name) and not self._missing_step(serving[name][0].spec)
            for name in self._required
        )
        await self._deployment.publish()

    def _index(self, names: list[str]) -> list[Json]:
        rows: list[Json] = []
        for name in sorted({*names, *(n for n, each in self._deployment.serving.items() if each)}):
            states = dict.fromkeys(self._unloaded.get(name, ()), _state("UNAVAILABLE", "unloaded"))
            for entry in self._deployment.draining.values():
                if entry.spec.name == name:
                    states[entry.spec.version] = _state("UNLOADING")
            states |= dict.fromkeys(self._loading.get(name, ()), _state("LOADING"))
            for entry in self._deployment.serving.get(name, ()):
                missing = self._missing_step(entry.spec)
                states[entry.spec.version] = _state("UNAVAILABLE" if missing else "READY", missing)
            rows += [{"name": name, "version": str(v)} | states[v] for v in sorted(states)]
            if name in self._reasons:
                rows.append({"name": name} | _state("UNAVAILABLE", self._reasons[name]))
            elif not states:
                rows.append({"name": name})
        return rows


def _state(state: str, reason: str | None = None) -> Json:
    return {"state": state, "reason": reason} if reason else {"state": state}
