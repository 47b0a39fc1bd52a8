"""Edited copies of SmolLM2-135M-Instruct give the logprob that transformers gives for them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from stoker.ops.reference import ReferenceOps
from tests.support.folders import edit_json, edit_weights, edited_copy
from tests.support.oracle import stoker_logits

THE_CAPITAL_OF_FRANCE_IS, PARIS = [504, 3575, 282, 4649, 314], 7042
UNEDITED = -0.7565


@pytest.fixture
def folder(smollm, tmp_path):
    yield edited_copy(smollm, tmp_path)
    for file in tmp_path.glob("*.safetensors"):  # pytest would keep them for three runs.
        file.unlink()


def assert_logprob(folder, expected):
    # The CPU's own ops would spend most of the test packing weights.
    logprobs = stoker_logits(folder, THE_CAPITAL_OF_FRANCE_IS, ReferenceOps)[-1].log_softmax(-1)
    assert logprobs[PARIS].item() == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize(
    ("rope", "expected"),
    [
        ({"rope_theta": 100000}, UNEDITED),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 100000}}, UNEDITED),
        ({}, -0.7983),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e5}}, -0.9408),
        ({"rope_theta": 100000, "rope_scaling": {"type": "linear", "factor": 2.0}}, -0.9408),
    ],
)
def test_rope_spellings(folder, rope, expected):
    edit_json(folder / "config.json", remove=["rope_theta", "rope_scaling"], **rope)
    assert_logprob(folder, expected)


def test_head_dim_that_is_not_the_hidden_size_over_the_heads(folder):
    def keep_first_heads(tensors):
        for name, tensor in tensors.items():
            if "q_proj" in name:
                tensors[name] = tensor[: 6 * 64]
            elif "k_proj" in name or "v_proj" in name:
                tensors[name] = tensor[: 2 * 64]
            elif "o_proj" in name:
                tensors[name] = tensor[:, : 6 * 64].contiguous()

    edit_weights(folder, keep_first_heads)
    edit_json(folder / "config.json", num_attention_heads=6, num_key_value_heads=2, head_dim=64)
    assert_logprob(folder, -5.3644)


@pytest.mark.parametrize(
    ("window", "expected"), [(3, -11.4719), (4, -10.4970), (5, UNEDITED), (None, UNEDITED)]
)
def test_a_window_includes_the_current_token(folder, window, expected):
    mistral = {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}
    edit_json(folder / "config.json", sliding_window=window, **mistral)
    assert_logprob(folder, expected)


@pytest.mark.parametrize(("factor", "expected"), [(1, UNEDITED), (2, -0.3045)])
def test_a_stored_head_is_used_though_the_config_says_tied(folder, factor, expected):
    def add_head(tensors):
        tensors["lm_head.weight"] = factor * tensors["model.embed_tokens.weight"]

    edit_weights(folder, add_head)
    assert_logprob(folder, expected)


def write_stray(path):
    save_file({"model.norm.weight": torch.zeros(576, dtype=torch.bfloat16)}, path)


def write_index(folder, weight_map):
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def test_a_consolidated_file_is_ignored(folder):
    write_stray(folder / "consolidated.safetensors")
    assert_logprob(folder, UNEDITED)


def test_a_whole_file_wins_over_an_index_of_missing_shards(folder):
    write_index(folder, {"model.norm.weight": "model-00001-of-00002.safetensors"})
    assert_logprob(folder, UNEDITED)


def test_a_shard_that_the_index_does_not_name_is_ignored(folder):
    tensors = load_file(folder / "model.safetensors")
    shards = {f"model-0000{n + 1}-of-00002.safetensors": list(tensors)[n::2] for n in range(2)}
    for shard, names in shards.items():
        save_file({name: tensors[name] for name in names}, folder / shard)
    write_index(folder, {name: shard for shard, names in shards.items() for name in names})
    (folder / "model.safetensors").unlink()
    write_stray(folder / "model-00003-of-00003.safetensors")
    assert_logprob(folder, UNEDITED)
