import logging

import pytest
import torch

from stoker.core.config import EngineConfig, KvCacheConfig
from stoker.ops.fp8 import to_fp8, widen
from stoker.worker.startup import load_worker
from tests.support.logits import prompt_logits

FP8_CACHE = KvCacheConfig(dtype="fp8", max_tokens=512)


def test_widening_by_bits_equals_pytorchs_conversion():
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    finite = values.float().isfinite()
    assert torch.equal(widen(values)[finite], values.float()[finite])


def test_rounding_is_to_even_and_saturates():
    rounded = to_fp8(torch.tensor([34.0, 38.0, 1e6, -torch.inf]), 2.0)
    assert rounded.float().tolist() == [16.0, 20.0, 448.0, -448.0]


@pytest.mark.parametrize("quantization", ["fp8", "fp8_pc_pt"])
def test_a_real_model_keeps_its_answer(smollm, quantization):
    config = EngineConfig(
        model=str(smollm), device="cpu", quantization=quantization, kv_cache_config=FP8_CACHE
    )
    capital_of_france_is, paris = [504, 3575, 282, 4649, 314], 7042
    logprobs = prompt_logits(config, capital_of_france_is)[-1].log_softmax(0)
    assert logprobs.argmax() == paris
    assert 1e-3 < abs(logprobs[paris] - -0.7565) < 0.5


@pytest.mark.parametrize(("model", "is_harmed"), [("pythia", True), ("gpt2", False)])
def test_a_harmful_fp8_cache_is_reported(model, is_harmed, request, caplog):
    folder = request.getfixturevalue(model)
    with caplog.at_level(logging.WARNING):
        load_worker(EngineConfig(model=str(folder), device="cpu", kv_cache_config=FP8_CACHE))
    assert ("An FP8 KV cache changes" in caplog.text) == is_harmed
