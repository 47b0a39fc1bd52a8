"""What the loop sees of a device: launch a plan now, collect its tokens later."""

from collections import deque
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import torch

from stoker.core.plan import Plan, StepOutput
from stoker.core.status import EngineInfo
from stoker.ops.cpu.threads import thread_limit
from stoker.ops.operands import Attention
from stoker.worker.adapters import Adapters
from stoker.worker.drafters.base import Drafter
from stoker.worker.graphs import release_cached_memory
from stoker.worker.host_pages import HostPages
from stoker.worker.rounds import Moves
from stoker.worker.runner import Runner
from stoker.worker.stepper import LaunchedStep, Stepper


def _host_pages(runner: Runner, draft_layers: list[Attention]) -> HostPages | None:
    if not (num_pages := runner.capacity.num_host_pages):
        return None
    layers = [block.attention for block in runner.model.blocks] + draft_layers
    caches = [layer.cache for layer in layers if layer.num_parts and layer.donor is None]
    return HostPages(caches, runner.tables.history, num_pages)


class Worker:
    def __init__(self, runner: Runner, info: EngineInfo, drafter: Drafter | None = None) -> None:
        self.runner = runner
        self.info = info
        self.draft_layers = drafter.attention_layers if drafter else []
        self.stepper = Stepper(runner, drafter)
        self._host_pages = _host_pages(runner, self.draft_layers)
        self._device = runner.ops.device
        self._on_gpu = self._device.type == "cuda"
        self._in_flight: deque[LaunchedStep] = deque()

    @torch.inference_mode()
    def launch(self, plan: Plan) -> None:
        with self.on_device():
            self._in_flight.append(self._launch(plan))

    @torch.inference_mode()
    def draft_ahead(self, plan: Plan, earlier: Iterable[Plan]) -> Plan:
        """`plan` with its drafts, for other ranks. It will be launched after the `earlier` ones."""
        plans = [*earlier, plan]
        with self.on_device():
            if self._host_pages is not None:
                for each in plans:
                    self._host_pages.await_pages(each)
            return self.stepper.draft_ahead(plans)

    @torch.inference_mode()
    def collect(self) -> StepOutput:
        """Wait for the oldest step that was launched."""
        return self.stepper.collect(self._in_flight.popleft())

    @torch.inference_mode()
    def follow(self, work: Plan | Moves) -> None:
        """On a rank other than the leader, which has no use for a step's results."""
        with self.on_device():
            if isinstance(work, Plan):
                self._launch(work)
            else:
                self.stepper.move_tokens(work)

    def on_device(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self._device) if self._on_gpu else thread_limit.applied()

    def _launch(self, plan: Plan) -> LaunchedStep:
        if self._host_pages is None:
            return self.stepper.launch(plan)
        self._host_pages.before_step(plan)
        step = self.stepper.launch(plan)
        if self.info.server_role == "generation":
            self._host_pages.finish_before_later_work()
        return step

    def is_loading_pages(self) -> bool:
        return self._host_pages is not None and self._host_pages.is_loading()

    @property
    def adapters(self) -> Adapters | None:
        return self.runner.adapters

    def trace(self, name: str) -> AbstractContextManager[object]:
        """An NVTX range, for Nsight."""
        return torch.cuda.nvtx.range(name) if self._on_gpu else nullcontext()

    def close(self) -> None:
        """Give the device's memory back."""
        if self._on_gpu:
            torch.cuda.current_stream(self._device).synchronize()
        self._in_flight.clear()
        self._host_pages = None
        if "runner" in self.__dict__:
            if self.adapters:
                self.adapters.close()
            del self.runner, self.stepper, self.draft_layers
        if self._on_gpu:
            release_cached_memory()
