"""Compiles a step's kernels for cards that are not there: `python -m ... CARD:FORMAT ...`.

It runs as a program because the interpreter, once on, replaces the compiler for good.
"""

import json
import sys
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from stoker.checkpoint.files import read_json
from stoker.core.status import Capacity
from stoker.layers.decoder import Decoder
from stoker.layers.formats import quantize_per_tensor
from stoker.layers.source import RandomSource
from stoker.models.registry import find_family
from stoker.ops.cuda import cards
from stoker.ops.cuda.backend import CudaOps
from stoker.ops.operands import FP8
from stoker.ops.reference import StepSize
from stoker.worker.runner import Runner, empty_plan

_NAMES = {"A100", "A10", "L40S", "H100", "B200", "RTX5090"}
CARDS = {"sm_%d%d" % cards.CARDS[name].capability: cards.CARDS[name] for name in _NAMES}  # noqa: UP031
CONFIG = Path(__file__).parents[2] / "benchmarks/configs/llama-3.1-8b/config.json"


class AbsentDriver:
    def __init__(self, gpu):
        self.get_current_target = lambda: GPUTarget("cuda", int("%d%d" % gpu.capability), 32)  # noqa: UP031
        self.get_current_device = lambda: gpu.capability  # Triton keeps kernels by device.
        self.get_current_stream = lambda *_: 0


def weightless_runner(gpu, fp8, changes=None):
    """One block of Llama 3.1 8B, on the meta device."""
    triton.runtime.driver.set_active(AbsentDriver(gpu))
    device, dtype = torch.device("meta"), torch.bfloat16
    family, source = find_family(read_json(CONFIG) | (changes or {})), RandomSource(device, dtype)
    embedding, block = family.embedding(source), family.block(source, 0)
    block.attention.rotary = family.rotary.table(8192, device)
    shape = (2, 8192, family.heads.num_kv, 64, family.heads.dim)
    block.attention.cache = torch.empty(shape, dtype=FP8 if fp8 else dtype, device=device)
    for linear in block.linears if fp8 else []:
        quantize_per_tensor(linear, torch.ones((), device=device))
    block.fuse()
    model = Decoder(embedding, [block], family.final_norm(source), family.head(source, embedding))
    capacity = Capacity(
        num_pages=8192, page_size=64, max_batch_size=2048, max_num_tokens=8192, max_seq_len=2**17
    )
    return Runner(model, CudaOps(device, dtype, gpu), capacity)


def step_kernels(runner):
    def steps():
        for size in [StepSize(1, 1, False), StepSize(32, 32, False), StepSize(512, 512, True)]:
            step = runner.stage(empty_plan(), size)
            runner.trunk(runner.model, step)
            runner.tail(runner.model, step, size.max_rows)

    return runner.ops.gpu.compile(steps)


def report(name, form):
    kernels = step_kernels(weightless_runner(CARDS[name], form == "fp8"))
    rows = [k and (k.name, k.metadata.shared, "griddepcontrol" in k.asm["ptx"]) for k in kernels]
    targets = sorted({f"sm_{k.metadata.target.arch}" for k in kernels if k})
    return {"limit": CARDS[name].shared_bytes, "kernels": rows, "targets": targets}


if __name__ == "__main__":
    print(json.dumps({case: report(*case.split(":")) for case in sys.argv[1:]}))
