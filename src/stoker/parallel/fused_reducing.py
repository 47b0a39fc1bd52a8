"""The low-latency all-reduce: one kernel on memory that all of a stage's GPUs can write.

It is used only if every rank can set it up and finds that it agrees with NCCL.
"""

import logging
import time
import uuid
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stoker.ops.cuda.backend import CudaOps, _row_settings
from stoker.ops.cuda.kernels.all_reduce import all_reduce_add_norm
from stoker.ops.operands import Activations, Norm
from stoker.parallel.groups import GlooGroup, Group
from stoker.parallel.mesh import exchange
from stoker.parallel.reducing import Reducer, Term

logger = logging.getLogger(__name__)

_MAX_TOKENS = 64  # Fewer than any card's SMs: programs wait for their like on other cards.
_MAX_SENT_BYTES = 4 * 2**20  # Above this, NCCL's smaller traffic outweighs its latency.
_CHECK_SECONDS = 20

# From a size in words, to every rank's zeroed buffer as this one sees it. All ranks call it.
Allocate = Callable[[int], list[Tensor]]


class FusedReducer(Reducer):
    def __init__(self, group: Group, ops: CudaOps, width: int, allocate: Allocate) -> None:
        super().__init__(group, ops)
        self._cuda_ops, row_bytes = ops, width * ops.dtype.itemsize
        self.max_tokens = min(_MAX_TOKENS, _MAX_SENT_BYTES // (row_bytes * (group.size - 1)))
        num_flags = _MAX_TOKENS * group.size
        buffers = allocate(num_flags + 2 * num_flags * -(-row_bytes // 4))
        self._inboxes = tuple(each[num_flags:].view(ops.dtype) for each in buffers)
        self._flags = buffers[group.rank][:num_flags]
        self._flag_addresses = torch.tensor([x.data_ptr() for x in buffers], device=ops.device)
        self._calls = torch.zeros(_MAX_TOKENS, dtype=torch.int32, device=ops.device)
        self._stop = torch.zeros(1, dtype=torch.int32, pin_memory=ops.device.type == "cuda")

    def add_norm(self, term: Term, residual: Tensor, norm: Norm) -> tuple[Activations, Tensor]:
        if len(residual) > self.max_tokens:
            return super().add_norm(term, residual, norm)
        ops, rank = self._cuda_ops, self._group.rank
        result, targets = ops._row_targets(residual, norm.output_format)
        ops.gpu.launch(
            all_reduce_add_norm,
            (len(residual),),
            *(term.values, self._inboxes, self._inboxes[rank], self._flag_addresses, self._flags),
            *(self._calls, self._stop, rank, residual, norm.weight, norm.bias, *targets, norm.eps),
            RANKS=self._group.size,
            MAX_TOKENS=_MAX_TOKENS,
            PARTS=len(term.values) if term.ndim == 3 else 1,
            CENTERED=norm.centered,
            **_row_settings(residual.shape[1]),
        )
        return result, residual

    def close(self) -> None:
        self._stop.numpy()[0] = 1


def checked_reducer(
    group: Group, on_host: Group, ops: CudaOps, width: int, make: Callable[[], Reducer]
) -> Reducer:
    """What `make` gives if it works on every rank of the stage, and otherwise the plain one."""
    plain, fused, problem = Reducer(group, ops), None, ""
    try:
        fused = make()
    except Exception as error:
        problem = f"it cannot be set up: {_first_line(error)}"
    if not any(problems := exchange(on_host, problem, str)):
        assert fused is not None
        problems = exchange(on_host, _disagreement(fused, plain, on_host, ops, width), str)
    if fused is not None and not any(problems):
        logger.info("Small steps use the fused all-reduce.")
        return fused
    logger.warning("The fused all-reduce is not used, as %s.", next(filter(None, problems)))
    return plain


def _disagreement(fused: Reducer, plain: Reducer, on_host: Group, ops: CudaOps, width: int) -> str:
    def draw(rows: int, seed: int) -> Tensor:
        values = torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))
        return values.to(ops.device, ops.dtype)

    norm = Norm(draw(1, 0)[0], 1e-5)
    # Enough calls in a row to use each half of an inbox again.
    cases = [(draw(n, 99 * n + on_host.rank + 1), draw(n, n)) for n in (1, 2, 7, 3, 16, 5)]
    wanted: list[Any] = [plain.add_norm(Term(x.clone()), y.clone(), norm) for x, y in cases]

    def run() -> list[Any]:
        return [fused.add_norm(Term(x), y, norm) for x, y in cases]

    try:
        try:
            ops.compile(run)
        finally:
            exchange(on_host, True, bool)  # Nobody waits in a kernel while another compiles.
        got = run()
    except Exception as error:
        return f"it cannot run: {_first_line(error)}"
    if ops.device.type == "cuda":
        deadline = time.monotonic() + _CHECK_SECONDS
        while not torch.cuda.current_stream().query():
            if time.monotonic() > deadline:
                fused.close()
                return "the ranks' signals did not arrive"
            time.sleep(0.001)
    for ours, theirs in zip(got, wanted, strict=True):
        for x, y in zip(ours, theirs, strict=True):
            if not torch.dist(x.float(), y.float()) <= 0.02 * y.float().norm():
                return "its results differ from NCCL's"
    return ""


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


def symmetric_buffers(on_host: GlooGroup, device: torch.device, num_words: int) -> list[Tensor]:
    c10d: Any = torch._C._distributed_c10d
    name, problem = f"stoker-{uuid.uuid4().hex}", ""
    try:
        # Symmetric memory finds its peers by the name of a registered group.
        store, kind = dist.PrefixStore("symmetric", on_host.store), c10d.ProcessGroup.BackendType
        group = c10d.ProcessGroup(store, on_host.rank, on_host.size)
        group._set_default_backend(kind.GLOO)
        for each in (torch.device("cpu"), torch.device("cuda")):
            group._register_backend(each, kind.GLOO, on_host.backend)
        group._set_group_name(name)
        c10d._register_process_group(name, group)
        c10d._SymmetricMemory.set_group_info(name, on_host.rank, on_host.size, store)
        # Not from PyTorch's pool, where it might lie inside an earlier allocation.
        own = c10d._SymmetricMemory.empty_strided_p2p((num_words,), (1,), torch.int32, device)
        own.zero_()
        torch.cuda.synchronize(device)
    except Exception as error:
        problem = str(error) or type(error).__name__
    if problems := list(filter(None, exchange(on_host, problem, str))):
        raise RuntimeError(problems[0])
    handle = c10d._SymmetricMemory.rendezvous(own, name)
    buffers = [handle.get_buffer(rank, (num_words,), torch.int32) for rank in range(on_host.size)]
    _in_use.append((group, handle, own))
    return buffers


_in_use: list[object] = []  # For good: another rank may still write here after this one has ended.
