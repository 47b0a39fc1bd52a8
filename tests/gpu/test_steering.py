"""Scores, masks and forks beside graphs, where their rows are padded and launched one by one."""

import numpy as np
import pytest
import torch

from stoker import LLM, KvCacheConfig, SamplingParams
from tests.support.real_layers import real_model

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("quantization", "tolerance"), [(None, 0.03), ("fp8", 0.15)])
def test_a_beams_logits_are_those_of_its_tokens_as_a_prompt(quantization, tolerance, tmp_path):
    cache = KvCacheConfig(max_tokens=2**15, dtype="fp8" if quantization else "auto")
    limits = {"max_batch_size": 64, "max_num_tokens": 256, "kv_cache_config": cache}
    model = real_model("smollm-layers", tmp_path)
    random = np.random.default_rng(0)
    prompts = [random.integers(10, 4000, length).tolist() for length in (300, 60, 5)]
    search = SamplingParams(
        use_beam_search=True,
        n=4,
        max_tokens=12,
        ignore_eos=True,
        bad_token_ids=range(0, 4096, 2),
        return_generation_logits=True,
    )
    scoring = SamplingParams(max_tokens=0, return_context_logits=True)
    with LLM(model, skip_tokenizer_init=True, quantization=quantization, **limits) as llm:
        crowd = [llm.generate_async([7, i], SamplingParams(max_tokens=50)) for i in range(20)]
        for prompt, result in zip(prompts, llm.generate(prompts, search, False), strict=True):
            texts = [prompt + beam.token_ids[:-1] for beam in result.outputs]
            for beam, scored in zip(
                result.outputs, llm.generate(texts, scoring, False), strict=True
            ):
                assert [token % 2 for token in beam.token_ids] == [1] * 12
                got, wanted = beam.generation_logits, scored.context_logits[-12:]
                error = torch.norm(got - wanted, dim=1) / torch.norm(wanted, dim=1)
                assert error.max() < tolerance
        assert all(each.result().finished for each in crowd)
