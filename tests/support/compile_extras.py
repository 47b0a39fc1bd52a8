"""Compiles what a plain Llama leaves out, for an absent card: `python -m ... CARD`."""

import json
import sys

from msgspec import structs

from stoker.core.lora import LoraConfig
from stoker.core.status import Drafting
from stoker.layers import alibi_slopes
from stoker.layers.adapters import Banks
from stoker.ops.reference import StepSize
from stoker.worker.adapters import Adapters
from stoker.worker.runner import Runner, empty_plan
from tests.support.cross_compile import CARDS, weightless_runner

GEMMA = {"architectures": ["Gemma3ForCausalLM"], "head_dim": 256}
card = CARDS[sys.argv[1]]
plain = weightless_runner(card, fp8=card.hopper)
config, banks = LoraConfig(), Banks(plain.model, ["embed_tokens", "q_proj"])
banks.allocate(config.num_units)
costs = {"cost": 0, "waiting_cost": 0, "rows_per_step_time": 1}
trees = Drafting(max_depth=2, max_size=4, max_step_tokens=8, **costs)
capacity = structs.replace(plain.capacity, drafting=trees)
runner = Runner(plain.model, plain.ops, capacity, adapters=Adapters(banks, config, 1))
gemma = weightless_runner(card, fp8=False, changes=GEMMA)
moe = weightless_runner(card, fp8=card.hopper, changes={"architectures": ["MixtralForCausalLM"]})
attention = gemma.model.blocks[0].attention
attention.score_cap, attention.slopes = 50.0, alibi_slopes(32, attention.cache.device)


def work():
    step = runner._stage(empty_plan(), StepSize(32, 32, True), (), is_adapted=True)
    runner.trunk(runner.model, step)
    runner.ops.mask_logits(runner.logits, *[step.sample_slots] * 2, step.sample_slots[:, None])
    for size in StepSize(1, 1, False), StepSize(512, 512, True):
        gemma.trunk(gemma.model, gemma.stage(empty_plan(), size))
        moe.tail(moe.model, moe.stage(empty_plan(), size), size.max_rows)


kernels = runner.ops.gpu.compile(work)
print(json.dumps([k and (k.name, k.metadata.shared <= card.shared_bytes) for k in kernels]))
