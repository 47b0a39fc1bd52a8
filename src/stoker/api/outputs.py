"""What `LLM` returns: a view of one request's output, and the ways to wait for it."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Self

from stoker.api.generation import Generation, TextReader
from stoker.core.errors import EngineError
from stoker.core.request import FinishReason

# Guards the readers' side only, so the loop's thread never waits for it.
_readers_lock = threading.RLock()


@dataclass(frozen=True, slots=True)
class RequestMetrics:
    """Seconds on `time.perf_counter`'s clock. None until the event has happened."""

    arrival_time: float
    first_token_time: float | None
    finish_time: float | None


class CompletionOutput:
    """One continuation. A streaming one moves on with each iteration, and holds still between."""

    __slots__ = (
        "_generation",
        "_is_last",
        "_num_chars_before",
        "_num_tokens",
        "_num_tokens_before",
        "_reader",
        "_text",
    )

    index = 0

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._reader: TextReader | None = None
        self._text = ""
        self._is_last = False
        self._num_tokens = self._num_tokens_before = self._num_chars_before = 0

    @property
    def token_ids(self) -> list[int]:
        """Every generated id, including one that stopped the request."""
        self._catch_up()
        return self._echoed_ids() + self._generation.token_ids[: self._num_tokens]

    @property
    def text(self) -> str:
        self._catch_up()
        with _readers_lock:
            if self._reader is None:
                self._reader, self._text = TextReader(self._generation), self._echoed_text()
            self._text += self._reader.read(self._num_tokens, is_last=self._is_last)
            return self._text

    @property
    def token_ids_diff(self) -> list[int]:
        """The ids that the latest iteration added."""
        self._catch_up()
        new_ids = self._generation.token_ids[self._num_tokens_before : self._num_tokens]
        return new_ids if self._num_tokens_before else self._echoed_ids() + new_ids

    @property
    def text_diff(self) -> str:
        """The text that the latest iteration added."""
        return self.text[self._num_chars_before :]

    @property
    def finish_reason(self) -> FinishReason | None:
        self._catch_up()
        return self._generation.finish_reason if self._is_last else None

    @property
    def stop_reason(self) -> str | int | None:
        """The stop string, or the id from `stop_token_ids`, that ended it."""
        self._catch_up()
        return self._generation.stop_reason if self._is_last else None

    def __repr__(self) -> str:
        return (
            f"CompletionOutput(index={self.index}, text={self.text!r}, "
            f"token_ids={self.token_ids}, finish_reason={self.finish_reason!r})"
        )

    def _echoed_ids(self) -> list[int]:
        generation = self._generation
        return [] if generation.params.exclude_input_from_output else generation.request.prompt_ids

    def _echoed_text(self) -> str:
        generation = self._generation
        return generation.prompt_text() if self._echoed_ids() else ""

    def _catch_up(self) -> None:
        if not self._generation.streaming:
            self._show_all()

    def _show_all(self) -> None:
        with _readers_lock:
            self._is_last = self._generation.done  # Read first: no token comes after it.
            self._num_tokens = len(self._generation.token_ids)

    def _has_news(self) -> bool:
        generation = self._generation
        has_tokens = generation.streaming and len(generation.token_ids) > self._num_tokens
        return generation.done or has_tokens

    def _advance(self) -> None:
        if (error := self._generation.error) is not None:
            raise EngineError(str(error)) from error.__cause__
        if self._generation.streaming and self._num_tokens and not self._is_last:
            self._num_tokens_before, self._num_chars_before = self._num_tokens, len(self.text)
        self._show_all()


class RequestOutput:
    """One request. Iterate over it, with `for` or `async for`, to follow it as it streams."""

    __slots__ = ("_cancel", "_generation", "outputs", "prompt")

    def __init__(
        self, generation: Generation, prompt: str | None, cancel: Callable[[list[int]], None]
    ) -> None:
        self._generation = generation
        self._cancel = cancel
        self.prompt = prompt  # None when it was given as ids.
        self.outputs = [CompletionOutput(generation)]

    @property
    def request_id(self) -> int:
        return self._generation.request.id

    @property
    def prompt_token_ids(self) -> list[int]:
        return list(self._generation.request.prompt_ids)

    @property
    def finished(self) -> bool:
        output = self.outputs[0]
        output._catch_up()
        return output._is_last

    @property
    def cached_tokens(self) -> int:
        """Prompt tokens that the prefix cache supplied. Known once the request has finished."""
        return self._generation.num_cached_tokens

    @property
    def metrics(self) -> RequestMetrics:
        generation = self._generation
        return RequestMetrics(
            generation.arrival_time, generation.first_token_time, generation.finish_time
        )

    def abort(self) -> None:
        """Ends the request with the reason "cancelled", unless it has already finished."""
        if not self._generation.done:
            self._cancel([self.request_id])

    def result(self, timeout: float | None = None) -> Self:
        """Waits for the end. After a `TimeoutError` the request goes on; Ctrl-C cancels it."""
        generation = self._generation
        ended: SimpleQueue[None] = SimpleQueue()
        with self._listening(lambda: ended.put(None) if generation.done else None):
            try:
                if not generation.done:
                    ended.get(timeout=timeout)
            except Empty:
                raise TimeoutError(f"The request did not finish in {timeout} seconds.") from None
        self.outputs[0]._advance()
        return self

    async def aresult(self) -> Self:
        """Waits for the end. Cancelling the waiting task cancels the request."""
        generation = self._generation
        ended = asyncio.Event()
        wake = _waker(ended)
        with self._listening(lambda: generation.done and wake()):
            if not generation.done:
                await ended.wait()
        self.outputs[0]._advance()
        return self

    def __iter__(self) -> Iterator[Self]:
        output = self.outputs[0]
        news: SimpleQueue[None] = SimpleQueue()
        with self._listening(lambda: news.put(None) if news.empty() else None):
            while True:
                while not output._has_news():
                    news.get()
                output._advance()
                is_last = output._is_last
                yield self
                if is_last:
                    return

    async def __aiter__(self) -> AsyncIterator[Self]:
        output = self.outputs[0]
        news = asyncio.Event()
        with self._listening(_waker(news)):
            while True:
                while not output._has_news():
                    await news.wait()
                    news.clear()
                output._advance()
                is_last = output._is_last
                yield self
                if is_last:
                    return

    def __repr__(self) -> str:
        return (
            f"RequestOutput(request_id={self.request_id}, prompt={self.prompt!r}, "
            f"outputs={self.outputs}, finished={self.finished})"
        )

    @contextlib.contextmanager
    def _listening(self, listener: Callable[[], object]) -> Iterator[None]:
        generation = self._generation
        with _readers_lock:
            generation.listeners += (listener,)
        try:
            yield
        except (KeyboardInterrupt, asyncio.CancelledError):
            self.abort()
            raise
        finally:
            with _readers_lock:
                generation.listeners = tuple(x for x in generation.listeners if x is not listener)


def _waker(event: asyncio.Event) -> Callable[[], object]:
    loop = asyncio.get_running_loop()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # A closed event loop must not stop the engine.
            loop.call_soon_threadsafe(event.set)

    return wake
