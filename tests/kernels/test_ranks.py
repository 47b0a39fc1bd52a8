"""Ranks on the kernels, with the padding and the recorded steps that graphs bring."""

import random
import threading

import pytest

from tests.support.kernels import DEVICE, make_ops

# isort: split
from stoker.engine.ranks.launchers import layout_of
from stoker.ops.cuda.gpu import Gpu
from stoker.parallel import data_parallel
from stoker.parallel.groups import GlooGroup, Group
from stoker.parallel.share import RankShare
from stoker.worker import runner
from stoker.worker.startup import load_worker
from tests.support.commands import error
from tests.support.families import kin, save_random_model
from tests.support.graphs import ReplayedCalls, capturable
from tests.support.logits import worker_logits
from tests.support.ranks import on_cpu, on_each_rank

pytestmark = pytest.mark.skipif(DEVICE.type == "cuda", reason="tests/gpu has the real thing")

IDS = random.Random(0).choices(range(128), k=3)
LIMITS = {"max_batch_size": 2, "max_num_tokens": 4}


@pytest.mark.parametrize("settings", [{"pipeline_parallel_size": 2}, {"enable_attention_dp": True}])
def test_padded_steps_give_the_references_logits(settings, tmp_path, monkeypatch):
    lock, launch = threading.Lock(), Gpu.launch

    def launch_in_turn(*arguments, **options):
        with lock:  # The interpreter has one state for the process.
            launch(*arguments, **options)

    monkeypatch.setattr(Gpu, "launch", launch_in_turn)
    monkeypatch.setattr(runner, "Graphs", ReplayedCalls)
    monkeypatch.setattr(GlooGroup, "is_capturable", True)
    for name in ("all_reduce", "broadcast", "all_gather", "all_to_all"):
        collective = capturable(getattr(GlooGroup, name), getattr(Group, name))
        monkeypatch.setattr(GlooGroup, name, collective)
    monkeypatch.setattr(data_parallel, "_LARGEST_GRAPH", 2)  # The prompt's step is above it.
    save_random_model(kin("mixtral", num_local_experts=4, intermediate_size=32), tmp_path)
    config = on_cpu(tmp_path, moe_expert_parallel_size=2, **LIMITS, **settings)

    def work(mesh):
        worker = load_worker(config, lambda _, dtype: make_ops(dtype), RankShare(mesh))
        if mesh.place.rank and config.enable_attention_dp:
            return [worker.runner.stand_by() for _ in range(2)]
        return worker_logits(worker, IDS, last=1)

    logits = on_each_rank(layout_of(config), work)[0]
    assert error(logits, worker_logits(load_worker(on_cpu(tmp_path)), IDS, last=1)) < 1e-4
