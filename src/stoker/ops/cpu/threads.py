"""Gives a step only as many threads as there are cores that nobody else is using.

A step is hundreds of short parallel regions, and at the end of each OpenMP's threads spin until all
have arrived. If one of them has lost its core to another process, every region lasts a time slice:
two threads on two busy cores have run fifty times slower than one.
"""

import ctypes
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

_WINDOW_SECONDS = 0.2  # The kernel counts in hundredths of a second.
_OMP_PAUSE_SOFT = 1
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


class Usage(NamedTuple):
    """Of the cores that this process may run on."""

    num_cores: int
    wall_seconds: float
    foreign_seconds: float  # A running total of what other processes have used.


def read_usage() -> Usage:
    cores = psutil.cpu_times(percpu=True)
    if hasattr(os, "sched_getaffinity") and max(allowed := os.sched_getaffinity(0)) < len(cores):
        cores = [cores[index] for index in allowed]
    busy = sum(core.user + core.system + getattr(core, "nice", 0.0) for core in cores)
    return Usage(len(cores), time.monotonic(), busy - time.process_time())


def count_free_cores(before: Usage, after: Usage) -> int:
    """A core that others use less than half the time counts as free."""
    foreign_seconds = max(0.0, after.foreign_seconds - before.foreign_seconds)
    num_taken = round(foreign_seconds / (after.wall_seconds - before.wall_seconds))
    return max(1, after.num_cores - num_taken)


def _quota_cores() -> float:
    """A container's limit, which PyTorch does not see."""
    try:
        quota, period = map(int, _CPU_QUOTA.read_text().split())
    except (OSError, ValueError):  # No cgroup, or the word "max".
        return math.inf
    return max(1, quota // period)


def _openmp(name: str) -> Callable[[int], object] | None:
    """A function of the OpenMP runtime that PyTorch has loaded, if there is one."""
    try:
        return getattr(ctypes.CDLL(None), name)
    except (AttributeError, OSError, TypeError):
        return None


def dismiss_idle_threads() -> None:
    """End the calling thread's team, which comes back when it is next needed.

    GNU OpenMP stops spinning when its threads outnumber the cores, even if some only sleep. The
    team that loaded a model would thus slow the steps of any other thread by more than half.
    """
    if pause := _openmp("omp_pause_resource_all"):
        pause(_OMP_PAUSE_SOFT)


class ThreadLimit:
    def __init__(self) -> None:
        # `torch.set_num_threads` would also change the default for the caller's other threads.
        self._set_threads = _openmp("omp_set_num_threads")
        self._quota = self._num_free = _quota_cores()
        self._usage = read_usage()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Never more threads than PyTorch is set to, and for the calling thread alone."""
        if time.monotonic() - self._usage.wall_seconds >= _WINDOW_SECONDS:
            before, self._usage = self._usage, read_usage()
            self._num_free = min(count_free_cores(before, self._usage), self._quota)
        configured = torch.get_num_threads()
        if self._set_threads is None or self._num_free >= configured:
            yield
            return
        self._set_threads(int(self._num_free))
        try:
            yield
        finally:
            self._set_threads(configured)


# One for the process, since it describes the machine. Its first window is the model's loading.
thread_limit = ThreadLimit()
