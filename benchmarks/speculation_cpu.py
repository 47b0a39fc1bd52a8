"""Speculation with real weights, for one user: n-grams on an edit, and a small model drafting.

python benchmarks/speculation_cpu.py
"""

import time
from pathlib import Path

from stoker import LLM, DraftTargetDecodingConfig, NGramDecodingConfig, SamplingParams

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
}

if __name__ == "__main__":
    plain = {}
    for name, config in SPECULATION.items():
        with LLM(TARGET, device="cpu", max_seq_len=1024, speculative_config=config) as llm:
            llm.generate("Warm up.", use_tqdm=False)
            for task, prompt in TASKS.items():
                messages, start = [{"role": "user", "content": prompt}], time.perf_counter()
                result = llm.chat(messages, SamplingParams(max_tokens=160), use_tqdm=False)
                seconds, tokens = time.perf_counter() - start, result.outputs[0].token_ids
                plain_seconds, plain_tokens = plain.setdefault(task, (seconds, tokens))
                print(
                    f"{name:<12}{task:<8}{len(tokens)} tokens, {len(tokens) / seconds:5.1f} "
                    f"a second with the prompt, {plain_seconds / seconds:.2f}x; accepted "
                    f"{result.accepted_tokens} of {result.drafted_tokens}; "
                    f"{'the same' if tokens == plain_tokens else 'DIFFERENT'} output"
                )
