"""Waits for a batch of requests, asleep, with a progress bar if asked."""

import contextlib
import threading
from collections.abc import Sequence
from time import perf_counter

from stoker.api.generation import Generation

_REDRAW_SECONDS = 0.25


class Batch:
    """Must be made before its generations are submitted."""

    def __init__(self, generations: Sequence[Generation]) -> None:
        self._generations = generations
        self._num_done = 0
        self._all_done = threading.Event()
        listeners = (self._count_one,)
        for generation in generations:
            generation.listeners = listeners

    def wait(self, *, show_progress: bool) -> None:
        if show_progress:
            self._draw_until_done()
        self._all_done.wait()
        for generation in self._generations:
            generation.listeners = ()  # They refer back to this batch, and so to each other.

    def _count_one(self) -> None:
        self._num_done += 1
        if self._num_done == len(self._generations):
            self._all_done.set()

    def _draw_until_done(self) -> None:
        from tqdm import tqdm

        start = perf_counter()
        outputs = [generation.token_ids for generation in self._generations]
        bar = tqdm(total=len(outputs), desc="Generating", unit="request", smoothing=0)
        with contextlib.closing(bar):
            is_done = False
            while not is_done:
                # Drawing holds the GIL, and counting takes longer in a large batch.
                is_done = self._all_done.wait(_REDRAW_SECONDS + len(outputs) / 50_000)
                rate = sum(map(len, outputs)) / (perf_counter() - start)
                bar.n = self._num_done
                bar.set_postfix_str(f"{rate:,.0f} tokens/s")
