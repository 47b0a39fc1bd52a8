"""Measuring one group of rows on one load of the model: in-process, served, or by transformers."""

import contextlib
import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import stoker
from drafts_and_adapters import run_extra_rows
from dummy_model import write_dummy_model
from figures import RECORDS, Row
from results import record
from stoker.tools.bench.endpoint import Endpoint
from stoker.tools.bench.in_process import describe_setup, measure, versions
from stoker.tools.bench.load import run_load
from stoker.tools.bench.report import format_setup, load_warnings, number
from stoker.tools.bench.workload import random_id_requests, random_text_requests

KV_FRACTION = 0.95
GIB = 2**30
START_TIMEOUT_S = 400
# By group. Random weights need only a format's layout, so nothing is searched.
FORMATS = {
    "fp8": "fp8",
    "untuned": "fp8",
    "int4": "int4_awq",
    "w4a8": "w4a8_awq",
    "int8": "int8_sq",
    "nvfp4": "nvfp4",
    "mxfp4": "mxfp4",
    "mixtral-8x7b": "fp8",
    "qwen3-30b-a3b": "fp8",
    "gpt-oss-20b": "mxfp4",
}
OTHER_MODELS = {
    name: Path(__file__).with_name("configs") / name
    for name in ("mixtral-8x7b", "qwen3-30b-a3b", "gpt-oss-20b")
}
FP8_FLAGS = {"quantization": "fp8", "kv_cache_dtype": "fp8"}


@dataclass(frozen=True)
class Run:
    """What the command line asked for."""

    name: str
    output: Path
    model: Path
    untuned_model: Path
    short: bool
    counts: dict[str, int]
    shrink: int
    overrides: dict[str, Any]

    def count(self, row: Row) -> int:
        return self.counts.get(row.name, row.counts[self.short])

    def lengths(self, row: Row) -> tuple[int, int]:
        input_len, output_len = (max(size // self.shrink, min(size, 2)) for size in row.lengths)
        return input_len, output_len

    def record(self, row: Row, value: float, limit: float | None = None, **details: Any) -> None:
        context = {"lengths": self.lengths(row), "overrides": self.overrides}
        record(self.output, self.name, row, value, limit, **context, **details)


def run_engine_rows(run: Run, rows: list[Row]) -> None:
    group = rows[0].group
    model = run.untuned_model if group == "untuned" else OTHER_MODELS.get(group, run.model)
    options = {"dtype": "bfloat16"} if group == "bf16" else {"quantization": FORMATS[group]}
    options |= run.overrides
    kv_cache = stoker.KvCacheConfig(
        free_gpu_memory_fraction=KV_FRACTION,
        dtype="fp8" if FORMATS.get(group) == "fp8" else "auto",
        tokens_per_block=options.pop("tokens_per_block", None),
    )
    with stoker.LLM(
        str(model),
        load_format="dummy",
        skip_tokenizer_init=True,
        kv_cache_config=kv_cache,
        **options,
    ) as llm:
        setup = describe_setup(llm, model.name, random_weights=True)
        print(format_setup(setup), flush=True)
        for row in rows:
            try:
                _run_engine_row(run, row, llm, setup)
            except stoker.ConfigError as error:  # The row does not fit; the engine is unharmed.
                print(f"{row.name} cannot run: {error}", flush=True)


def _run_engine_row(run: Run, row: Row, llm: "stoker.LLM", setup: object) -> None:
    import torch

    device = llm.info.device
    requests = random_id_requests(run.count(row), *run.lengths(row), llm.info.vocab_size)
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
    peak_before = _peak_memory_bytes(device)
    result = measure(
        llm,
        requests,
        concurrency=row.concurrency,
        temperature=0.8 if row.sampled else None,
        top_p=0.95 if row.sampled else None,
        warmup=0 if row.metric == "peak_memory" else 1,
    )
    note = (
        f"{result.num_requests:,} requests in {number(result.duration_s)} s, "
        f"{result.num_steps:,} steps, {result.num_pauses} pauses, {result.cached_tokens} cache hits"
    )
    limits = result.limits
    if row.metric == "throughput":
        value, limit = result.output_tokens_per_s, limits and limits.output_tokens_per_s
    elif row.metric == "user_rate":
        value, limit = result.user_tokens_per_s, limits and limits.user_tokens_per_s
    elif row.metric == "first_token":
        value, limit = result.first_token_ms.p50, limits and limits.first_token_ms
    else:
        value, limit = _peak_memory_bytes(device) / GIB, None
        note = (
            f"{value - peak_before / GIB:.2f} GiB above idle; "
            f"first token after {number(result.first_token_ms.p50 / 1e3)} s; {note}"
        )
    run.record(row, value, limit, note=note, card=llm.info.device_name, setup=setup, result=result)


def _peak_memory_bytes(device: str) -> int:
    import torch

    if device == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return torch.cuda.max_memory_reserved(device)


def run_transformers_rows(run: Run, rows: list[Row]) -> None:
    import transformers_baseline

    model = transformers_baseline.build_model(run.model)
    for row in rows:
        result = transformers_baseline.measure(
            model,
            row.concurrency,
            *run.lengths(row),
            compiled=row.name == "transformers-compiled",
            repeats=run.count(row),
        )
        value = result["user_tokens_per_s" if row.metric == "user_rate" else "output_tokens_per_s"]
        note = f"a batch of {row.concurrency}, best of {run.count(row)}"
        run.record(row, value, note=note, result=result, **_context(run, "transformers"))


def run_server_rows(run: Run, rows: list[Row]) -> None:
    """With `start-cold`, the caller has pointed TRITON_CACHE_DIR at an empty folder."""
    waiting = {row.name: row for row in rows}
    kernel_cache = Path(os.environ.get("TRITON_CACHE_DIR") or "~/.triton/cache").expanduser()
    context, flags = _context(run), {"load_format": "dummy"} | FP8_FLAGS | run.overrides
    grpc_flags = {"grpc_port": _free_port()} if "grpc-256" in waiting else {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_dummy_model(run.model, Path(scratch))
        for is_last_start in (False, True):
            kernels_before = _count_kernels(kernel_cache)
            with _serve(folder, flags | grpc_flags) as (url, start_s):
                num_compiled = _count_kernels(kernel_cache) - kernels_before
                note = f"{num_compiled} kernels compiled"
                if "start-cold" in waiting:
                    run.record(waiting.pop("start-cold"), start_s, note=note, **context)
                elif "start-warm" in waiting and (is_last_start or not num_compiled):
                    run.record(waiting.pop("start-warm"), start_s, note=note, **context)
                if "start-warm" in waiting:
                    continue  # That start filled the cache; the next finds it warm.
                for row in waiting.values():
                    is_grpc = row.name == "grpc-256"
                    target = f"grpc://127.0.0.1:{grpc_flags['grpc_port']}" if is_grpc else url
                    _run_served_row(run, row, target, context)
                return


def run_engine_start_row(run: Run, rows: list[Row]) -> None:
    """An FP8 engine in a new process, with no kernel cache, and its files in the page cache."""
    with tempfile.TemporaryDirectory() as scratch:
        model, engine, cache = (Path(scratch, name) for name in ("model", "engine", "cache"))
        write_dummy_model(run.model, model)
        flags = {"model_config": model / "config.json", "output_dir": engine}
        subprocess.run(_command("build", flags | FP8_FLAGS | run.overrides), check=True)
        os.environ["TRITON_CACHE_DIR"] = str(cache)
        with _serve(engine, {}, "--trust-engine") as (_, start_s):
            num_stored = _count_kernels(engine / "kernels")
            note = f"{_count_kernels(cache) - num_stored} kernels compiled, {num_stored} stored"
    run.record(rows[0], start_s, note=note, **_context(run))


def _command(name: str, flags: dict[str, Any], *arguments: str) -> list[str]:
    pairs = [part for flag, value in flags.items() for part in (f"--{flag}", str(value))]
    return [sys.executable, "-m", "stoker", name, *arguments, *pairs]


def _run_served_row(run: Run, row: Row, url: str, context: dict[str, Any]) -> None:
    extra_body = {"structured_outputs": {"json": RECORDS}} if row.has_schema else {}
    endpoint = Endpoint(url=url, extra_body=extra_body, timeout_s=60).with_model()
    input_len, output_len = run.lengths(row)
    run_load(endpoint, random_text_requests(8, input_len, min(output_len, 8)), concurrency=8)
    requests = random_text_requests(run.count(row), input_len, output_len)
    result = run_load(endpoint, requests, concurrency=row.concurrency)
    for warning in load_warnings(result):
        print(warning, flush=True)
    if result.errors:
        return
    note = (
        f"{result.num_requests:,} requests in {number(result.duration_s)} s, "
        f"client at {result.client_cpu_share:.0%} of a core"
    )
    if result.cached_tokens is not None:
        note += f", {result.cached_tokens} cache hits"
    run.record(row, result.output_tokens_per_s, note=note, result=result, **context)


@contextlib.contextmanager
def _serve(folder: Path, flags: dict[str, Any], *switches: str) -> Iterator[tuple[str, float]]:
    """Yields the URL of a server, and the seconds from its launch until it was ready."""
    port = _free_port()
    flags = {"port": port, "free_gpu_memory_fraction": KV_FRACTION} | flags
    command = _command("serve", flags, str(folder), *switches)
    url, start = f"http://127.0.0.1:{port}", time.perf_counter()
    with subprocess.Popen(command) as server:
        try:
            while not _is_healthy(url):
                if server.poll() is not None or time.perf_counter() - start > START_TIMEOUT_S:
                    raise SystemExit("The server did not become ready.")
                time.sleep(0.05)
            yield url, time.perf_counter() - start
        finally:
            server.terminate()
            try:
                server.wait(30)
            except subprocess.TimeoutExpired:
                server.kill()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _is_healthy(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False


def _count_kernels(cache: Path) -> int:
    return sum(1 for _ in cache.glob("*/*.cubin"))


def _context(run: Run, *packages: str) -> dict[str, Any]:
    """The card is asked for from outside: a CUDA context here would take memory from a server."""
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        card = subprocess.check_output(query, text=True).partition("\n")[0]
    except (OSError, subprocess.CalledProcessError):
        card = "CPU"
    setup = {"model": run.model.name, "random_weights": True, "versions": versions(*packages)}
    return {"card": card, "setup": setup}


def run_group(run: Run, rows: list[Row]) -> None:
    runners = {
        "server": run_server_rows,
        "transformers": run_transformers_rows,
        "engine": run_engine_start_row,
    } | dict.fromkeys(("plain", "ngram", "eagle3", "lora"), run_extra_rows)
    runners.get(rows[0].group, run_engine_rows)(run, rows)
