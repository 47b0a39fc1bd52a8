from tests.support.kernels import TOLERANCE, randn

# isort: split
from stoker.core.layout import Layout, Place
from stoker.layers.source import RandomSource
from stoker.models.registry import find_family
from stoker.ops.cuda.linear import site_of
from stoker.ops.cuda.tactics import Tactic
from stoker.ops.cuda.trials import relative_error
from stoker.ops.reference import ReferenceOps
from stoker.parallel.sketch import cut_in_place
from stoker.parallel.splitting import cuts_of, narrow
from tests.support.families import CONFIGS


def test_the_ranks_experts_add_up_to_the_reference(ops):
    family, x = find_family(CONFIGS["qwen3-moe"].to_dict()), randn(ops, 9, 64)

    def layers(place):
        block = family.block(RandomSource(ops.device, ops.dtype), 0)
        for linear, cut in cuts_of(block, place).items():
            cut_in_place(linear, cut)
        narrow(block, place)
        if ops.device.type == "cpu":  # Which has no cuBLAS to widen a product.
            ops.tactics.force(site_of(block.router.gate, ops.dtype), Tactic("skinny", 64, 16, 128))
        return block.router, block.mlp_in, block.mlp_out

    wanted = ReferenceOps(ops.device, ops.dtype).experts(x, *layers(Place()))
    terms = (ops.experts(x, *layers(Place(Layout(2, 1, 2), rank))) for rank in range(2))
    assert relative_error(sum(y.float().sum(0) for y in terms), wanted) < 2 * TOLERANCE[ops.dtype]
