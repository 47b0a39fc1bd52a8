"""Checkpoints that their producers' packages wrote (published/make_fixtures.py) run as written."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from stoker.checkpoint.model import open_model
from stoker.checkpoint.producers import compressed_tensors, modelopt
from stoker.checkpoint.stored_layer import StoredLayer
from stoker.core.errors import ModelError
from stoker.ops.reference import ReferenceOps
from tests.support.commands import error, logits_of, stoker
from tests.support.families import save_calm_model
from tests.support.folders import edit_json, edit_weights, edited_copy

FIXTURES = Path(__file__).with_name("published")
# The producers computed in 16 bits, which also tips some activations to the next 8-bit step.
# A misread layout is off by about 1.
TOLERANCES = {
    "autoawq": 0.003,
    "gptq-act-order": 0.02,
    "gptq-8-bit": 0.02,
    "compressed-tensors-w4a16": 0.003,
    "compressed-tensors-w8a16": 0.003,
    "compressed-tensors-w8a8": 0.05,
    "compressed-tensors-w4a8": 0.06,
    "compressed-tensors-block-fp8": 0.05,
    "compressed-tensors-nvfp4": 0.08,
    "compressed-tensors-mxfp4": 0.003,
    "modelopt-awq": 0.02,
    "modelopt-w4a8": 0.15,  # It also rounds its weights to FP8, which Stoker has no need to.
    "modelopt-smoothquant": 0.04,
    "modelopt-nvfp4": 0.003,
    "modelopt-block-fp8": 0.005,
    "tensorrt-llm-fp8": 0.2,  # Exporting rounds Q, K and V again, and widens the KV scales.
    "tensorrt-llm-awq": 0.02,
    "tensorrt-llm-smoothquant": 0.04,
    "tensorrt-llm-nvfp4": 0.003,
    "transformers-block-fp8": 0.09,  # Its logits are without FP8 activations.
}
DOWN = "model.layers.0.mlp.down_proj"


def recorded(name):
    stored = load_file(FIXTURES / name / "logits.safetensors")
    return stored["ids"].tolist(), stored["logits"].float()


@pytest.mark.parametrize("name", TOLERANCES)
def test_logits_match_the_producers_and_an_engine_keeps_them(name, tmp_path):
    ids, expected = recorded(name)
    # Only the reference rounds activations to FP4, as llm-compressor's own logits do.
    ops = [ReferenceOps] if name == "compressed-tensors-nvfp4" else []
    logits = logits_of(FIXTURES / name, ids, ops=ops)
    assert error(logits[:, : expected.shape[1]], expected) < TOLERANCES[name]

    stoker(
        "build", "--checkpoint_dir", FIXTURES / name, "--output_dir", tmp_path, "--device", "cpu"
    )
    assert torch.equal(logits_of(tmp_path, ids, ops=ops), logits)


def read_down(folder):
    stored = open_model(str(folder))
    weights = stored.open_weights()
    return weights, stored.quantization.read(
        StoredLayer(weights, DOWN, 64, 96, torch.device("cpu"))
    )


@pytest.mark.parametrize("form", ["w4a16", "w8a16", "w8a8", "nvfp4", "mxfp4"])
def test_what_is_written_is_what_llm_compressor_writes(form):
    folder = FIXTURES / f"compressed-tensors-{form}"
    weights, matrix = read_down(folder)
    ours = compressed_tensors.layer_tensors(matrix, transposed=False)
    assert {f"{DOWN}.{suffix}" for suffix in ours} == {x for x in weights.names() if DOWN in x}
    for suffix, tensor in ours.items():
        theirs = weights.read(f"{DOWN}.{suffix}")
        assert tensor.dtype == theirs.dtype
        torch.testing.assert_close(tensor.double(), theirs.double(), rtol=1e-6, atol=0)

    theirs = json.loads((folder / "config.json").read_text())["quantization_config"]
    ours = compressed_tensors.write_settings({DOWN: matrix.scheme, "lm_head": None}, "auto")
    assert is_part_of(ours, theirs)


def is_part_of(ours, theirs):
    if isinstance(ours, dict):
        return all(is_part_of(value, theirs[key]) for key, value in ours.items())
    return ours == theirs


@pytest.mark.parametrize("form", ["awq", "nvfp4", "fp8"])
def test_what_is_converted_is_what_modelopt_exports(form):
    weights, matrix = read_down(FIXTURES / f"tensorrt-llm-{form}")
    for suffix, tensor in modelopt.layer_tensors(matrix).items():
        theirs = weights.read(f"{DOWN}.{suffix}")
        assert tensor.dtype == theirs.dtype
        assert torch.equal(tensor.float().squeeze(), theirs.float().squeeze())


def test_gptq_settings_in_a_file_of_their_own_and_true_zero_points(tmp_path):
    source = FIXTURES / "gptq-act-order"
    settings = json.loads((source / "config.json").read_text())["quantization_config"]
    folder = edited_copy(source, tmp_path)
    edit_json(folder / "config.json", remove=["quantization_config"])
    edit_json(folder / "quantize_config.json", **settings | {"checkpoint_format": "gptq_v2"})
    edit_weights(folder, lambda t: [x.add_(0x11111111) for k, x in t.items() if "qzeros" in k])
    ids, _ = recorded(source.name)
    assert torch.equal(logits_of(folder, ids), logits_of(source, ids))


@pytest.mark.parametrize(
    ("family", "activation", "layer"),
    [
        ("falcon-7b", "act", "dense_4h_to_h"),
        ("bloom", "gelu_impl", "dense_4h_to_h"),
        ("gptj", "act", "fc_out"),
    ],
)
def test_autoawq_has_an_ungated_activation_divide_by_its_factors(
    family, activation, layer, tmp_path
):
    """Every code is 1 and every zero point 0, so the layer's scales are its weights."""
    plain = save_calm_model(family, tmp_path / "plain")
    mlp, generator = "transformer.h.1.mlp", torch.Generator().manual_seed(0)
    scales, factors = torch.randn(8, 64, generator=generator) / 50, torch.linspace(0.5, 4, 256)
    weight = (scales.repeat_interleave(32, 0).T / factors).contiguous()
    edit_weights(plain, lambda tensors: tensors.update({f"{mlp}.{layer}.weight": weight}))

    def quantize(tensors):
        del tensors[f"{mlp}.{layer}.weight"]
        tensors[f"{mlp}.{layer}.qweight"] = torch.full((256, 8), 0x11111111, dtype=torch.int32)
        tensors[f"{mlp}.{layer}.qzeros"] = torch.zeros(8, 8, dtype=torch.int32)
        tensors |= {f"{mlp}.{layer}.scales": scales, f"{mlp}.{activation}.scales": factors}

    folder = edited_copy(plain, tmp_path / "awq")
    edit_weights(folder, quantize)
    edit_json(folder / "config.json", quantization_config={"quant_method": "awq", "group_size": 32})
    assert error(logits_of(folder), logits_of(plain)) < 1e-5


def test_targets_that_spell_layers_otherwise(tmp_path):
    source = FIXTURES / "compressed-tensors-w4a16"
    settings = json.loads((source / "config.json").read_text())["quantization_config"]
    settings["config_groups"]["group_0"]["targets"] = [r"re:model\.language_model\..*_proj"]
    edit_json(edited_copy(source, tmp_path) / "config.json", quantization_config=settings)
    assert torch.equal(logits_of(tmp_path, [1, 2]), logits_of(source, [1, 2]))


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("autoawq", lambda t: t.pop(f"{DOWN}.qzeros"), "no tensor .*down_proj.qzeros"),
        ("autoawq", lambda t: t.update({f"{DOWN}.scales": torch.ones(2, 64)}), r"shape \[3, 64\]"),
        ("gptq-act-order", lambda t: t[f"{DOWN}.g_idx"].fill_(1), "does not make groups"),
        ("modelopt-smoothquant", lambda t: t[f"{DOWN}.input_scale"].zero_(), "not calibrated"),
    ],
)
def test_damaged_tensors_are_named(name, edit, message, tmp_path):
    edit_weights(edited_copy(FIXTURES / name, tmp_path), edit)
    with pytest.raises(ModelError, match=message):
        logits_of(tmp_path, [1, 2])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mapping": {"world_size": 2}}, "world_size is not tp_size times pp_size"),
        ({"architecture": "GPTForCausalLM"}, "GPTForCausalLM"),
        ({"position_embedding_type": "alibi"}, "alibi"),
        ({"quantization": {"quant_algo": "W4A16_GPTQ"}}, "W4A16_GPTQ"),
        ({"pretrained_config": {}, "build_config": {}}, "TensorRT engine"),
    ],
)
def test_tensorrt_llm_folders_that_cannot_run_are_refused_by_name(changes, message, tmp_path):
    edit_json(edited_copy(FIXTURES / "tensorrt-llm-fp8", tmp_path) / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        logits_of(tmp_path, [1, 2])
