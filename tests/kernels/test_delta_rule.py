from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.kernels import DEVICE, TOLERANCE, make_ops, randn

# isort: split
from stoker.core.plan import Plan
from stoker.ops.cuda.trials import relative_error
from stoker.ops.operands import Batch, DeltaRule, Heads, Norm
from stoker.ops.reference import ReferenceOps, StepSize
from stoker.ops.staging import Staging


def random_layer(ops, heads, value_dim, page_size, num_rows):
    channels = 2 * heads.widths[1] + heads.num_query * value_dim
    layer = DeltaRule(
        heads,
        heads.dim**-0.5,
        cache=torch.empty(0, 1, 1, page_size, 1),
        value_dim=value_dim,
        filters=torch.randn(channels, 4, device=DEVICE) / 2,
        log_rates=torch.linspace(-5, 1, heads.num_query, device=DEVICE),
        step_bias=torch.randn(heads.num_query, device=DEVICE),
        norm=Norm(randn(ops, value_dim), 1e-6),
    )
    layer.states = torch.randn(num_rows, *layer.state_shapes[0], device=DEVICE)
    layer.recent = randn(ops, num_rows, *layer.state_shapes[1])
    return layer


def advance(ops, layer, rows, saves, inputs):
    """`rows` are (start, length), each in its own slot. `saves` gives tokens their snapshots.

    A row with a snapshot after its first token is a draft.
    """
    (starts, lengths), staging = np.array(rows, np.int32).T, Staging.for_steps(64, 64, DEVICE)
    plan = Plan(np.arange(len(rows), dtype=np.int32), starts, lengths, lengths > 0, starts)
    firsts = enumerate(lengths.cumsum() - lengths)
    plan.trees = {row: list(range(-1, lengths[row] - 1)) for row, at in firsts if at in saves}
    count, snapshots = int(lengths.sum()), np.full(len(inputs[0]), -1, np.int32)
    snapshots[list(saves)] = list(saves.values())
    work = ops.plan_attention(plan, StepSize(len(snapshots), len(rows), True), layer, staging)
    batch = Batch(
        ops, None, None, None, None, work, snapshots=staging.put(snapshots, len(snapshots))
    )
    staging.send()
    inputs = inputs if ops.is_capturable else [x[:count] for x in inputs]
    return ops.delta_rule(*inputs, layer, batch)[:count]


def check(ops, heads, value_dim, page_size, rows, saves):
    torch.manual_seed(0)
    layer = random_layer(ops, heads, value_dim, page_size, len(rows) + len(saves))
    layer.states[0] = layer.recent[0] = torch.nan  # What an earlier sequence may have left.
    copy = replace(layer, states=layer.states.clone(), recent=layer.recent.clone())
    count, width = sum(n for _, n in rows) + 3, len(layer.filters) + heads.num_query * value_dim
    inputs = randn(ops, count, width), randn(ops, count, 2 * heads.num_query)
    saves = {token: len(rows) + index for index, token in enumerate(saves)}
    wanted = advance(ReferenceOps(DEVICE, ops.dtype), copy, rows, saves, inputs)
    tolerance = 8 * TOLERANCE[ops.dtype]  # The kernels also round the convolution's result.
    assert relative_error(advance(ops, layer, rows, saves, inputs), wanted) < tolerance
    assert relative_error(layer.states.flatten(1), copy.states.flatten(1)) < tolerance
    assert torch.equal(layer.recent, copy.recent)


@pytest.mark.parametrize(
    ("dtype", "heads", "value_dim", "page_size"),
    [(torch.float16, Heads(2, 1, 16), 16, 64), (torch.float32, Heads(1, 1, 24), 40, 16)],
)
def test_results_states_and_snapshots_match_the_reference(dtype, heads, value_dim, page_size):
    rows = [(0, 69), (63, 1), (61, 6), (5, 2), (0, 1), (7, 5)]
    check(make_ops(dtype), heads, value_dim, page_size, rows, [63, 69, 72, 77, *range(79, 83)])


def test_more_prompts_than_programs():
    check(make_ops(torch.float16), Heads(1, 1, 16), 16, 16, [(0, 2)] + [(3, 2)] * 9, saves=[19])


@pytest.mark.gpu
def test_qwens_sizes():
    rows = [(0, 1000), (63, 1), (100, 300), (9, 4), *[(7, 1)] * 20]
    saves = [959, 1000, *range(1300, 1304)]
    check(make_ops(torch.bfloat16), Heads(32, 16, 128), 128, 64, rows, saves)
