"""Compiles other families' kernels at real sizes, for an absent card: `python -m ... CARD`."""

import json
import sys
from pathlib import Path

import torch
import triton

from stoker.checkpoint.files import read_json
from stoker.core.schemes import SCHEMES
from stoker.core.status import Capacity
from stoker.layers.formats import quantize_per_tensor
from stoker.layers.source import RandomSource
from stoker.models.registry import find_family
from stoker.ops.cuda.backend import CudaOps
from stoker.ops.operands import FP8, Batch, DeltaRule, LatentAttention, SlotTables
from stoker.ops.packed import PackedMatrix
from stoker.ops.reference import StepSize
from stoker.ops.staging import Staging
from stoker.worker.caches import Caches
from stoker.worker.runner import empty_plan
from tests.support.cross_compile import CARDS, AbsentDriver

ROOT, META, DTYPE = Path(__file__).parents[2], torch.device("meta"), torch.bfloat16
DEEPSEEK = read_json(ROOT / "tests/oracle/configs/deepseek-v3/config.json")
GPT_OSS = read_json(ROOT / "benchmarks/configs/gpt-oss-20b/config.json")
SIZES = {"vocab_size": 8, "hidden_size": 2048, "intermediate_size": 8, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 16, "hidden_size_per_layer_input": 0}
CAPACITY = Capacity(
    num_pages=99, page_size=64, max_batch_size=64, max_num_tokens=512, max_seq_len=4096
)


def empty(*shape, dtype=DTYPE):
    return torch.empty(shape, dtype=dtype, device=META)


def block_of(config, index):
    return find_family(config).block(RandomSource(META, DTYPE), index)


def mix(ops, layer, rotated=0, cache_dtype=DTYPE):
    size, ints = StepSize(512, 64, True), empty(512, dtype=torch.int32)
    Caches({layer: cache_dtype}, DTYPE).allocate(CAPACITY, META)
    layer.rotary = empty(4096, rotated, dtype=torch.float32)
    work = ops.plan_attention(empty_plan(), size, layer, Staging.for_steps(512, 64, META))
    tables = SlotTables(empty(64, 64, dtype=torch.int32), ints, ints, ints)
    batch, num_heads = (
        Batch(ops, ints, ints, ints, tables, work, snapshots=ints),
        layer.heads.num_query,
    )
    if isinstance(layer, LatentAttention):
        queries = empty(num_heads, 512, 512).transpose(0, 1), empty(512, num_heads, 192)[:, :, 128:]
        ops.latent_attention(*queries, empty(512, 576), layer, batch)
    elif isinstance(layer, DeltaRule):
        width = len(layer.filters) + num_heads * layer.value_dim
        ops.delta_rule(empty(512, width), empty(512, 2 * num_heads), layer, batch)
    else:
        ops.attention(empty(512, sum(layer.heads.widths)), layer, batch)


def run_experts(ops, block, name, *token_counts):
    for linear in (block.mlp_in, block.mlp_out):
        scheme, (rows, inputs) = SCHEMES[name], linear.weight.shape
        is_fp4 = name == "mxfp4"
        codes = (
            empty(rows, -(-inputs // 128) * 32, dtype=torch.int16)
            if is_fp4
            else empty(rows, inputs, dtype=FP8)
        )
        scales = empty(
            rows, scheme.num_groups(inputs), dtype=torch.uint8 if is_fp4 else torch.float32
        )
        linear.packed, linear.weight = PackedMatrix(scheme, codes, scales, num_inputs=inputs), codes
    for tokens in token_counts:
        ops.experts(
            empty(tokens, block.mlp_in.num_inputs), block.router, block.mlp_in, block.mlp_out
        )


def launch_all(ops):
    deepseek = block_of(DEEPSEEK | {"num_attention_heads": 16, "n_routed_experts": 32}, 3)
    gpt_oss = block_of(GPT_OSS, 0)
    deepseek.attention.window, deepseek.attention.num_pinned = 1000, 4
    mix(ops, deepseek.attention, 64)
    mix(ops, block_of(SIZES | {"model_type": "qwen3_5_text"}, 0).attention)
    mix(ops, block_of(SIZES | {"model_type": "gemma4_text"}, 1).attention, 512)
    gpt_oss.attention.num_pinned, gpt_oss.attention.is_chunked = 4, True
    mix(ops, gpt_oss.attention, 64)
    run_experts(ops, gpt_oss, "mxfp4", 512, 4096)
    if ops.gpu.hopper:
        mixtral = block_of(read_json(ROOT / "benchmarks/configs/mixtral-8x7b/config.json"), 0)
        for linear in mixtral.linears:
            quantize_per_tensor(linear, torch.ones((), device=META))
        mixtral.fuse()
        for tokens in (1, 4096):
            ops.experts(empty(tokens, 4096), mixtral.router, mixtral.mlp_in, mixtral.mlp_out)
        run_experts(ops, deepseek, "fp8_block", 512)


def compile_all(card):
    triton.runtime.driver.set_active(AbsentDriver(card))
    ops = CudaOps(META, DTYPE, card)
    return card.compile(lambda: launch_all(ops))


if __name__ == "__main__":
    card = CARDS[sys.argv[1]]
    print(
        json.dumps(
            [k and (k.name, k.metadata.shared <= card.shared_bytes) for k in compile_all(card)]
        )
    )
