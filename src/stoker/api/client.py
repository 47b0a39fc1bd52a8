"""A front end's connection to an engine in another process. Every protocol goes through it.

It belongs to one event loop, and imports no tensor library.
"""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import msgspec
import zmq

from stoker.api.choices import make_choices
from stoker.api.generation import Dispatcher, Generation, TextReader
from stoker.api.memory import within_memory
from stoker.api.translator import Translator
from stoker.core.config import EngineConfig
from stoker.core.errors import EngineError, RequestError
from stoker.core.lora import LoRARequest
from stoker.core.request import Request, Sender
from stoker.core.sampling import SamplingParams
from stoker.core.status import EngineInfo
from stoker.engine import wire
from stoker.text.model_text import ModelText


class TextStream:
    """One request's text. Closing it early cancels all the sequences of its prompt."""

    __slots__ = ("_cancel", "_loop", "_num_read", "_reader", "_waiter", "ended", "generation")

    def __init__(self, generation: Generation, cancel: Callable[[list[int]], None]) -> None:
        self.generation = generation
        self.ended = False
        self._cancel = cancel
        self._loop = asyncio.get_running_loop()
        self._reader = TextReader(generation)
        self._num_read = 0
        self._waiter: asyncio.Future[None] | None = None
        generation.listeners = (self._wake,)

    async def read(self) -> str:
        """All the text that is new, which may be none. Without streaming, it is the whole."""
        generation = self.generation
        while not generation.done and not (
            generation.streaming and len(generation.token_ids) > self._num_read
        ):
            self._waiter = self._loop.create_future()
            await self._waiter
        generation.raise_if_failed()
        self.ended = generation.done
        self._num_read = len(generation.token_ids)
        return self._reader.read(self._num_read, is_last=self.ended)

    async def wait_until_begun(self) -> None:
        """Raises the error of a request that has ended before its first token."""
        generation = self.generation
        while not (generation.done or generation.token_ids):
            self._waiter = self._loop.create_future()
            await self._waiter
        generation.raise_if_failed()

    def close(self) -> None:
        self.generation.listeners = ()
        self.cancel()

    def cancel(self) -> None:
        """Ends the request early. What it has generated can still be read."""
        if not self.generation.done:
            self._cancel([each.request.id for each in self.generation.running])

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


class EngineClient:
    def __init__(
        self,
        wiring: wire.Wiring,
        index: int,
        config: EngineConfig,
        text: ModelText,
        on_end: Callable[[Generation], None],
        on_update: Callable[[wire.Update], None] = lambda update: None,
    ) -> None:
        self.text = text
        self.info: EngineInfo | None = None  # Set once the engine is ready.
        self._loop = asyncio.get_running_loop()
        self.failure: asyncio.Future[EngineError] = self._loop.create_future()
        self.last_heard_time = perf_counter()
        self.on_beat: Callable[[wire.Beat], None] = lambda beat: None
        self._config = config
        self._asked: dict[int, asyncio.Future[wire.Answer]] = {}
        self._on_update = on_update  # Called before the update's tokens are delivered.
        self._request_ids = itertools.count(index, wiring.num_frontends)
        self._translator: Translator | None = None
        self._started = asyncio.Event()
        self._dispatcher = Dispatcher(self.cancel, on_end)
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(wire.FromEngine).decode
        self._context = zmq.Context()
        self._inbox = wire.open_inbox(self._context, wiring.frontend_address(index))
        self._outbox = wire.open_outbox(self._context, wiring.engine_address)
        self._loop.add_reader(self._inbox.fileno(), self._receive)
        self._loop.call_soon(self._receive)

    @property
    def num_open(self) -> int:
        return self._dispatcher.num_open

    @property
    def open_requests(self) -> list[Request]:
        return self._dispatcher.open_requests

    async def wait_until_ready(self) -> EngineInfo:
        await self._started.wait()
        self._dispatcher.raise_if_failed()
        assert self.info is not None
        return self.info

    def start(
        self,
        prompts: Sequence[Sequence[int]],
        params: SamplingParams,
        *,
        arrival_time: float,
        streaming: bool,
        markup: tuple[str, ...] = (),
        sender: Sender | None = None,
        makes_offer: bool = False,
        offer: bytes = b"",
    ) -> list[TextStream]:
        """Returns `params.n` streams for each prompt in turn, or raises `RequestError`.

        The engine must be ready, and the caller must close every stream.
        """
        assert self._translator is not None and self.info is not None
        params = within_memory(prompts, params, self.info.capacity.max_seq_len)
        choices = [
            make_choices(
                requests,
                params,
                self.text.tokenizer,
                arrival_time=arrival_time,
                streaming=streaming,
                markup=markup,
            )
            for requests in self._translator.translate(prompts, [params] * len(prompts))
        ]
        for each in choices:
            for generation in each[0].running:
                request = generation.request
                request.sender, request.makes_offer, request.offer = sender, makes_offer, offer
        return self._submit(choices)

    def adopt(
        self, requests: list[Request], lora_request: LoRARequest | None, arrival_time: float
    ) -> list[TextStream]:
        """Starts one prompt's sequences, which a router has translated. They get new ids."""
        assert self._translator is not None
        params = SamplingParams(n=len(requests), lora_request=lora_request, detokenize=False)
        own = self._translator.adopt(requests)
        choices = make_choices(own, params, None, arrival_time=arrival_time, streaming=True)
        return self._submit([choices])

    def _submit(self, choices: list[Sequence[Generation]]) -> list[TextStream]:
        running = [generation for each in choices for generation in each[0].running]
        self._dispatcher.add(running)
        self._outbox.send(self._encode(wire.Submit.pack([each.request for each in running])))
        return [TextStream(generation, self.cancel) for each in choices for generation in each]

    async def ask(self, errand: wire.Errand) -> bytes:
        """Returns once it is done. Raises `RequestError` if it cannot be."""
        self._dispatcher.raise_if_failed()
        number = next(self._request_ids)
        answer = self._asked[number] = self._loop.create_future()
        self._outbox.send(self._encode(wire.Ask(number, errand)))
        awaited: list[asyncio.Future[Any]] = [answer, self.failure]
        await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
        self._dispatcher.raise_if_failed()
        if (error := answer.result().error) is not None:
            raise RequestError(error)
        return answer.result().data

    def fail(self, message: str) -> None:
        """Ends every open request with this error, and refuses new ones."""
        if not self.failure.done():
            self.failure.set_result(EngineError(message))
            self._dispatcher.fail(self.failure.result())
            self._started.set()

    def close(self) -> None:
        if not self._inbox.closed:  # A stop during a load closes it from both sides.
            self._loop.remove_reader(self._inbox.fileno())
        self._context.destroy(linger=0)

    def cancel(self, request_ids: list[int]) -> None:
        if not self._outbox.closed:
            self._outbox.send(self._encode(wire.Cancel(request_ids)))

    def _receive(self) -> None:
        if self._inbox.closed:
            return
        messages = list(wire.waiting_messages(self._inbox))
        if messages:
            self.last_heard_time = perf_counter()
        if len(messages) == wire.MAX_MESSAGES_PER_TURN:
            self._loop.call_soon(self._receive)  # ZeroMQ signals again only once it is drained.
        for message in map(self._decode, messages):
            if isinstance(message, wire.Update):
                self._on_update(message)
                self._dispatcher.deliver(message.deltas)
            elif isinstance(message, wire.Ready):
                self.info = info = message.info
                self._translator = Translator(self.text, self._config, info, self._request_ids)
                self._started.set()
            elif isinstance(message, wire.Answer):
                self._asked.pop(message.id).set_result(message)
            elif isinstance(message, wire.Beat):
                self.on_beat(message)
            elif isinstance(message, wire.Failed):
                self.fail(message.message)
