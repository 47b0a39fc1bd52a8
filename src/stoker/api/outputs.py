"""What `LLM` returns: a view of one request's output, and the ways to wait for it."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

from stoker.api.generation import Generation, TextReader
from stoker.api.logprobs import Logprob, as_logits, as_logprobs
from stoker.core.request import FinishReason

if TYPE_CHECKING:
    from torch import Tensor

# Guards the readers' side only, so the loop's thread never waits for it.
_readers_lock = threading.RLock()


@dataclass(frozen=True, slots=True)
class RequestMetrics:
    """Seconds on `time.perf_counter`'s clock. None until the event has happened."""

    arrival_time: float
    first_token_time: float | None
    finish_time: float | None


class _View:
    """Pickles and copies as its present values. What it is a view of holds the whole engine."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        public = {name: getattr(self, name) for name in dir(self) if not name.startswith("_")}
        return SimpleNamespace, (), {name: x for name, x in public.items() if not callable(x)}


class CompletionOutput(_View):
    """One continuation. A streaming one moves on with each iteration, and holds still between."""

    __slots__ = (
        "_generation",
        "_has_shown_end",
        "_is_last",
        "_num_advances",
        "_num_chars_before",
        "_num_tokens",
        "_num_tokens_before",
        "_reader",
        "_text",
        "index",
    )

    def __init__(self, generation: Generation, index: int) -> None:
        self.index = index
        self._generation = generation
        self._reader: TextReader | None = None
        self._text = ""
        self._is_last = self._has_shown_end = False
        self._num_advances = 0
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
        is_first = self._num_advances <= 1 or not self._generation.streaming
        return self._echoed_ids() + new_ids if is_first else new_ids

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

    @property
    def logprobs(self) -> list[dict[int, Logprob]] | None:
        """For each generated token, its own logprob and those of the likeliest tokens."""
        self._catch_up()
        generation = self._generation
        if generation.params.logprobs is None:
            return None
        return as_logprobs(generation.token_ids[: self._num_tokens], generation.scores)

    @property
    def cumulative_logprob(self) -> float | None:
        self._catch_up()
        generation = self._generation
        if generation.request.output_detail is None:
            return None
        return sum(score.logprob for score in generation.scores[: self._num_tokens])

    @property
    def prompt_logprobs(self) -> list[dict[int, Logprob] | None] | None:
        """Like `logprobs`, for each of the prompt's tokens. The first has None."""
        generation = self._generation
        if generation.params.prompt_logprobs is None:
            return None
        return [None, *as_logprobs(generation.request.prompt_ids[1:], generation.prompt_scores)]

    @property
    def generation_logits(self) -> "Tensor | None":
        """[tokens, vocabulary]: the model's own logits, from which each token was drawn."""
        self._catch_up()
        generation = self._generation
        if not generation.params.return_generation_logits:
            return None
        return as_logits(generation.scores[: self._num_tokens])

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
        return has_tokens or (generation.done and not self._has_shown_end)

    def _advance(self) -> None:
        self._generation.raise_if_failed()
        if self._generation.streaming and self._num_advances:
            self._num_tokens_before, self._num_chars_before = self._num_tokens, len(self.text)
        self._num_advances += 1
        self._show_all()
        self._has_shown_end = self._is_last


class RequestOutput(_View):
    """One request. Iterate over it, with `for` or `async for`, to follow it as it streams."""

    __slots__ = ("_cancel", "_choices", "_has_shown_end", "outputs", "prompt")

    def __init__(
        self, choices: Sequence[Generation], prompt: str | None, cancel: Callable[[list[int]], None]
    ) -> None:
        self._choices = choices
        self._cancel = cancel
        self._has_shown_end = False
        self.prompt = prompt  # None when it was given as ids.
        self.outputs = [CompletionOutput(choice, index) for index, choice in enumerate(choices)]

    @property
    def request_id(self) -> int:
        return self._choices[0].request.id

    @property
    def prompt_token_ids(self) -> list[int]:
        return list(self._choices[0].request.prompt_ids)

    @property
    def finished(self) -> bool:
        for output in self.outputs:
            output._catch_up()
        return all(output._is_last for output in self.outputs)

    @property
    def cached_tokens(self) -> int:
        """Prompt tokens that the prefix cache supplied. Known once the request has finished."""
        return min(each.num_cached_tokens for each in self._choices[0].running)

    @property
    def drafted_tokens(self) -> int:
        """Tokens that speculation tried. Known once the request has finished, as is the next."""
        return sum(each.num_drafted_tokens for each in self._choices[0].running)

    @property
    def accepted_tokens(self) -> int:
        return sum(each.num_accepted_tokens for each in self._choices[0].running)

    @property
    def context_logits(self) -> "Tensor | None":
        """[prompt tokens, vocabulary]: the model's logits after each of the prompt's tokens."""
        first = self._choices[0]
        return as_logits(first.prompt_scores) if first.params.return_context_logits else None

    @property
    def metrics(self) -> RequestMetrics:
        firsts = [each.first_token_time for each in self._choices if each.first_token_time]
        lasts = [each.finish_time for each in self._choices if each.finish_time]
        finish_time = max(lasts) if len(lasts) == len(self._choices) else None
        return RequestMetrics(self._choices[0].arrival_time, min(firsts, default=None), finish_time)

    def abort(self) -> None:
        """Ends the request with the reason "cancelled", unless it has already finished."""
        if not self._is_done():
            self._cancel([each.request.id for each in self._choices[0].running])

    def result(self, timeout: float | None = None) -> Self:
        """Waits for the end. After a `TimeoutError` the request goes on; Ctrl-C cancels it."""
        ended: SimpleQueue[None] = SimpleQueue()
        with self._listening(lambda: ended.put(None) if self._is_done() else None):
            try:
                if not self._is_done():
                    ended.get(timeout=timeout)
            except Empty:
                raise TimeoutError(f"The request did not finish in {timeout} seconds.") from None
        self._advance()
        return self

    async def aresult(self) -> Self:
        """Waits for the end. Cancelling the waiting task cancels the request."""
        ended = asyncio.Event()
        wake = _waker(ended)
        with self._listening(lambda: self._is_done() and wake()):
            if not self._is_done():
                await ended.wait()
        self._advance()
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.aresult().__await__()

    def __iter__(self) -> Iterator[Self]:
        news: SimpleQueue[None] = SimpleQueue()
        with self._listening(lambda: news.put(None) if news.empty() else None):
            is_last = False
            while not is_last:
                while not self._has_news():
                    news.get()
                is_last = self._advance()
                yield self

    async def __aiter__(self) -> AsyncIterator[Self]:
        news = asyncio.Event()
        with self._listening(_waker(news)):
            is_last = False
            while not is_last:
                while not self._has_news():
                    await news.wait()
                    news.clear()
                is_last = self._advance()
                yield self

    def __repr__(self) -> str:
        return (
            f"RequestOutput(request_id={self.request_id}, prompt={self.prompt!r}, "
            f"outputs={self.outputs}, finished={self.finished})"
        )

    def _is_done(self) -> bool:
        return all(choice.done for choice in self._choices)

    def _has_news(self) -> bool:
        is_streaming = self._choices[0].streaming
        return self._is_done() or (is_streaming and any(x._has_news() for x in self.outputs))

    def _advance(self) -> bool:
        """Returns whether this is the end, at which the outputs stay."""
        if not self._has_shown_end:
            for output in self.outputs:
                output._advance()
            self._has_shown_end = all(output._has_shown_end for output in self.outputs)
        return self._has_shown_end

    @contextlib.contextmanager
    def _listening(self, listener: Callable[[], object]) -> Iterator[None]:
        with _readers_lock:
            for choice in self._choices:
                choice.listeners += (listener,)
        try:
            yield
        except (KeyboardInterrupt, asyncio.CancelledError):
            self.abort()
            raise
        finally:
            with _readers_lock:
                for choice in self._choices:
                    choice.listeners = tuple(x for x in choice.listeners if x is not listener)


def _waker(event: asyncio.Event) -> Callable[[], object]:
    loop = asyncio.get_running_loop()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # A closed event loop must not stop the engine.
            loop.call_soon_threadsafe(event.set)

    return wake
