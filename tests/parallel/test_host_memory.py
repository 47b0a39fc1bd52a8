import random

import pytest

from stoker import LLM, DraftTargetDecodingConfig, KvCacheConfig, SamplingParams
from stoker.core.errors import ConfigError
from tests.support.oracle import generate

PROMPTS = [random.Random(seed).choices(range(256), k=50) for seed in range(3)]
# Penalties read the tokens that are kept beside the pages.
PARAMS = SamplingParams(max_tokens=8, temperature=0.8, repetition_penalty=2, seed=1)


def start(model, size_bytes, dtype="auto", **settings):
    cache = KvCacheConfig(
        max_tokens=64, tokens_per_block=4, host_cache_size=size_bytes, dtype=dtype
    )
    return LLM(model, device="cpu", skip_tokenizer_init=True, kv_cache_config=cache, **settings)


@pytest.mark.parametrize("variant", ["fp8", "drafter"])
def test_evicted_prefixes_come_back_with_the_same_output(tiny_llama, variant, free_drafts):
    settings = {
        "fp8": {"dtype": "fp8"},
        "drafter": {
            "speculative_config": DraftTargetDecodingConfig(speculative_model_dir=tiny_llama)
        },
    }[variant]
    with start(tiny_llama, 2**20, **settings) as llm:
        first = generate(llm, PROMPTS, PARAMS)
        assert llm.stats().total_cached_tokens == 0
        assert generate(llm, PROMPTS, PARAMS) == first
        stats = llm.stats()
    assert stats.total_cached_tokens == 3 * 48 >= stats.total_restored_tokens > 2 * 48
    assert stats.total_accepted_tokens == stats.total_drafted_tokens


def test_sizes_that_cannot_be_had(tiny_llama, caplog, monkeypatch):
    with pytest.raises(ConfigError, match="less than one page"):
        start(tiny_llama, 9)
    monkeypatch.setattr("stoker.worker.host_pages.free_bytes", lambda device: 2**21)
    with start(tiny_llama, 2**30) as llm:
        assert llm.info.capacity.num_host_pages == 2**20 // (4 * 516)
    assert "so the KV cache takes 1.0 MiB" in caplog.text
