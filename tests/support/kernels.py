"""The GPU back end, on the real card or on an imitation of one, and layers to run on it."""

from functools import partial

import pytest
import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
if DEVICE.type == "cpu":
    pytest.importorskip("tests.support.interpreter")

from stoker.layers.formats import quantize_per_channel, quantize_per_tensor  # noqa: E402
from stoker.ops.cuda.backend import CudaOps  # noqa: E402
from stoker.ops.cuda.gpu import Gpu  # noqa: E402
from stoker.ops.operands import Fp8Input, Linear  # noqa: E402
from tests.support.graphs import run_or_record  # noqa: E402

# One step of rounding at the output, and some to spare.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
# A few outputs land on the other side of an FP8 step.
FP8_TOLERANCE = 0.06


class Interpreter(Gpu):
    def compile(self, work):
        return []

    def load(self, kernels):
        pass

    def launch(self, *arguments, **options):
        run_or_record(partial(super().launch, *arguments, **options))


def make_ops(dtype):
    gpu = None if DEVICE.type == "cuda" else Interpreter("interpreter", (8, 9), 4, 2**20)
    return CudaOps(DEVICE, dtype, gpu)


def randn(ops, *shape):
    return torch.randn(*shape, device=ops.device).to(ops.dtype)


def static_fp8(scale=0.02):
    return Fp8Input(torch.tensor([scale], device=DEVICE))


def random_linear(ops, outputs, inputs, form, **settings):
    linear = Linear(randn(ops, outputs, inputs) * inputs**-0.5, **settings)
    if form == "fp8":
        quantize_per_tensor(linear, torch.tensor(6.0, device=ops.device))
    elif form == "fp8_pc_pt":
        quantize_per_channel(linear)
    return linear
