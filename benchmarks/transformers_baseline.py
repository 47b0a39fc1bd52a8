"""The peer that Stoker is measured beside: `transformers.generate`, with random bfloat16 weights.

python benchmarks/transformers_baseline.py benchmarks/configs/llama-3.1-8b --batch-size 512
"""

import argparse
import json
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, LogitsProcessor, PreTrainedModel


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class FirstTokenClock(LogitsProcessor):
    """Notes when the prompt's logits exist. It waits for the GPU only that once."""

    time: float | None = None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.time = self.time or now()
        return scores


def build_model(folder: Path) -> PreTrainedModel:
    config = AutoConfig.from_pretrained(folder)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config.eos_token_id = None
    return model


def measure(
    model: PreTrainedModel,
    batch_size: int,
    input_len: int,
    output_len: int,
    *,
    compiled: bool = False,
    repeats: int = 1,
) -> dict[str, float]:
    """The best of `repeats` runs of one static batch."""
    ids = torch.randint(model.config.vocab_size, (batch_size, input_len), device=model.device)

    def run(num_tokens: int) -> dict[str, float]:
        clock, start = FirstTokenClock(), now()
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=num_tokens,
            do_sample=False,
            logits_processor=[clock],
            # On a GPU, a static cache makes transformers compile the decode step.
            cache_implementation="static" if compiled else None,
        )
        end = now()
        assert output.shape == (batch_size, input_len + num_tokens)
        return {
            "duration_s": end - start,
            "output_tokens_per_s": batch_size * num_tokens / (end - start),
            "user_tokens_per_s": (num_tokens - 1) / (end - clock.time),
        }

    # A whole run, since attention and compiled code set themselves up for each length they meet.
    run(output_len)
    return min((run(output_len) for _ in range(repeats)), key=lambda result: result["duration_s"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", type=Path, help="a folder that holds config.json")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--input-len", type=int, default=128)
    parser.add_argument("--output-len", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--compiled", action="store_true")
    options = vars(parser.parse_args())
    print(json.dumps(measure(build_model(options.pop("model")), **options), indent=2))
