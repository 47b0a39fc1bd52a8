"""One generated sequence, read piece by piece as TensorRT-LLM's back end shows it."""

from collections import deque
from collections.abc import Sequence

from stoker.api.client import TextStream
from stoker.protocols.triton.pipeline import Pipeline
from stoker.protocols.triton.prompts import Prompt
from stoker.text.completion import CompletionText

# Clients count responses as tokens, so each token has its own until a client is this far behind.
_MAX_BACKLOG = 8


class StopSequences:
    """A generation's scanner, for stop words that are given as ids."""

    def __init__(self, words: Sequence[Sequence[int]], min_tokens: int) -> None:
        self._num_unstoppable = min_tokens
        self.stop_string: str | None = None
        self._words = set(map(tuple, words))
        self._lengths = set(map(len, words))
        self._recent: deque[int] = deque(maxlen=max(self._lengths))

    def push(self, token_ids: Sequence[int]) -> str:
        self._recent.extend(token_ids)
        recent = tuple(self._recent)
        self._num_unstoppable -= len(token_ids)
        if self._num_unstoppable < 0 and any(recent[-n:] in self._words for n in self._lengths):
            self.stop_string = ""
        return ""


class OutputSequence:
    """After each `advance`, `ids` and `text` are what the next response holds."""

    def __init__(
        self, stream: TextStream, prompt: Prompt, pipeline: Pipeline, batch_index: int, index: int
    ) -> None:
        self.stream = stream
        self.generation = generation = stream.generation
        self.prompt = prompt
        self.batch_index = batch_index
        self.index = index
        self.ids: list[int] = []
        self.text = ""
        self.has_ended = False
        self.start = self.end = 0  # Of `ids`, among the generated tokens.
        self._accumulates = pipeline.behaviour.accumulates_text
        self._postprocessor = step = pipeline.postprocessor
        if step:
            self._decoder = CompletionText(step.tokenizer, generation.request, generation.params)
            self._hook_inputs = prompt.row.by_name() if step.hook else {}
        for each in generation.running if prompt.stop_sequences else ():
            each.scanner = StopSequences(prompt.stop_sequences, each.request.sampler.min_tokens)

    async def wait(self) -> None:
        """Until there is something to advance by."""
        generation = self.generation
        while not self.stream.ended and (
            generation.error or not generation.streaming or len(generation.token_ids) == self.end
        ):
            await self.stream.read()

    def advance(self) -> None:
        generation = self.generation
        self.start, self.end = self.end, len(generation.token_ids)
        if generation.streaming and 1 < self.end - self.start <= _MAX_BACKLOG:
            self.end = self.start + 1
        self.has_ended = is_last = generation.done and self.end == len(generation.token_ids)
        if is_last and generation.finish_reason == "stop" and generation.stop_reason is None:
            self.end -= 1  # The end id is no part of the output.
        self.ids = generation.token_ids[self.start : self.end]
        if step := self._postprocessor:
            text = self._decoder.push(self.ids)
            if is_last:
                text += self._decoder.flush()
            if self.prompt.shows_input:
                prompt_ids, skip = generation.request.prompt_ids, step.skip_special_tokens
                text = step.tokenizer.decode(prompt_ids, skip_special_tokens=skip) + text
            text = step.finish(text, self._hook_inputs, is_last)
            self.text = self.text + text if self._accumulates else text
        if self.prompt.shows_input:
            self.ids = generation.request.prompt_ids + self.ids
