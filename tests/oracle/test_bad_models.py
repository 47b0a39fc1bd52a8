"""A model that cannot run gets one message that names the cause."""

import pytest
import torch

from stoker import LLM, SamplingParams
from stoker.core.errors import ConfigError, ModelError, RequestError
from tests.support.folders import edit_json, edit_weights, edited_copy
from tests.support.oracle import generate, start_llm, stoker_logits


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return edited_copy(tiny_llama, tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM.*LlamaForCausalLM"),
        ({"architectures": None, "model_type": "mamba"}, "'mamba'.*not supported"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "'dynamic' is not supported"),
        ({"hidden_act": "mish"}, "hidden_act 'mish' is not supported"),
        ({"is_causal": False}, "sets is_causal to False"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers must be"),
        ({"num_key_value_heads": 3}, "4 attention heads do not fit 3"),
        ({"intermediate_size": 96}, r"gate_proj.weight has shape \[128, 64\].*\[96, 64\]"),
        ({"num_hidden_layers": 3}, "lack the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, r"hold model.layers.1.* and 6 more, for which config"),
        ({"architectures": ["FalconForCausalLM"], "alibi": True}, "sets alibi to True"),
        (
            {
                "architectures": ["MistralForCausalLM"],
                "num_key_value_heads": 2,
                "layer_types": ["x"],
            },
            "layer_types needs",
        ),
        ({"hidden_size": 2**16, "intermediate_size": 2**24}, "weights need .* GiB.*smaller model"),
    ],
)
def test_a_bad_config(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        start_llm(folder)


def test_a_missing_tensor(folder):
    edit_weights(folder, lambda tensors: tensors.pop("lm_head.weight"))
    with pytest.raises(ModelError, match=r"lack the tensor lm_head\.weight"):
        start_llm(folder)


@pytest.mark.parametrize("name", ["mlp.down_proj.bias", "self_attn.sinks", "mlp.act.scales"])
def test_a_left_over_tensor(folder, name):
    edit_weights(folder, lambda tensors: tensors.update({f"model.layers.0.{name}": torch.ones(64)}))
    with pytest.raises(ModelError, match=f"{name}, for which config.json has no place"):
        start_llm(folder)


def test_left_overs_that_make_no_difference(tiny_llama, folder):
    extras = {
        "mlp.down_proj.bias": torch.zeros(64),  # As AutoGPTQ saves.
        "self_attn.rotary_emb.inv_freq": torch.ones(8),
        "self_attn.prob_scale": torch.ones(1),
    }
    edit_weights(folder, lambda t: t.update({f"model.layers.0.{k}": x for k, x in extras.items()}))
    assert torch.equal(stoker_logits(folder, [1, 2, 3]), stoker_logits(tiny_llama, [1, 2, 3]))


def test_a_truncated_file(folder):
    path = folder / "model.safetensors"
    content = path.read_bytes()
    path.unlink()
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(ModelError, match=r"model\.safetensors"):
        start_llm(folder)


def test_a_context_longer_than_the_models(tiny_llama):
    with pytest.raises(ConfigError, match="context is 512 tokens"):
        start_llm(tiny_llama, max_seq_len=513)


def test_the_context_shrinks_to_the_cache_and_says_so(tiny_llama, caplog, capfd):
    with start_llm(tiny_llama, cache_tokens=64) as llm:
        assert "shrank from 512 to 64" in caplog.text + capfd.readouterr().err
        assert len(generate(llm, [[1] * 10], SamplingParams(max_tokens=None))[0]) == 54
        with pytest.raises(RequestError, match="64 tokens"):
            generate(llm, [[1] * 64], 1)


def test_dummy_weights_need_only_a_config(tiny_llama, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny_llama / "config.json").read_bytes())
    with pytest.raises(ModelError):
        LLM(tmp_path, skip_tokenizer_init=True)
    with start_llm(tmp_path, load_format="dummy") as llm:
        assert len(set(generate(llm, [[1, 2, 3]], 20)[0])) > 1
