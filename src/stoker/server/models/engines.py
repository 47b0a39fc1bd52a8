"""The supervisor's engine processes. This module is light, so that one can start before imports."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from stoker.core.config import EngineConfig
from stoker.core.status import EngineInfo
from stoker.engine.children import Child, describe_exit, on_exit, start_child, stop_children
from stoker.engine.process import start_engine_process
from stoker.engine.wire import Batching, Wiring
from stoker.server.settings import ServerSettings

EXIT_SECONDS = 3.0


@dataclass(eq=False)
class EngineProcess:
    id: int
    config: EngineConfig
    child: Child
    info: EngineInfo | None = None  # Set once it has loaded.
    key: object = None  # A reload with the same key keeps the process.
    num_users: int = 0
    _cause: str | None = None

    def kill(self, cause: str) -> None:
        self._cause = cause
        self.child.kill()

    def watch(self, on_death: Callable[["EngineProcess"], None]) -> None:
        """Reports an exit that nobody asked for. Afterwards, `death` holds the same message."""
        self.death: asyncio.Future[str] = asyncio.get_running_loop().create_future()

        def report(status: int) -> None:
            self.death.set_result(f"The engine's process {self._cause or describe_exit(status)}.")
            if self.num_users and self.info:
                on_death(self)

        on_exit(self.child, report)


class EnginePool:
    def __init__(self, settings: ServerSettings) -> None:
        self.engines: list[EngineProcess] = []
        self._settings, self._folder = settings, settings.folder
        self._ids = itertools.count()

    def start(self, config: EngineConfig, batching: Batching) -> EngineProcess:
        wiring = Wiring(self._folder, self._settings.num_frontends, next(self._ids))
        if self._settings.options.router:
            arguments = str(self._settings.path), str(wiring.engine_id)
            child = start_child("stoker.server.router.hub", *arguments)
        else:
            child = start_engine_process(config, wiring, batching)
        self.engines.append(EngineProcess(wiring.engine_id, config, child))
        return self.engines[-1]

    def find_unused(self, config: EngineConfig) -> EngineProcess | None:
        """One that was started ahead of its model."""
        return next((e for e in self.engines if e.key is None and e.config == config), None)

    async def release(self, engine: EngineProcess) -> None:
        """After its last user, returns once its memory is free."""
        engine.num_users -= 1
        if not engine.num_users:
            engine.child.kill()  # Closing its input would tell it that the whole server has gone.
            await asyncio.shield(engine.death)
            stop_children([engine.child], timeout=EXIT_SECONDS)
            self.engines.remove(engine)
            for path in Path(self._folder).glob(f"{engine.id}-*"):
                path.unlink()
