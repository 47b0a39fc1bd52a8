"""Compiles the kernels of narrow formats for a card that is not there.

    python -m tests.support.compile_formats sm_90 int4:1,16 int8-cache:512 sm_80

Shapes are Llama 3.1 8B's. After a card come formats, which are keys of `tests.support.packed` or
caches, each with its numbers of rows. A card alone means all that it runs, which takes minutes.
"""

import json
import re
import sys
from dataclasses import replace
from functools import partial

import torch
import triton

from stoker.ops.cuda.backend import CudaOps
from stoker.ops.cuda.trials import AttentionTrial
from stoker.ops.kv_cache import CACHE_DTYPES, stored_width
from stoker.ops.operands import Attention, Heads, Linear
from stoker.ops.reference import StepSize
from tests.support.cross_compile import CARDS, AbsentDriver
from tests.support.packed import FP4_SCHEMES, PACKED_SCHEMES, packed_linear

HIDDEN, MLP = 4096, 14336
empty = partial(torch.empty, device="meta")


def run_linear(ops, name, rows):
    linear = packed_linear(2, HIDDEN, (PACKED_SCHEMES | FP4_SCHEMES)[name], "cpu")
    ops.prepare(linear)
    tensors = {
        field: empty((2 * MLP, *x.shape[1:]) if len(x) == 2 else x.shape, dtype=x.dtype)
        for field, x in linear.packed.tensors().items()
    }
    matrix = replace(linear.packed, **tensors)
    linear = Linear(matrix.codes, activation="silu", gated=True, packed=matrix)
    ops.linear(empty(rows, HIDDEN, dtype=ops.dtype), linear)


def run_attention(ops, name, rows):
    dtype = CACHE_DTYPES[name.removesuffix("-cache")]
    cache = empty(2, 64, 8, 64, stored_width(128, dtype), dtype=dtype)
    attention = Attention(Heads(32, 8, 128), 0.1, empty(8192, 128), (0.1, 0.1), cache=cache)
    trial = AttentionTrial(ops, attention, [(100, rows)], StepSize(rows, 1, rows > 1))
    ops.attention(trial.qkv, attention, trial.batch())


def everything(ops):
    schemes = PACKED_SCHEMES | (FP4_SCHEMES if ops.multiplies_fp4 else {})
    has_fp8 = ops.gpu.capability >= (8, 9)
    names = [name for name, scheme in schemes.items() if has_fp8 or scheme.inputs != "fp8"]
    return [f"{name}:1,16,128,2048" for name in names] + ["int8-cache:512", "nvfp4-cache:512"]


def describe(case, kernel):
    moved = re.findall(r"convert_layout \S+ : tensor<[\dx]+(i8|f8\w+)", kernel.asm["ttgir"])
    return {
        "case": case,
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "moves_bytes": bool(moved),
        "products": sorted(
            set(re.findall(r"\b(?:wgmma|mma|tcgen05)\.mma\S+|mma\.sync\S+", kernel.asm["ptx"]))
        ),
        "flushes_subnormals": bool(re.search(r"mul(\.rn)?\.ftz", kernel.asm["ptx"])),
    }


def compile_for(card, cases):
    driver = AbsentDriver(card)
    driver.get_current_device = lambda: card.name  # Triton keeps a compiler for each device.
    triton.runtime.driver.set_active(driver)
    ops = CudaOps(torch.device("meta"), torch.bfloat16, card)
    for case in cases or everything(ops):
        name, _, counts = case.partition(":")
        for rows in map(int, counts.split(",")):
            card._compiling = kernels = []  # One at a time, so that a failure is raised.
            (run_attention if name.endswith("-cache") else run_linear)(ops, name, rows)
            for kernel in kernels:
                fits = {"fits": kernel.metadata.shared <= card.shared_bytes, "card": card.name}
                print(json.dumps(describe(f"{name}:{rows}", kernel) | fits), flush=True)


if __name__ == "__main__":
    for card, *cases in map(str.split, re.split(r" (?=sm_)", " ".join(sys.argv[1:]))):
        compile_for(CARDS[card], cases)
