"""Starts an engine for an H100 that is not there, and counts the kernels that it compiles.

python -m tests.support.absent_start ENGINE [trust]
"""

import json
import sys
from dataclasses import asdict

import triton

from stoker.core.config import EngineConfig
from stoker.ops.cuda.backend import CudaOps
from stoker.ops.cuda.gpu import Gpu
from stoker.worker import runner
from stoker.worker.blueprint import read_blueprint
from stoker.worker.engine_kernels import install_kernels
from stoker.worker.startup import load_worker
from tests.support.cross_compile import CARDS, AbsentDriver


class AbsentGpu(Gpu):
    def load(self, kernels):
        assert None not in kernels


class NoGraphs:
    def rehearse(self, work):
        work()


if __name__ == "__main__":
    card, hits = AbsentGpu(**asdict(CARDS["sm_90"])), []
    triton.runtime.driver.set_active(AbsentDriver(card))
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    runner.Graphs = NoGraphs
    config = EngineConfig(
        model=sys.argv[1], device="cpu", enable_cuda_graphs=False, trust_engine="trust" in sys.argv
    )
    install_kernels(read_blueprint(config))
    load_worker(config, lambda device, dtype: CudaOps(device, dtype, card))
    print(json.dumps({"compiled": hits.count(False), "found": hits.count(True)}))
