"""What each weight format costs on one thread of a CPU, in milliseconds of that process's time.

python benchmarks/quantized_cpu.py [MODEL]

Formats take turns and each keeps its best round, so that other work on the machine matters little.
"""

import random
import sys
import time
from contextlib import ExitStack

import torch

from stoker import LLM, KvCacheConfig, SamplingParams

FORMATS = (None, "int8_wo", "int4_wo", "fp8_pc_pt", "nvfp4", "mxfp4")
# Users, the tokens of each one's prompt, and steps.
WORKLOADS = {"one user": (1, 1, 32), "four users": (4, 1, 16), "a prompt of 256": (1, 256, 1)}
NUM_ROUNDS = 5


def step_ms(llm, num_users, prompt_len, num_steps):
    prompts = [random.choices(range(1000), k=prompt_len) for _ in range(num_users)]
    params = SamplingParams(max_tokens=num_steps, ignore_eos=True)
    start = time.process_time()
    llm.generate(prompts, params, use_tqdm=False)
    return (time.process_time() - start) / num_steps * 1000


if __name__ == "__main__":
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    torch.set_num_threads(1)
    cache = KvCacheConfig(max_tokens=1024, enable_block_reuse=False)
    settings = {"device": "cpu", "max_seq_len": 512, "kv_cache_config": cache}
    with ExitStack() as stack:
        llms = {x: stack.enter_context(LLM(model, quantization=x, **settings)) for x in FORMATS}
        rounds = [
            {x: [step_ms(llm, *each) for each in WORKLOADS.values()] for x, llm in llms.items()}
            for _ in range(NUM_ROUNDS)
        ]
    for name in FORMATS:
        best = map(min, zip(*(each[name] for each in rounds), strict=True))
        cells = (f"{label} {ms:.0f}" for label, ms in zip(WORKLOADS, best, strict=True))
        print(f"{name or 'unquantized':<12}", ", ".join(cells))
