"""The rows for speculation and adapters, in bf16. Each group's rows are timed alike.

Random weights have no real acceptance, so these rows measure costs. A negative frequency penalty
makes the target and its drafter repeat one token, and then every draft is accepted.
"""

import asyncio
import json
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import stoker
from figures import Row
from stoker.tools.bench.in_process import describe_setup, run_as_users
from stoker.tools.bench.workload import random_id_requests

if TYPE_CHECKING:
    from groups import Run

NUM_ADAPTERS, RANK, DRAFT_VOCAB_SIZE = 32, 16, 32_000
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")


def write_eagle(config: dict[str, Any], folder: Path) -> "stoker.SpeculativeConfig":
    sizes = {
        "num_hidden_layers": 1,
        "draft_vocab_size": min(DRAFT_VOCAB_SIZE, config["vocab_size"]),
    }
    if config["num_hidden_layers"] < 3:
        sizes["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [0, 0, 0]}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    return stoker.EagleDecodingConfig(speculative_model_dir=folder, max_draft_len=4)


def write_adapter(config: dict[str, Any], folder: Path) -> "stoker.LoRARequest":
    import torch
    from safetensors.torch import save_file

    hidden = config["hidden_size"]
    kv_width = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.{name}.lora_{half}.weight": (
            torch.randn(shape, dtype=torch.bfloat16) * shape[1] ** -0.5
        )
        for layer in range(config["num_hidden_layers"])
        for name, width in zip(PROJECTIONS, (hidden, kv_width, kv_width, hidden), strict=True)
        for half, shape in (("A", (RANK, hidden)), ("B", (width, RANK)))
    }
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": 4}))
    return stoker.LoRARequest(folder.name, 0, folder)


def run_extra_rows(run: "Run", rows: list[Row]) -> None:
    config, group = json.loads((run.model / "config.json").read_text()), rows[0].group
    with tempfile.TemporaryDirectory() as scratch:
        options, adapters = dict(run.overrides), [None]
        if group == "ngram":
            options["speculative_config"] = stoker.NGramDecodingConfig(max_draft_len=8)
        elif group == "eagle3":
            options["speculative_config"] = write_eagle(config, Path(scratch))
        elif group == "lora":
            room = {"max_loras": NUM_ADAPTERS, "max_lora_rank": RANK}
            options["lora_config"] = stoker.LoraConfig(lora_target_modules=PROJECTIONS, **room)
            adapters = [write_adapter(config, Path(scratch, str(i))) for i in range(NUM_ADAPTERS)]
        with stoker.LLM(
            run.model, load_format="dummy", dtype="bfloat16", skip_tokenizer_init=True, **options
        ) as llm:
            context = {
                "card": llm.info.device_name,
                "setup": describe_setup(llm, run.model.name, True),
            }
            for row in rows:
                timer = _time_rounds if row.metric == "round" else _time_users
                value, note = timer(run, row, llm, adapters)
                if value is None:
                    print(f"{row.name} cannot run: {note}", flush=True)
                else:
                    run.record(row, value, note=note, **context)


def _time_users(run: "Run", row: Row, llm: "stoker.LLM", adapters: list[Any]) -> tuple[float, str]:
    input_len, output_len = run.lengths(row)
    for count, max_tokens in ((len(adapters), 2), (run.count(row), output_len)):  # One warms up.
        requests = random_id_requests(count, input_len, max_tokens, llm.info.vocab_size)
        params = [
            stoker.SamplingParams(
                max_tokens=max_tokens, ignore_eos=True, lora_request=adapters[i % len(adapters)]
            )
            for i in range(count)
        ]
        start = time.perf_counter()
        prompts = [request.prompt for request in requests]
        results = asyncio.run(run_as_users(llm, prompts, params, row.concurrency))
    rate = count * output_len / (time.perf_counter() - start)
    accepted = sum(result.accepted_tokens for result in results)
    drafted = sum(result.drafted_tokens for result in results)
    return rate, f"{count:,} requests; {accepted} of {drafted} drafts accepted"


def _time_rounds(run: "Run", row: Row, llm: "stoker.LLM", _: list[Any]) -> tuple[float | None, str]:
    """The milliseconds for a step, over one long output of the best-drafted of several prompts."""
    input_len, output_len = run.lengths(row)

    def generate(prompt: Any, max_tokens: int) -> Any:
        params = stoker.SamplingParams(max_tokens=max_tokens, ignore_eos=True, frequency_penalty=-2)
        return llm.generate(prompt, params, use_tqdm=False)

    # The token that repeats must be one that the drafter knows.
    requests = random_id_requests(run.count(row), input_len, output_len, llm.info.vocab_size)
    best = max(requests, key=lambda each: generate(each.prompt, 24).accepted_tokens)
    generate(best.prompt, output_len)  # So that the others' misses no longer hold drafts back.
    before = llm.stats().total_steps
    result = generate(best.prompt, output_len)
    num_steps = llm.stats().total_steps - before - 1
    seconds = result.metrics.finish_time - result.metrics.first_token_time
    num_drafts = result.drafted_tokens / num_steps
    if row.group != "plain" and num_drafts < 1:
        return None, "too little was drafted, so this would time plain steps."
    return 1e3 * seconds / num_steps, f"{num_steps} steps of {num_drafts:.1f} drafts"
