"""The one loop: plan and launch the next step, then collect the one before it.

An `Engine` belongs to one thread at a time. It imports no tensor library.
"""

import time
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Protocol

from stoker.core.config import EngineConfig
from stoker.core.plan import Plan, StepOutput
from stoker.core.request import Deltas, Request
from stoker.core.status import EngineInfo, EngineStats
from stoker.engine.intake import POLL_SECONDS, AdapterSource, Intake
from stoker.scheduler.scheduler import Scheduler


class Worker(Protocol):
    """What the loop needs of whatever runs the model."""

    @property
    def info(self) -> EngineInfo: ...

    @property
    def adapters(self) -> AdapterSource | None: ...

    def launch(self, plan: Plan) -> None:
        """Queue a step. At most two are in flight, or one for each stage of a pipeline."""

    def collect(self) -> StepOutput:
        """Wait for the oldest step in flight."""

    def is_loading_pages(self) -> bool:
        """From host memory. Asked only of a worker that has pages there."""

    def trace(self, name: str) -> AbstractContextManager[object]:
        """Mark a phase for profilers."""

    def close(self) -> None: ...


class Engine:
    def __init__(self, worker: Worker, config: EngineConfig) -> None:
        self.info = worker.info
        self.trace = worker.trace
        self.adapters = worker.adapters
        self.plan: Plan | None = None  # What the latest `step` launched.
        self._worker = worker
        num_stages = 1 if config.disable_overlap_scheduler else self.info.layout.pp_size
        self._num_ahead = 0 if config.disable_overlap_scheduler else max(num_stages - 1, 1)
        self._scheduler = Scheduler(
            self.info.capacity,
            policy=config.scheduler_config.capacity_scheduler_policy,
            reuse_pages=config.kv_cache_config.enable_block_reuse,
            chunk_prompts=config.enable_chunked_prefill,
            steps_are_padded=self.info.device != "cpu" and config.enable_cuda_graphs,
            num_stages=num_stages,
            plans_over_drafts=self.info.layout.world_size == 1,  # Other ranks take a plan as it is.
            fetch_adapter=worker.adapters.fetch if worker.adapters else lambda _: None,
            is_loading_pages=lambda: worker.is_loading_pages(),
        )
        self.page_events = self._scheduler.page_events
        self._intake = Intake(self._scheduler, self.info, worker.adapters)
        self._closed = False

    @property
    def has_work(self) -> bool:
        """Whether `step` has anything left to run or to report."""
        return self._intake.has_work

    def submit(self, requests: Iterable[Request]) -> None:
        """Queue requests. Each gets exactly one `Finish` from a later `step`."""
        self._intake.submit(requests)

    def cancel(self, request_ids: list[int]) -> None:
        """End these requests; they get no more tokens. Unknown and finished ids are ignored."""
        self._intake.cancel(request_ids)

    def cancel_all(self) -> None:
        self.cancel(self._intake.request_ids)

    def step(self) -> Deltas:
        """Advance by one step. The result may be empty, as the first one is with overlap."""
        scheduler, worker = self._scheduler, self._worker
        with self.trace("plan"):
            plan = self.plan = self._intake.plan()
        if plan is not None:
            with self.trace("launch"):
                worker.launch(plan)
        elif not scheduler.num_steps_in_flight and scheduler.request_ids:
            time.sleep(POLL_SECONDS)  # Every request waits for another thread's work.
        num_left_running = self._num_ahead if plan is not None else 0
        if scheduler.num_steps_in_flight > num_left_running:
            with self.trace("collect"):
                output = worker.collect()
            with self.trace("commit"):
                scheduler.commit(output)
        return self._intake.take_deltas()

    def stats(self) -> EngineStats:
        return self._intake.stats()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._intake.close()
            self._worker.close()
