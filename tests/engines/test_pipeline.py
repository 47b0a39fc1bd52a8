"""What TensorRT-LLM's guides have their readers type, from a model to an answer over HTTP."""

import json

from stoker import LLM, SamplingParams
from tests.support.commands import stoker
from tests.support.servers import Server

PROMPT = "Once upon a time"


def test_convert_quantize_build_serve_and_verify(byte_llama, tmp_path):
    checkpoint, quantized, engine = (tmp_path / name for name in ("checkpoint", "int4", "engine"))
    commands = [
        f"convert --model_dir {byte_llama} --output_dir {checkpoint} --dtype float16 --tp_size 1 "
        "--int8_kv_cache --calib_size 2",
        f"quantize --model_dir {checkpoint} --output_dir {quantized} --dtype float16 "
        "--qformat int4_awq --awq_block_size 64 --calib_size 4",
        f"build --checkpoint_dir {quantized} --output_dir {engine} --gemm_plugin auto "
        "--max_batch_size 4 --max_input_len 128 --max_seq_len 256 --remove_input_padding enable",
    ]
    for command in commands:
        stoker(*command.split(), "--device", "cpu")
    with LLM(quantized, device="cpu") as llm:
        (expected,) = llm.generate(PROMPT, SamplingParams(max_tokens=8), use_tqdm=False).outputs

    def verify(model, reference, *flags, exit_code=0):
        report = tmp_path / "report.json"
        flags += ("--device", "cpu", "--window", 200, "--max_tokens", 0, "--report_json", report)
        prompts = tmp_path / "prompts.txt"
        prompts.write_text("The quick brown fox jumps over the lazy dog in Zürich.", "utf-8")
        stoker(
            "verify",
            model,
            "--reference",
            reference,
            "--prompts",
            prompts,
            *flags,
            exit_code=exit_code,
        )
        return json.loads(report.read_text())

    with Server(engine, "--device", "cpu", "--max_batch_size", "8") as server:
        request = {"model": str(engine), "prompt": PROMPT, "max_tokens": 8, "temperature": 0}
        answer = json.loads(server.fetch("/v1/completions", request)[2])
        assert answer["choices"][0]["text"] == expected.text
        assert "int4_awq layers" in server.log
        assert "The int8 KV cache" in server.log
        assert "the context is 256 tokens" in server.log

        same = verify(quantized, server.url)
        assert (same["top1_agreement"], same["kl_is_lower_bound"]) == (1, True)
        assert same["mean_kl"] < 1e-4
        remote = verify(byte_llama, server.url, "--max_kl", 1e-4, exit_code=3)
    local = verify(byte_llama, engine, "--max_kl", 1e-4, exit_code=3)
    assert remote["top1_agreement"] == local["top1_agreement"] < 1
    assert 0.2 * local["mean_kl"] < remote["mean_kl"] < local["mean_kl"]
    assert abs(remote["perplexity_rise"] - local["perplexity_rise"]) < 1e-3
