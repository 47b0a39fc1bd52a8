"""Requests in flight: hands each step's tokens to their owners, and watches for stop strings.

Under `LLM`, `deliver` runs on the loop's thread between two steps, so its cost per token is lost
throughput. It only appends ids; whoever reads a generation decodes the text.
"""

from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Protocol

from stoker.core.errors import EngineError, OutputError
from stoker.core.request import Deltas, FinishReason, Request
from stoker.core.sampling import SamplingParams
from stoker.core.scores import Score
from stoker.text.completion import CompletionText
from stoker.text.tokenizer import Tokenizer

# In the order in which a reader on another thread may see them.
_RESULT_FIELDS = (
    *("prompt_scores", "scores", "token_ids", "finish_reason", "stop_reason", "num_cached_tokens"),
    *("first_token_time", "finish_time", "done"),
)


class Scanner(Protocol):
    """Sees each token as it is delivered, and ends the output by finding a stop string."""

    @property
    def stop_string(self) -> str | None: ...

    def push(self, token_ids: Sequence[int]) -> str: ...


class Generation:
    """One request's output so far. Only its dispatcher writes; `token_ids` only grows."""

    __slots__ = (
        "arrival_time",
        "done",
        "error",
        "finish_reason",
        "finish_time",
        "first_token_time",
        "listeners",
        "markup",
        "num_accepted_tokens",
        "num_cached_tokens",
        "num_drafted_tokens",
        "num_pauses",
        "offer",
        "params",
        "prompt_scores",
        "request",
        "scanner",
        "scores",
        "siblings",
        "stop_reason",
        "streaming",
        "token_ids",
        "tokenizer",
        "watched",
        "winners",
    )

    def __init__(
        self,
        request: Request,
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        *,
        arrival_time: float,
        streaming: bool,
        markup: tuple[str, ...] = (),
    ) -> None:
        self.request = request
        self.params = params
        self.tokenizer = tokenizer
        self.streaming = streaming
        self.markup = markup  # Special tokens that stay in the text, for its parser.
        self.token_ids: list[int] = []
        # These two may run ahead of `token_ids`.
        self.scores: list[Score] = []
        self.prompt_scores: list[Score] = []
        self.siblings: Sequence[Generation] = ()  # All that run for its prompt, if several do.
        self.winners: Sequence[Generation] = ()  # Where the best of the siblings end up.
        self.done = False  # Set last, so that a reader who sees it sees everything.
        self.error: EngineError | None = None
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self.num_cached_tokens = self.num_drafted_tokens = self.num_accepted_tokens = 0
        self.num_pauses = 0
        self.offer = b""
        self.arrival_time = arrival_time
        self.first_token_time: float | None = None
        self.finish_time: float | None = None
        # Called when it is done and, if streaming, for each token. Replaced, never mutated.
        self.listeners: tuple[Callable[[], object], ...] = ()
        self.watched = True  # Whether a new token needs more than appending.
        self.scanner: Scanner | None = (
            CompletionText(tokenizer, request, params, markup)
            if params.stop_strings and tokenizer
            else None
        )

    @property
    def running(self) -> "Sequence[Generation]":
        """The generations that the engine runs for its prompt."""
        return self.siblings or (self,)

    @property
    def logprob(self) -> float:
        return sum(score.logprob for score in self.scores[: len(self.token_ids)])

    def raise_if_failed(self) -> None:
        if (error := self.error) is not None:
            raise type(error)(str(error)) from error.__cause__

    def prompt_text(self) -> str:
        """The prompt's ids, decoded as the output is."""
        if self.tokenizer is None or not self.params.detokenize:
            return ""
        skip = self.params.skip_special_tokens
        return self.tokenizer.decode(self.request.prompt_ids, skip_special_tokens=skip)

    def notify(self) -> None:
        for listener in self.listeners:
            listener()


class TextReader:
    """Decodes a generation at the reader's pace."""

    __slots__ = ("_generation", "_num_read", "_text")

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._num_read = 0
        tokenizer, params = generation.tokenizer, generation.params
        self._text = (
            CompletionText(tokenizer, generation.request, params, generation.markup)
            if tokenizer and params.detokenize
            else None
        )

    def read(self, num_tokens: int, *, is_last: bool) -> str:
        """The text that is new, up to the generation's first `num_tokens` tokens."""
        if self._text is None:
            return ""
        text = self._text.push(self._generation.token_ids[self._num_read : num_tokens])
        self._num_read = num_tokens
        return text + self._text.flush() if is_last else text


class Dispatcher:
    """`deliver` and `fail` never run at once; `add` may come from any thread.

    `on_end` is called once for each prompt, with the last of its generations to end.
    """

    def __init__(
        self,
        cancel: Callable[[list[int]], None],
        on_end: Callable[[Generation], None] | None = None,
    ) -> None:
        self._cancel = cancel
        self._on_end = on_end
        self._live: dict[int, Generation] = {}
        self._failure: EngineError | None = None

    @property
    def num_open(self) -> int:
        return len(self._live)

    @property
    def open_requests(self) -> list[Request]:
        return [generation.request for generation in self._live.values()]

    def add(self, generations: Iterable[Generation]) -> None:
        self._live.update({generation.request.id: generation for generation in generations})
        # Checked afterwards, so that a concurrent `fail` either ends them or is seen here.
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        if self._failure is not None:
            raise EngineError(str(self._failure)) from self._failure.__cause__

    def deliver(self, deltas: Deltas) -> None:
        if self._failure is not None:
            return
        live = self._live
        now = perf_counter()
        stopped: list[int] = []
        for scores in deltas.scores:
            generation = live[scores.request_id]
            if (start := scores.prompt_position) is None:
                generation.scores += scores.scores
            else:  # A prompt that was paused is scored again from its start.
                generation.prompt_scores[start : start + len(scores.scores)] = scores.scores
        for request_id, token_id in zip(deltas.request_ids, deltas.token_ids, strict=True):
            generation = live[request_id]
            if generation.watched:
                _deliver_watched(generation, token_id, now, stopped)
            else:
                generation.token_ids.append(token_id)
        if stopped:
            self._cancel(stopped)
        for finish in deltas.finishes:
            generation = live.pop(finish.request_id)
            reason = finish.reason
            if generation.stop_reason is not None:  # A stop string, which the engine never sees.
                reason = "stop"
            elif finish.error is not None:
                # With a cause, `cancelled` is a router's word for having no worker.
                kind = EngineError if reason == "cancelled" else OutputError
                generation.error, reason = kind(finish.error), "error"
            elif reason == "stop" and not generation.token_ids:  # It was to have no output.
                reason = "length"
            elif reason == "stop":
                last_id = generation.token_ids[-1]
                if last_id in (generation.params.stop_token_ids or ()):
                    generation.stop_reason = last_id
            generation.finish_reason = reason
            generation.num_cached_tokens = finish.num_cached_tokens
            generation.num_drafted_tokens = finish.num_drafted_tokens
            generation.num_accepted_tokens = finish.num_accepted_tokens
            generation.num_pauses, generation.offer = finish.num_pauses, finish.offer
            self._end(generation, now)

    def fail(self, error: EngineError) -> None:
        """Ends every open request with the first error, and refuses new ones."""
        self._failure = self._failure or error
        while self._live:
            _, generation = self._live.popitem()
            generation.error = self._failure
            self._end(generation, perf_counter())

    def _end(self, generation: Generation, now: float) -> None:
        generation.finish_time = now
        generation.done = True
        is_last = all(sibling.done for sibling in generation.siblings)
        if is_last and self._on_end is not None:
            self._on_end(generation)
        generation.notify()
        if is_last and generation.winners:
            _crown(generation.siblings, generation.winners)


def _crown(rivals: Sequence[Generation], winners: Sequence[Generation]) -> None:
    """The best have the highest logprob for each token, as in OpenAI's API."""
    ranked = sorted(rivals, key=lambda each: -each.logprob / max(len(each.token_ids), 1))
    error = next((each.error for each in rivals if each.error), None)
    for winner, rival in zip(winners, ranked, strict=False):
        winner.error = error
        for name in _RESULT_FIELDS:
            setattr(winner, name, getattr(rival, name))
        winner.notify()


def _deliver_watched(generation: Generation, token_id: int, now: float, stopped: list[int]) -> None:
    scanner = generation.scanner
    if generation.first_token_time is None:
        generation.first_token_time = now
        generation.watched = generation.streaming or scanner is not None
        if generation.params.max_tokens == 0:
            return
    if scanner is not None:
        if generation.stop_reason is not None:  # Sampled before the cancellation arrived.
            return
        scanner.push((token_id,))
        if scanner.stop_string is not None:
            generation.stop_reason = scanner.stop_string
            stopped.append(generation.request.id)
    generation.token_ids.append(token_id)
    if generation.streaming:
        generation.notify()
