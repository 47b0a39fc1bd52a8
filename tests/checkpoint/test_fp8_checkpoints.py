"""FP8 checkpoints that ModelOpt and llm-compressor wrote (fp8/make_fixtures.py) run as written."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from stoker import LLM, SamplingParams
from stoker.core.config import EngineConfig
from tests.support.folders import edit_json, edit_weights, edited_copy
from tests.support.logits import prompt_logits

FIXTURES = Path(__file__).with_name("fp8")
FORMATS = {
    "compressed-tensors-static": ("fp8", "fp8"),
    "compressed-tensors-dynamic": ("fp8_pc_pt", "float32"),
    "modelopt-static": ("fp8", "fp8"),
    "modelopt-dynamic": ("fp8_pc_pt", "float32"),
}
# The producers' own simulations of FP8 activations differ from unrounded ones by 4 to 6%.
ROUNDING = 0.1


def recorded(folder):
    stored = load_file(folder / "logits.safetensors")
    return stored["ids"], stored["logits"].float()


def our_logits(folder):
    config = EngineConfig(model=str(folder), dtype="float32", device="cpu")
    return prompt_logits(config, recorded(folder)[0].tolist())


def dequantized_logits(folder):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    tensors = load_file(folder / "model.safetensors")
    model = LlamaForCausalLM(LlamaConfig(**config)).float()
    state = {name: tensors[name].float() for name in model.state_dict()}
    for name, weight in state.items():
        if f"{name}_scale" in tensors:
            weight *= tensors[f"{name}_scale"].view(-1, 1)
    model.load_state_dict(state)
    with torch.no_grad():
        return model(recorded(folder)[0][None]).logits[0]


def error(logits, expected):
    return ((logits - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("name", FORMATS)
def test_logits_match_transformers_and_the_producer(name):
    folder = FIXTURES / name
    logits = our_logits(folder)
    assert error(logits, dequantized_logits(folder)) < ROUNDING
    assert error(logits, recorded(folder)[1]) < ROUNDING


@pytest.mark.parametrize("name", FORMATS)
def test_format_comes_from_the_checkpoint(name):
    tensors = load_file(FIXTURES / name / "model.safetensors")
    with LLM(FIXTURES / name, dtype="float32", device="cpu", skip_tokenizer_init=True) as llm:
        assert (llm.info.quantization, llm.info.kv_cache_dtype) == FORMATS[name]
        # A layer that the producer left in 16 bits is not quantized after all.
        is_all_fp8 = tensors["model.layers.1.mlp.down_proj.weight"].dtype == torch.float8_e4m3fn
        assert (llm.info.cost.layer_bytes == llm.info.cost.layer_params) == is_all_fp8
        params = SamplingParams(max_tokens=4, ignore_eos=True)
        assert len(llm.generate([3, 4, 5], params, use_tqdm=False).outputs[0].token_ids) == 4


@pytest.mark.parametrize("scale", ["input_scale", "k_scale", "v_scale"])
@pytest.mark.parametrize("name", ["compressed-tensors-static", "modelopt-static"])
def test_stored_scales_are_used(name, scale, tmp_path):
    """Any large enough scale gives much the same logits, so make one so small that it clips."""

    def shrink(tensors):
        for key, tensor in tensors.items():
            if key.endswith(scale):
                tensor /= 64

    folder = edited_copy(FIXTURES / name, tmp_path)
    edit_weights(folder, shrink)
    assert error(our_logits(folder), recorded(folder)[1]) > 3 * ROUNDING


def test_modelopt_settings_in_either_file_alone(tmp_path):
    source = FIXTURES / "modelopt-static"
    older, newer = edited_copy(source, tmp_path / "older"), edited_copy(source, tmp_path / "newer")
    edit_json(older / "config.json", remove=["quantization_config"])
    (newer / "hf_quant_config.json").unlink()
    expected = our_logits(source)
    assert torch.equal(our_logits(older), expected)
    assert torch.equal(our_logits(newer), expected)
