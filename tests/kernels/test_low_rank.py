import numpy as np
import pytest
import torch

from tests.support.kernels import DEVICE, TOLERANCE, randn, static_fp8

# isort: split
from stoker.core.lora import LoraConfig
from stoker.ops.cuda.trials import relative_error
from stoker.ops.fp8 import quantize
from stoker.ops.operands import AdapterRows, Bank, Fp8Input
from stoker.ops.reference import ReferenceOps
from stoker.ops.staging import Staging

INPUTS, OUTPUTS, ROWS = 700, 300, 40


@pytest.mark.parametrize("form", ["plain", "fp8", "fp8 by token", "ids"])
def test_each_row_gets_its_own_adapter(ops, form):
    ranks = torch.tensor([32, 5, 0, 20], dtype=torch.int32, device=DEVICE)
    bank = Bank(randn(ops, 4, 32, INPUTS) * INPUTS**-0.5, randn(ops, 4, 32, OUTPUTS) / 5, ranks)
    for unit, rank in enumerate(ranks.tolist()):  # What an earlier adapter left must not be read.
        bank.down[unit, rank:] = bank.up[unit, rank:] = torch.nan
    rows = np.random.default_rng(0).permutation(ROWS).astype(np.int32)
    groups = [
        AdapterRows((0, 1), rows[:19]),
        AdapterRows((2,), rows[19:22]),
        AdapterRows((3,), rows[30:31]),
    ]
    x = randn(ops, ROWS, INPUTS)
    if form == "ids":
        x = torch.randint(INPUTS, (ROWS,), dtype=torch.int32, device=DEVICE)
    elif form != "plain":
        x = quantize(x, static_fp8() if form == "fp8" else Fp8Input(None))
    before = randn(ops, ROWS, OUTPUTS) / 30

    def add(ops):
        staging, y = Staging(1024, DEVICE), before.clone()
        work = ops.plan_adapters(groups, ROWS, LoraConfig(max_lora_rank=32, max_loras=2), staging)
        staging.send()
        ops.add_low_rank(y, x, bank, work)
        return y

    got = add(ops)
    assert relative_error(got, add(ReferenceOps(DEVICE, ops.dtype))) < TOLERANCE[ops.dtype]
    assert (got != before).any(1).sum() == 20
