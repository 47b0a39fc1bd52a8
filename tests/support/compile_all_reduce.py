"""Compiles the fused all-reduce for an absent H100: `python -m ...`."""

import json

import torch
import triton

from stoker.ops.cuda.backend import CudaOps
from stoker.ops.operands import Fp8Input, Norm
from stoker.parallel.fused_reducing import FusedReducer
from stoker.parallel.groups import Group
from stoker.parallel.reducing import Term
from tests.support.cross_compile import CARDS, AbsentDriver

card, width = CARDS["sm_90"], 8192
triton.runtime.driver.set_active(AbsentDriver(card))
ops = CudaOps(torch.device("cpu"), torch.bfloat16, card)
reducer = FusedReducer(Group(1, 4), ops, width, lambda n: [torch.zeros(n, dtype=torch.int32)] * 4)
x = torch.zeros(2, 3, width, dtype=ops.dtype)
norm = Norm(x[0, 0], 1e-5, output_format=Fp8Input(None))
(kernel,) = card.compile(lambda: reducer.add_norm(Term(x), x[0], norm))
print(json.dumps(kernel.asm["ptx"]))
