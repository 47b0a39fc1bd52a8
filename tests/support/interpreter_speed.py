"""Spares Triton's interpreter work that changes no result, which is most of what it does."""

from dataclasses import replace
from functools import cache

import triton.language as tl
from triton.runtime import interpreter

_patched_modules = set()
_patch_and_call = interpreter.InterpretedFunction.__call__
_numpy_type = cache(interpreter._get_np_dtype)
_built = {}  # A shape is checked and wrapped once, instead of for every value.


def _call_device_function(function, *args, **kwargs):
    """It would patch the whole language again for every call."""
    if function.fn.__module__ not in _patched_modules:
        _patched_modules.add(function.fn.__module__)
        return _patch_and_call(function, *args, **kwargs)
    return function.rewrite()(*args, **kwargs)


def _numpy_type_of(kind):
    return _numpy_type(tl.uint64 if kind.scalar.is_ptr() else kind.scalar)


def _init_block_type(block, element, shape, init=tl.block_type.__init__):
    key = element.name, *map(int, shape)
    if key not in _built:
        init(block, element, shape)
        _built[key] = vars(block).copy()
    vars(block).update(_built[key], element_ty=element)


def _init_tensor(tensor, handle, kind, init=tl.tensor.__init__):
    key = kind.name
    if key not in _built:
        init(tensor, handle, kind)
        _built[key] = vars(tensor) | {"handle": None}
    vars(tensor).update(_built[key], handle=handle, type=kind, dtype=kind.scalar)


def hasten():
    builder = interpreter.interpreter_builder
    # Outside debug mode, it tests every sum of integers for overflow and drops the answer.
    builder.options = replace(builder.options, sanitize_overflow=False)
    interpreter.InterpretedFunction.__call__ = _call_device_function
    interpreter._get_np_dtype = _numpy_type_of
    tl.block_type.__init__ = _init_block_type
    tl.tensor.__init__ = _init_tensor
