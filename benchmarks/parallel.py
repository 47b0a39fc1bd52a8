"""Times one rank's slice of a large model, and a prefix's return from host memory.

Weights are random.

python benchmarks/parallel.py slice     Llama 3.1 70B in FP8 at TP 4, with no communication
python benchmarks/parallel.py restore   an 8K prefix of Llama 3.1 8B in FP8, restored and recomputed
"""

import argparse
import random
from itertools import count
from pathlib import Path
from statistics import median
from time import perf_counter

from stoker.core.config import EngineConfig, KvCacheConfig
from stoker.core.request import Request
from stoker.engine.loop import Engine
from stoker.parallel.share import lone_share
from stoker.worker.startup import load_worker

CONFIGS = Path(__file__).with_name("configs")
_ids = count()


def start(model: Path, cache: KvCacheConfig, **settings: object) -> Engine:
    config = EngineConfig(
        model=model, load_format="dummy", quantization="fp8", kv_cache_config=cache, **settings
    )
    return Engine(load_worker(config, share=lone_share(config)), config)


def prompt(engine: Engine, length: int) -> list[int]:
    """From the slice's own vocabulary: other tokens would be zeros, which a GPU runs faster."""
    return random.choices(range(engine.info.vocab_size // engine.info.layout.tp_size), k=length)


def token_times(engine: Engine, prompts: list[list[int]], max_tokens: int) -> list[list[float]]:
    """For each request, the seconds from the start to each of its tokens."""
    requests = [Request(next(_ids), ids, max_tokens) for ids in prompts]
    times: dict[int, list[float]] = {request.id: [] for request in requests}
    began = perf_counter()
    engine.submit(requests)
    while engine.has_work:
        request_ids, now = engine.step().request_ids, perf_counter() - began
        for request_id in request_ids:
            times[request_id].append(now)
    return list(times.values())


def time_slice(model: Path, length: int, tp_size: int) -> None:
    limits = {"max_batch_size": 128, "max_seq_len": 2 * length}
    engine = start(model, KvCacheConfig(dtype="fp8"), tensor_parallel_size=tp_size, **limits)
    info = engine.info
    print(f"One rank of {tp_size} on {info.device_name}, {info.weight_bytes / 2**30:.1f} GiB.")
    print("These times EXCLUDE all communication, and the slice's tokens mean nothing.")
    firsts = [token_times(engine, [prompt(engine, length)], 1)[0][0] for _ in range(4)]
    print(f"A prompt of {length} tokens: {median(firsts[1:]) * 1e3:.1f} ms")
    for users in (1, 32, 128):
        times = token_times(engine, [prompt(engine, length // 8) for _ in range(users)], 64)[-1]
        step_ms = (times[40] - times[8]) / 32 * 1e3
        print(f"{users} users: {step_ms:.2f} ms a step, {users / step_ms * 1e3:,.0f} tokens/s")


def time_restore(model: Path, length: int) -> None:
    cache = KvCacheConfig(dtype="fp8", max_tokens=length + 64, host_cache_size=2**32)
    engine = start(model, cache, max_batch_size=4, max_seq_len=length + 16)
    prompts = [prompt(engine, length + 1) for _ in range(5)]  # Each evicts the one before.
    computed, restored = (
        median([token_times(engine, [ids], 1)[0][0] for ids in prompts][1:]) for _ in range(2)
    )
    share = engine.stats().total_restored_tokens / (len(prompts) * length)
    print(f"To the first token after {length} tokens, on {engine.info.device_name}:")
    print(f"recomputed {computed * 1e3:.1f} ms, restored {restored * 1e3:.1f} ms, ", end="")
    print(f"{computed / restored:.1f} times faster; {share:.0%} came from host memory.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["slice", "restore"])
    parser.add_argument("--model", type=Path, help="A folder with a config.json.")
    parser.add_argument("--length", type=int, help="Of the prompt: 2,048 or 8,192 tokens.")
    parser.add_argument("--tp-size", type=int, default=4)
    flags = parser.parse_args()
    if flags.what == "slice":
        time_slice(flags.model or CONFIGS / "llama-3.1-70b", flags.length or 2048, flags.tp_size)
    else:
        time_restore(flags.model or CONFIGS / "llama-3.1-8b", flags.length or 8192)
