"""Calls between the supervisor and a front end, in both directions over one socket."""

import asyncio
import itertools
import logging
import socket
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from msgspec import Struct

from stoker.core.errors import EngineError, ModelError, StokerError
from stoker.server.models.specs import ModelSpec

logger = logging.getLogger(__name__)

SHUTTING_DOWN = "The server is shutting down."


class Prepare(Struct, tag=True):
    """Get ready to serve a model. Answered, once its engines are up, with their `EngineInfo`s."""

    id: int
    spec: ModelSpec
    engine_ids: list[int]
    counters_path: str


class Publish(Struct, tag=True):
    """From now on, new requests go to these."""

    load_seconds: dict[int, float]  # By the ids that `Prepare` gave.
    held_ids: list[int]  # Being replaced. Their requests wait for a later `Publish`.
    is_starting: bool
    is_ready: bool


class Release(Struct, tag=True):
    """Answered once the last request to an unpublished or held model has ended."""

    id: int


class Load(Struct, tag=True):
    name: str
    config_json: str | None = None


class Unload(Struct, tag=True):
    name: str
    with_steps: bool = False


class Index(Struct, tag=True):
    pass


class Stop(Struct, tag=True):
    """Cancels requests by the id that their client gave, in whichever front end has them."""

    model: str
    request_id: str
    tenant: str


class SetAdapters(Struct, tag=True):
    folders: dict[str, str | None]  # By name. None unloads.


class AdaptersInUse(Struct, tag=True):
    """Answered with the adapters of open requests: the engine's model, the name, and if it runs."""


class Lose(Struct, tag=True):
    """An engine has died. Its requests end with this error."""

    engine_id: int
    message: str


class _Result(Struct, tag=True):
    value: Any = None
    error: str | None = None
    is_passing: bool = False  # Whether the same call might work later.


Call = (
    Prepare | Publish | Release | Load | Unload | Index | Stop | SetAdapters | AdaptersInUse | Lose
)

_decode = msgspec.msgpack.Decoder(tuple[int, Call | _Result]).decode


class Link:
    """Calls start in the order in which they were made, and may end in any."""

    def __init__(self, handle: Callable[[Call], Awaitable[Any]]) -> None:
        self._handle = handle
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[_Result]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def open(self, end: socket.socket) -> None:
        self._reader, self._writer = await asyncio.open_unix_connection(sock=end)
        self._spawn(self._listen())

    async def call(self, message: Call) -> Any:
        if self._writer.is_closing():
            raise EngineError(SHUTTING_DOWN)
        number = next(self._numbers)
        self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            self._send(number, message)
            result = await self._waiting[number]
        finally:
            del self._waiting[number]
        if result.error is not None:
            raise (EngineError if result.is_passing else ModelError)(result.error)
        return result.value

    def tell(self, message: Call) -> None:
        """A call whose answer nobody waits for."""
        self._send(next(self._numbers), message)

    def _spawn(self, work: Any) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _send(self, number: int, message: Call | _Result) -> None:
        if not self._writer.is_closing():
            data = msgspec.msgpack.encode((number, message))
            self._writer.write(len(data).to_bytes(4) + data)

    async def _listen(self) -> None:
        try:
            while True:
                size = int.from_bytes(await self._reader.readexactly(4))
                number, message = _decode(await self._reader.readexactly(size))
                if isinstance(message, _Result):
                    self._settle(number, message)
                else:
                    self._spawn(self._answer(number, message))
        except (EOFError, ConnectionError):
            pass
        finally:
            self._writer.close()
            for number in self._waiting:
                self._settle(number, _Result(error=SHUTTING_DOWN, is_passing=True))

    def _settle(self, number: int, result: _Result) -> None:
        if (waiter := self._waiting.get(number)) and not waiter.done():
            waiter.set_result(result)

    async def _answer(self, number: int, message: Call) -> None:
        try:
            result = _Result(await self._handle(message))
        except StokerError as error:
            result = _Result(error=str(error), is_passing=isinstance(error, EngineError))
        except Exception as error:
            logger.exception("%s has failed.", type(message).__name__)
            result = _Result(error=f"Stoker failed with {type(error).__name__}. See its log.")
        self._send(number, result)
