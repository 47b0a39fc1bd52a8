"""Each producer's way to describe a format is understood, and other schemes are refused by name."""

import json

import pytest

from stoker.checkpoint.quantization import StoredQuantization, read_quantization
from stoker.core.errors import ModelError


def fp8(strategy="tensor", **changes):
    return {"num_bits": 8, "type": "float", "strategy": strategy, "dynamic": False} | changes


def compressed(weights, inputs, **changes):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group},
    } | changes


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (compressed(fp8(), fp8()), ("fp8", "auto")),
        (compressed(fp8("channel"), fp8(), format="naive-quantized"), ("fp8", "auto")),
        (compressed(fp8("channel"), fp8("token", dynamic=True)), ("fp8_pc_pt", "auto")),
        (compressed(fp8(), fp8(), kv_cache_scheme=fp8()), ("fp8", "fp8")),
        ({"quant_method": "compressed-tensors", "kv_cache_scheme": fp8()}, (None, "fp8")),
        ({"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_scheme": fp8()}, ("fp8",) * 2),
        ({"quant_method": "fp8", "activation_scheme": "static"}, ("fp8", "auto")),
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, ("fp8_pc_pt", "auto")),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, ("fp8_block", "auto")),
        ({"quant_method": "awq", "version": "GEMM", "group_size": 64}, ("int4_awq", "auto")),
        ({"quant_method": "gptq", "bits": 4, "group_size": -1}, ("int4_gptq", "auto")),
        ({"quant_algo": "NVFP4", "kv_cache_quant_algo": "NVFP4"}, ("nvfp4", "nvfp4")),
        (compressed(fp8(), None), ("fp8_wo", "auto")),
    ],
)
def test_settings_in_config(tmp_path, settings, expected):
    stored = read_quantization(tmp_path, {"quantization_config": settings})
    assert stored == StoredQuantization(*expected)


@pytest.mark.parametrize(
    ("algorithm", "kv_algorithm", "expected"),
    [
        ("FP8", None, StoredQuantization("fp8")),
        ("FP8_PER_CHANNEL_PER_TOKEN", "FP8", StoredQuantization("fp8_pc_pt", "fp8")),
        (None, "FP8", StoredQuantization(None, "fp8")),
        (None, None, None),
    ],
)
def test_modelopt_file(tmp_path, algorithm, kv_algorithm, expected):
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": kv_algorithm}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert read_quantization(tmp_path, {}) == expected


@pytest.mark.parametrize("config", [{}, {"quantization_config": None}])
def test_unquantized(tmp_path, config):
    assert read_quantization(tmp_path, config) is None


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_4bit": True}, "unnamed"),
        ("fp8", "instead of an object"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "awq", "group_size": "64"}, "groups of size '64'"),
        ({"quant_method": "gptq", "bits": 3}, "3-bit"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 24}, "groups of 24"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "blocks of"),
        ({"quant_method": "modelopt", "quant_algo": "MXFP8"}, "MXFP8"),
        ({"quant_algo": "FP8", "kv_cache_quant_algo": "NVFP4_AFFINE"}, "NVFP4_AFFINE"),
        (compressed(fp8(type="int"), fp8(type="int", symmetric=False)), "asymmetric"),
        (compressed(fp8(type="int", num_bits=2), None), "int2 weights"),
        (compressed(fp8(), fp8(type="int")), "int8 activations"),
        (compressed(fp8(), fp8(), kv_cache_scheme=fp8("attn_head")), "per-attn_head"),
        (compressed(fp8(), fp8(), sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        (compressed(fp8(), fp8(), transform_config={"config_groups": {}}), "rotations"),
    ],
)
def test_other_schemes_are_refused_by_name(tmp_path, settings, name):
    with pytest.raises(ModelError, match=name):
        read_quantization(tmp_path, {"quantization_config": settings})
