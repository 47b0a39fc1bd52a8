"""A batch's engine. It is a child process, so no row's text can stall it."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import Protocol

from stoker.api.client import EngineClient
from stoker.core.config import EngineConfig
from stoker.engine.children import describe_exit, on_exit, stop_children
from stoker.engine.process import start_engine_process
from stoker.engine.wire import Wiring, private_folder
from stoker.protocols.job import Json, ServedModel
from stoker.text.model_text import ModelText
from stoker.tools.batch.feeding import feed
from stoker.tools.batch.requests import RowDefaults, RowTranslator
from stoker.tools.batch.rows import Row

_ENGINE_EXIT_SECONDS = 3.0


class RunRows(Protocol):
    async def __call__(self, rows: Iterator[Row], *, record: Callable[[Json], None]) -> None: ...


@contextlib.asynccontextmanager
async def running_engine(
    config: EngineConfig,
    text: ModelText,
    defaults: RowDefaults,
) -> AsyncIterator[RunRows]:
    """Once the model has loaded, gives a function that runs rows on it."""
    with private_folder() as folder:
        wiring = Wiring(folder, 1)
        engine = start_engine_process(config, wiring)
        try:
            with contextlib.closing(
                EngineClient(wiring, 0, config, text, lambda _: None)
            ) as client:
                on_exit(engine, lambda x: client.fail(f"The engine's process {describe_exit(x)}."))
                model = ServedModel.of(config.model, text, await client.wait_until_ready())
                yield partial(feed, translator=RowTranslator(model, defaults), client=client)
        finally:
            stop_children([engine], timeout=_ENGINE_EXIT_SECONDS)
