"""A user's window and sink tokens, against transformers with the same mask, and what pages cost."""

import random
from dataclasses import replace

import pytest
import torch

from stoker import KvCacheConfig, SamplingParams
from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError
from stoker.worker.startup import load_worker
from tests.support.families import CONFIGS, save_random_model
from tests.support.folders import edit_json
from tests.support.oracle import generate, load_oracle, start_llm

PROMPT = random.Random(0).choices(range(128), k=90)


@torch.inference_mode()
def masked_choices(oracle, ids, window, sinks):
    ours, theirs = torch.arange(len(ids))[:, None], torch.arange(len(ids))
    seen = (theirs <= ours) & ((ours - theirs < window - sinks) | (theirs < sinks))
    mask = torch.where(seen, 0.0, -torch.inf)[None, None]
    return oracle(torch.tensor([ids]), attention_mask=mask).logits[0].argmax(-1).tolist()


@pytest.mark.parametrize(("window", "sinks"), [(13, 0), (16, 5)])
def test_any_model_takes_a_window_and_sinks(tiny_llama, window, sinks):
    oracle, cache = (
        load_oracle(tiny_llama),
        {"max_attention_window": [window], "sink_token_length": sinks},
    )
    with start_llm(
        tiny_llama, cache=cache, page_size=4, max_batch_size=1, max_num_tokens=16
    ) as llm:
        assert llm.info.capacity.windows.num_pages < llm.info.capacity.num_pages / 4
        for prompt, num_cached in [(PROMPT, 0), (PROMPT[:62], 60)]:
            result = llm.generate(prompt, SamplingParams(max_tokens=20), use_tqdm=False)
            output = list(result.outputs[0].token_ids)
            assert output == masked_choices(oracle, prompt + output[:-1], window, sinks)[-20:]
            assert output != masked_choices(oracle, prompt + output[:-1], 512, 0)[-20:]
            assert result.cached_tokens == num_cached


def test_latent_attention_takes_a_window_and_sinks(tmp_path):
    save_random_model(CONFIGS["deepseek-v3"], tmp_path)
    oracle, cache = load_oracle(tmp_path), {"max_attention_window": [16], "sink_token_length": 5}
    with start_llm(tmp_path, cache=cache, page_size=4, max_batch_size=1, max_num_tokens=16) as llm:
        assert llm.info.capacity.windows.num_pages < llm.info.capacity.num_pages / 4
        (output,) = generate(llm, [PROMPT], 20)
    assert output == masked_choices(oracle, PROMPT + output[:-1], 16, 5)[-20:]
    assert output != masked_choices(oracle, PROMPT + output[:-1], 512, 0)[-20:]


@torch.inference_mode()
def test_a_window_slides_within_llama_4s_chunks(tmp_path):
    save_random_model(CONFIGS["llama4"], tmp_path)  # Its chunks are of 12.
    cache = {"max_attention_window": [9], "sink_token_length": 2}
    params = SamplingParams(max_tokens=14, ignore_eos=True, return_generation_logits=True)
    with start_llm(tmp_path, cache=cache, page_size=4, max_batch_size=1, max_num_tokens=16) as llm:
        (output,) = llm.generate(PROMPT[:40], params, use_tqdm=False).outputs
    ids, oracle = torch.tensor([PROMPT[:40] + list(output.token_ids[:-1])]), load_oracle(tmp_path)
    ours, theirs = torch.arange(53)[:, None], torch.arange(53)

    def error(chunk):
        seen = {"full_attention": ours - theirs < 7}
        seen["chunked_attention"] = seen["full_attention"] & (ours // chunk == theirs // chunk)
        masks = {
            kind: torch.where((each | (theirs < 2)) & (theirs <= ours), 0.0, -torch.inf)[None, None]
            for kind, each in seen.items()
        }
        wanted = oracle(ids, attention_mask=masks, use_cache=False).logits[0, -14:]
        return (torch.as_tensor(output.generation_logits) - wanted).abs().max()

    assert error(12) < 2e-3 and error(99) > 0.1


def test_a_list_of_windows_repeats_over_the_layers(tmp_path):
    save_random_model(CONFIGS["qwen2-window"], tmp_path)  # Its second layer has a window of 5.
    with start_llm(tmp_path) as llm:
        expected = generate(llm, [PROMPT], 10)
    save_random_model(
        type(CONFIGS["qwen2"]).from_dict(
            CONFIGS["qwen2"].to_dict() | {"tie_word_embeddings": False}
        ),
        tmp_path,
    )
    with start_llm(tmp_path, cache={"max_attention_window": [128, 5]}) as llm:
        assert generate(llm, [PROMPT], 10) == expected


def test_the_memory_that_windows_give_back_holds_more_context(tmp_path):
    CONFIGS["gpt-oss"].save_pretrained(tmp_path)  # One of its two layers has a window.

    def start(max_batch_size, budget=None):
        limits = {
            "max_batch_size": max_batch_size,
            "max_num_tokens": 64,
            "max_memory_bytes": budget,
        }
        cache = KvCacheConfig(tokens_per_block=4)
        config = EngineConfig(
            model=tmp_path, device="cpu", load_format="dummy", kv_cache_config=cache, **limits
        )
        return load_worker(config).info

    roomy = start(64)
    budget = roomy.weight_bytes + roomy.workspace_bytes + 2**19
    many, few = start(64, budget), start(2, budget)
    assert many.capacity.windows is None
    per_page = [info.kv_cache_bytes / info.capacity.num_pages for info in (many, few)]
    assert per_page[1] < 0.65 * per_page[0]
    assert few.weight_bytes + few.workspace_bytes + few.kv_cache_bytes <= budget


def test_windows_fit_a_context_that_would_otherwise_shrink_whatever_the_batch(tmp_path):
    CONFIGS["mistral"].save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", max_position_embeddings=4096)
    config = EngineConfig(
        model=tmp_path, device="cpu", load_format="dummy", dtype="float32", max_num_tokens=64
    )

    def capacity_with(**settings):
        sized = replace(config, max_batch_size=64, kv_cache_config=KvCacheConfig(**settings))
        roomy = load_worker(sized).info
        budget = roomy.weight_bytes + roomy.workspace_bytes + 2**19
        info = load_worker(replace(sized, max_memory_bytes=budget)).info
        assert info.kv_cache_bytes <= 2**19
        return info.capacity

    capacity = capacity_with()
    assert capacity.max_seq_len == 4096
    assert capacity.windows.num_pages * capacity.page_size >= 0.85 * 1024
    assert capacity_with(max_tokens=1024).max_seq_len == 1024


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sink_token_length": 4}, "needs a max_attention_window_size"),
        ({"max_attention_window": [8, 4], "sink_token_length": 4}, "below the window of 4"),
        ({"max_attention_window": [0]}, "max_attention_window_size must be"),
        ({"max_attention_window": []}, "max_attention_window_size must be"),
    ],
)
def test_bad_windows_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        KvCacheConfig(**settings)
