"""Times DeepSeek's decode attention on a GPU with each tactic, and how fast it reads the cache.

python benchmarks/latent_decode.py [--heads 16] [--context 4096] [--batch 128] [--cache fp8]

With --ragged, contexts are spread evenly from a quarter of --context to 1.75 times it.
"""

import argparse
from functools import partial

import numpy as np
import torch
import triton

from stoker.ops.cuda import latent
from stoker.ops.cuda.attention import site_of
from stoker.ops.cuda.backend import CudaOps
from stoker.ops.cuda.latent_trials import LatentTrial, random_latent_layer
from stoker.ops.cuda.trials import relative_error
from stoker.ops.kv_cache import CACHE_DTYPES
from stoker.worker.graphs import Graphs


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in {"--heads": 16, "--context": 4096, "--batch": 128}.items():
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--cache", choices=["auto", "fp8", "int8"], default="auto")
    parser.add_argument("--ragged", action="store_true")
    parser.add_argument("--bandwidth", type=float, default=3230, help="The card's, in GB/s.")
    args = parser.parse_args()

    ops, graphs = CudaOps(torch.device("cuda"), torch.bfloat16), Graphs()
    spread = 0.75 if args.ragged else 0
    contexts = (np.linspace(1 - spread, 1 + spread, args.batch) * args.context).astype(int).tolist()
    num_tokens = sum(-(-context // 64) * 64 for context in contexts)
    dtype = CACHE_DTYPES.get(args.cache, ops.dtype)
    layer = random_latent_layer(ops, args.heads, 512, 64, 64, num_tokens, dtype)
    trial = LatentTrial(ops, layer, [(context - 1, 1) for context in contexts])
    wanted, _ = trial.reference()
    site = site_of("latent-decode", layer, ops.dtype)
    tactics = latent.decode_candidates(ops.gpu, layer, ops.dtype, args.batch)

    def run_each() -> None:
        for tactic in tactics:
            ops.tactics.force(site, tactic)
            trial.run()

    ops.compile(run_each)
    results = []
    for tactic in tactics:
        ops.tactics.force(site, tactic)
        try:
            error = relative_error(trial.run(), wanted)
        except triton.OutOfResources as failure:
            print(f"{tactic} cannot run: {failure}")
            continue
        batch = trial.batch()
        torch.cuda.synchronize()
        graphs.capture(tactic, partial(trial.attend, layer, batch))
        results.append((graphs.time_ms(tactic, 50), error, tactic))

    print(f"{ops.gpu.name}: {site}. Times include the cache write and the merge.")
    read_bytes = sum(contexts) * layer.heads.dim * dtype.itemsize
    for ms, error, tactic in sorted(results, key=lambda result: result[0]):
        rate, note = read_bytes / ms / 1e6, " (default)" if tactic == tactics[0] else ""
        share = rate / args.bandwidth
        print(
            f"{ms * 1000:7.1f} us {rate:5.0f} GB/s {share:4.0%}  error {error:.3f}  {tactic}{note}"
        )


if __name__ == "__main__":
    main()
