"""Spreads a batch's rows over a Ray cluster, in parcels, with an engine in each of Ray's actors.

Ray runs a lost actor's parcels again, so a result may come twice. Only the driver reads the input
and writes the output.
"""

import asyncio
import contextlib
import itertools
import logging
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import pyarrow
import ray

from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError, EngineError, StokerError
from stoker.engine.ranks.launchers import layout_of
from stoker.protocols.job import Json
from stoker.text.model_text import ModelText, TextSource
from stoker.tools.batch.local import RunRows, running_engine
from stoker.tools.batch.requests import RowDefaults
from stoker.tools.batch.rows import Row

logger = logging.getLogger(__name__)

_MAX_PARCEL_ROWS, _MAX_PARCEL_CHARACTERS = 2048, 2**23
_LEAST_PARCELS_EACH = 8  # So that no worker is left with a long tail.
_PARCELS_AT_ONCE = 2  # So that an engine's batch stays full as one ends.
_MAX_ENGINE_DEATHS = 3


@dataclass(frozen=True)
class Setup:
    """What a worker needs to run rows."""

    config: EngineConfig
    defaults: RowDefaults
    tokenizer: str | None
    chat_template: str | None


def run_on_ray(
    address: str,
    num_workers: int | None,
    setup: Setup,
    rows: Iterator[Row],
    num_rows: int,
    record: Callable[[Json], None],
) -> None:
    try:
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot reach Ray at {address}: {error}") from None
    try:
        num_workers, num_gpus = _size_pool(setup.config, num_workers)
        logger.info("Running on %d of Ray's workers, with %d GPUs each.", num_workers, num_gpus)
        size = min(-(-num_rows // (num_workers * _LEAST_PARCELS_EACH)), _MAX_PARCEL_ROWS)
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        results = ray.data.from_arrow_refs(list(_put_parcels(rows, size))).map_batches(
            _Actor,
            fn_constructor_args=(setup,),
            batch_size=None,
            batch_format="pyarrow",
            num_gpus=num_gpus,
            num_cpus=1,
            scheduling_strategy="SPREAD",
            compute=ray.data.ActorPoolStrategy(
                size=num_workers,
                max_concurrent_calls_per_actor=_PARCELS_AT_ONCE,
                max_tasks_in_flight_per_actor=_PARCELS_AT_ONCE,
                enable_true_multi_threading=True,
            ),
        )
        for table in results.iter_batches(batch_size=None, batch_format="pyarrow"):
            for parcel in table.to_pylist():
                if parcel["error"]:
                    raise EngineError(f"One of Ray's workers cannot go on. {parcel['error']}")
                for result in msgspec.json.decode(parcel["results"]):
                    record(result)
    except ray.exceptions.RayError as error:
        raise EngineError(f"Ray has failed, and the same command resumes: {error}") from None
    finally:
        ray.shutdown()


def _size_pool(config: EngineConfig, wanted: int | None) -> tuple[int, int]:
    """The number of workers, and the GPUs that each takes."""
    resources = ray.cluster_resources()
    has_gpus = config.device != "cpu" and (resources.get("GPU") or config.device != "auto")
    num_gpus = layout_of(config).world_size if has_gpus else 0
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    room = [min(x.get("CPU", 0), x.get("GPU", 0) // num_gpus if num_gpus else 1e9) for x in nodes]
    if (most := int(sum(room))) < (wanted or 1):
        needs = f"a CPU and {num_gpus} GPUs on one node" if num_gpus else "a CPU"
        raise ConfigError(
            f"Ray's cluster has room for {most} workers, each of which needs {needs}."
        )
    return wanted or (most if num_gpus else sum(map(bool, room))), num_gpus


def _put_parcels(rows: Iterator[Row], size: int) -> Iterator[Any]:
    """Ray's store spills to disk, so the driver's memory stays flat."""
    for first in rows:
        parcel, num_characters = [first], first.size
        for row in itertools.islice(rows, size - 1):
            parcel.append(row)
            if (num_characters := num_characters + row.size) >= _MAX_PARCEL_CHARACTERS:
                break
        yield ray.put(pyarrow.table({"rows": [msgspec.json.encode(parcel)]}))


class _Actor:
    """Ray calls it on several threads. The engine belongs to an event loop on another."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._loop = setup, asyncio.new_event_loop()
        self._stack, self._starting = contextlib.AsyncExitStack(), asyncio.Lock()
        self._engine: RunRows | None = None
        self._num_deaths = 0
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def __call__(self, table: Any) -> Any:
        parcels = (msgspec.json.decode(x, type=list[Row]) for x in table["rows"].to_pylist())
        running = self._run(list(itertools.chain(*parcels)))
        try:
            results, error = asyncio.run_coroutine_threadsafe(running, self._loop).result(), ""
        except StokerError as failure:  # Ray would bury its message in a traceback.
            results, error = [], str(failure)
        return pyarrow.table({"results": [msgspec.json.encode(results)], "error": [error]})

    async def _run(self, rows: list[Row]) -> list[Json]:
        results: list[Json] = []
        while True:
            engine, done = await self._current_engine(), {each["line"] for each in results}
            try:
                await engine((row for row in rows if row.line not in done), record=results.append)
                return results
            except EngineError:
                if engine is self._engine:
                    self._engine, self._num_deaths = None, self._num_deaths + 1
                if self._num_deaths > _MAX_ENGINE_DEATHS:
                    raise

    async def _current_engine(self) -> RunRows:
        async with self._starting:
            if self._engine is None:
                await self._stack.aclose()
                config, setup = self._setup.config, self._setup
                source = TextSource.resolve(
                    config.model,
                    config.revision,
                    tokenizer=setup.tokenizer,
                    chat_template=setup.chat_template,
                    media=config.media_access,
                )
                opening = running_engine(config, ModelText(source), setup.defaults)
                self._engine = await self._stack.enter_async_context(opening)
            return self._engine
