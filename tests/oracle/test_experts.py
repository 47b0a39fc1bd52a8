"""A mixture of experts with the rest of the product: formats, engines, adapters and real sizes."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from stoker.core.errors import ConfigError, ModelError
from stoker.layers.source import CountingSource
from stoker.models.registry import find_family
from tests.support.commands import BRIEF_CALIBRATION, error, logits_of, stoker
from tests.support.families import save_calm_model
from tests.support.folders import edit_json
from tests.support.oracle import start_llm


@pytest.fixture(params=["mixtral", "qwen3-moe"])
def model(request, byte_llama, tmp_path):
    return save_calm_model(request.param, tmp_path / "model", tokenizer_from=byte_llama)


def typical_error(logits, expected):
    """Rounding sends a few tokens to other experts, and those differ by far more."""
    return ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median()


@pytest.mark.parametrize("qformat", ["fp8", "fp8_pc_pt"])
def test_fp8_at_load_in_a_checkpoint_and_in_an_engine(model, tmp_path, qformat):
    exact, loaded = logits_of(model), logits_of(model, quantization=qformat)
    assert 1e-3 < typical_error(loaded, exact) < 0.12

    places = ("--output_dir", tmp_path / "out", "--device", "cpu")
    stoker("quantize", "--model_dir", model, *places, "--qformat", qformat, *BRIEF_CALIBRATION)
    assert 1e-3 < typical_error(logits_of(tmp_path / "out"), exact) < 0.12

    places = ("--output_dir", tmp_path / "engine", "--device", "cpu")
    stoker("build", "--checkpoint_dir", model, *places, "--quantization", qformat)
    assert error(logits_of(tmp_path / "engine"), loaded) == 0
    assert "experts as one matrix" in stoker("inspect", tmp_path / "engine")


def test_what_experts_cannot_do_is_refused(model, tmp_path):
    with pytest.raises(ConfigError, match="mixture of experts runs only"):
        start_llm(model, quantization="int4_wo")
    with pytest.raises(ConfigError, match="mixture of experts runs only"):
        stoker(
            "quantize", "--model_dir", model, "--output_dir", tmp_path / "o", "--qformat", "nvfp4"
        )
    edit_json(model / "config.json", num_experts_per_tok=9)
    with pytest.raises(ModelError, match="to 9 of only"):
        start_llm(model)


@pytest.mark.parametrize("name", ["llama-3.1-8b", "mixtral-8x7b", "qwen3-30b-a3b"])
def test_real_configs_have_transformers_parameter_counts(name, pytestconfig):
    folder = pytestconfig.rootpath / "benchmarks/configs" / name
    family, source = find_family(json.loads((folder / "config.json").read_text())), CountingSource()
    family.head(source, family.embedding(source)), family.final_norm(source)
    for index in range(family.num_layers):
        family.block(source, index)
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    assert source.num_weights == theirs.num_parameters()
