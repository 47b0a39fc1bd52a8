"""`stoker plan` against what an H100 measured, and `stoker doctor`."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from stoker.cli.main import app
from stoker.core.layout import Layout
from stoker.tools.plan.shape import read_shape
from stoker.tools.plan.speed import CARDS, Replica
from tests.support.commands import stoker

ROOT = Path(__file__).parents[2]
LLAMA = ROOT / "benchmarks" / "configs" / "llama-3.1-8b"
LARGE = LLAMA.with_name("llama-3.1-70b")
MEASURED = {row["row"]: row for row in json.loads((ROOT / "docs/performance.json").read_text())}
FP8 = ("--quantization", "fp8", "--kv-cache-dtype", "fp8")
FORMATS = {"fp8": FP8, "untuned": FP8, "bf16": ()} | {
    name.partition("_")[0]: ("--quantization", name)
    for name in ("int4_awq", "int8_sq", "nvfp4", "mxfp4")
}


def plan(model, *flags):
    result = CliRunner().invoke(app, ["plan", str(model), "--json", *map(str, flags)])
    assert result.exit_code == 0, result.exception
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("row", "case", "figure"),
    [
        ("fp8-one-user", "one_user", "user_tokens_per_s"),
        ("fp8-first-token-128", "one_user", "first_token_ms"),
        ("fp8-128-128", "loaded", "output_tokens_per_s"),
        ("fp8-256-users", "loaded", "output_tokens_per_s"),
        ("int4-one-user", "one_user", "user_tokens_per_s"),
        ("int4-16-users", "loaded", "output_tokens_per_s"),
        ("int8-128-128", "loaded", "output_tokens_per_s"),
        # No constant comes from these.
        ("fp8-16-users", "loaded", "output_tokens_per_s"),
        ("bf16-16-users", "loaded", "output_tokens_per_s"),
        ("nvfp4-one-user", "one_user", "user_tokens_per_s"),
        ("mxfp4-one-user", "one_user", "user_tokens_per_s"),
        ("untuned-one-user", "one_user", "user_tokens_per_s"),
        ("untuned-128-128", "loaded", "output_tokens_per_s"),
        ("fp8-1000-1000", "loaded", "output_tokens_per_s"),
        ("fp8-2048-128", "loaded", "output_tokens_per_s"),
        ("fp8-one-user-32k", "one_user", "user_tokens_per_s"),
        ("fp8-first-token-2048", "one_user", "first_token_ms"),
        ("bf16-128-128", "loaded", "output_tokens_per_s"),
        ("bf16-one-user", "one_user", "user_tokens_per_s"),
    ],
)
def test_speeds_are_within_15_percent_of_the_measured(row, case, figure):
    input_len, output_len = MEASURED[row]["lengths"]
    flags = ["--input-len", input_len, "--output-len", output_len]
    group, count, *_ = row.split("-")
    flags += [*FORMATS[group], *("--concurrency", count) * row.endswith("users")]
    model = LLAMA.with_name(MEASURED[row]["setup"]["model"])
    expected = plan(model, *flags, "--free-gpu-memory-fraction", 0.95)[case][figure]
    print(row, f"{expected / MEASURED[row]['value'] - 1:+.1%}")
    assert expected == pytest.approx(MEASURED[row]["value"], rel=0.15)


@pytest.mark.parametrize(
    ("row", "flags"),
    [("qwen3-moe-one-user", FP8), ("mixtral-128-128", FP8), ("gpt-oss-1000-1000", ())],
)
def test_experts_are_within_5_percent_of_the_measured(row, flags):
    """At a run's mean batch, since each step has a large cost that few sequences must share."""
    measured = MEASURED[row]
    (input_len, output_len), result = measured["lengths"], measured["result"]
    batch_size = round(result["output_tokens"] / result["num_steps"])
    flags += ("--input-len", input_len, "--output-len", output_len, "--concurrency", batch_size)
    found = plan(LLAMA.with_name(measured["setup"]["model"]), *flags)["loaded"]
    expected = found["user_tokens_per_s"] * batch_size
    print(row, batch_size, f"{expected / measured['value'] - 1:+.1%}")
    assert expected == pytest.approx(measured["value"], rel=0.05)


def test_targets_set_the_batch_the_gpus_and_the_price():
    load = ("--requests-per-second", 100, "--gpu-price", 3.6, "--output-len", 100)
    free, held = plan(LLAMA, *load), plan(LLAMA, *load, "--min-user-tokens-per-second", 100)
    assert held["loaded"]["user_tokens_per_s"] >= 100 > free["loaded"]["user_tokens_per_s"]
    assert held["num_gpus"] > free["num_gpus"]
    assert held["dollars_per_million_output_tokens"] == pytest.approx(held["num_gpus"] / 10)
    assert held["command"].endswith(f"--max-batch-size {held['loaded']['concurrency']}")
    assert plan(LLAMA, "--max-first-token-ms", 1)["loaded"] is None


def test_default_lengths_shrink_to_a_short_context(tmp_path):
    config = json.loads((LLAMA / "config.json").read_text()) | {"rope_scaling": None}
    (tmp_path / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 512}))
    for flags in [(), ("--input-len", 500), ("--output-len", 500)]:
        assert plan(tmp_path, *flags)["kv_bytes_per_sequence"] == 512 * 2**17
    assert plan(LLAMA)["kv_bytes_per_sequence"] == 1280 * 2**17
    result = CliRunner().invoke(app, ["plan", str(tmp_path), "--input-len", "512"])
    assert "the model's context is 512" in str(result.exception)


def test_a_large_model_is_quantized_or_divided():
    few, exact = plan(LARGE, "--concurrency", 4), plan(LARGE, "--quantization", "none")
    assert few["num_params"] == pytest.approx(70.55e9, rel=0.001)
    assert (few["quantization"], few["fits"], few["gpus_per_replica"]) == ("fp8", True, 1)
    assert not exact["fits"] and exact["command"].endswith("70b --tp-size 4")
    busy = plan(LARGE, "--input-len", 4096, "--requests-per-second", 10, "--gpu-price", 3.6)
    assert busy["command"].endswith("--quantization fp8 --tp-size 2")
    assert 0 <= busy["num_gpus"] / 2 - 10 / busy["loaded"]["requests_per_s"] < 1
    assert busy["dollars_per_million_output_tokens"] == pytest.approx(busy["num_gpus"] / 2.56)
    assert plan(LARGE, "--min-user-tokens-per-second", 100)["tp_size"] == 4
    assert plan(LARGE, "--tp_size", 4)["quantization"] is None


def test_a_layout_is_one_that_the_model_allows(tmp_path):
    config = json.loads((LARGE / "config.json").read_text())
    config |= {"num_attention_heads": 60, "num_key_value_heads": 4, "head_dim": 128}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 240}))
    assert plan(tmp_path, "--quantization", "none")["command"].endswith("--tp-size 4 --pp-size 2")
    for size, message in ((8, "60 attention heads do not divide"), (1, "do not fit with")):
        result = CliRunner().invoke(app, ["plan", str(tmp_path), "--tp_size", str(size)])
        assert message in str(result.exception)


def test_a_slice_is_within_15_percent_of_the_measured():
    """The milliseconds are those in docs/parallel.md, which have no communication."""
    shape = read_shape(json.loads((LARGE / "config.json").read_text()))
    model = Replica(shape, CARDS["h100"], "fp8", 1, layout=Layout(4))
    seconds = {rows: model.decode_seconds(rows, 280) for rows in (1, 32, 128)}
    seconds[2048] = model.first_token_seconds(2048)
    for rows, measured in {1: 6.72, 32: 8.39, 128: 9.95, 2048: 64.7}.items():
        expected = 1e3 * (seconds[rows] - model.communication_seconds(rows))
        print("slice", rows, f"{expected / measured - 1:+.1%}")
        assert expected == pytest.approx(measured, rel=0.15)


def test_kv_is_sized_for_groups_latents_and_windows():
    config = json.loads((LLAMA / "config.json").read_text())
    assert read_shape(config).kv_values(1000) == 1000 * 32 * 2 * 8 * 128
    mla = {"architectures": ["DeepseekV3ForCausalLM"], "first_k_dense_replace": 32}
    mla |= {"n_routed_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    assert read_shape(config | mla).kv_values(1000) == 1000 * 32 * 576
    assert (read_shape(config).kv_copies(16), read_shape(config | mla).kv_copies(8)) == (2, 8)
    hybrid = read_shape(config | {"architectures": ["Qwen3_5ForCausalLM"], "head_dim": 256})
    assert hybrid.kv_values(1000) == 1000 * 8 * 2 * 8 * 256
    assert hybrid.state_bytes == 24 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)
    config["architectures"] = ["MistralForCausalLM"]
    mixed = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 16}
    assert read_shape(config | mixed).kv_values(1000) == 16 * (128 + 1000) * 2048
    assert read_shape(config | {"sliding_window": 128}).kv_values(1000) == 32 * 128 * 2048


def test_windows_make_room_for_more_long_sequences(tmp_path):
    config = json.loads((LLAMA / "config.json").read_text())
    config |= {"architectures": ["MistralForCausalLM"], "sliding_window": 1024}

    def count(num_windowed, length):
        kinds = ["sliding_attention"] * num_windowed + ["full_attention"] * (32 - num_windowed)
        (tmp_path / "config.json").write_text(json.dumps(config | {"layer_types": kinds}))
        return plan(tmp_path, "--input-len", length - 1, "--output-len", 1)["max_sequences"]

    # Seven eighths of the layers give a quarter of their pages to the rest.
    assert count(28, 8192) == pytest.approx(count(0, 8192) * (1 + 7 / 4), rel=0.03)
    assert count(28, 256) == pytest.approx(count(0, 256) * 3 / 4, rel=0.01)
    assert count(32, 8192) == pytest.approx(count(0, 17 * 64), rel=0.01)


def test_gpt_oss_has_only_its_experts_in_four_bits():
    assert plan(LLAMA.with_name("gpt-oss-20b"))["weight_bytes"] == pytest.approx(
        19.11e9 * 17 / 32 + 1.805e9 * 2, rel=0.001
    )


@pytest.mark.parametrize(
    ("folder", "format"),
    [
        ("engines/kept/version-1/fp8", "fp8"),
        ("engines/kept/version-1/nvfp4", "nvfp4"),
        ("checkpoint/published/tensorrt-llm-awq", "int4_awq"),
        ("checkpoint/published/gptq-8-bit", "int8_wo"),
        ("checkpoint/published/modelopt-w4a8", "w4a8_awq"),
        ("checkpoint/published/compressed-tensors-w8a8/config.json", "int8_sq"),
    ],
)
def test_every_kind_of_folder_is_planned_in_its_own_format(folder, format):
    found = plan(ROOT / "tests" / folder, "--input-len", 8, "--output-len", 8)
    assert found["quantization"] == format
    assert "--quantization" not in found["command"]


def test_the_command_lifts_an_engines_limits(byte_llama, tmp_path):
    limits = ("--max-batch-size", 4, "--max-seq-len", 32, "--kv-cache-dtype", "fp8", "--tp-size", 2)
    stoker("build", byte_llama, "--output-dir", tmp_path / "e", *limits)
    found = plan(tmp_path / "e", "--input-len", 40, "--output-len", 8, "--concurrency", 9)
    assert found["kv_cache_dtype"] == "fp8"
    flags = "--tp-size 1 --pp-size 1 --max-seq-len 48 --max-batch-size 9"
    assert found["command"] == f"stoker serve {tmp_path / 'e'} {flags}"


def test_doctor_runs_a_kernel_and_fails_for_a_missing_gpu():
    healthy = CliRunner().invoke(app, ["doctor", "--device", "cpu"])
    assert "ok       Test kernel" in healthy.stdout
    missing = CliRunner().invoke(app, ["doctor", "--device", "cuda:99"])
    assert missing.exit_code == 1 and "cuda:99 does not exist" in missing.stdout
