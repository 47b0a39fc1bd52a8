import json
import math

import pytest
import torch

from stoker.core.errors import ConfigError, ModelError
from stoker.tools.bench.endpoint import ServerError
from stoker.tools.verify import remote
from tests.support.commands import stoker
from tests.support.families import save_random_model, with_vision
from tests.support.folders import edit_json, edit_weights, edited_copy
from tests.support.oracle import load_oracle, oracle_logits

PROMPTS = [list(range(3, 50)), list(range(200, 170, -1))]


@pytest.fixture
def verify(tmp_path):
    prompts, report = tmp_path / "prompts.jsonl", tmp_path / "report.json"
    prompts.write_text("\n".join(json.dumps({"input_ids": ids}) for ids in PROMPTS))

    def run(model, *flags, exit_code=0):
        files = ("--prompts", prompts, "--report_json", report)
        on_cpu = ("--device", "cpu", "--dtype", "float32")
        text = stoker("verify", model, *files, *on_cpu, *flags, exit_code=exit_code)
        return text, json.loads(report.read_text())

    return run


def spoiled(model, folder, name):
    edit_weights(edited_copy(model, folder), lambda t: t[name][:20].neg_())
    return folder


def test_a_model_agrees_with_transformers(tiny_llama, verify):
    text, report = verify(tiny_llama, "--max_num_tokens", 16, "--max_tokens", 5)
    assert (report["num_positions"], report["num_generated"]) == (46 + 29 + 10, 10)
    assert report["top1_agreement"] == 1
    assert report["mean_kl"] < 1e-6
    assert report["first_divergence"] is report["worst_stage"] is None
    assert "transformers" in report["reference_runs_on"]
    assert "passed" in text


@pytest.mark.parametrize("model_type", ["gemma3", "llava"])
def test_a_model_with_an_encoder_of_images(model_type, tmp_path, verify):
    config = with_vision(model_type)
    config.text_config.vocab_size = 256
    save_random_model(config, tmp_path / "model")
    _, report = verify(tmp_path / "model", "--max_tokens", 0)
    assert list(report["stage_errors"]) == ["embedding", "layer 0", "layer 1", "head"]
    assert report["worst_stage"] is None


def test_the_figures_are_those_of_two_models_in_transformers(tiny_llama, tmp_path, verify):
    model = spoiled(tiny_llama, tmp_path / "model", "model.layers.1.mlp.down_proj.weight")
    text, report = verify(model, "--reference", tiny_llama, "--max_tokens", 0, exit_code=3)

    ours, theirs = (
        torch.cat([oracle_logits(oracle, ids[:-1]) for ids in PROMPTS]).log_softmax(1)
        for oracle in map(load_oracle, (model, tiny_llama))
    )
    following = torch.tensor([token for ids in PROMPTS for token in ids[1:]])
    agrees = ours.argmax(1) == theirs.argmax(1)
    expected = {
        "top1_agreement": agrees.float().mean(),
        "mean_kl": torch.nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True),
        "perplexity": torch.nn.functional.nll_loss(ours, following).exp(),
        "reference_perplexity": torch.nn.functional.nll_loss(theirs, following).exp(),
    }
    assert {key: report[key] for key in expected} == pytest.approx(
        {key: float(value) for key, value in expected.items()}, rel=1e-3
    )
    assert report["first_divergence"]["position"] == agrees.tolist().index(False) + 1
    assert "FAILED: top-1 agreement is below" in text


@pytest.mark.parametrize("backend", ["transformers", "stoker"])
@pytest.mark.parametrize(
    ("tensor", "stage"),
    [
        ("model.embed_tokens.weight", "embedding"),
        ("model.layers.0.self_attn.k_proj.weight", "layer 0"),
        ("model.layers.1.mlp.up_proj.weight", "layer 1"),
        ("lm_head.weight", "head"),
    ],
)
def test_only_the_spoiled_stage_is_blamed(tiny_llama, tmp_path, verify, backend, tensor, stage):
    model = spoiled(tiny_llama, tmp_path / "model", tensor)
    flags = ("--reference", tiny_llama, "--reference_backend", backend, "--max_kl", 0)
    text, report = verify(model, *flags, exit_code=3)
    assert [name for name, x in report["stage_errors"].items() if x > 1e-4] == [stage]
    assert f"Error enters at   {stage}" in text


def test_each_threshold_decides_alone(byte_llama, verify):
    loose = (
        "--quantization",
        "int4_wo",
        "--min_top1",
        0,
        "--max_kl",
        9,
        "--max_perplexity_rise",
        9,
    )
    assert verify(byte_llama, *loose)[1]["failures"] == []
    for flag, value in [("--min-top1", 1), ("--max-kl", 1e-4)]:
        (failure,) = verify(byte_llama, *loose, flag, value, exit_code=3)[1]["failures"]
        assert flag in failure


def test_an_engine_as_the_reference_keeps_its_own_dtype_and_context(tiny_llama, tmp_path, verify):
    engine = tmp_path / "engine"
    flags = ("--dtype", "float32", "--max_seq_len", 32, "--device", "cpu")
    stoker("build", "--model_dir", tiny_llama, "--output_dir", engine, *flags)
    flags = ("--dtype", "bfloat16", "--max_tokens", 2)
    _, report = verify(tiny_llama, "--reference", engine, *flags)
    assert "bfloat16" in report["model_runs_on"] and "float32" in report["reference_runs_on"]
    assert report["num_generated"] == 2 * 3  # In windows of 29 tokens, less one that is too short.
    limits = ("--max_seq_len", 32, "--kv_cache_max_tokens", 32)
    assert verify(tiny_llama, "--reference_backend", "stoker", *limits)[1]["top1_agreement"] == 1


def test_a_model_that_gives_nans_fails(tiny_llama, tmp_path, verify):
    model = edited_copy(tiny_llama, tmp_path / "model")
    edit_weights(model, lambda t: t["model.layers.1.mlp.up_proj.weight"].fill_(math.nan))
    _, report = verify(model, "--reference", tiny_llama, "--min_top1", 0, exit_code=3)
    assert (report["worst_stage"], len(report["failures"])) == ("layer 1", 2)


def test_references_that_cannot_serve_are_refused(tiny_llama, tmp_path, verify):
    other = edited_copy(tiny_llama, tmp_path / "other")
    edit_json(other / "config.json", vocab_size=1000)
    with pytest.raises(ModelError, match="256 tokens and the reference 1,000"):
        verify(tiny_llama, "--reference", other)
    stoker(
        "build", "--checkpoint_dir", tiny_llama, "--output_dir", tmp_path / "e", "--device", "cpu"
    )
    with pytest.raises(ConfigError, match="as --reference"):
        verify(tmp_path / "e")
    with pytest.raises(ServerError, match="`echo` together with `logprobs`"):
        remote._read_logprobs(b'{"choices": [{"text": "a", "logprobs": null}]}', 5, "url")
