"""These tests run on a GPU where there is one, and otherwise in Triton's interpreter."""

import pytest
import torch

from tests.support.kernels import DEVICE, make_ops

# The interpreter has no bfloat16 arithmetic.
DTYPES = [torch.float32, torch.float16] + ([torch.bfloat16] if DEVICE.type == "cuda" else [])


@pytest.fixture(autouse=True)
def _no_step_is_running():
    if DEVICE.type == "cpu":
        from tests.support.memory_check import end_step

        end_step()


@pytest.fixture(params=DTYPES, ids=str)
def ops(request):
    torch.manual_seed(0)
    return make_ops(request.param)
