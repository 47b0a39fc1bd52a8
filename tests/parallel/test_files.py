"""Checkpoints and engines with a file for each rank, read as they were written or otherwise."""

import json
import logging
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from stoker.checkpoint.manifest import MANIFEST
from stoker.core.errors import ConfigError, ModelError
from stoker.engine.startup import start_engine
from tests.support import families
from tests.support.commands import IDS, error, logits_of, stoker
from tests.support.folders import edit_weights
from tests.support.ranks import on_cpu, ranks_logits


def write(command, model, output, flags=""):
    stoker(command, "--model_dir", model, "--output_dir", output, "--device", "cpu", *flags.split())
    return output


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama-one-kv-head", "--quantization fp8 --kv_cache_dtype fp8"),
        ("llama-biases", "--quantization int4_wo"),
        ("gpt2", ""),
    ],
)
def test_an_engine_runs_in_its_own_layout_and_in_any_other(name, flags, tmp_path):
    model = families.save_calm_model(name, tmp_path / "model")
    expected = logits_of(write("build", model, tmp_path / "whole", flags))
    engine = write("build", model, tmp_path / "engine", f"{flags} --tp_size 2 --pp_size 2")
    assert sorted(path.name for path in engine.glob("rank*")) == [f"rank{i}" for i in range(4)]
    assert error(ranks_logits(on_cpu(engine), IDS), expected) < 2e-3
    assert error(ranks_logits(on_cpu(engine, tensor_parallel_size=2), IDS), expected) < 2e-3
    assert error(logits_of(write("build", engine, engine, "--tp_size 1")), expected) < 1e-5
    assert json.loads((engine / MANIFEST).read_text())["format_version"] == 1


def test_the_log_says_when_ranks_are_not_as_the_user_may_think(tiny_llama, tmp_path, caplog):
    caplog.set_level(logging.INFO, "stoker")
    engine = write("build", tiny_llama, tmp_path, "--tp_size 2")
    start_engine(on_cpu(engine, tensor_parallel_size=1)).close()
    assert "built for --tp-size 2, and runs with --tp-size 1." in caplog.text
    start_engine(on_cpu(tiny_llama, enable_attention_dp=True)).close()
    assert "--enable-attention-dp makes no difference on one rank" in caplog.text


def test_a_rank_opens_only_its_own_folder(tiny_llama, tmp_path):
    from stoker.parallel.share import lone_share
    from stoker.worker.startup import load_worker

    engine = write("build", tiny_llama, tmp_path, "--tp_size 2")
    edit_weights(engine / "rank1", lambda tensors: tensors["lm_head.weight"].add_(1))
    load_worker(on_cpu(engine), share=lone_share(on_cpu(engine)))
    with pytest.raises(ModelError, match=r"rank1/model\.safetensors has changed"):
        ranks_logits(on_cpu(engine), IDS)


@pytest.mark.parametrize(
    "flags",
    [
        "--use_fp8",
        "--smoothquant 0.5 --per_token",
        "--use_weight_only --weight_only_precision int4_awq --group_size 32",
    ],
)
def test_a_converted_checkpoint_is_the_same_model_however_it_is_split(byte_llama, tmp_path, flags):
    flags, tp_size = f"{flags} --calib_size 2 --calib_max_seq_length 16", 2 if "awq" in flags else 4
    whole = write("convert", byte_llama, tmp_path / "whole", flags)
    split = write(
        "convert", byte_llama, tmp_path / "split", f"{flags} --tp_size {tp_size} --pp_size 2"
    )
    assert torch.equal(logits_of(split), logits_of(whole))


@pytest.mark.parametrize("qformat", ["fp8", "fp8_pc_pt", "int8_sq", "nvfp4"])
def test_a_quantized_folder_converts_to_a_file_for_each_rank(byte_llama, tmp_path, qformat):
    flags = f"--qformat {qformat} --tp_size 2 --calib_size 1 --calib_max_seq_length 16"
    folder = write("quantize", byte_llama, tmp_path / "folder", flags)
    split = write("convert", folder, tmp_path / "split")
    assert sorted(path.stem for path in split.glob("*.safetensors")) == ["rank0", "rank1"]
    assert torch.equal(logits_of(split), logits_of(folder))


@pytest.mark.parametrize(
    ("name", "cause"),
    [("autoawq", "zero points"), ("modelopt-awq", "scaled inputs")],
)
def test_what_tensorrt_llms_format_would_change_is_refused(name, cause, tmp_path):
    with pytest.raises(ConfigError, match=f"{cause}, which Stoker cannot write"):
        write("convert", Path(__file__).parents[1] / "checkpoint/published" / name, tmp_path)


def test_converted_ranks_hold_what_tensorrt_llms_do(tiny_llama, tmp_path):
    write("convert", tiny_llama, tmp_path, "--dtype float32 --tp_size 4 --pp_size 2")
    stored, last = (
        load_file(tiny_llama / "model.safetensors"),
        load_file(tmp_path / "rank7.safetensors"),
    )
    q, k, v, o = (stored[f"model.layers.1.self_attn.{x}_proj.weight"] for x in "qkvo")
    assert last["transformer.layers.0.attention.qkv.weight"].equal(
        torch.cat([q[48:], k[16:], v[16:]])
    )
    assert last["transformer.layers.0.attention.dense.weight"].equal(o[:, 48:])
    assert last["lm_head.weight"].equal(stored["lm_head.weight"][192:])
    assert "transformer.vocab_embedding.weight" not in last
    stoker("build", "--checkpoint_dir", tmp_path, "--output_dir", tmp_path / "e", "--device", "cpu")
    assert json.loads((tmp_path / "e" / MANIFEST).read_text())["layout"] == {
        "tp_size": 4,
        "pp_size": 2,
    }
