"""Quantizing and building keep what each family adds to Llama's layers."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from tests.support.commands import BRIEF_CALIBRATION, error, logits_of, stoker
from tests.support.families import CONFIGS, save_calm_model, save_random_model, with_vision
from tests.support.folders import edit_json, edit_weights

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


@pytest.mark.parametrize("model_type", ["gemma3", "llava", "qwen3_5"])
def test_an_encoder_of_images_is_kept_for_other_engines(model_type, tmp_path):
    model, out = tmp_path / "model", tmp_path / "out"
    oracle = save_random_model(with_vision(model_type), model)
    stoker("quantize", model, "--output_dir", out, "--qformat", "int8_wo", "--device", "cpu")
    before, after = (load_file(each / "model.safetensors") for each in (model, out))
    assert sum("language_model" not in x for x in after) == sum(
        "language_model" not in x for x in before
    )
    ignored = json.loads((out / "config.json").read_text())["quantization_config"]["ignore"]
    patterns = [x.removeprefix("re:") if x.startswith("re:") else f"{x}$" for x in ignored]
    for name, module in oracle.named_modules():
        if isinstance(module, torch.nn.Linear) and not name.endswith(("in_proj_a", "in_proj_b")):
            assert any(re.match(x, name) for x in patterns) == ("language_model" not in name)
    assert error(logits_of(out), logits_of(model)) < 0.1


def test_a_tied_head_with_a_bias_stays_tied(tmp_path):
    model = save_calm_model("phi", tmp_path / "model", tie_word_embeddings=True)
    out = tmp_path / "out"
    stoker("quantize", model, "--output_dir", out, "--qformat", "int8_wo", "--device", "cpu")
    assert error(logits_of(out), logits_of(model)) < 0.04


def test_a_config_with_no_dtype_keeps_that_of_its_weights(tmp_path):
    """As gpt-oss's is published."""
    model, out = tmp_path / "model", tmp_path / "out"
    save_random_model(CONFIGS["gpt-oss"], model)
    edit_weights(
        model, lambda tensors: tensors.update({k: x.bfloat16() for k, x in tensors.items()})
    )
    edit_json(model / "config.json", remove=["dtype"])
    stoker("build", model, "--output_dir", out, "--device", "cpu")
    stored = load_file(out / "rank0" / "model.safetensors")
    assert stored["model.embed_tokens.weight"].dtype == torch.bfloat16
