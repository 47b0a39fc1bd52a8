"""Puts versions of models into service in every front end, and takes them out again.

Its methods must not overlap. A version is unpublished before it drains, so no request is lost.
"""

import asyncio
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import msgspec

from stoker.checkpoint.hub import resolve_model
from stoker.core.config import EngineConfig
from stoker.core.errors import ModelError, StokerError
from stoker.core.status import EngineInfo
from stoker.server.metrics.counters import create_counters
from stoker.server.models.budgets import Budgets
from stoker.server.models.control import Call, Link, Lose, Prepare, Publish, Release
from stoker.server.models.engines import EnginePool, EngineProcess
from stoker.server.models.specs import ModelSpec
from stoker.server.settings import ServerSettings

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Entry:
    id: int
    spec: ModelSpec
    engines: list[EngineProcess]
    load_seconds: float = 0.0
    is_held: bool = False


class Deployment:
    def __init__(self, settings: ServerSettings, pool: EnginePool) -> None:
        self.links: list[Link] = []
        self.budgets = Budgets()
        self.serving: dict[str, list[Entry]] = {}
        self.draining: dict[asyncio.Task[None], Entry] = {}
        self.deaths: asyncio.Queue[EngineProcess] = asyncio.Queue()  # Of engines that had loaded.
        self.is_starting = True
        self.is_ready = False
        self._settings = settings
        self._pool = pool
        self._ids = itertools.count()
        self._counters: dict[tuple[str, int], Path] = {}

    async def broadcast(self, message: Call) -> list[Any]:
        return await asyncio.gather(*(link.call(message) for link in self.links))

    async def publish(self) -> None:
        entries = list(itertools.chain(*self.serving.values()))
        load_seconds = {entry.id: entry.load_seconds for entry in entries}
        held_ids = [entry.id for entry in entries if entry.is_held]
        await self.broadcast(Publish(load_seconds, held_ids, self.is_starting, self.is_ready))

    def changes(self, name: str, specs: Sequence[ModelSpec]) -> list[ModelSpec]:
        """Those that are not being served as they are."""
        current = [entry.spec for entry in self.serving.get(name, [])]
        return [spec for spec in specs if spec not in current]

    async def install(self, name: str, specs: Sequence[ModelSpec]) -> None:
        """Serves exactly these versions. If one cannot load, those before them go on serving."""
        staying = [entry for entry in self.serving.get(name, []) if entry.spec in specs]
        leaving = [entry for entry in self.serving.get(name, []) if entry not in staying]
        coming = self.changes(name, specs)
        if self.draining and not self._fits(coming, leaving):
            await asyncio.wait(self.draining)
        if any(entry.engines for entry in leaving) and not self._fits(coming, leaving):
            return await self._replace_in_turn(name, staying, leaving, coming)
        self.serving[name] = staying + await self._start_all(coming)
        await self.publish()
        for entry in leaving:
            self._drain(entry)

    def entries_on(self, engine: EngineProcess) -> list[Entry]:
        return [each for each in itertools.chain(*self.serving.values()) if engine in each.engines]

    async def revive(self, entry: Entry) -> None:
        """Starts engines in place of those that have died. The others go on serving."""
        (fresh,) = await self._start_all([entry.spec])
        entries = self.serving[entry.spec.name]
        entries[entries.index(entry)] = fresh
        await self.publish()
        self._drain(entry)

    def _on_death(self, engine: EngineProcess) -> None:
        engine.key = "dead"  # So that it is neither reused nor taken for one started ahead.
        for link in self.links:
            link.tell(Lose(engine.id, engine.death.result()))
        self.deaths.put_nowait(engine)

    def _drain(self, entry: Entry) -> None:
        task = asyncio.create_task(self._retire(entry))
        self.draining[task] = entry
        task.add_done_callback(self.draining.pop)

    async def _replace_in_turn(
        self, name: str, staying: list[Entry], leaving: list[Entry], coming: list[ModelSpec]
    ) -> None:
        for config in (each for spec in coming for each in spec.replicas):  # Before requests wait.
            fetch = partial(resolve_model, weights=config.load_format != "dummy")
            await asyncio.to_thread(fetch, config.model, config.revision)
        logger.info("%s: two versions do not fit, so requests wait while they swap.", name)
        for entry in leaving:
            entry.is_held = True
        await self.publish()
        await asyncio.gather(*map(self._retire, leaving))
        entries: list[Entry] = []
        try:
            entries = await self._start_all(coming)
        except StokerError:
            try:
                entries = await self._start_all([entry.spec for entry in leaving])
            except StokerError as error:
                logger.error("%s: the old version cannot be brought back. %s", name, error)
            raise
        finally:
            self.serving[name] = staying + entries
            await self.publish()

    def _fits(self, coming: Sequence[ModelSpec], leaving: Sequence[Entry]) -> bool:
        new = [(s, c) for s in coming for c in s.replicas if not self._reusable(s, c)]
        old = [engine for entry in leaving for engine in entry.engines]
        return self.budgets.fits(new, old, self._pool.engines)

    async def _start_all(self, specs: Sequence[ModelSpec]) -> list[Entry]:
        """One after another, since each engine sizes its cache by the memory that is free."""
        entries = []
        try:
            for spec in specs:
                engines = [self._obtain(spec, config) for config in spec.replicas]
                entries.append(Entry(next(self._ids), spec, engines))
                await self._prepare(entries[-1])
        except StokerError as error:
            await asyncio.gather(*map(self._retire, entries))
            raise ModelError(str(error)) from None
        return entries

    def _reusable(self, spec: ModelSpec, config: EngineConfig) -> EngineProcess | None:
        """Never one that only drains, since some front ends may have let go of it already."""
        entries = (entry for entry in self.serving.get(spec.name, ()) if not entry.is_held)
        engines = (engine for entry in entries for engine in entry.engines)
        return next((engine for engine in engines if engine.key == _key(spec, config)), None)

    def _obtain(self, spec: ModelSpec, config: EngineConfig) -> EngineProcess:
        engine = self._reusable(spec, config)
        if engine is None:
            budgeted = self.budgets.apply(spec.name, config)
            engine = self._pool.find_unused(budgeted) or self._pool.start(budgeted, spec.batching)
            engine.key = _key(spec, config)
            engine.watch(self._on_death)
        engine.num_users += 1
        return engine

    async def _prepare(self, entry: Entry) -> None:
        began, key = perf_counter(), (entry.spec.name, entry.spec.version)
        if key not in self._counters:  # A reload goes on counting where it was.
            self._counters[key] = Path(self._settings.folder, f"counters{entry.id}")
            create_counters(self._counters[key], self._settings.num_frontends)
        engine_ids = [engine.id for engine in entry.engines]
        message = Prepare(entry.id, entry.spec, engine_ids, str(self._counters[key]))
        replies = asyncio.ensure_future(self.broadcast(message))
        deaths = [engine.death for engine in entry.engines]
        try:
            awaited: list[asyncio.Future[Any]] = [replies, *deaths]
            await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
        finally:
            replies.cancel()
        for death in deaths:
            if death.done():
                raise ModelError(death.result())
        infos = msgspec.convert(replies.result()[0], list[EngineInfo])
        for engine, info in zip(entry.engines, infos, strict=True):
            if engine.info is None:
                _report_smaller_cache(entry.spec.name, engine.config, info)
            engine.info = info
        entry.load_seconds = perf_counter() - began

    async def _retire(self, entry: Entry) -> None:
        calls = (link.call(Release(entry.id)) for link in self.links)
        await asyncio.gather(*calls, return_exceptions=True)  # A front end may have left already.
        await asyncio.gather(*map(self._pool.release, entry.engines))


def _report_smaller_cache(name: str, config: EngineConfig, info: EngineInfo) -> None:
    num_tokens = info.capacity.num_pages * info.capacity.page_size
    if (wanted := config.kv_cache_config.max_tokens or 0) > num_tokens:
        sizes = f"{num_tokens:,} tokens, not the {wanted:,} that were asked for"
        logger.warning("%s: the KV cache holds %s.", name, sizes)


def _key(spec: ModelSpec, config: EngineConfig) -> object:
    return spec.name, spec.version, config, spec.text, spec.files_stamp, spec.batching
