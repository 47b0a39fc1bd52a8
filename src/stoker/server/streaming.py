"""Sends a reply as server-sent events.

There is one write for each wake-up, so tokens that arrive while a client is behind share an event.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from aiohttp import web

from stoker.api.client import TextStream
from stoker.core.errors import EngineError
from stoker.protocols.job import Reply

EVENT_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Or nginx would hold the events back.
}

_Write = Callable[[bytes], Awaitable[None]]


async def send_events(
    request: web.Request,
    streams: Sequence[TextStream],
    reply: Reply,
    headers: dict[str, str],
    *,
    may_be_refused: bool,
) -> web.StreamResponse:
    """If the engine may yet refuse it, the status waits for the first token."""
    if may_be_refused:
        await streams[0].wait_until_begun()
    response = web.StreamResponse(headers=EVENT_HEADERS | headers)
    try:
        await response.prepare(request)
        try:
            if len(streams) == 1:
                last = await _relay(streams[0], 0, reply, response.write)
            else:
                last = await _relay_all(streams, reply, response.write)
            last += reply.closing_events()
        except EngineError as error:
            last = reply.error_events(str(error))
        await response.write_eof(last)
    except ConnectionError:
        pass  # The client has left, and closing the streams cancels its requests.
    return response


async def _relay(stream: TextStream, index: int, reply: Reply, write: _Write) -> bytes:
    """Returns the last events unsent, so that they can share a write with what follows."""
    # Held for the first token, or load generators would time these instead.
    pending = reply.first_events(index)
    text = await stream.read()
    while not stream.ended:
        if events := reply.events(index, text):
            await write(pending + events)
            pending = b""
        text = await stream.read()
    return pending + reply.last_events(index, text)


async def _relay_all(streams: Sequence[TextStream], reply: Reply, write: _Write) -> bytes:
    lock = asyncio.Lock()

    async def write_in_turn(events: bytes) -> None:
        async with lock:
            await write(events)

    async def relay(index: int) -> None:
        await write_in_turn(await _relay(streams[index], index, reply, write_in_turn))

    try:
        async with asyncio.TaskGroup() as group:
            for index in range(len(streams)):
                group.create_task(relay(index))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return b""
