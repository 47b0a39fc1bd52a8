"""CUDA graphs for the interpreter, with the same rules.

A capture records PyTorch's operations and kernel launches with their tensors, and changes none that
already existed. A replay runs no Python of the captured code. Whatever would make the host wait for
the device during a capture is an error.
"""

import threading
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_capturing = threading.local()


def run_or_record(call):
    if (calls := getattr(_capturing, "calls", None)) is None:
        call()
    else:
        calls.append(call)


def capturable(collective, stand_in):
    """As NCCL's are. During a capture, `stand_in` gives a result of the right shape."""

    def run(*arguments):
        if getattr(_capturing, "calls", None) is None:
            return collective(*arguments)
        result = stand_in(*arguments)
        result = None if result is None else result.clone()
        _capturing.calls.append(partial(_run_into, result, partial(collective, *arguments)))
        return result

    return run


def _waits(operation, arguments):
    if operation.overloadpacket.__name__ in ("index", "index_put", "index_put_"):
        return any(x is not None and x.dtype == torch.bool for x in arguments[1])
    return not _WAITS.isdisjoint(operation.tags)


def _run_into(results, call):
    for old, new in zip(tree_leaves(results), tree_leaves(call()), strict=True):
        if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
            old.copy_(new)


class _Recorder(TorchDispatchMode):
    _constant = None  # The latest tensor made of Python's numbers, which stays on the host.

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options, name = options or {}, operation.overloadpacket.__name__
        call = partial(operation, *arguments, **options)
        if name == "lift_fresh":
            assert arguments[0].dim() == 0, "an upload cannot be captured"
            self._constant = arguments[0]
        if name == "item" and arguments[0] is self._constant:
            return call()
        if operation.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return operation.decompose(*arguments, **options)
        assert not _waits(operation, arguments), f"{operation} cannot be captured"
        if operation.is_view or torch.Tag.inplace_view in operation.tags:
            return call()
        if operation._schema.is_mutable:
            _capturing.calls.append(call)
            return options.get("out", arguments[0])
        results = call()
        if "empty" in name:  # Later operations run now too, and may take it for indexes.
            results.zero_()
        else:
            _capturing.calls.append(partial(_run_into, results, call))
        return results


class ReplayedCalls:
    def __init__(self):
        self._graphs = {}

    def rehearse(self, work):
        work()

    def capture(self, key, work):
        self._graphs[key] = _capturing.calls = []
        try:
            with _Recorder():
                work()
        finally:
            _capturing.calls = None

    def __contains__(self, key):
        return key in self._graphs

    def replay(self, key):
        for call in self._graphs[key]:
            call()
