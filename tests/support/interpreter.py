"""Runs kernels on CPU tensors, through Triton's interpreter. Import before anything of Triton."""

import os

import numpy as np
import torch

os.environ["TRITON_INTERPRET"] = "1"

import triton.language as tl
from triton.runtime import interpreter

from tests.support.instructions import run_instruction
from tests.support.interpreter_speed import hasten
from tests.support.memory_check import check_memory

_TORCH_TYPES = {
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
}


def _convert_like_a_gpu(values, source, target, rounding):
    """The interpreter's own conversion neither rounds to even nor saturates."""
    raw = np.ascontiguousarray(values).reshape(-1).view(np.uint8).copy()
    x = torch.from_numpy(raw).view(_TORCH_TYPES[source]).float()
    x = (x.clamp(-448, 448) if target == tl.float8e4nv else x).to(_TORCH_TYPES[target])
    bits = x.view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}")
    return bits.reshape(values.shape)


def _patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
    """NumPy 2.4 no longer turns an array of one element into an int."""
    patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _add_through_descriptor(builder, kind, descriptor, value, indices):
    """The interpreter lacks it."""
    old = builder.create_descriptor_load(descriptor, indices, None, None)
    builder.create_descriptor_store(descriptor, builder.create_fadd(old, value), indices)


_FP4_VALUES = np.array(
    [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32
)


def _multiply_fp4(builder, left, left_scales, _, right, right_scales, *settings):
    """The interpreter lacks it too. This is `tl.dot_scaled` as Triton documents it, for E2M1."""

    def widened(pairs, scales):
        values = _FP4_VALUES[np.stack([pairs & 15, pairs >> 4], 2).reshape(len(pairs), -1)]
        steps = torch.from_numpy(scales.data.copy())
        is_fp8 = scales.dtype.is_fp8()
        steps = steps.view(torch.float8_e4m3fn).float() if is_fp8 else 2.0 ** (steps.float() - 127)
        return values * steps.numpy().repeat(values.shape[1] // steps.shape[1], 1)

    product = widened(left.data, left_scales) @ widened(right.data.T, right_scales).T
    return interpreter.TensorHandle(settings[-1].data + product, tl.float32)


hasten()
check_memory()
interpreter.InterpreterBuilder.create_inline_asm = run_instruction
interpreter.InterpreterBuilder.create_dot_scaled = _multiply_fp4
interpreter.InterpreterBuilder.create_descriptor_reduce = _add_through_descriptor
interpreter._convert_float = _convert_like_a_gpu
interpreter._patch_lang_tensor = _patch_tensor
