"""Quantizing and building keep what each family adds to Llama's layers."""

import pytest
import torch

from tests.support.commands import BRIEF_CALIBRATION, error, logits_of, stoker
from tests.support.families import save_calm_model

NAMES = ["qwen2", "qwen3", "gemma2", "gemma3", "phi", "phi3", "nemotron", "gptj"]
NAMES += ["falcon-7b", "falcon-40b", "bloom"]


@pytest.fixture(params=NAMES)
def model(request, byte_llama, tmp_path):
    return save_calm_model(request.param, tmp_path / "model", tokenizer_from=byte_llama)


def test_smoothed_weights_stay_near_the_originals(model, tmp_path):
    places = ("--model_dir", model, "--output_dir", tmp_path / "out", "--device", "cpu")
    stoker("quantize", *places, "--qformat", "int8_sq", *BRIEF_CALIBRATION)
    assert 1e-4 < error(logits_of(tmp_path / "out"), logits_of(model)) < 0.04


def test_an_engine_is_the_model_as_it_would_have_loaded(model, tmp_path):
    places = ("--checkpoint_dir", model, "--output_dir", tmp_path / "out", "--device", "cpu")
    stoker("build", *places, "--quantization", "fp8")
    assert torch.equal(logits_of(tmp_path / "out"), logits_of(model, quantization="fp8"))
