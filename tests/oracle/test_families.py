"""Tiny random models of every family and variant give transformers' logits and tokens."""

import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from stoker import SamplingParams
from tests.support.families import CONFIGS, phi3_long, save_random_model
from tests.support.folders import edit_json, edited_copy
from tests.support.oracle import assert_greedy, generate, oracle_logits, start_llm, stoker_logits

PROMPTS = [random.Random(length).choices(range(128), k=length) for length in (1, 9, 70)]


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_and_tokens_equal_transformers(name, tmp_path):
    oracle = save_random_model(CONFIGS[name], tmp_path)
    expected = oracle_logits(oracle, PROMPTS[-1])
    torch.testing.assert_close(stoker_logits(tmp_path, PROMPTS[-1]), expected, atol=1e-3, rtol=0)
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


TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
ADAPTER = dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16)


@pytest.mark.parametrize(
    ("name", "model_type", "settings"),
    [
        ("gemma3", "gemma3", {"vision_config": TOWER, "mm_tokens_per_image": 4}),
        ("gemma4-shared", "gemma4", {"vision_config": TOWER | {"num_key_value_heads": 2}}),
        ("llama4", "llama4", {"vision_config": TOWER | ADAPTER}),
        ("qwen3.5", "qwen3_5", {"vision_config": TOWER | {"depth": 1, "out_hidden_size": 64}}),
    ],
)
def test_the_text_model_of_one_with_vision(name, model_type, settings, tmp_path):
    config = AutoConfig.for_model(model_type, text_config=CONFIGS[name].to_dict(), **settings)
    oracle = save_random_model(config, tmp_path, AutoModelForImageTextToText)
    expected = oracle_logits(oracle, PROMPTS[-1])
    torch.testing.assert_close(stoker_logits(tmp_path, PROMPTS[-1]), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["rope-linear", "rope-llama3", "rope-yarn"])
def test_these_weights_would_expose_a_wrong_rope(name, tmp_path):
    oracle = save_random_model(CONFIGS[name], tmp_path / "right")
    wrong = edited_copy(tmp_path / "right", tmp_path / "wrong")
    edit_json(wrong / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 1000})
    tokens = stoker_logits(wrong, PROMPTS[-1]).argmax(-1)
    assert (tokens != oracle_logits(oracle, PROMPTS[-1]).argmax(-1)).sum() > 10
