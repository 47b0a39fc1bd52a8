"""On a CPU: `stoker serve`, streaming over HTTP, beside `transformers.generate` in float32.

python benchmarks/cpu_http.py

The two sides take turns, and each keeps its best round. A rate is output tokens over the whole
time, prompts included. Prompts are random and never repeat, so the prefix cache does not help.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers

from stoker.tools.bench.endpoint import Endpoint
from stoker.tools.bench.load import run_load
from stoker.tools.bench.workload import BenchRequest
from stoker.worker.device import describe_device


@contextmanager
def serve(model: str, dtype: str) -> Iterator[str]:
    """The URL of a server with default settings."""
    command = [sys.executable, "-m", "stoker", "serve", model, "--port", "0"]
    command += ["--device", "cpu", "--dtype", dtype]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                print(line, end="", file=sys.stderr)
                if ready := re.search(r"Ready: .* at (http://\S+)/v1", line):
                    break
            else:
                sys.exit("The server did not start.")
            threading.Thread(target=sys.stderr.writelines, args=[server.stderr]).start()
            yield ready[1]
        finally:
            server.terminate()
            server.wait()


def stoker_rate(url: str, prompts: list[list[int]], output_len: int) -> float:
    requests = [BenchRequest(prompt, output_len) for prompt in prompts]
    result = run_load(Endpoint(url=url), requests, concurrency=len(prompts))
    if result.errors or result.cached_tokens or result.output_tokens != len(prompts) * output_len:
        sys.exit(f"The run does not count: {result}")
    return result.output_tokens_per_s


def transformers_rate(
    model: transformers.PreTrainedModel, prompts: list[list[int]], output_len: int
) -> float:
    ids = torch.tensor(prompts)
    start = time.perf_counter()
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=output_len, do_sample=False
    )
    return (output.numel() - ids.numel()) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--users", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--input-len", type=int, default=128)
    parser.add_argument("--output-len", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", default="auto", help="Stoker's; the peer is always float32")
    parser.add_argument("--report-json", type=Path)
    options = parser.parse_args()

    peer = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    peer.generation_config.eos_token_id = None
    token_ids = range(peer.config.vocab_size)

    def one_round(url: str, num_users: int, output_len: int) -> tuple[float, float]:
        prompts = [random.choices(token_ids, k=options.input_len) for _ in range(num_users)]
        return stoker_rate(url, prompts, output_len), transformers_rate(peer, prompts, output_len)

    setup = {
        "cpu": describe_device(torch.device("cpu")),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    rows = []
    with serve(options.model, options.dtype) as url:
        print(", ".join(f"{name} {value}" for name, value in setup.items()))
        print(f"{'users':>5} {'Stoker tokens/s':>16} {'transformers':>13} {'ratio':>6}")
        for num_users in options.users:
            one_round(url, num_users, 4)  # Warms up both.
            rounds = [one_round(url, num_users, options.output_len) for _ in range(options.rounds)]
            ours, theirs = map(max, zip(*rounds, strict=True))
            print(f"{num_users:5} {ours:16.1f} {theirs:13.1f} {ours / theirs:6.2f}", flush=True)
            rows.append({"users": num_users, "stoker": ours, "transformers": theirs})
    if options.report_json:
        report = {"setup": setup, "options": vars(options), "output_tokens_per_s": rows}
        options.report_json.write_text(json.dumps(report, indent=2, default=str) + "\n")


if __name__ == "__main__":
    main()
