import json
import logging
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from stoker import LLM, KvCacheConfig, StokerError
from stoker.checkpoint.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    SIGNATURE,
    _hashed_ahead,
    hash_ahead,
)
from stoker.core.errors import ConfigError, ModelError
from stoker.tools.build import run
from tests.support.commands import error, logits_of, stoker, write_keys
from tests.support.folders import edit_json

KEPT = Path(__file__).with_name("kept")
WEIGHTS = "rank0/model.safetensors"


def build(model, output, *flags):
    places = ("--checkpoint_dir", model, "--output_dir", output, "--device", "cpu")
    stoker("build", *places, *flags)
    return output


@pytest.fixture
def signed(byte_llama, tmp_path):
    private, public = write_keys(tmp_path)
    return build(byte_llama, tmp_path / "engine", "--sign-key", private), public


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_engines_of_every_format_version_still_open(version):
    """Never rebuild these. A new format version adds a folder."""
    folder = KEPT / f"version-{version}"
    expected = load_file(folder / "logits.safetensors")
    for name in expected.keys() - {"ids"}:
        logits = logits_of(folder / name, expected["ids"].tolist(), verify_key=folder / "key.pub")
        assert error(logits, expected[name]) < (0.03 if "8" in name else 1e-4)


@pytest.mark.parametrize("quantization", [None, "fp8", "nvfp4"])
def test_an_engine_is_the_model_as_it_would_have_loaded(byte_llama, tmp_path, quantization):
    flags = ["--quantization", quantization, "--kv_cache_dtype", "fp8"] if quantization else []
    engine = build(byte_llama, tmp_path / "engine", *flags)
    cache = "fp8" if quantization else "auto"
    expected = logits_of(byte_llama, quantization=quantization, kv_cache_dtype=cache)
    assert torch.equal(logits_of(engine), expected)
    assert torch.equal(logits_of(build(engine, engine)), expected)


def test_limits_are_defaults_that_can_be_raised(byte_llama, tmp_path):
    limits = "--max_batch_size 3 --max_num_tokens 20 --max_input_len 70 --max_output_len 30"
    build(byte_llama, tmp_path, *limits.split(), "--tokens_per_block", 8, "--dtype", "bfloat16")

    def started(**settings):
        with LLM(tmp_path, device="cpu", **settings) as llm:
            x = llm.info.capacity
            return x.max_batch_size, x.max_num_tokens, x.max_seq_len, x.page_size, llm.info.dtype

    assert started() == (3, 20, 100, 8, "bfloat16")
    pages = KvCacheConfig(tokens_per_block=16)
    raised = started(max_batch_size=40, max_seq_len=500, kv_cache_config=pages, dtype="float32")
    assert raised == (40, 40, 500, 16, "float32")


FLAGS = """
    --max_beam_width 4 --max_input_len 64 --opt_num_tokens 8 --kv_cache_type paged --paged_kv_cache
    --gemm_plugin fp16 --gpt_attention_plugin fp8 --moe_plugin auto --nccl_plugin disable
    --lora_plugin bf16 --gemm_swiglu_plugin fp8 --low_latency_gemm_plugin fp8 --context_fmha enable
    --use_paged_context_fmha enable --use_fp8_context_fmha disable --remove_input_padding
    --use_fused_mlp=enable --reduce_fusion enable --user_buffer enable --norm_quant_fusion enable
    --multiple_profiles enable --speculative_decoding_mode draft_target --max_draft_len 5
    --lora_ckpt_source hf --lora_target_modules attn_q attn_k --max_lora_rank 8
    --logits_dtype float32 --gather_context_logits --gather_generation_logits
    --gather_all_token_logits --workers 2 --input_timing_cache a --output_timing_cache b
    --profiling_verbosity detailed --strip_plan --weight_sparsity --enable_kv_cache_reuse
    --kv_cache_free_gpu_mem_fraction 0.8 --use-inflight-batching --multi_block_mode enable
    --enable_xqa enable --lookup_plugin float16 --strongly_typed --medusa_num_heads 4
"""


def test_every_flag_of_trtllm_build_is_taken_and_reported_once(byte_llama, tmp_path, caplog):
    quiet = "--tp_size 1 --pp_size 1 --streamingllm disable --fast_build --log_level info --use_fp8"
    with caplog.at_level(logging.INFO):
        build(byte_llama, tmp_path, *FLAGS.split(), *quiet.split())
    words = caplog.text.replace(",", " ").replace(":", " ").replace("_", "-").split()
    for flag in (word for word in FLAGS.split() if word.startswith("--")):
        assert words.count(flag.partition("=")[0].replace("_", "-")) == 1, flag
    assert "--remove_input_padding" in next(x for x in caplog.messages if "always on" in x)
    assert json.loads((tmp_path / MANIFEST).read_text())["quantization"] == "fp8"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--cp_size 2", "--cp_size cannot be honoured"),
        ("--tp_size 3", "The nearest layout that can is --tp-size 2"),
        ("--streamingllm enable", "--streamingllm cannot be honoured"),
        ("--weight_streaming", "--weight_streaming cannot be honoured"),
        ("--lora_dir a", "--lora_dir cannot be honoured"),
        ("--gemm_plugin flaot16", "--gemm_plugin must be one of"),
        ("--max_seq_len 9999", "context is 512"),
        ("--sign-key missing.pem", "missing.pem"),
    ],
)
def test_flags_that_cannot_be_honoured(byte_llama, tmp_path, flags, message):
    with pytest.raises(ConfigError, match=message):
        build(byte_llama, tmp_path / "engine", *flags.split())
    assert list(tmp_path.iterdir()) == []


def test_a_misspelled_flag_gets_a_suggestion():
    assert "--gemm_plugin?" in stoker(
        "build", "--model_dir", "m", "--gem_plugin", "auto", exit_code=2
    )


def test_settings_files_and_a_dry_run(byte_llama, tmp_path, caplog):
    plugins = {"tokens_per_block": 16, "context_fmha": True, "mamba_conv1d_plugin": "auto"}
    edit_json(tmp_path / "b.json", max_batch_size=5, max_seq_len=64, plugin_config=plugins)
    flags = ["--model_config", byte_llama / "config.json", "--build_config", tmp_path / "b.json"]
    flags += ["--max_batch_size", 7, "--output_dir", tmp_path / "engine", "--device", "cpu"]
    stoker("build", *flags, "--dry_run")
    assert not (tmp_path / "engine").exists()
    stoker("build", *flags)
    defaults = json.loads((tmp_path / "engine" / MANIFEST).read_text())["defaults"]
    assert defaults == {"max_batch_size": 7, "max_seq_len": 64, "tokens_per_block": 16}
    assert "mamba_conv1d_plugin" in caplog.text
    assert "weights are random" in caplog.text
    for wrong, cause in [
        (("--sign_key", tmp_path / "absent.pem"), "absent.pem"),
        (("--tokenizer", tmp_path / "absent"), "absent"),
        (("--output_dir", tmp_path), "already holds files"),
    ]:
        with pytest.raises(StokerError, match=cause):
            stoker("build", *flags, *wrong, "--dry_run")


def test_another_tokenizer_leaves_the_settings_for_images(byte_llama, tmp_path):
    model = shutil.copytree(byte_llama, tmp_path / "model")
    edit_json(model / "preprocessor_config.json", max_pixels=784)
    flags = ("--tokenizer", byte_llama, "--device", "cpu")
    stoker("build", "--model_dir", model, "--output_dir", tmp_path / "engine", *flags)
    assert "784" in (tmp_path / "engine/preprocessor_config.json").read_text()


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip(path):
    data = bytearray(path.read_bytes())
    data[-2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (WEIGHTS, cut, "is cut short"),
        (WEIGHTS, flip, "has changed"),
        (WEIGHTS, Path.unlink, "is missing"),
        ("tokenizer.json", cut, "is cut short"),
        ("config.json", flip, "has changed"),
        (MANIFEST, cut, "is not valid JSON"),
        (MANIFEST, Path.unlink, "is missing"),
        (MANIFEST, lambda path: edit_json(path, format_version=99), "has format version 99"),
        (MANIFEST, lambda path: edit_json(path, layers={"lm_head": 3}), "is damaged"),
    ],
)
def test_damage_names_the_file(byte_llama, tmp_path, name, damage, message):
    damage(build(byte_llama, tmp_path) / name)
    with pytest.raises(ModelError, match=f"{name} {message}"):
        LLM(tmp_path, device="cpu")


def test_a_failed_build_keeps_the_old_engine_and_other_files_are_never_lost(
    byte_llama, tmp_path, monkeypatch
):
    engine = build(byte_llama, tmp_path / "engine")
    before = logits_of(engine)
    (engine / "notes.txt").write_text("mine")
    with pytest.raises(ConfigError, match="would be lost"):
        build(byte_llama, engine)
    (engine / "notes.txt").unlink()

    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(run, "seal", fill_the_disk)
    with pytest.raises(ConfigError, match="No space left"):
        build(byte_llama, engine, "--quantization", "mxfp4")
    assert list(tmp_path.iterdir()) == [engine]
    assert torch.equal(logits_of(engine), before)


def test_building_into_the_working_folder_keeps_that_folder(byte_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        build(byte_llama, ".")
    assert torch.equal(logits_of("."), logits_of(byte_llama))


def rehash(engine):
    """As someone would who knows the format, but lacks the key."""
    manifest = json.loads((engine / MANIFEST).read_text())
    manifest["files"].pop("tokenizer.json")
    (engine / MANIFEST).write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda engine: (engine / SIGNATURE).unlink(), "is not signed"),
        (lambda engine: flip(engine / SIGNATURE), "does not match"),
        (rehash, "does not match"),
        (lambda engine: flip(engine / WEIGHTS), "has changed"),
        (lambda engine: (engine / "chat_template.jinja").write_text("{% x"), "when it was signed"),
        (lambda engine: shutil.rmtree(engine) or engine.mkdir(), "is not an engine"),
    ],
)
def test_a_key_refuses_what_was_altered(signed, alter, message):
    engine, public = signed
    alter(engine)
    with pytest.raises(ModelError, match=message):
        LLM(engine, device="cpu", verify_key=public)
    with pytest.raises(ModelError, match=message):
        stoker("inspect", engine, "--verify-key", public)


def test_replacing_a_signed_engine_without_its_key_is_reported(signed, byte_llama, caplog):
    build(byte_llama, signed[0])
    assert "The engine that this replaces was signed" in caplog.text


def test_a_server_starts_no_process_for_an_engine_with_another_key(signed, tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.server.supervisor.serve_model", pytest.fail)
    with pytest.raises(ModelError, match="another key"):
        stoker("serve", signed[0], "--verify-key", write_keys(tmp_path, "other")[1])


def test_keys_as_people_keep_them(byte_llama, tmp_path, monkeypatch):
    private, public = write_keys(tmp_path, password=b"secret")
    with pytest.raises(ConfigError, match="STOKER_KEY_PASSWORD"):
        build(byte_llama, tmp_path / "engine", "--sign-key", private)
    with pytest.raises(ConfigError, match="not a private Ed25519 key"):
        build(byte_llama, tmp_path / "engine", "--sign-key", public)
    monkeypatch.setenv("STOKER_KEY_PASSWORD", "secret")
    engine = build(byte_llama, tmp_path / "engine", "--sign-key", private)
    (engine / ".DS_Store").touch()
    public.write_text("  " + public.read_text().replace("\n", "\r\n  "), encoding="utf-16")
    assert "verified" in stoker("inspect", engine, "--verify-key", public)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs OpenSSL")
def test_openssl_makes_the_keys_and_checks_the_signature(byte_llama, tmp_path):
    def openssl(command):
        subprocess.run(["openssl", *command.split()], cwd=tmp_path, check=True, capture_output=True)

    openssl("genpkey -algorithm ed25519 -out key.pem")
    openssl("pkey -in key.pem -pubout -out key.pub")
    engine = build(byte_llama, tmp_path / "e", "--sign-key", tmp_path / "key.pem")
    openssl(f"pkeyutl -verify -pubin -inkey key.pub -rawin -in e/{MANIFEST} -sigfile e/{SIGNATURE}")
    assert "verified" in stoker("inspect", engine, "--verify-key", tmp_path / "key.pub")


def test_inspect_shows_sizes_formats_fusions_and_kernels(byte_llama, tmp_path):
    build(byte_llama, tmp_path, "--quantization", "int4_wo", "--kv_cache_dtype", "int8")
    text = " ".join(stoker("inspect", tmp_path, "--device", "cpu").split())
    weights = load_file(byte_llama / "model.safetensors").values()
    for fact in (
        f"Parameters {sum(x.numel() for x in weights):,}",
        "KV cache int8, 128 bytes a token",
        "mlp_out 2 64 x 128",
        "int4 weights in groups of 128 with zero points",
        "q_proj + k_proj + v_proj as one matrix",
        "Signature none",
    ):
        assert fact in text
    pytest.importorskip("tests.support.kernels")
    text = " ".join(stoker("inspect", tmp_path, "--gpu", "h100").split())
    assert all(x in text for x in ("qkv 1 packed-gemv", "qkv 2048 widened", "RoPE, cache write"))


def test_weights_that_change_after_an_early_hash_are_still_refused(byte_llama, tmp_path):
    engine = build(byte_llama, tmp_path / "engine")
    hash_ahead(str(engine))
    logits_of(engine)
    assert not _hashed_ahead
    hash_ahead(str(engine))
    ((path, (_, hashing)),) = _hashed_ahead.items()
    hashing.result()
    path.write_bytes(path.read_bytes()[:-4] + b"spot")
    with pytest.raises(ModelError, match="has changed since it was built"):
        logits_of(engine)
