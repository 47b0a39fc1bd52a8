"""One request's stay in the server. Whatever the protocol, it is queued and counted here, once."""

import asyncio
import time
from collections.abc import Sequence
from itertools import chain
from time import perf_counter
from types import TracebackType
from typing import Self

from stoker.api.client import EngineClient, TextStream
from stoker.api.generation import Generation
from stoker.core.status import EngineInfo
from stoker.protocols.refusals import QueueError
from stoker.server.access.caller import Caller
from stoker.server.access.quotas import Quotas
from stoker.server.metrics import counters as columns
from stoker.server.models.loaded import LoadedModel, Route
from stoker.server.models.queues import Deadlines
from stoker.server.models.replica import key_of
from stoker.server.recorder import Recorder, Timeline


def count_failure(route: Route, error: BaseException, arrival: float) -> None:
    """Of a request that did not reach an engine."""
    is_cancelled = isinstance(error, asyncio.CancelledError)
    reason = (
        "CANCELED" if is_cancelled else "REJECTED" if isinstance(error, QueueError) else "OTHER"
    )
    for model in route.chain:
        if model is route.model or (model is route.engine and reason != "OTHER"):
            _add_failure(model, reason, perf_counter() - arrival)


def _add_failure(model: LoadedModel, reason: str, seconds: float) -> None:
    model.counters.add(columns.FAILURES[reason])
    model.counters.add(columns.FAILURE_US, seconds * 1e6)


class Ticket:
    """A context manager. Its models stay loaded until its generations have ended."""

    def __init__(
        self,
        route: Route,
        caller: Caller,
        arrival: float,
        deadlines: Deadlines,
        quotas: Quotas,
        recorder: Recorder,
    ) -> None:
        self.route = route
        self.caller = caller
        self.batch_size = 1
        self.output_seconds = 0.0
        self._arrival = arrival
        self._deadlines, self._quotas, self._recorder = deadlines, quotas, recorder
        self._admission = self._submission = perf_counter()
        self._start: float | None = None
        self._streams: Sequence[TextStream] = ()
        self._prompts: dict[int, Sequence[Generation]] = {}
        self._num_open = 0
        self._timer: asyncio.TimerHandle | None = None
        self._end_timer: asyncio.TimerHandle | None = None
        self._has_timed_out = False
        self._is_pending = False
        for model in route.chain:
            model.num_users += 1
        if route.engine:
            self._replica = min(
                route.engine.working_replicas, key=lambda each: each.client.num_open
            )
            route.engine.counters.add(columns.OPEN)

    @property
    def client(self) -> EngineClient:
        return self._replica.client

    @property
    def info(self) -> EngineInfo:
        assert self.client.info is not None
        return self.client.info

    @property
    def has_started(self) -> bool:
        return self._start is not None

    @property
    def may_time_out(self) -> bool:
        return any(self._deadlines)

    def adapter_names(self) -> set[str]:
        wanted = (each[0].params.lora_request for each in self._prompts.values())
        return {each.lora_name for each in wanted if each}

    def timeline(self) -> Timeline:
        """Once every generation has ended."""
        return Timeline.of(list(self._prompts.values()), self._arrival, self._start)

    def start_time(self) -> float:
        return self._start or self._submission

    def follow(self, streams: Sequence[TextStream]) -> None:
        """Takes over streams that have just been started, and closes them in the end."""
        self._prompts = {key_of(each.generation): each.generation.running for each in streams}
        self._streams, self._num_open, self._submission = (
            streams,
            len(self._prompts),
            perf_counter(),
        )
        self._replica.followers.update(dict.fromkeys(self._prompts, self))
        self._set_pending(True)
        self._timer, self._end_timer = map(self._set_timer, self._deadlines)
        if self.caller.tenant.tokens_per_minute:
            num_tokens = sum(len(each[0].request.prompt_ids) for each in self._prompts.values())
            self._quotas.charge(self.caller.tenant, num_tokens)

    def cancel(self) -> None:
        for stream in self._streams:
            stream.cancel()

    def on_start(self, time: float) -> None:
        if self._start is None:
            self._start = max(time, self._submission)
            self._set_pending(False)

    def on_end(self) -> None:
        self._num_open -= 1
        if not self._num_open:
            self._set_pending(False)
            generations = list(chain(*self._prompts.values()))
            self._count_generations(generations)
            self._quotas.charge(self.caller.tenant, sum(len(g.token_ids) for g in generations))
            if self._recorder.is_on:
                self._recorder.record(self.caller, self.route, self.timeline())
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._streams:
            for stream in self._streams:
                stream.close()
            for model in self.route.chain:
                stage = "compute_infer" if model.spec.kind == "postprocessing" else "compute_output"
                if model.spec.kind != "preprocessing" and self.output_seconds:
                    model.counters.observe_stage(stage, self.output_seconds)
            return
        if error is None:
            seconds = perf_counter() - self._arrival
            self._add_success(self.route.model, request=seconds, compute_infer=seconds)
        else:
            count_failure(self.route, error, self._arrival)
        self._release()

    def _set_pending(self, is_pending: bool) -> None:
        if is_pending != self._is_pending and self.route.engine:
            self._is_pending = is_pending
            self.route.engine.counters.add(columns.PENDING, 1 if is_pending else -1)
        if self._timer and not is_pending:
            self._timer.cancel()

    def _set_timer(self, deadline: float | None) -> asyncio.TimerHandle | None:
        if deadline is None:
            return None
        delay = deadline - self._submission
        return asyncio.get_running_loop().call_later(delay, self._time_out, deadline)

    def _time_out(self, deadline: float) -> None:
        self._has_timed_out = True
        for generation in chain(*self._prompts.values()):
            generation.error = self._deadlines.error_at(deadline)
        self.cancel()

    def _release(self) -> None:
        self._quotas.leave(self.caller.tenant)
        if self._end_timer:
            self._end_timer.cancel()
        if self.route.engine:
            self.route.engine.counters.add(columns.OPEN, -1)
        for model in self.route.chain:
            model.num_users -= 1
            if not model.num_users:
                model.is_idle.set()

    def _count_generations(self, generations: Sequence[Generation]) -> None:
        now, input_seconds = perf_counter(), self._submission - self._admission
        reason = None
        if any(each.error for each in generations):
            reason = "REJECTED" if self._has_timed_out else "BACKEND"
        elif any(each.finish_reason == "cancelled" for each in generations):
            reason = "CANCELED"
        start = self.start_time()
        first_times = [each.first_token_time for each in generations if each.first_token_time]
        for model in self.route.chain:
            if model.spec.kind == "preprocessing":
                self._add_success(model, request=input_seconds, compute_infer=input_seconds)
            elif model.spec.kind == "postprocessing":
                if reason is None:
                    self._add_success(model, request=self.output_seconds)
            elif reason is not None:
                _add_failure(model, reason, now - self._arrival)
            else:
                self._add_success(
                    model,
                    request=now - self._arrival,
                    queue=start - self._arrival - input_seconds,
                    compute_input=input_seconds,
                    compute_infer=now - start,
                )
                first_token = min(first_times, default=now)
                first_response = first_token if generations[0].streaming else now
                counters = model.counters
                counters.observe(columns.FIRST_RESPONSE_MS, (first_response - self._arrival) * 1e3)
                if model is self.route.engine:
                    counters.observe(columns.FIRST_TOKEN_MS, (first_token - self._arrival) * 1e3)
                    self._count_tokens(model, generations)

    def _count_tokens(self, model: LoadedModel, generations: Sequence[Generation]) -> None:
        prompts = (each[0].request.prompt_ids for each in self._prompts.values())
        model.counters.observe(columns.INPUT_TOKENS, sum(map(len, prompts)))
        model.counters.observe(columns.OUTPUT_TOKENS, sum(len(g.token_ids) for g in generations))

    def _add_success(self, model: LoadedModel, *, queue: float = 0.0, **stages: float) -> None:
        counters = model.counters
        counters.add(columns.SUCCESSES)
        counters.add(columns.INFERENCES, self.batch_size)
        counters.set(columns.LAST_INFERENCE_MS, time.time() * 1e3)
        counters.observe(columns.QUEUE_US, queue * 1e6)
        for stage, seconds in (stages | {"queue": queue}).items():
            counters.observe_stage(stage, seconds)
