"""Finds, in Triton's interpreter, the faults that running programs in turn would hide.

- An access outside the kernel's arguments.
- Two programs that share an address which one of them writes.
- A break of the rule for kernels that start early, which `stoker.ops.cuda.kernels` states.
"""

import math
import threading
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

_STEP_OPENER = "place_tokens"
# Every node of a draft writes this, and the host then supplies the newest token instead.
HARMLESS_RACES = {("sample", "last_sampled")}
_Builder, _builder = interpreter.InterpreterBuilder, interpreter.interpreter_builder
_state = threading.local()  # Tests run ranks as threads.


class KernelFault(AssertionError):
    pass


class _Argument(NamedTuple):
    name: str
    first: int
    end: int
    tensor: torch.Tensor  # Held, so that no later tensor of the step has its addresses.


class _Access(NamedTuple):
    program: tuple[int, int, int]
    addresses: np.ndarray
    size: int
    is_atomic: bool


def _extent(name, tensor):
    span = 1 + sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    first = tensor.data_ptr()
    return _Argument(name, first, first + (tensor.numel() and span) * tensor.element_size(), tensor)


def _units(accesses, unit):
    """Each piece of memory that they touch, and the index of the access that does."""
    pieces = [
        (each.addresses[:, None] // unit + np.arange(each.size // unit, dtype=np.uint64)).ravel()
        for each in accesses
    ]
    return np.concatenate(pieces), np.repeat(np.arange(len(pieces)), list(map(len, pieces)))


def _overlap(ours, theirs, across_programs):
    """Whether any of ours touches what one of theirs does."""
    unit = min(each.size for each in ours + theirs)
    (here, our_indexes), (there, their_indexes) = _units(ours, unit), _units(theirs, unit)
    order = there.argsort(kind="stable")
    found = order[np.searchsorted(there, here, sorter=order).clip(max=len(there) - 1)]
    clashes = there[found] == here
    if across_programs:
        programs = np.array([hash(each.program) for each in ours + theirs])
        clashes &= programs[our_indexes] != programs[len(ours) + their_indexes[found]]
    return clashes.any()


class _Launch:
    def __init__(self, kernel, named):
        self.name, self.starts_early = kernel.__name__, "HOPPER" in named
        self.arguments = [
            _extent(name, leaf.base if isinstance(leaf, TensorDescriptor) else leaf)
            for name, value in named.items()
            for leaf in tree_leaves(value)
            if isinstance(leaf, torch.Tensor | TensorDescriptor)
        ]
        self.reads, self.early_reads, self.writes = (defaultdict(list) for _ in range(3))
        self.waited, self.outlasts_earlier = set(), False

    def fail(self, what):
        raise KernelFault(f"{self.name} {what}")

    def note(self, addresses, size, is_write, is_atomic=False):
        if not addresses.size:
            return
        low, high = int(addresses.min()), int(addresses.max()) + size
        argument = next((x for x in self.arguments if x.first <= low and high <= x.end), None)
        if argument is None:
            near = min(self.arguments, key=lambda x: max(x.first - low, low - x.end))
            self.fail(
                f"touches bytes {low - near.first} to {high - near.first} of {near.name},"
                f" which has {near.end - near.first}"
            )
        access = _Access(_builder.grid_idx, addresses, size, is_atomic)
        storage = argument.tensor.untyped_storage().data_ptr()
        (self.writes if is_write else self.reads)[storage].append(access)
        if self.starts_early and access.program not in self.waited:
            if is_write:
                self.fail(f"writes {argument.name} before it awaits its inputs")
            self.early_reads[storage].append(access)

    def names_in(self, storage):
        return " or ".join(
            x.name for x in self.arguments if x.tensor.untyped_storage().data_ptr() == storage
        )

    def check_races(self):
        for storage, writes in self.writes.items():
            if (self.name, self.names_in(storage)) in HARMLESS_RACES:
                continue
            accesses = writes + self.reads[storage]
            plain = [each for each in writes if not each.is_atomic]
            atomic = [each for each in writes if each.is_atomic]
            others = [each for each in accesses if not each.is_atomic]
            if (plain and _overlap(accesses, plain, True)) or (
                atomic and others and _overlap(others, atomic, True)
            ):
                self.fail(f"has programs that race for {self.names_in(storage)}")

    def check_early_start(self, programs, running):
        if programs and not self.waited:
            self.fail("has no program that awaits its inputs")
        for storage, reads in self.early_reads.items():
            for earlier in running:
                if storage in earlier.writes and _overlap(reads, earlier.writes[storage], False):
                    self.fail(f"reads {self.names_in(storage)} while {earlier.name} may write it")


def _note(pointers, mask, is_write, is_atomic=False):
    size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
    _state.launch.note(pointers.data[np.asarray(mask.data, bool)], size, is_write, is_atomic)


def note_read(addresses, size):
    _state.launch.note(addresses, size, False)


def _load(builder, pointers, mask, *rest, load=_Builder.create_masked_load, **options):
    _note(pointers, mask, False)
    return load(builder, pointers, mask, *rest, **options)


def _store(builder, pointers, value, mask, *rest, store=_Builder.create_masked_store):
    _note(pointers, mask, True)
    return store(builder, pointers, value, mask, *rest)


def _update(builder, kind, pointers, value, mask, order, scope, update=_Builder.create_atomic_rmw):
    if scope != interpreter._ir.MEM_SYNC_SCOPE.SYSTEM:  # Peers' flags are no arguments.
        _note(pointers, mask, True, is_atomic=True)
    return update(builder, kind, pointers, value, mask, order, scope)


def _run(kernel, *arguments, grid, run=interpreter.InterpretedFunction.run, **options):
    launch = _state.launch = _Launch(
        kernel, dict(zip(kernel.arg_names, arguments, strict=False)) | options
    )
    run(kernel, *arguments, grid=grid, **options)
    launch.check_races()
    running = getattr(_state, "running", None)  # Outside a step, it is not known.
    if launch.starts_early:
        launch.check_early_start(math.prod(grid), running or [])
        if running is not None:
            _state.running = [launch] if launch.outlasts_earlier else [*running, launch]
    elif running is not None or launch.name == _STEP_OPENER:
        _state.running = []


def end_step():
    _state.running = None


def check_memory():
    _Builder.create_masked_load, _Builder.create_masked_store = _load, _store
    _Builder.create_atomic_rmw = _update
    function = interpreter.InterpretedFunction
    function.run, call = _run, function.__call__

    def call_device_function(device_function, *arguments, **options):
        if device_function.__name__ == "await_all_earlier":
            _state.launch.outlasts_earlier = True
        if device_function.__name__ in ("await_inputs", "await_all_earlier"):
            _state.launch.waited.add(_builder.grid_idx)
        return call(device_function, *arguments, **options)

    function.__call__ = call_device_function
