"""Under data-parallel attention, a token goes only to the ranks that hold its experts."""

import pytest
import torch

from stoker.core.layout import Layout, Place
from stoker.layers.source import RandomSource
from stoker.models.registry import find_family
from stoker.ops.reference import ReferenceOps
from stoker.parallel.dispatch import Dispatcher
from stoker.parallel.sketch import cut_in_place
from stoker.parallel.splitting import cuts_of, expert_part, narrow
from tests.support.families import CONFIGS
from tests.support.ranks import on_each_rank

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
