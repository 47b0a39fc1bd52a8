"""Tiny random models of every family and variant give transformers' logits and tokens."""

import random

import pytest
import torch

from stoker import SamplingParams
from tests.support.families import CONFIGS, WITH_VISION, phi3_long, save_random_model, with_vision
from tests.support.folders import edit_json, edited_copy
from tests.support.oracle import (
    assert_greedy,
    generate,
    load_oracle,
    oracle_logits,
    start_llm,
    stoker_logits,
)
from tests.support.vision import qwen_vl

PROMPTS = [random.Random(length).choices(range(128), k=length) for length in (1, 9, 70)]


def assert_same_logits(folder, oracle):
    expected = oracle_logits(oracle, PROMPTS[-1])
    torch.testing.assert_close(stoker_logits(folder, PROMPTS[-1]), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_and_tokens_equal_transformers(name, tmp_path):
    oracle = save_random_model(CONFIGS[name], tmp_path)
    assert_same_logits(tmp_path, oracle)
    with start_llm(tmp_path, page_size=8, max_num_tokens=32) as llm:
        for prompt, output in zip(PROMPTS, generate(llm, PROMPTS, 12), strict=True):
            assert_greedy(oracle, prompt, output)
        if llm.info.capacity.num_snapshots:  # The first to leave a prefix saves its state there.
            generate(llm, [PROMPTS[-1][:58]], 1)
        reusing = llm.generate(PROMPTS[-1][:60], SamplingParams(max_tokens=4), use_tqdm=False)
        assert reusing.cached_tokens == 56
        assert_greedy(oracle, PROMPTS[-1][:60], list(reusing.outputs[0].token_ids))


@pytest.mark.parametrize(("context", "length"), [(32, 20), (128, 70)])
def test_long_rope_follows_the_context(context, length, tmp_path):
    oracle, prompt = save_random_model(phi3_long(original=32), tmp_path), PROMPTS[-1][:length]
    with start_llm(tmp_path, max_seq_len=context) as llm:
        assert_greedy(oracle, prompt, generate(llm, [prompt], 12)[0])


@pytest.mark.parametrize("model_type", WITH_VISION)
def test_the_text_model_of_one_with_vision(model_type, tmp_path):
    assert_same_logits(tmp_path, save_random_model(with_vision(model_type), tmp_path))


@pytest.mark.parametrize("model_type", ["llava", "qwen3_5"])
def test_a_head_that_only_the_outer_config_ties(model_type, tmp_path):
    config = with_vision(model_type, tie_word_embeddings=True)
    assert_same_logits(tmp_path, save_random_model(config, tmp_path))


@pytest.mark.parametrize(
    "config",
    [
        *(CONFIGS[name] for name in ("mixtral", "qwen3-moe", "deepseek-v3", "neox-parallel")),
        with_vision("gemma3", tie_word_embeddings=False),
        with_vision("llava"),
        qwen_vl()[0],
    ],
    ids=lambda config: config.model_type,
)
def test_weights_under_the_names_that_transformers_has_in_memory(config, tmp_path):
    assert_same_logits(tmp_path, save_random_model(config, tmp_path, save_original_format=False))


PHI3_FACTORS = {"short_factor": [1.0] * 8, "long_factor": list(range(2, 10))}


@pytest.mark.parametrize(
    ("config", "remove", "changes"),
    [
        (phi3_long(32), ["rope_parameters"], {"rope_scaling": {"type": "yarn"} | PHI3_FACTORS}),
        (CONFIGS["gpt-oss"], ["rope_parameters"], {}),
        (CONFIGS["rope-linear"], [], {"rope_scaling": {}}),
    ],
    ids=["LongRoPE called yarn", "gpt-oss's default", "an empty rope_scaling"],
)
def test_other_spellings_of_rope(config, remove, changes, tmp_path):
    save_random_model(config, tmp_path)
    edit_json(tmp_path / "config.json", remove=remove, **changes)
    assert_same_logits(tmp_path, load_oracle(tmp_path))


@pytest.mark.parametrize("name", ["rope-linear", "rope-llama3", "rope-yarn"])
def test_these_weights_would_expose_a_wrong_rope(name, tmp_path):
    oracle = save_random_model(CONFIGS[name], tmp_path / "right")
    wrong = edited_copy(tmp_path / "right", tmp_path / "wrong")
    edit_json(wrong / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 1000})
    tokens = stoker_logits(wrong, PROMPTS[-1]).argmax(-1)
    assert (tokens != oracle_logits(oracle, PROMPTS[-1]).argmax(-1)).sum() > 10
