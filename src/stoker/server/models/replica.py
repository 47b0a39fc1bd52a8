"""A front end's connection to one engine, and its account of what that engine does."""

from collections import deque
from time import perf_counter
from typing import Protocol

from stoker.api.client import EngineClient
from stoker.api.generation import Generation
from stoker.core.config import EngineConfig
from stoker.core.status import EngineStats
from stoker.engine.wire import StepShape, Update, Wiring
from stoker.server.metrics import counters as columns
from stoker.server.metrics.counters import Counters
from stoker.text.model_text import ModelText

_RATE_WINDOW_SECONDS = 5.0


class Follower(Protocol):
    @property
    def has_started(self) -> bool: ...

    def adapter_names(self) -> set[str]: ...

    def on_start(self, time: float) -> None: ...

    def on_end(self) -> None: ...


def key_of(generation: Generation) -> int:
    """The same for all the sequences of a prompt, which start and end as one."""
    return generation.running[0].request.id


class Replica:
    def __init__(
        self, wiring: Wiring, index: int, config: EngineConfig, text: ModelText, counters: Counters
    ) -> None:
        self.id = wiring.engine_id
        self.client = EngineClient(wiring, index, config, text, self._on_end, self._on_update)
        self.followers: dict[int, Follower] = {}  # By `key_of` their generations.
        self.stats = EngineStats()
        self.shape = StepShape()
        self.num_recent_pauses = 0
        self.stats_time = perf_counter()
        self._counters = counters
        self._history = deque([(self.stats_time, 0)])  # Of the count of output tokens.
        self._tokens_time = 0.0
        self._num_continuing = 0

    def tokens_per_second(self) -> float:
        since = perf_counter() - _RATE_WINDOW_SECONDS
        before = [count for time, count in self._history if time <= since] or [self._history[0][1]]
        return (self.stats.total_output_tokens - before[-1]) / _RATE_WINDOW_SECONDS

    def _on_update(self, update: Update) -> None:
        for request_id in update.started_ids:
            if follower := self.followers.get(request_id):
                follower.on_start(update.start_time)
        # Sequences advance together, so a step's length is the gap between tokens for them all.
        if num_tokens := len(update.deltas.token_ids):
            if num_gaps := min(num_tokens, self._num_continuing):
                gap_ms = (update.end_time - self._tokens_time) * 1e3
                self._counters.observe(columns.BETWEEN_TOKENS_MS, gap_ms, num_gaps)
            self._tokens_time, self._num_continuing = update.end_time, num_tokens
        self._num_continuing = max(self._num_continuing - len(update.deltas.finishes), 0)
        if update.status:
            self._note_status(*update.status, update.end_time)

    def _on_end(self, generation: Generation) -> None:
        _count_generation(self._counters, generation)
        if follower := self.followers.pop(key_of(generation), None):
            follower.on_end()

    def _note_status(self, stats: EngineStats, shape: StepShape, time: float) -> None:
        num_pauses = stats.total_pauses - self.stats.total_pauses
        self.num_recent_pauses = num_pauses if stats.num_running else 0
        self.stats, self.shape, self.stats_time = stats, shape, time
        history = self._history
        history.append((time, stats.total_output_tokens))
        while history[1][0] < time - _RATE_WINDOW_SECONDS:
            history.popleft()


def _count_generation(counters: Counters, generation: Generation) -> None:
    outcome = generation.finish_reason or "error"
    counters.add(columns.OUTCOMES[outcome])
    first, last = generation.first_token_time, generation.finish_time
    if first is None or last is None:
        return
    counters.observe(columns.FIRST_TOKEN_SECONDS, first - generation.arrival_time)
    if outcome in ("stop", "length"):
        counters.observe(columns.DURATION_SECONDS, last - generation.arrival_time)
        if num_gaps := len(generation.token_ids) - 1:
            counters.observe(columns.PER_TOKEN_SECONDS, (last - first) / num_gaps)
