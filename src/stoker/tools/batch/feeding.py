"""Keeps an engine busy with a file's rows, holding only a window of them in memory."""

import asyncio
from collections.abc import Callable, Iterator
from time import perf_counter

from stoker.api.client import EngineClient
from stoker.core.errors import OutputError, RequestError
from stoker.core.images import ImagePrompt
from stoker.protocols.job import Job, Json
from stoker.tools.batch.requests import RowTranslator, failure, success
from stoker.tools.batch.rows import Row

WINDOW_ROWS = 4096
_WINDOW_CHARACTERS = 2**23
_IMAGE_BYTES_AS_A_CHARACTER = 32  # So a window's pixels come to 256 MiB.

_Prepared = tuple[Row, Job | RequestError]


async def feed(
    rows: Iterator[Row],
    translator: RowTranslator,
    client: EngineClient,
    record: Callable[[Json], None],
) -> None:
    """Calls `record` once for each row, as it ends."""
    info = await client.wait_until_ready()
    # Enough waiting that the scheduler can always fill a step.
    room = asyncio.Semaphore(2 * info.num_slots + 16)

    async def run(row: Row, job: Job | RequestError) -> None:
        try:
            if isinstance(job, RequestError):
                raise job
            streams = job.start(client, perf_counter(), streaming=False)
            record(success(row, job.reply.whole([await stream.read() for stream in streams])))
        except RequestError as error:
            record(failure(row, error))
        except OutputError as error:
            record(failure(row, RequestError(str(error))))
        finally:
            room.release()

    def read_ahead() -> asyncio.Future[list[_Prepared]]:
        return asyncio.get_running_loop().run_in_executor(None, _next_window, rows, translator)

    try:
        async with asyncio.TaskGroup() as group:
            upcoming = read_ahead()
            while window := await upcoming:
                upcoming = read_ahead()
                while window:
                    await room.acquire()
                    group.create_task(run(*window.pop()))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


def _next_window(rows: Iterator[Row], translator: RowTranslator) -> list[_Prepared]:
    """Sorted, last first, so that prompts with a common prefix run while it is in the cache."""
    window: list[_Prepared] = []
    size = 0
    for row in rows:
        try:
            window.append((row, translator.prepare(row)))
        except RequestError as error:
            window.append((row, error.with_traceback(None)))
        size += row.size + _image_bytes(window[-1][1]) // _IMAGE_BYTES_AS_A_CHARACTER
        if len(window) >= WINDOW_ROWS or size >= _WINDOW_CHARACTERS:
            break
    return sorted(window, key=_sort_key)[::-1]


def _image_bytes(job: Job | RequestError) -> int:
    prompts = job.prompts if isinstance(job, Job) else ()
    return sum(
        len(x.pixels) for each in prompts if isinstance(each, ImagePrompt) for x in each.images
    )


def _sort_key(prepared: _Prepared) -> list[int]:
    _, job = prepared
    prompt = job.prompts[0] if isinstance(job, Job) else []
    # A row's own ids have not been checked yet.
    return prompt if isinstance(prompt, list) and set(map(type, prompt)) == {int} else []
