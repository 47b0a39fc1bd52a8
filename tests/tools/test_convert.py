import json
from pathlib import Path

import pytest
from safetensors.torch import load_file

from stoker import LLM
from stoker.core.errors import ConfigError, ModelError
from tests.support.commands import BRIEF_CALIBRATION, error, logits_of, stoker
from tests.support.families import CONFIGS, save_random_model
from tests.support.folders import edit_json, edited_copy

PUBLISHED = Path(__file__).parents[1] / "checkpoint/published"
WEIGHT_ONLY, SMOOTHED = "--use_weight_only --weight_only_precision", "W8A8_SQ_PER_CHANNEL"


def convert(model, output, flags=""):
    places = ("--model_dir", model, "--output_dir", output, "--device", "cpu")
    stoker("convert", *places, *BRIEF_CALIBRATION, *flags.split())
    return output


def layout(folder):
    tensors = load_file(folder / "rank0.safetensors").items()
    return {name: x.dtype for name, x in tensors if ".layers.1." not in name}


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default", "rope_theta": 500.0},
        {
            "rope_type": "yarn",
            "rope_theta": 900.0,
            "factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    ],
)
def test_a_converted_model_is_the_same_model(tiny_llama, tmp_path, rope):
    model = edited_copy(tiny_llama, tmp_path / "model")
    edit_json(model / "config.json", rope_parameters=rope)
    checkpoint = convert(model, tmp_path / "out", "--dtype float32 --workers 4 --tp_size 1")
    assert error(logits_of(checkpoint), logits_of(model)) < 1e-6

    ours, theirs = (
        load_file(checkpoint / "rank0.safetensors"),
        load_file(model / "model.safetensors"),
    )
    assert ours["transformer.layers.1.mlp.fc.weight"].equal(
        theirs["model.layers.1.mlp.gate_proj.weight"]
    )
    assert ours["transformer.layers.1.attention.qkv.weight"][64:96].equal(
        theirs["model.layers.1.self_attn.k_proj.weight"]
    )


@pytest.mark.parametrize(
    ("flags", "algorithm", "name", "most", "like"),
    [
        ("--use_weight_only", "W8A16", "int8_wo", 0.015, None),
        (f"{WEIGHT_ONLY} int4 --per_group", "W4A16", "int4_wo", 0.2, None),
        (f"{WEIGHT_ONLY} int4_awq", "W4A16_AWQ", "int4_awq", 0.08, "awq"),
        (f"{WEIGHT_ONLY} int4_gptq --group_size 32", "W4A16_AWQ", "int4_awq", 0.13, None),
        ("-sq 0.6", SMOOTHED, "int8_sq", 0.03, "smoothquant"),
        ("--smoothquant 0.5 --per_token", f"{SMOOTHED}_PER_TOKEN_PLUGIN", "int8_sq", 0.01, None),
        ("--use_fp8 --fp8_kv_cache", "FP8", "fp8", 0.03, "fp8"),
        ("--use_fp8_rowwise --int8_kv_cache", "FP8_PER_CHANNEL_PER_TOKEN", "fp8_pc_pt", 0.03, None),
        ("--use_nvfp4", "NVFP4", "nvfp4", 0.12, "nvfp4"),
    ],
)
def test_quantized_checkpoints(byte_llama, tmp_path, flags, algorithm, name, most, like):
    convert(byte_llama, tmp_path, flags)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["quantization"]["quant_algo"] == algorithm
    with LLM(tmp_path, device="cpu") as llm:
        assert llm.info.quantization == name
        assert ("kv_cache" in flags) == (llm.info.kv_cache_dtype in ("fp8", "int8"))
    assert 2e-3 < error(logits_of(tmp_path), logits_of(byte_llama)) < most
    if like:
        ours, theirs = layout(tmp_path), layout(PUBLISHED / f"tensorrt-llm-{like}")
        assert ours.keys() <= theirs.keys()
        assert all(ours[name] == theirs[name] for name in ours if "prequant" not in name)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--use_fp8 --use_nvfp4", "only one of --use-fp8 and --use-nvfp4"),
        ("--use_weight_only --weight_only_precision int8_gptq", "not 'int8_gptq'"),
        ("--smoothquant 2", "alpha"),
        ("--pp_size 3", "only 2 layers"),
        ("--meta_ckpt_dir x", "Meta's format"),
    ],
)
def test_refusals(byte_llama, tmp_path, flags, message):
    with pytest.raises(ConfigError, match=message):
        convert(byte_llama, tmp_path, flags)


def test_a_mistral_converts_unless_it_has_a_window(tmp_path):
    model, converted = tmp_path / "model", tmp_path / "converted"
    save_random_model(CONFIGS["mistral-no-window"], model)
    convert(model, converted, "--dtype float32")
    edit_json(converted / "config.json", architecture="MistralForCausalLM")  # As TensorRT-LLM's.
    assert error(logits_of(converted, [*range(40)]), logits_of(model, [*range(40)])) < 1e-5
    edit_json(model / "config.json", sliding_window=9)
    with pytest.raises(ModelError, match="without a window"):
        convert(model, tmp_path / "again")


def test_other_families_need_no_conversion(tmp_path):
    sizes = {"vocab_size": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    edit_json(tmp_path / "config.json", model_type="gpt2", **sizes)
    with pytest.raises(ModelError, match="Give it straight to"):
        convert(tmp_path, tmp_path / "out")
