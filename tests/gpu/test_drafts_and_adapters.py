"""Speculation and adapters, with graphs on, against a CPU."""

import json

import pytest
import torch

from stoker import LLM, LookaheadDecodingConfig, LoRARequest, SamplingParams, SpeculativeConfig
from tests.support.adapters import save_adapter
from tests.support.oracle import generate, oracle_logits
from tests.support.real_layers import real_model

pytestmark = pytest.mark.gpu

LIMITS = {"max_batch_size": 16, "max_num_tokens": 128, "skip_tokenizer_init": True}
PROMPTS = [[5, 6, 7] * 9, list(range(40, 200)), [9]]


@pytest.mark.parametrize("mode", ["ngram", "lookahead", "draft_target", "eagle"])
def test_drafts_leave_float32_tokens_as_they_were(tiny_llama, tmp_path, free_drafts, mode):
    config, options = LookaheadDecodingConfig(), {"dtype": "float32", **LIMITS}
    if mode == "eagle":  # Its trees are random, and so seldom accepted.
        sizes = json.loads((tiny_llama / "config.json").read_text()) | {"num_hidden_layers": 1}
        (tmp_path / "config.json").write_text(json.dumps(sizes))
        config = SpeculativeConfig(mode=mode, draft_model=tmp_path, tree_width=4)
        options["load_format"] = "dummy"
    elif mode != "lookahead":
        config = SpeculativeConfig(mode=mode, draft_model=None if mode == "ngram" else tiny_llama)
    params = SamplingParams(max_tokens=40, repetition_penalty=0.3 if mode == "ngram" else 1)
    with LLM(tiny_llama, **options) as llm:
        plain = generate(llm, PROMPTS, params)
    with LLM(tiny_llama, speculative_config=config, **options) as llm:
        assert generate(llm, PROMPTS, params) == plain
        assert llm.stats().total_drafted_tokens > 10


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_a_mixed_batch_of_adapters_is_near_peft(tmp_path, quantization):
    base = real_model("smollm-layers", tmp_path)
    targets = [(20, "all-linear"), (4, ["q_proj", "embed_tokens"])]
    models = [
        save_adapter(base, tmp_path / str(rank), seed=rank, r=rank, target_modules=names)
        for rank, names in targets
    ]
    requests = [LoRARequest("a", rank, tmp_path / str(rank)) for rank, _ in targets]
    params = SamplingParams(max_tokens=6, ignore_eos=True, return_generation_logits=True)
    with LLM(base, enable_lora=True, quantization=quantization, **LIMITS) as llm:
        results = llm.generate(PROMPTS, params, False, [*requests, None])
    for prompt, model, result in zip(PROMPTS, models, results, strict=False):
        (output,) = result.outputs
        ids = prompt + output.token_ids[:-1]
        wanted = oracle_logits(model, ids)[-6:]
        with model.disable_adapter():
            without = oracle_logits(model, ids)[-6:]
        assert torch.dist(output.generation_logits, wanted) < torch.dist(without, wanted) / 2
