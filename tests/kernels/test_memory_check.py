"""The interpreter's checks find each kind of fault that they are for."""

import pytest
import torch

from tests.support.kernels import DEVICE, make_ops

# isort: split
import triton
import triton.language as tl

from stoker.ops.cuda.kernels.common import await_inputs

pytestmark = pytest.mark.skipif(DEVICE.type == "cuda", reason="the checks are the interpreter's")


@triton.jit
def place_tokens():
    tl.program_id(0)


@triton.jit
def copy(source, target, FAULT: tl.constexpr, HOPPER: tl.constexpr):
    at = tl.program_id(0) * 4 + tl.arange(0, 4)
    if FAULT == "early read":
        tl.load(source + at)
    if FAULT == "early write":
        tl.store(target + at, 0.0)
    if FAULT == "no wait":
        return
    await_inputs(HOPPER)
    x = tl.load(source + at + (FAULT == "overrun"))
    if FAULT == "read race":
        x += tl.load(target + 7 - at)
    if FAULT == "atomic race":
        tl.atomic_add(target + 7, 1.0)
    tl.store(target + (at % 4 if FAULT == "write race" else at), x)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("overrun", "touches bytes 20 to 36 of source, which has 32"),
        ("write race", "race for target"),
        ("read race", "race for target"),
        ("atomic race", "race for target"),
        ("early read", "reads source while copy may write it"),
        ("early write", "writes target before it awaits"),
        ("no wait", "no program that awaits"),
    ],
)
def test_a_fault_is_named(fault, message):
    gpu = make_ops(torch.float32).gpu
    first, second, third = torch.arange(8.0), torch.zeros(8), torch.zeros(8)
    gpu.launch(place_tokens, (1,))
    gpu.launch(copy, (2,), first, second, "early read")  # Nothing in the step writes it.
    assert second.equal(first)
    with pytest.raises(Exception, match=message):
        gpu.launch(copy, (2,), second, third, fault)
