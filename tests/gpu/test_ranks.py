"""Several ranks on GPUs. Those that need more cards than there are skip."""

import os
import random
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from stoker import LLM, KvCacheConfig, SamplingParams
from stoker.core.config import EngineConfig
from stoker.core.layout import Layout, Place
from stoker.parallel.groups import NcclGroup
from stoker.parallel.mesh import Mesh
from stoker.parallel.share import RankShare
from stoker.worker.graphs import Graphs
from stoker.worker.startup import load_worker
from tests.support import families
from tests.support.commands import error
from tests.support.logits import worker_logits
from tests.support.oracle import generate
from tests.support.real_layers import real_model

pytestmark = pytest.mark.gpu

PROMPTS = [random.Random(n).choices(range(10, 128), k=n) for n in (3, 17, 70, 100)]
LIMITS = {"dtype": "float32", "max_batch_size": 4, "max_num_tokens": 64, "max_seq_len": 128}
CACHE = KvCacheConfig(max_tokens=1024)


def tokens_of(model, **settings):
    with LLM(model, skip_tokenizer_init=True, kv_cache_config=CACHE, **LIMITS, **settings) as llm:
        return generate(llm, PROMPTS, 12)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return real_model("pythia", tmp_path_factory.mktemp("real"))


@pytest.mark.parametrize("name", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_ranks_that_share_a_card_match_one(dense, name):
    assert tokens_of(dense, gpu_device_ids=[0, 0], **{name: 2}) == tokens_of(dense)


@pytest.mark.parametrize("enable_attention_dp", [False, True])
def test_experts_on_two_ranks_that_share_a_card(tmp_path, enable_attention_dp):
    families.save_random_model(families.CONFIGS["mixtral"], tmp_path)
    layout = {"moe_expert_parallel_size": 2, "enable_attention_dp": enable_attention_dp}
    assert tokens_of(tmp_path, gpu_device_ids=[0, 0], **layout) == tokens_of(tmp_path)


def test_the_fused_all_reduce_between_two_ranks_that_share_a_card(tmp_path, pytestconfig):
    environment = os.environ | {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}
    command = [sys.executable, "-m", "tests.support.fused_rank", tmp_path / "store"]
    ranks = [
        subprocess.Popen([*command, rank], env=environment, cwd=pytestconfig.rootpath)
        for rank in "01"
    ]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_nccl_is_captured_in_a_graph():
    group, graphs = NcclGroup(dist.HashStore(), 0, 1), Graphs()
    x, out = torch.zeros(2, 1, 4, 64, device="cuda")

    def work():
        y = x + 1
        group.all_reduce(y)
        group.broadcast(y)
        out.copy_(group.all_to_all(group.all_gather(y[0])))

    graphs.rehearse(work)
    graphs.capture("collectives", work)
    for value in (1, 2):
        x.fill_(value)
        graphs.replay("collectives")
        assert (out == value + 1).all()
    graphs._graphs.clear()
    group.close()


def test_a_slice_runs_in_graphs_as_it_does_outside_them(tmp_path):
    families.save_random_model(families.CONFIGS["mixtral"], tmp_path)

    def logits(**settings):
        config = EngineConfig(model=tmp_path, kv_cache_config=CACHE, **LIMITS, **settings)
        mesh = Mesh.alone(Place(Layout(2, 1, 2)), torch.device("cuda", 0))
        return worker_logits(load_worker(config, share=RankShare(mesh)), PROMPTS[2], last=3)

    assert error(logits(), logits(enable_cuda_graphs=False)) < 1e-4


def test_prefixes_come_back_from_host_memory_while_others_decode(dense):
    cache = KvCacheConfig(max_tokens=320, tokens_per_block=16, host_cache_size=2**26)
    prompts = [random.Random(seed).choices(range(10, 4000), k=100) for seed in range(8)]
    params = [SamplingParams(max_tokens=4 + 3 * i, repetition_penalty=2) for i in range(8)]
    with LLM(dense, skip_tokenizer_init=True, kv_cache_config=cache, **LIMITS) as llm:
        assert generate(llm, prompts, params) == generate(llm, prompts, params)
        assert llm.stats().total_restored_tokens > 400


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("llama-grouped-queries", Layout(2)),
        ("llama-grouped-queries", Layout(1, 2)),
        ("llama-grouped-queries", Layout(4)),
        ("mixtral", Layout(2, 1, 2)),
        ("mixtral", Layout(2, 1, 2, attention_dp=True)),
        ("deepseek-v3", Layout(2, 2, 2)),
    ],
    ids=str,
)
def test_several_gpus_give_one_gpus_tokens(name, layout, tmp_path):
    if (count := torch.cuda.device_count()) < layout.world_size:
        pytest.skip(f"needs {layout.world_size} GPUs, and this machine has {count}")
    families.save_random_model(families.CONFIGS[name], tmp_path)
    settings = {
        "tensor_parallel_size": layout.tp_size,
        "pipeline_parallel_size": layout.pp_size,
        "moe_expert_parallel_size": layout.ep_size,
        "enable_attention_dp": layout.attention_dp,
    }
    assert tokens_of(tmp_path, **settings) == tokens_of(tmp_path)
