"""What FP8 costs in perplexity, against float32. Exits with 1 if a format costs over 3.5%.

    python benchmarks/perplexity.py [MODEL] [--text FILE]

The default text is chapter III of Mark Twain's The Adventures of Tom Sawyer (1876), which is in
the public domain. It shares nothing with the calibration text.
"""

import argparse
import math
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch.nn.functional import cross_entropy

from stoker import KvCacheConfig, StokerError
from stoker.checkpoint.files import read_text
from stoker.checkpoint.hub import resolve_model
from stoker.core.config import QUANTIZATIONS, EngineConfig
from stoker.worker.startup import load_worker

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))
from tests.support.logits import worker_logits  # noqa: E402

ALLOWED_RISE = 0.035


def perplexity(model: str, windows: list[list[int]], quantization: str | None) -> float:
    config = EngineConfig(
        model=model,
        dtype="auto" if quantization else "float32",
        quantization=quantization,
        max_seq_len=len(windows[0]),
        kv_cache_config=KvCacheConfig(dtype="fp8" if quantization else "auto"),
    )
    worker = load_worker(config)
    loss = 0.0
    try:
        for ids in windows:
            logits = worker_logits(worker, ids[:-1]).float()
            loss += cross_entropy(logits, torch.tensor(ids[1:]), reduction="sum").item()
    finally:
        worker.close()
    return math.exp(loss / sum(len(ids) - 1 for ids in windows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--text", type=Path, default=HERE / "tom_sawyer.txt")
    parser.add_argument("--window", type=int, default=512, help="tokens that are scored together")
    arguments = parser.parse_args()
    tokenizer = Tokenizer.from_str(read_text(resolve_model(arguments.model) / "tokenizer.json"))
    ids = tokenizer.encode(read_text(arguments.text)).ids
    if len(ids) < 2 or arguments.window < 1:
        parser.error("the text and the window must leave a token to score")
    starts = range(0, len(ids) - 1, arguments.window)
    windows = [ids[start : start + arguments.window + 1] for start in starts]
    print(f"{arguments.model}: {len(ids) - 1:,} tokens in windows of {arguments.window}")
    exact = perplexity(arguments.model, windows, None)
    print(f"{'float32':<24}{exact:8.3f}", flush=True)
    rises = []
    for quantization in QUANTIZATIONS:
        value = perplexity(arguments.model, windows, quantization)
        rises.append(value / exact - 1)
        print(f"{quantization + ' with FP8 KV':<24}{value:8.3f}{rises[-1]:+9.2%}", flush=True)
    if not all(rise <= ALLOWED_RISE for rise in rises):
        sys.exit(f"Perplexity rose by more than {ALLOWED_RISE:.1%}.")


if __name__ == "__main__":
    try:
        main()
    except StokerError as error:
        sys.exit(f"error: {error}")
