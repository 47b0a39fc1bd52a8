"""Tiny random models of every family and variant give transformers' logits and tokens."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config, GPTNeoXConfig, LlamaConfig

from tests.support.folders import edit_json, edited_copy
from tests.support.oracle import assert_greedy, generate, oracle_logits, start_llm, stoker_logits

COMMON = {"vocab_size": 128, "initializer_range": 0.2, "bos_token_id": None, "eos_token_id": None}
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
}


def llama(**changes):
    return LlamaConfig(**COMMON | SHAPE | changes)


def scaled_llama(rope_type, **parameters):
    return llama(rope_parameters={"rope_type": rope_type, "rope_theta": 1000.0} | parameters)


def yarn(**parameters):
    return scaled_llama("yarn", factor=4.0, original_max_position_embeddings=32, **parameters)


def neox(**changes):
    return GPTNeoXConfig(**COMMON | SHAPE | changes)


def gpt2(**changes):
    return GPT2Config(**COMMON | {"n_embd": 64, "n_layer": 3, "n_head": 4} | changes)


CONFIGS = {
    "llama": llama(),
    "llama-grouped-queries": llama(num_key_value_heads=2),
    "llama-one-kv-head": llama(num_key_value_heads=1),
    "llama-tied": llama(tie_word_embeddings=True),
    "llama-head-dim": llama(head_dim=24, num_key_value_heads=2),
    "llama-biases": llama(attention_bias=True, mlp_bias=True),
    "llama-gelu": llama(hidden_act="gelu", rms_norm_eps=0.01),
    "rope-linear": scaled_llama("linear", factor=4.0),
    "rope-llama3": scaled_llama(
        "llama3",
        factor=8.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=32,
    ),
    "rope-yarn": yarn(),
    "rope-yarn-ramp": yarn(beta_fast=4.0, beta_slow=0.5, truncate=False, attention_factor=1.3),
    "rope-yarn-mscale": yarn(mscale=2.0, mscale_all_dim=0.5),
    "neox-parallel": neox(),
    "neox-serial": neox(use_parallel_residual=False),
    "neox-whole-rotary": neox(rotary_pct=1.0, rotary_emb_base=500),
    "neox-tied-no-bias": neox(tie_word_embeddings=True, attention_bias=False, hidden_act="relu"),
    "gpt2": gpt2(),
    "gpt2-scaled-by-depth": gpt2(scale_attn_by_inverse_layer_idx=True),
    "gpt2-unscaled": gpt2(scale_attn_weights=False, n_inner=80, activation_function="gelu"),
    "gpt2-untied": gpt2(tie_word_embeddings=False, layer_norm_epsilon=0.01),
}
PROMPTS = [random.Random(length).choices(range(128), k=length) for length in (1, 9, 70)]


@torch.no_grad()
def save_random_model(config, folder):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config).eval()
        for weight in model.parameters():
            if weight.ndim == 1:  # Norms start at one and biases at zero, which would hide faults.
                weight.add_(0.2 * torch.randn_like(weight))
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_and_tokens_equal_transformers(name, tmp_path):
    oracle = save_random_model(CONFIGS[name], tmp_path)
    expected = oracle_logits(oracle, PROMPTS[-1])
    torch.testing.assert_close(stoker_logits(tmp_path, PROMPTS[-1]), expected, atol=1e-3, rtol=0)
    with start_llm(tmp_path, page_size=8, max_num_tokens=32) as llm:
        for prompt, output in zip(PROMPTS, generate(llm, PROMPTS, 12), strict=True):
            assert_greedy(oracle, prompt, output)


@pytest.mark.parametrize("name", ["rope-linear", "rope-llama3", "rope-yarn"])
def test_these_weights_would_expose_a_wrong_rope(name, tmp_path):
    oracle = save_random_model(CONFIGS[name], tmp_path / "right")
    wrong = edited_copy(tmp_path / "right", tmp_path / "wrong")
    edit_json(wrong / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 1000})
    tokens = stoker_logits(wrong, PROMPTS[-1]).argmax(-1)
    assert (tokens != oracle_logits(oracle, PROMPTS[-1]).argmax(-1)).sum() > 10
