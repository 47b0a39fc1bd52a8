"""`stoker bench throughput` and `latency`, on a tiny model."""

import json

import pytest
from typer.testing import CliRunner

from stoker import LLM, ConfigError, KvCacheConfig
from stoker.cli.main import app
from stoker.tools.bench.in_process import measure
from stoker.tools.bench.workload import BenchRequest, random_id_requests, random_text_requests


@pytest.fixture(scope="module")
def llm(tiny_llama):
    kv_cache = KvCacheConfig(tokens_per_block=8)
    with LLM(tiny_llama, skip_tokenizer_init=True, kv_cache_config=kv_cache) as llm:
        yield llm


@pytest.mark.parametrize(("concurrency", "least_steps"), [(None, 10), (3, 20), (1, 60)])
def test_one_engine_serves_many_workloads(llm, concurrency, least_steps):
    result = measure(llm, random_id_requests(6, 20, 10, 256), concurrency=concurrency)
    assert (result.input_tokens, result.output_tokens, result.cached_tokens) == (120, 60, 0)
    assert least_steps <= result.num_steps < 2 * least_steps
    assert result.output_tokens_per_s == pytest.approx(60 / result.duration_s)


def test_cache_hits_are_reported(llm):
    requests = random_id_requests(1, 20, 1, 256) * 3
    result = measure(llm, requests, concurrency=1)
    assert (result.cached_tokens, result.user_tokens_per_s) == (32, None)


def test_workload_past_the_context_is_refused(llm):
    with pytest.raises(ConfigError, match="Request 2 needs 513"):
        measure(llm, [BenchRequest([1], 1), BenchRequest([1] * 500, 13)])


@pytest.mark.parametrize("concurrency", [None, 2])
def test_text_that_the_context_cuts_short_is_refused(pythia, concurrency):
    requests = [BenchRequest("one", 14), BenchRequest("one two three four five six", 11)]
    with LLM(pythia, max_seq_len=16) as llm, pytest.raises(ConfigError, match="Request 2 needs 17"):
        measure(llm, requests, concurrency=concurrency)


def test_a_workload_too_big_for_memory_is_refused():
    with pytest.raises(ConfigError, match="Lower --num-requests or --input-len"):
        random_id_requests(8192, 10**11, 1, 256)
    with pytest.raises(ConfigError, match="Lower --num-requests or --input-len"):
        random_text_requests(10**11, 128, 1)


def bench(tmp_path, *arguments):
    path = tmp_path / "report.json"
    done = CliRunner().invoke(app, ["bench", *map(str, arguments), "--report_json", str(path)])
    assert done.exit_code == 0, done.exception
    return done.stdout, json.loads(path.read_text())


def test_throughput_command(tiny_llama, tmp_path):
    flags = "--input_len 9 --output_len 4 --num_requests 5 --temperature 0.8 --load_format dummy"
    output, report = bench(tmp_path, "throughput", tiny_llama, *flags.split())
    assert "5 requests of 9/4 tokens" in output and "Limit" in output
    assert report["setup"]["random_weights"] and "torch" in report["setup"]["versions"]
    assert report["result"]["output_tokens"] == 20
    assert report["result"]["limits"]["output_tokens_per_s"] > 0


def test_latency_command_on_a_dataset(pythia, tmp_path):
    dataset = tmp_path / "data.jsonl"
    dataset.write_text(
        '{"prompt": "Hello world", "output_tokens": 3}\n'
        '{"input_ids": [5, 6, 7], "output_tokens": 4}'
    )
    output, report = bench(tmp_path, "latency", pythia, "--dataset", dataset)
    assert "First token, median ms" in output
    assert (report["result"]["input_tokens"], report["result"]["output_tokens"]) == (5, 7)
    assert (report["result"]["concurrency"], report["setup"]["random_weights"]) == (1, False)
