"""From a config, a card and a workload to a precision, a batch size and a number of GPUs."""

import math
import shlex
from bisect import bisect_left
from typing import Any

from msgspec import Struct

from stoker.core.config import KvCacheConfig
from stoker.core.errors import ConfigError, ModelError
from stoker.core.schemes import SEARCHED_FORMATS
from stoker.tools.plan.shape import Shape, read_shape
from stoker.tools.plan.speed import CARDS, Loaded

KV_BYTES_PER_VALUE = {"auto": 2, "fp8": 1, "int8": 1, "nvfp4": 9 / 16}

# A GPU engine's defaults.
_MAX_BATCH_SIZE, _MAX_NUM_TOKENS, _PAGE_SIZE, _RESERVE_BYTES = 2048, 8192, 64, 2**29


class Wanted(Struct, frozen=True, kw_only=True):
    model: str
    gpu: str
    input_len: int
    output_len: int
    quantization: str = "auto"  # Or "none".
    kv_cache_dtype: str = "auto"
    free_gpu_memory_fraction: float = KvCacheConfig.free_gpu_memory_fraction
    concurrency: int | None = None
    requests_per_s: float | None = None
    max_first_token_ms: float | None = None
    min_user_tokens_per_s: float | None = None
    gpu_price: float | None = None


class Expected(Struct, frozen=True, kw_only=True):
    """For one GPU."""

    concurrency: int
    output_tokens_per_s: float
    requests_per_s: float
    user_tokens_per_s: float
    first_token_ms: float


class Plan(Struct, kw_only=True):
    """What `--json` prints."""

    model: str
    gpu: str
    num_params: int
    quantization: str | None
    kv_cache_dtype: str
    weight_bytes: int
    kv_bytes_per_sequence: int
    fits: bool
    gpus_per_replica: int
    kv_cache_bytes: int = 0
    max_sequences: int = 0
    one_user: Expected | None = None
    loaded: Expected | None = None
    num_gpus: int | None = None
    dollars_per_million_output_tokens: float | None = None
    command: str | None = None
    notes: list[str] = []


def make_plan(config: dict[str, Any], wanted: Wanted) -> Plan:
    shape, length = read_shape(config), wanted.input_len + wanted.output_len
    if length > shape.context:
        raise ConfigError(
            f"--input-len and --output-len come to {length:,} tokens, but the model's context is "
            f"{shape.context:,}."
        )
    stored = _stored_format(config)
    only_experts = stored == "mxfp4" and config["quantization_config"].get("quant_method") == stored
    options = [
        Loaded(
            shape, CARDS[wanted.gpu], name, KV_BYTES_PER_VALUE[wanted.kv_cache_dtype], only_experts
        )
        for name in _formats_to_try(stored, wanted.quantization)
    ]
    fitting = (x for x in options if _cache_bytes(x, wanted, 1) >= x.kv_bytes(length))
    model = next(fitting, options[0])
    sequence_bytes = model.kv_bytes(length)
    num_cards = next(2**n for n in range(64) if _cache_bytes(model, wanted, 2**n) >= sequence_bytes)
    plan = Plan(
        model=wanted.model,
        gpu=model.card.name,
        num_params=shape.num_params,
        quantization=model.quantization,
        kv_cache_dtype=wanted.kv_cache_dtype,
        weight_bytes=model.weight_bytes,
        kv_bytes_per_sequence=round(sequence_bytes),
        fits=num_cards == 1,
        gpus_per_replica=num_cards,
        kv_cache_bytes=round(_cache_bytes(model, wanted, num_cards)),
        max_sequences=int(_cache_bytes(model, wanted, num_cards) // sequence_bytes),
    )
    if (share := model.kv_read_bytes(length) / sequence_bytes) < 1:
        plan.notes.append(
            f"Windows need only {share:.0%} of that KV cache. They give the rest back if "
            "--max_batch_size windows take less room than the cache has."
        )
    if not plan.fits:
        plan.notes.append(
            f"It needs the memory of {num_cards} GPUs (--tp_size). Only one GPU's speed is known."
        )
        return plan
    _add_speeds(plan, model, wanted)
    if plan.loaded:
        plan.command = _command(plan, wanted, is_quantized_already=stored is not None)
    if wanted.gpu != "h100" or shape.expert_params:
        plan.notes.append("Speeds were checked only for dense models of 8B on an H100.")
    return plan


def _stored_format(config: dict[str, Any]) -> str | None:
    """The nearest of Stoker's formats in size and arithmetic."""
    if not (stored := config.get("quantization_config")):
        return None
    words = str(stored).lower()
    signs = {
        "mxfp4": ("mxfp4",),
        "nvfp4": ("nvfp4",),
        "int4_wo": ("bits': 4", "bit': 4", "int4", "w4a"),
        "fp8": ("fp8", "'float'"),
        "int8_wo": ("bits': 8", "int8"),
    }
    for name, marks in signs.items():
        if any(mark in words for mark in marks):
            return name
    raise ModelError("config.json has a quantization_config whose format plan does not know.")


def _formats_to_try(stored: str | None, asked: str) -> list[str | None]:
    if asked == "auto":
        return [stored] if stored else [None, "fp8", "int4_wo"]
    if stored not in (None, asked):
        raise ConfigError(f"The checkpoint is in {stored} already. Leave --quantization out.")
    return [None if asked == "none" else asked]


def _workspace_bytes(shape: Shape) -> int:
    activations = 2 * _MAX_NUM_TOKENS * (shape.step_width * 3 // 2 + shape.hidden_size)
    logits = 4 * _MAX_BATCH_SIZE * shape.head_params // shape.hidden_size
    return activations + logits + _RESERVE_BYTES


def _cache_bytes(model: Loaded, wanted: Wanted, num_cards: int) -> float:
    room = max(model.card.usable_bytes - _workspace_bytes(model.shape), 1) * num_cards
    return (room - model.weight_bytes) * wanted.free_gpu_memory_fraction


def _add_speeds(plan: Plan, model: Loaded, wanted: Wanted) -> None:
    # Sequences are at every stage of their output, so more run than fit at their full length.
    mean_bytes = model.kv_bytes(wanted.input_len + (wanted.output_len + _PAGE_SIZE) / 2)
    most = min(max(int(plan.kv_cache_bytes // mean_bytes), 1), _MAX_BATCH_SIZE)
    if wanted.concurrency and wanted.concurrency > most:
        plan.notes.append(f"One GPU runs {most:,} such requests at once. Others would queue.")

    def misses_target(batch_size: int) -> bool:
        expected = _expect(model, wanted, batch_size)
        is_late = expected.first_token_ms > (wanted.max_first_token_ms or math.inf)
        return is_late or expected.user_tokens_per_s < (wanted.min_user_tokens_per_s or 0)

    plan.one_user = _expect(model, wanted, 1)
    sizes = range(1, min(wanted.concurrency or most, most) + 1)
    if not (batch_size := bisect_left(sizes, True, key=misses_target)):
        plan.notes.append("Even one user alone would miss the latency target.")
        return
    plan.loaded = loaded = _expect(model, wanted, batch_size)
    tokens_per_gpu = loaded.output_tokens_per_s
    if wanted.requests_per_s:
        plan.num_gpus = math.ceil(wanted.requests_per_s / loaded.requests_per_s)
        tokens_per_gpu = wanted.requests_per_s * wanted.output_len / plan.num_gpus
    if wanted.gpu_price:
        plan.dollars_per_million_output_tokens = wanted.gpu_price / 3600 / tokens_per_gpu * 1e6


def _expect(model: Loaded, wanted: Wanted, batch_size: int) -> Expected:
    step = model.decode_seconds(batch_size, wanted.input_len + wanted.output_len / 2)
    alone = model.first_token_seconds(wanted.input_len)
    others_prompts = (batch_size - 1) * model.prefill_seconds(wanted.input_len)
    duration = alone + others_prompts + step * (wanted.output_len - 1)
    mean_step = step + others_prompts / wanted.output_len
    return Expected(
        concurrency=batch_size,
        output_tokens_per_s=batch_size * wanted.output_len / duration,
        requests_per_s=batch_size / duration,
        user_tokens_per_s=1 / mean_step,
        # It waits for the step that is running, and shares the next.
        first_token_ms=1e3 * (alone + (mean_step + step if batch_size > 1 else 0)),
    )


def _command(plan: Plan, wanted: Wanted, *, is_quantized_already: bool) -> str:
    assert plan.loaded is not None
    words, before = ["stoker", "serve", wanted.model], ""
    if plan.quantization in SEARCHED_FORMATS and not is_quantized_already:
        making = ["stoker", "quantize", "--model_dir", wanted.model, "--qformat", plan.quantization]
        before, words[-1] = shlex.join([*making, "--output_dir", "quantized"]) + " && ", "quantized"
    elif plan.quantization and not is_quantized_already:
        words += ["--quantization", plan.quantization]
    if wanted.kv_cache_dtype != "auto":
        words += ["--kv_cache_dtype", wanted.kv_cache_dtype]
    if wanted.free_gpu_memory_fraction != KvCacheConfig.free_gpu_memory_fraction:
        words += ["--free_gpu_memory_fraction", str(wanted.free_gpu_memory_fraction)]
    if wanted.max_first_token_ms or wanted.min_user_tokens_per_s:
        words += ["--max_batch_size", str(plan.loaded.concurrency)]
    return before + shlex.join(words)
