"""A request whose logits are NaN fails alone, and leaves nothing behind."""

import shutil

import torch
from safetensors.torch import load_file, save_file

from stoker.core.config import EngineConfig, KvCacheConfig
from stoker.core.request import Request
from stoker.engine.startup import start_engine
from tests.support.fake_worker import Transcript


def test_nan_logits_end_one_request_and_stay_out_of_the_cache(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    weights = load_file(tiny_llama / "model.safetensors")
    weights["model.embed_tokens.weight"][255] = torch.nan
    save_file(weights, folder / "model.safetensors")
    cache = KvCacheConfig(tokens_per_block=4, max_tokens=64)
    engine = start_engine(EngineConfig(model=folder, device="cpu", kv_cache_config=cache))
    transcript, good, bad = Transcript(engine), [1, 2, 3], [9, 255, *[7] * 20]
    for number in range(0, 12, 2):
        transcript.run([Request(number, bad, 8), Request(number + 1, good, 8)])
        failed = transcript.finishes[number]
        assert failed.reason == "error" and "NaN" in failed.error and not failed.num_cached_tokens
    transcript.run([Request(99, good, 8)])
    assert all(transcript.result(number) == transcript.result(99) for number in range(1, 12, 2))
    assert transcript.finishes[99].reason == "length" and engine.stats().num_used_pages == 0
    engine.close()
