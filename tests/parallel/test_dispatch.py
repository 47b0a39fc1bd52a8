"""Under data-parallel attention, a token goes only to the ranks that hold its experts."""

import numpy as np
import pytest
import torch

from stoker.core.layout import Layout, Place
from stoker.core.plan import Plan
from stoker.layers.source import RandomSource
from stoker.models.registry import find_family
from stoker.ops.reference import ReferenceOps, StepSize
from stoker.parallel.dispatch import Dispatcher
from stoker.parallel.share import RankShare
from stoker.parallel.sketch import cut_in_place
from stoker.parallel.splitting import cuts_of, expert_part, narrow
from stoker.worker.startup import load_worker
from tests.support.families import CONFIGS, save_random_model
from tests.support.ranks import on_cpu, on_each_rank

NUM_TOKENS, ROOM = (9, 0, 1, 5), 9  # By rank.


@pytest.mark.parametrize("is_compact", [True, False])
@pytest.mark.parametrize(("name", "ep_size"), [("qwen3-moe", 4), ("llama4", 2), ("gpt-oss", 1)])
def test_each_rank_gets_the_tokens_of_its_experts_and_no_others(name, ep_size, is_compact):
    family, layout = find_family(CONFIGS[name].to_dict()), Layout(4, 1, ep_size, True)
    ops = ReferenceOps(torch.device("cpu"), torch.float32)
    inputs = [torch.randn(count, family.hidden_size) for count in NUM_TOKENS]

    def layers(place):
        blocks = (family.block(RandomSource(ops.device, ops.dtype), index) for index in range(2))
        block = next(block for block in blocks if block.router)
        for linear, cut in cuts_of(block, place).items():
            cut_in_place(linear, cut)
        narrow(block, place)
        return block.router, block.mlp_in, block.mlp_out

    def work(mesh):
        own, arrived = inputs[mesh.place.rank], []

        class Watching(ReferenceOps):
            def apply_experts(self, x, *rest):
                arrived.extend(x if is_compact else x[x.any(1)])
                return super().apply_experts(x, *rest)

        dispatch = Dispatcher(mesh, Watching(ops.device, ops.dtype), family.num_experts)
        dispatch.is_compact = is_compact
        padding = torch.full((0 if is_compact else ROOM - len(own), own.shape[1]), torch.nan)
        x = torch.cat([own, padding])
        y = dispatch(x, torch.arange(len(x)) < len(own), *layers(mesh.place))
        return y[: len(own)], arrived

    results, arrivals = zip(*on_each_rank(layout, work), strict=True)
    x, whole = torch.cat(inputs), layers(Place())
    torch.testing.assert_close(torch.cat(results), ops.experts(x, *whole))
    chosen = ops.choose_experts(x, whole[0])[1]
    for rank, arrived in enumerate(arrivals):
        held = torch.tensor(expert_part(family.num_experts, Place(layout, rank)))
        assert torch.stack(arrived).equal(x[torch.isin(chosen, held).any(1)])
    assert ep_size == 1 or sum(map(len, arrivals)) < len(x) * layout.tp_size


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        (([1, 1, 1], [1]), StepSize(4, 4, False)),
        (([1], [2, 1]), StepSize(4, 4, True)),
        (([1, 1, 1, 1], [3]), StepSize(4, 4, True)),  # One lane's decodes fill a step.
    ],
)
def test_lanes_replay_a_graph_that_holds_the_step_of_each(lengths, expected, tmp_path):
    save_random_model(CONFIGS["mixtral"], tmp_path)
    config = on_cpu(tmp_path, tensor_parallel_size=2, enable_attention_dp=True, max_num_tokens=4)

    @torch.inference_mode()
    def work(mesh):
        runner = load_worker(config, share=RankShare(mesh)).runner
        runner._graphs = object()
        own = np.array(lengths[mesh.place.rank], np.int32)
        slots, token_ids = np.arange(len(own), dtype=np.int32), np.zeros(own.sum(), np.int32)
        return runner.stage(Plan(slots, own * 0, own, own > 0, token_ids)).size

    assert on_each_rank(config.layout(), work) == [expected] * 2
