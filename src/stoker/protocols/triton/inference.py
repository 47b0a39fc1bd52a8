"""One request to a generating model, from its checked tensors to its last response."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from time import perf_counter

from stoker.api.client import EngineClient, TextStream
from stoker.core.errors import RequestError
from stoker.core.request import Sender
from stoker.protocols.triton.pipeline import Pipeline
from stoker.protocols.triton.prompts import Prompt
from stoker.protocols.triton.responses import Facts, Grid, Responder
from stoker.protocols.triton.sequences import OutputSequence
from stoker.protocols.triton.signature import Declared, Row
from stoker.protocols.triton.tensors import Output

# Takes a response's outputs, and whether it is the request's last.
Send = Callable[[Sequence[Output], bool], Awaitable[None]]


class Inference:
    """Submits every prompt or none. The caller must close `streams`."""

    def __init__(
        self,
        pipeline: Pipeline,
        prompts: Sequence[Prompt],
        client: EngineClient,
        arrival: float,
        senders: Sequence[Sender],
    ) -> None:
        self.streams: list[TextStream] = []
        self.output_seconds = 0.0  # Spent on decoding text and making tensors.
        self._grid: list[list[OutputSequence]] = []
        try:
            for batch_index, prompt in enumerate(prompts):
                streams = client.start(
                    [prompt.ids],
                    prompt.params,
                    arrival_time=arrival,
                    streaming=prompt.is_streaming,
                    sender=senders[batch_index],
                )
                self.streams += streams
                self._grid.append(
                    [
                        OutputSequence(stream, prompt, pipeline, batch_index, index)
                        for index, stream in enumerate(streams)
                    ]
                )
        except BaseException:
            for stream in self.streams:
                stream.close()
            raise
        self._num_unfinished = 0

    async def respond(
        self, wanted: Sequence[Declared], facts: Facts, send: Send, *, is_whole: bool
    ) -> None:
        """With `is_whole` there is one response."""
        grids = self._split(wanted, is_whole)
        self._num_unfinished = len(grids)
        if len(grids) == 1:
            return await self._relay(grids[0], wanted, facts, send)
        try:
            async with asyncio.TaskGroup() as group:
                for grid in grids:
                    group.create_task(self._relay(grid, wanted, facts, send))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def _split(self, wanted: Sequence[Declared], is_whole: bool) -> list[Grid]:
        """Beams share a response. Other sequences have their own, if a client can tell whose."""
        rows = self._grid
        is_labelled = any(tensor.role in ("batch_index", "sequence_index") for tensor in wanted)
        if is_whole or not (is_labelled or any(row[0].prompt.is_streaming for row in rows)):
            if len(set(map(len, rows))) > 1:
                raise RequestError("Each item of a batch must ask for as many sequences.")
            return [rows]
        grids: list[Grid] = []
        for row in rows:
            grids += [[row]] if row[0].prompt.params.use_beam_search else [[[one]] for one in row]
        return grids

    async def _relay(
        self, grid: Grid, wanted: Sequence[Declared], facts: Facts, send: Send
    ) -> None:
        sequences = [sequence for beams in grid for sequence in beams]
        responder = Responder(grid, wanted, facts)
        has_ended = False
        while not has_ended:
            for sequence in sequences:
                await sequence.wait()
            began = perf_counter()
            for sequence in sequences:
                sequence.advance()
            outputs = responder.outputs()
            self.output_seconds += perf_counter() - began
            has_ended = sequence.has_ended
            self._num_unfinished -= has_ended
            await send(outputs, not self._num_unfinished)


def run_step(pipeline: Pipeline, rows: Sequence[Row], wanted: Sequence[Declared]) -> list[Output]:
    """Answers a call of `preprocessing` or `postprocessing` by itself."""
    step = pipeline.preprocessor or pipeline.postprocessor
    assert step is not None
    arrays = step.run(rows)
    return [
        Output(tensor.name, tensor.datatype, array.shape, array.ravel())
        for tensor in wanted
        if (array := arrays.get(tensor.name)) is not None
    ]
