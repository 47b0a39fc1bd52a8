"""Sets of ranks that exchange tensors: through NCCL between GPUs, and otherwise through gloo.

These are PyTorch's back ends without its default group, so the caller's process may have a group
of its own, and several models.
"""

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Loading may take this long. A rank that is lost is noticed much sooner, by other means.
TIMEOUT = timedelta(hours=6)
CONNECTING_TIMEOUT = timedelta(seconds=120)
_PATIENCE = timedelta(seconds=0.5)

Check = Callable[[], None]  # Raises once any rank has failed.
Counts = Sequence[int]  # One for each rank.


class Group:
    """As it stands, one whose other ranks do not exist. That serves to time a slice alone."""

    is_capturable = True

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    def all_reduce(self, x: Tensor) -> None:
        """Adds up in place."""

    def broadcast(self, x: Tensor) -> None:
        """From the group's first rank."""

    def post(self, x: Tensor) -> None:
        """The first rank's side of `broadcast`, which need not wait for the others."""
        self.broadcast(x)

    def all_gather(self, x: Tensor) -> Tensor:
        """[ranks, ...]"""
        return x.expand(self.size, *x.shape)

    def all_to_all(self, x: Tensor, sent: Counts = (), received: Counts = ()) -> Tensor:
        """Rank `i` gets `x[i]`, or the next `sent[i]` rows. The result has each rank's in turn."""
        return x

    def close(self) -> None:
        """Any thread may call it, to free one that waits."""


class NcclGroup(Group):
    """Calls only queue work on the current stream, so a graph can hold them."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        super().__init__(rank, size)
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = TIMEOUT
        self._backend: Any = dist.ProcessGroupNCCL(store, rank, size, options)
        self.all_reduce(torch.zeros(1, device="cuda"))  # It connects now, outside any graph.

    def all_reduce(self, x: Tensor) -> None:
        self._run(self._backend.allreduce, [x], options=dist.AllreduceOptions())

    def broadcast(self, x: Tensor) -> None:
        self._run(self._backend.broadcast, [x], options=dist.BroadcastOptions())

    def all_gather(self, x: Tensor) -> Tensor:
        out, options = x.new_empty(self.size, *x.shape), dist.distributed_c10d.AllgatherOptions()
        self._run(self._backend._allgather_base, out, x, options=options)
        return out

    def all_to_all(self, x: Tensor, sent: Counts = (), received: Counts = ()) -> Tensor:
        out, options = x.new_empty(_arriving(x, received)), dist.AllToAllOptions()
        self._run(self._backend.alltoall_base, out, x, received, sent, options=options)
        return out

    def close(self) -> None:
        # NCCL does not return while any graph still holds one of its collectives.
        aborting = threading.Thread(target=self._backend.abort, daemon=True)
        aborting.start()
        aborting.join(2)

    def _run(self, collective: Any, *arguments: Any, options: Any) -> None:
        options.asyncOp = False
        if (work := collective(*arguments, options)) is not None:
            work.wait()


class GlooGroup(Group):
    """A GPU's tensors pass through the host, which lets ranks share a card."""

    is_capturable = False

    def __init__(self, store: dist.Store, rank: int, size: int, host: str, check: Check) -> None:
        super().__init__(rank, size)
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=host)]
        options._timeout, options._threads = CONNECTING_TIMEOUT, 1
        self.backend: Any = gloo(store, rank, size, options)
        self.backend._set_default_timeout(TIMEOUT)
        self.store, self._check = store, check
        self._posted: list[Any] = []

    def all_reduce(self, x: Tensor) -> None:
        self._in_place(self.backend.allreduce, x)

    def broadcast(self, x: Tensor) -> None:
        self._in_place(self.backend.broadcast, x)

    def post(self, x: Tensor) -> None:
        if self._posted:
            self._wait(self._posted.pop())
        self._posted.append(self.backend.broadcast([x.to("cpu", copy=True)]))

    def all_gather(self, x: Tensor) -> Tensor:
        out = torch.empty(self.size, *x.shape, dtype=x.dtype)
        self._wait(self.backend.allgather([list(out)], [x.cpu()]))
        return out.to(x.device)

    def all_to_all(self, x: Tensor, sent: Counts = (), received: Counts = ()) -> Tensor:
        out, options = torch.empty(_arriving(x, received), dtype=x.dtype), dist.AllToAllOptions()
        self._wait(self.backend.alltoall_base(out, x.cpu(), received, sent, options))
        return out.to(x.device)

    def _in_place(self, collective: Any, x: Tensor) -> None:
        on_host = x.cpu()
        self._wait(collective([on_host]))
        if on_host is not x:
            x.copy_(on_host)

    def _wait(self, work: Any) -> None:
        """A rank that has stopped on another host closes no connection, so this keeps looking."""
        while True:
            try:
                work.wait(_PATIENCE)
                return
            except RuntimeError:
                if work.is_completed():
                    work.wait()
                    return
                _abandon_if_failed(self._check, self.backend)


def _arriving(x: Tensor, received: Counts) -> tuple[int, ...]:
    return sum(received) if received else len(x), *x.shape[1:]


_abandoned: list[Any] = []


def _abandon_if_failed(check: Check, backend: Any) -> None:
    try:
        check()
    except Exception:
        _abandoned.append(backend)  # Its destructor would wait for the work that is stuck.
        raise
