"""What the loop sees of a device: launch a plan now, collect its tokens later."""

from collections import deque
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from stoker.core.plan import Plan, StepOutput
from stoker.core.status import EngineInfo
from stoker.ops.cpu.threads import thread_limit
from stoker.worker.runner import Runner


class Worker:
    def __init__(self, runner: Runner, info: EngineInfo) -> None:
        self.runner = runner
        self.info = info
        self._device = runner.ops.device
        self._on_gpu = self._device.type == "cuda"
        self._in_flight: deque[tuple[Tensor, torch.cuda.Event | None]] = deque()

    @torch.inference_mode()
    def launch(self, plan: Plan) -> None:
        if not self._on_gpu:
            with thread_limit.applied():
                self._in_flight.append((self.runner.run(plan).clone(), None))
            return
        with torch.cuda.device(self._device):
            tokens = self.runner.run(plan).to("cpu", non_blocking=True)
            arrived = torch.cuda.Event()
            arrived.record()
        self._in_flight.append((tokens, arrived))

    def collect(self) -> StepOutput:
        """Wait for the oldest step that was launched."""
        tokens, arrived = self._in_flight.popleft()
        if arrived is not None:
            arrived.synchronize()
        return StepOutput(tokens.numpy().copy())

    def trace(self, name: str) -> AbstractContextManager[object]:
        """An NVTX range, for Nsight."""
        return torch.cuda.nvtx.range(name) if self._on_gpu else nullcontext()

    def close(self) -> None:
        """Give the device's memory back."""
        if self._on_gpu:
            torch.cuda.synchronize(self._device)
        self._in_flight.clear()
        self.__dict__.pop("runner", None)
        if self._on_gpu:
            torch.cuda.empty_cache()
