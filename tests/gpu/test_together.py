"""Many features at once, under load. Each test also runs, smaller, on a CPU."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest

from stoker import (
    LLM,
    DraftTargetDecodingConfig,
    GuidedDecodingParams,
    KvCacheConfig,
    LoraConfig,
    LoRARequest,
    SamplingParams,
    SpeculativeConfig,
)
from tests.support.adapters import save_adapter
from tests.support.families import CONFIGS, save_random_model
from tests.support.oracle import generate

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

DEVICES = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu), "cpu"])
PATTERN = r"[!-~]{8,11}=[0-9]{3};"  # Loose enough for drafts to pass.
ASCII_IDS = range(94)


def draw_load(rng, count, adapters):
    stems = [rng.choices(ASCII_IDS, k=70) for _ in range(3)]
    prompts = [
        stems[i // 12 % 3] + rng.choices(ASCII_IDS, k=rng.randint(1, 40)) for i in range(count)
    ]
    params = [
        SamplingParams(
            max_tokens=rng.randint(16, 30),
            temperature=rng.choice([0.0, 0.8]),
            seed=index,
            end_id=255,
            logprobs=0,
            guided_decoding=GuidedDecodingParams(regex=PATTERN) if index % 2 else None,
            lora_request=adapters[index % len(adapters)],
        )
        for index in range(count)
    ]
    return prompts, params


def distances(llm, prompts, outputs, adapters):
    """For each output, between the logprobs that it came with and those that it has as a prompt."""
    texts = [
        prompt + list(output.token_ids) for prompt, output in zip(prompts, outputs, strict=True)
    ]
    results = llm.generate(texts, SamplingParams(max_tokens=0, prompt_logprobs=0), False, adapters)
    means = []
    for output, result in zip(outputs, results, strict=True):
        scored = result.outputs[0].prompt_logprobs[-len(output.token_ids) :]
        places = zip(output.token_ids, output.logprobs, scored, strict=True)
        means.append(np.mean([abs(a[token].logprob - b[token].logprob) for token, a, b in places]))
    return np.array(means)


@DEVICES
def test_fp8_reuse_chunks_graphs_drafts_adapters_and_grammars(
    byte_llama, free_drafts, tmp_path, device
):
    """Rounding changes tokens, so outputs are scored again by an engine with none of the rest."""
    adapters = [None, *(LoRARequest("a", seed, tmp_path / str(seed)) for seed in range(2))]
    for seed, adapter in enumerate(adapters[1:]):
        save_adapter(byte_llama, adapter.lora_path, seed=seed, target_modules="all-linear")
    count, batch_size = (600, 96) if device == "cuda" else (24, 8)
    prompts, params = draw_load(random.Random(0), count, adapters)
    cache = KvCacheConfig(dtype="fp8", tokens_per_block=16, max_tokens=80 * batch_size)
    common = {"device": device, "quantization": "fp8", "max_seq_len": 160}
    common["lora_config"] = LoraConfig(max_lora_rank=16, max_loras=2)
    with LLM(
        byte_llama,
        kv_cache_config=cache,
        max_batch_size=batch_size,
        max_num_tokens=6 * batch_size,
        speculative_config=DraftTargetDecodingConfig(speculative_model_dir=byte_llama),
        **common,
    ) as llm:
        results = llm.generate(prompts, params, use_tqdm=False)
        stats = llm.stats()
    outputs, grammars = [result.outputs[0] for result in results], results[1::2]
    for result in grammars:
        assert re.fullmatch(PATTERN, result.outputs[0].text)
    assert any(x.accepted_tokens and x.cached_tokens for x in results[1::6] + results[5::6])
    assert count < stats.total_accepted_tokens < stats.total_drafted_tokens

    plain = {"enable_cuda_graphs": False, "disable_overlap_scheduler": True, "max_batch_size": 8}
    plain["kv_cache_config"] = replace(cache, enable_block_reuse=False)
    with LLM(
        byte_llama, max_num_tokens=160, enable_chunked_prefill=False, **plain, **common
    ) as llm:
        used = [each.lora_request for each in params]
        right = distances(llm, prompts, outputs, used)
        prompts, outputs, used = prompts[:48], outputs[:48], used[:48]
        wrong_adapter = distances(llm, prompts, outputs, used[1:] + used[:1])
        wrong_pages = distances(llm, [[7] * 64 + x[64:] for x in prompts], outputs, used)
    fault = min(wrong_adapter.mean(), wrong_pages.mean())
    assert right.mean() < fault / 2 and right.max() < fault


@DEVICES
def test_states_take_back_drafts_and_come_back_from_host_memory(free_drafts, tmp_path, device):
    save_random_model(CONFIGS["qwen3.5"], tmp_path)
    prompts = [random.Random(seed).choices(range(128), k=50) for seed in range(4)]
    cache = KvCacheConfig(max_tokens=128, tokens_per_block=16)
    common = {
        "device": device,
        "dtype": "float32",
        "skip_tokenizer_init": True,
        "max_batch_size": 2,
    }
    with LLM(tmp_path, kv_cache_config=cache, max_num_tokens=64, **common) as llm:
        plain = generate(llm, prompts, 20)
    guesses = [[*ids[:13], ids[13] ^ 1, 0, 0] for ids in plain]
    params = [SamplingParams(max_tokens=20, draft_token_ids=ids) for ids in guesses]
    with LLM(
        tmp_path,
        kv_cache_config=replace(cache, host_cache_size=2**22),
        max_num_tokens=64,
        speculative_config=SpeculativeConfig(mode="external"),
        **common,
    ) as llm:
        assert generate(llm, prompts, params) == generate(llm, prompts, params) == plain
        stats = llm.stats()
    assert 40 < stats.total_accepted_tokens < stats.total_drafted_tokens
    assert stats.total_restored_tokens >= 48
