"""Speculation with real weights, for one user: n-grams on an edit, and a small model drafting.

python benchmarks/speculation_cpu.py

A step gives up threads while other processes use the cores, so compare only rows with like cores.
"""

import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

from msgspec import structs

from stoker import LLM, DraftTargetDecodingConfig, NGramDecodingConfig, SamplingParams
from stoker.worker.drafters.costs import describe_drafting

TARGET, DRAFT = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
PASSAGE = " ".join(Path(__file__).with_name("tom_sawyer.txt").read_text("utf-8").split()[:130])
TASKS = {
    "edit": f"Repeat this text word for word, but change the name Tom to Sam.\n\n{PASSAGE}",
    "explain": "Explain how a steam engine works.",
}
SPECULATION = {
    "none": None,
    "n-gram": NGramDecodingConfig(is_public_pool=False),
    "draft model": DraftTargetDecodingConfig(speculative_model_dir=DRAFT),
    "always": DraftTargetDecodingConfig(speculative_model_dir=DRAFT),
}


def as_if_free(*arguments):
    """For the last row, which shows the draft model's acceptance whether or not it pays."""
    costs = dict.fromkeys(("cost", "context_cost", "catch_up_cost"), 0.0)
    return structs.replace(describe_drafting(*arguments), **costs)


if __name__ == "__main__":
    plain = {}
    for name, config in SPECULATION.items():
        free = mock.patch("stoker.worker.startup.describe_drafting", as_if_free)
        with (
            free if name == "always" else nullcontext(),
            LLM(TARGET, device="cpu", max_seq_len=1024, speculative_config=config) as llm,
        ):
            llm.generate("Warm up.", use_tqdm=False)
            for task, prompt in TASKS.items():
                messages, start = [{"role": "user", "content": prompt}], time.perf_counter()
                cpu_start = time.process_time()
                result = llm.chat(messages, SamplingParams(max_tokens=160), use_tqdm=False)
                seconds, tokens = time.perf_counter() - start, result.outputs[0].token_ids
                cores = (time.process_time() - cpu_start) / seconds
                plain_seconds, plain_tokens = plain.setdefault(task, (seconds, tokens))
                print(
                    f"{name:<12}{task:<8}{len(tokens)} tokens, {len(tokens) / seconds:5.1f} "
                    f"a second with the prompt, {plain_seconds / seconds:.2f}x on {cores:.1f} "
                    f"cores; accepted {result.accepted_tokens} of {result.drafted_tokens}; "
                    f"{'the same' if tokens == plain_tokens else 'DIFFERENT'} output"
                )
