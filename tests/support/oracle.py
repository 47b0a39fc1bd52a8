"""transformers in float32 as the oracle, and Stoker started to match it."""

import torch

from stoker import LLM, KvCacheConfig, SamplingParams, SchedulerConfig
from stoker.core.config import EngineConfig
from tests.support.logits import prompt_logits


def load_oracle(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


@torch.inference_mode()
def oracle_logits(oracle, ids):
    return oracle(torch.tensor([ids])).logits[0]


def assert_greedy(oracle, prompt, output):
    """Each token is the oracle's first choice after those before it, which takes one pass."""
    logits = oracle_logits(oracle, prompt + output[:-1])[len(prompt) - 1 :]
    assert output == logits.argmax(-1).tolist()


def stoker_logits(folder, ids, *make_ops):
    cache = KvCacheConfig(max_tokens=256)
    config = EngineConfig(model=folder, dtype="float32", device="cpu", kv_cache_config=cache)
    return prompt_logits(config, ids, *make_ops)


def start_llm(
    folder, *, cache_tokens=2048, page_size=None, reuse=True, policy=None, cache=(), **settings
):
    return LLM(
        folder,
        dtype="float32",
        device="cpu",
        skip_tokenizer_init="tokenizer" not in settings,
        kv_cache_config=KvCacheConfig(
            max_tokens=cache_tokens,
            tokens_per_block=page_size,
            enable_block_reuse=reuse,
            **dict(cache),
        ),
        scheduler_config=SchedulerConfig(capacity_scheduler_policy=policy or "max_utilization"),
        **settings,
    )


def generate(llm, prompts, params):
    """The output ids for each prompt. A number as `params` asks for so many greedy tokens."""
    if isinstance(params, int):
        params = SamplingParams(max_tokens=params, ignore_eos=True)
    results = llm.generate(prompts, params, use_tqdm=False)
    return [list(result.outputs[0].token_ids) for result in results]
