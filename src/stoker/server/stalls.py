"""Drops HTTP clients that have stopped reading. A sweep costs less than timing each write."""

import asyncio
import socket
from time import monotonic

from aiohttp import web

_MAX_SWEEP_SECONDS = 5.0


def limit_stalls(listener: socket.socket, max_stall_seconds: float) -> None:
    """The kernel buffers megabytes for a client before a sweep sees any, so it must watch too."""
    if option := getattr(socket, "TCP_USER_TIMEOUT", None):  # Connections inherit it.
        milliseconds = round(min(max_stall_seconds * 1e3, 2**31 - 1))
        listener.setsockopt(socket.IPPROTO_TCP, option, milliseconds)


async def drop_stalled_clients(server: web.Server, max_stall_seconds: float) -> None:
    """Runs for ever. A client has stalled while the bytes that wait for it stay the same."""
    stalled: dict[asyncio.Transport, tuple[int, float]] = {}
    while True:
        await asyncio.sleep(min(max_stall_seconds / 4, _MAX_SWEEP_SECONDS))
        before, stalled, now = stalled, {}, monotonic()
        for connection in server.connections:
            transport = connection.transport
            if (
                transport
                and not transport.is_closing()
                and (size := transport.get_write_buffer_size())
            ):
                last_size, since = before.get(transport, (size, now))
                stalled[transport] = size, since if size == last_size else now
                if now - stalled[transport][1] >= max_stall_seconds:
                    transport.abort()
