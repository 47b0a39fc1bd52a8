import json
import logging
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from stoker import LLM
from stoker.checkpoint import writing
from stoker.checkpoint.model import open_model
from stoker.checkpoint.stored_layer import StoredLayer
from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError, ModelError
from stoker.core.schemes import SCHEMES, Scheme
from stoker.ops.numbers import real_weights, round_matrix, steps_of
from stoker.ops.operands import Norm
from stoker.tools.quantize import gptq, smoothing
from stoker.tools.quantize.calibration_text import calibration_rows
from stoker.tools.quantize.quantizer import Quantizer
from stoker.tools.quantize.recipe import CalibrationText, recipe_for
from stoker.tools.quantize.run import quantize_model
from stoker.worker.blueprint import read_blueprint
from tests.support.commands import BRIEF_CALIBRATION, error, logits_of, stoker
from tests.support.families import CONFIGS, save_random_model
from tests.support.folders import edit_weights, edited_copy

TEXT = CalibrationText(num_rows=32, row_length=64)
PROSE = list(b"Nothing here was seen in calibration, but it is the same kind of text.")


def quantize(model, output, *flags):
    stoker("quantize", "--model_dir", model, "--output_dir", output, "--device", "cpu", *flags)
    return output


def error_of(model, recipe, output):
    quantize_model(EngineConfig(model=model, device="cpu"), recipe, TEXT, output)
    ids = [byte - 33 if byte > 32 else 220 for byte in PROSE]
    return error(logits_of(output, ids), logits_of(model, ids))


@pytest.mark.parametrize("qformat", SCHEMES)
def test_each_format_loads_under_its_name(byte_llama, tmp_path, qformat):
    quantize(byte_llama, tmp_path, "--qformat", qformat, *BRIEF_CALIBRATION)
    most = 0.07 if SCHEMES[qformat].bits == 8 else 0.2
    assert 1e-3 < error(logits_of(tmp_path), logits_of(byte_llama)) < most
    with LLM(tmp_path, device="cpu") as llm:
        assert llm.info.quantization == qformat


@pytest.mark.parametrize("qformat", ["int4_awq", "int4_gptq", "int8_sq"])
def test_each_algorithm_beats_plain_rounding(byte_llama, tmp_path, qformat):
    recipe = recipe_for(qformat, 32)
    plain = error_of(byte_llama, replace(recipe, method="nearest"), tmp_path / "plain")
    assert error_of(byte_llama, recipe, tmp_path / "searched") < 0.5 * plain


@pytest.mark.parametrize("qformat", ["fp8", "fp8_block", "int8_wo", "int4_wo", "nvfp4", "mxfp4"])
def test_every_written_layer_is_near_its_own_weights(byte_llama, tmp_path, qformat):
    """Layers that are quantized as one are stored apart, and here they differ in size."""

    def enlarge(tensors):
        for name, weight in tensors.items():
            weight *= 3 if "up_proj" in name or "v_proj" in name else 1

    model = edited_copy(byte_llama, tmp_path / "model")
    edit_weights(model, enlarge)
    stored = open_model(
        str(quantize(model, tmp_path / "out", "--qformat", qformat, *BRIEF_CALIBRATION))
    )
    weights = stored.open_weights()
    for name, original in load_file(model / "model.safetensors").items():
        if "proj" in name:
            layer = StoredLayer(
                weights, name.removesuffix(".weight"), *original.shape, original.device
            )
            written = real_weights(stored.quantization.read(layer))
            assert error(written, original) < (0.03 if "8" in qformat else 0.13), name


def test_gptq_equals_the_papers_update_of_one_column_at_a_time():
    torch.manual_seed(0)
    weight, x = torch.randn(8, 160), torch.randn(400, 160) @ torch.randn(160, 160)
    products = gptq.damped(x.T @ x, 400)
    matrix = round_matrix(weight, Scheme("int4", 32))
    steps = steps_of(matrix).double().repeat_interleave(32, 1)
    gptq.compensate(weight, products, matrix)

    left, inverse = weight.double(), products.double().inverse()
    for k in products.diagonal().argsort(descending=True):
        rounded = (left[:, k] / steps[:, k]).round().clamp(-8, 7) * steps[:, k]
        left -= (left[:, k] - rounded)[:, None] * inverse[k] / inverse[k, k]
        inverse -= inverse[:, k, None] * inverse[k] / inverse[k, k]
    torch.testing.assert_close(real_weights(matrix), left.float(), atol=1e-4, rtol=0)


def random_model(name, folder):
    """And a file of token ids to go with it."""
    save_random_model(CONFIGS[name], folder / "model")
    (folder / "ids.jsonl").write_text(json.dumps({"input_ids": list(range(100))}))
    return folder / "model", folder / "ids.jsonl"


FAMILIES = ["llama-biases", "neox-parallel", "gpt2", "gemma2", "phi3", "gptj", "falcon-40b"]


@pytest.mark.parametrize("name", FAMILIES)
def test_smoothing_and_writing_change_no_familys_function(name, tmp_path, monkeypatch):
    """Nothing is rounded here, so transformers must find the original in what is written."""
    model, ids = random_model(name, tmp_path)
    monkeypatch.setattr(Quantizer, "_scheme_for", lambda *_: None)
    flags = ("--qformat", "int8_sq", "--dtype", "float32", "--calib_dataset", ids)
    smoothed = quantize(model, tmp_path / "smoothed", *flags)
    stoker("build", "--model_dir", smoothed, "--output_dir", tmp_path / "engine", "--device", "cpu")
    flags = ("--prompts", ids, "--max_tokens", 0, "--max_kl", 1e-6, "--dtype", "float32")
    for ours, theirs in [(model, smoothed), (tmp_path / "engine", model)]:
        report = stoker("verify", ours, "--reference", theirs, "--device", "cpu", *flags)
    assert "Top-1 agreement   100.00%" in report


@pytest.mark.parametrize("name", ["neox-tied-no-bias", "gpt2-unscaled"])
def test_reordered_transposed_and_tied_layers_are_quantized_too(name, tmp_path):
    model, ids = random_model(name, tmp_path)
    for qformat in ("int8_wo", "int8_sq"):
        flags = ("--qformat", qformat, "--calib_dataset", ids, "--quantize_lm_head")
        folder = quantize(model, tmp_path / qformat, *flags)
        logits = logits_of(folder)
        assert 1e-3 < error(logits, logits_of(model)) < 0.15
        stoker("build", "--model_dir", folder, "--output_dir", tmp_path / "e", "--device", "cpu")
        assert torch.equal(logits_of(tmp_path / "e"), logits)


def test_a_norm_with_an_offset_takes_only_factors_that_16_bits_can_hold():
    norm, factors = Norm(torch.tensor([1.0, 3.0, 0.0]), 1e-6, offset=1), torch.tensor([150, 0.3, 9])
    fitted = smoothing._storable(norm, torch.bfloat16, factors)
    stored = (norm.weight / fitted - 1).bfloat16().float() + 1
    torch.testing.assert_close(stored * fitted, norm.weight)
    torch.testing.assert_close(fitted[:2], factors[:2], rtol=0.2, atol=0)


def test_a_calibrated_cache_travels_with_the_model(byte_llama, tmp_path):
    quantize(byte_llama, tmp_path, "--kv_cache_dtype", "int8", *BRIEF_CALIBRATION)
    with LLM(tmp_path, device="cpu") as llm:
        assert (llm.info.quantization, llm.info.kv_cache_dtype) == (None, "int8")
    exact = logits_of(byte_llama)
    assert error(logits_of(tmp_path, kv_cache_dtype="fp8"), exact) < 0.01
    assert error(logits_of(tmp_path), exact) < 0.004
    edit_weights(tmp_path, lambda t: [x.div_(16) for name, x in t.items() if "v_scale" in name])
    assert error(logits_of(tmp_path), exact) > 0.05


def test_an_nvfp4_cache_is_declared_to_stoker_alone(byte_llama, tmp_path):
    quantize(byte_llama, tmp_path, "--kv_cache_dtype", "nvfp4", *BRIEF_CALIBRATION)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    with LLM(tmp_path, device="cpu") as llm:
        assert llm.info.kv_cache_dtype == "nvfp4"


def test_a_large_model_is_written_in_shards(byte_llama, tmp_path, monkeypatch):
    whole = quantize(byte_llama, tmp_path / "whole", "--qformat", "int4_wo")
    monkeypatch.setattr(writing, "_SHARD_BYTES", 1000)
    sharded = quantize(byte_llama, tmp_path / "sharded", "--qformat", "int4_wo")
    assert len(load_file(sharded / "model-00001-of-00004.safetensors")) == 1
    assert torch.equal(logits_of(sharded), logits_of(whole))


def rows_of(model, dataset, **settings):
    text = CalibrationText(dataset=dataset and str(dataset), **settings)
    return calibration_rows(text, read_blueprint(EngineConfig(model=model)))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "Zürich\nBern".encode()),
        ("a.txt", "Zürich\r\nBern\r\n".encode("utf-16")),
        ("a.jsonl", '\ufeff{"id": 1, "Text": "Zürich\\nBern"}\r\n\r\n'.encode()),
        ("a.jsonl", b'{"article": "Z\\u00fcrich\\nBern", "highlights": "x"}\n{"text": ""}'),
        ("a.json", '[\n {"text": "Zürich\\nBern"}\n]'.encode("utf-16")),
        ("a.csv", 'id;text\n1;"Zürich\nBern"\n'.encode()),
    ],
)
def test_calibration_files_as_people_save_them(byte_llama, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    (row,) = rows_of(byte_llama, tmp_path / name)
    assert len(row) == len("Zürich\nBern".encode())


def test_calib_size_and_seed_choose_the_rows(byte_llama):
    first, second = (rows_of(byte_llama, None, num_rows=5, row_length=40, seed=n) for n in (1, 2))
    assert list(map(len, first)) == [40] * 5
    assert first != second


def test_a_hub_data_set_is_streamed(byte_llama, monkeypatch):
    def load_dataset(name, subset, streaming):
        assert (name, subset, streaming) == ("abisee/cnn_dailymail", "3.0.0", True)
        return {"test": [], "train": iter(lambda: {"article": "endless"}, None)}

    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=load_dataset))
    assert len(rows_of(byte_llama, "cnn_dailymail", num_rows=3)) == 3
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(ConfigError, match=r"pip install .*\[datasets\]"):
        rows_of(byte_llama, "owner/name")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no text"),
        ('{"text": "a b"}\n{"text": ', "line 2: .*not valid JSON"),
        ('{"words": "a b"}', "line 1 has none of the keys"),
        ('{"text": 7}', "line 1: text must be"),
        ('{"input_ids": [1, 999]}', "outside the model's 256"),
    ],
)
def test_bad_calibration_files_name_the_line(byte_llama, tmp_path, content, message):
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises((ConfigError, ModelError), match=message):
        rows_of(byte_llama, tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("content", "message"),
    [("id,text\n1,Hello, world\n", "line 2: This row has 3 cells"), ("a,b\n", r"begins 'a,b'\.$")],
)
def test_a_bad_table_is_not_cut_short_and_names_no_flag(byte_llama, tmp_path, content, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(ConfigError, match=message):
        rows_of(byte_llama, tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--qformat", "int3"), "must be one of fp8"),
        (("--qformat", "int4_wo", "--awq_block_size", 48), "multiple of 32"),
        (("--qformat", "fp8", "--calib_dataset", "data/missing.txt"), "neither a file nor"),
        (("--tp_size", 3), "--tp-size 3 cannot work"),
        (("--autoq_format", "fp8,int4_awq"), "--autoq_format cannot be honoured"),
    ],
)
def test_refusals_leave_nothing_behind(byte_llama, tmp_path, flags, message):
    with pytest.raises(ConfigError, match=message):
        quantize(byte_llama, tmp_path / "out", *flags)
    assert list(tmp_path.iterdir()) == []


def test_a_failure_halfway_leaves_nothing_and_no_folder_is_overwritten(byte_llama, tmp_path):
    model = edited_copy(byte_llama, tmp_path / "model")
    edit_weights(model, lambda t: t["model.layers.1.mlp.up_proj.weight"].fill_(torch.nan))
    with pytest.raises(ModelError, match=r"layers\.1\.mlp.* not finite"):
        quantize(model, tmp_path / "out", "--qformat", "int8_wo")
    with pytest.raises(ConfigError, match="already holds files"):
        quantize(model, model)
    assert list(tmp_path.iterdir()) == [model]


def test_flags_that_change_nothing_are_reported(byte_llama, tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        flags = ("--batch_size", 8, "--awq_block_size", 64, "--calib_size", 3, "--tp_size", 1)
        quantize(byte_llama, tmp_path, "--qformat", "int8_wo", *flags)
    assert all(x in caplog.text for x in ("--batch_size", "--awq-block-size", "no calibration"))
    with pytest.raises(ConfigError, match="already quantized as int8_wo"):
        quantize(tmp_path, tmp_path / "again", "--qformat", "fp8")
