import pytest
import torch

from tests.support.kernels import DEVICE, FP8_TOLERANCE, TOLERANCE, randn, static_fp8

# isort: split
from stoker.ops.cuda.trials import relative_error
from stoker.ops.operands import Batch, Fp8Input, Norm, SlotTables
from stoker.ops.reference import ReferenceOps


@pytest.mark.parametrize(
    ("centered", "parts", "output"),
    [(False, 0, "plain"), (True, 1, "plain"), (False, 3, "static"), (True, 1, "dynamic")],
)
def test_add_norm(ops, centered, parts, output):
    formats = {"plain": None, "static": static_fp8(), "dynamic": Fp8Input(None)}
    bias = randn(ops, 200) if centered else None
    norm = Norm(randn(ops, 200), 1e-5, bias, centered, formats[output])
    delta = {0: None, 1: randn(ops, 5, 200), 3: randn(ops, 3, 5, 200).float()}[parts]
    residual = randn(ops, 5, 200) + 0.5

    wanted = ReferenceOps(ops.device, ops.dtype).add_norm(delta, residual.clone(), norm)
    got = ops.add_norm(delta, residual, norm)

    tolerance = TOLERANCE[ops.dtype]
    assert relative_error(got[0], wanted[0]) < (tolerance if output == "plain" else FP8_TOLERANCE)
    assert relative_error(got[1], wanted[1]) < tolerance


def test_gather_rows(ops):
    pairs = [(randn(ops, 6, width), randn(ops, 4, width)) for width in (24, 40)]
    ops.gather_rows(pairs, torch.tensor([5, 0, 2], dtype=torch.int32, device=DEVICE))
    for source, target in pairs:
        assert torch.equal(target[:3], source[[5, 0, 2]])


def test_place_tokens_takes_the_last_sample_and_skips_padding(ops):
    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=DEVICE)

    tables = SlotTables(ints([[2, 0], [1, 3]]), ints([[9, 9]] * 4), ints([70, 71]), ints([]))
    batch = Batch(ops, ints([5, 6, -1, 0]), ints([0, 0, 1, -1]), ints([1, 2, 3, 0]), tables, None)
    ops.place_tokens(batch)
    assert batch.token_ids.tolist() == [5, 6, 71, 0]
    assert tables.history.tolist() == [[6, 9], [9, 9], [9, 5], [9, 71]]
