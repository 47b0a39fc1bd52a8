"""From a config, a card and a workload to a precision, a layout, a batch and a number of GPUs."""

import math
import shlex
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from msgspec import Struct, structs

from stoker.checkpoint.manifest import Defaults
from stoker.checkpoint.model import StoredModel
from stoker.checkpoint.quantization import StoredQuantization
from stoker.core.config import KvCacheConfig
from stoker.core.errors import ConfigError
from stoker.core.layout import Layout
from stoker.core.schemes import SCHEMES, SEARCHED_FORMATS, Scheme
from stoker.parallel.fitting import check_division, find_obstacle
from stoker.tools.plan.memory import MAX_BATCH_SIZE, PAGE_SIZE, count_sequences, kv_cache_bytes
from stoker.tools.plan.shape import read_shape
from stoker.tools.plan.speed import CARDS, Replica

KV_BYTES_PER_VALUE = {"auto": 2, "fp8": 1, "int8": 1, "nvfp4": 9 / 16}

_HOST_GPUS = 8
_REPLICA_SIZES = (1, 2, 4, *range(_HOST_GPUS, 65, _HOST_GPUS))
_LEAST_GAIN = 1.25  # In each GPU's rate, for which a replica takes more GPUs than it needs.


class Wanted(Struct, frozen=True, kw_only=True):
    model: str
    gpu: str
    input_len: int  # Either length may be 0, for its default.
    output_len: int
    quantization: str = "auto"  # Or "none".
    kv_cache_dtype: str = "auto"
    free_gpu_memory_fraction: float = KvCacheConfig.free_gpu_memory_fraction
    layout: Layout | None = None
    concurrency: int | None = None
    requests_per_s: float | None = None
    max_first_token_ms: float | None = None
    min_user_tokens_per_s: float | None = None
    gpu_price: float | None = None


class Expected(Struct, frozen=True, kw_only=True):
    """For one replica."""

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
    fits: bool  # On one GPU.
    gpus_per_replica: int
    tp_size: int
    pp_size: int
    kv_cache_bytes: int = 0
    max_sequences: int = 0
    one_user: Expected | None = None
    loaded: Expected | None = None
    num_gpus: int | None = None
    dollars_per_million_output_tokens: float | None = None
    command: str | None = None
    notes: list[str] = []


def _with_lengths(wanted: Wanted, context: int) -> Wanted:
    """Those that were not stated shrink to fit a short context."""
    room = context - wanted.input_len if wanted.input_len else context // 4
    output_len = wanted.output_len or max(min(256, room), 1)
    input_len = wanted.input_len or max(min(1024, context - output_len), 1)
    return structs.replace(wanted, input_len=input_len, output_len=output_len)


def make_plan(model: StoredModel, wanted: Wanted) -> Plan:
    shape = read_shape(model.config)
    wanted = _with_lengths(wanted, shape.context)
    if (length := wanted.input_len + wanted.output_len) > shape.context:
        raise ConfigError(
            f"--input-len and --output-len come to {length:,} tokens, but the model's context is "
            f"{shape.context:,}."
        )
    quantization = model.quantization or StoredQuantization(None)
    stored = _stored_format(quantization)
    if wanted.kv_cache_dtype == "auto":
        wanted = structs.replace(wanted, kv_cache_dtype=quantization.kv_cache_dtype)
    kv_bytes = KV_BYTES_PER_VALUE[wanted.kv_cache_dtype]
    packed = model.engine.manifest.layers if model.engine else ()
    only_experts = all("expert" in name for name in packed) if packed else quantization.only_experts
    options = [
        Replica(shape, CARDS[wanted.gpu], name, kv_bytes, only_experts)
        for name in _formats_to_try(stored, wanted.quantization)
    ]
    plans = (_plan_for(each, wanted) for each in _candidates(options, wanted))
    plan = _choose(plans)
    if plan.loaded:
        plan.command = _command(plan, wanted, model)
    if wanted.gpu != "h100":
        plan.notes.append("Speeds were checked only on an H100.")
    if shape.expert_params:
        plan.notes.append("Speeds with experts were checked only with random routers.")
    if plan.gpus_per_replica > 1:
        plan.notes.append("Speeds on several GPUs assume NVLink, and have not been measured.")
    if plan.gpus_per_replica > _HOST_GPUS:
        hosts = math.ceil(plan.gpus_per_replica / _HOST_GPUS)
        plan.notes.append(f"Run it on {hosts} hosts of {_HOST_GPUS} GPUs, under torchrun or srun.")
    return plan


def _candidates(options: list[Replica], wanted: Wanted) -> list[Replica]:
    """One format in each layout that holds a request, the smallest first.

    It is the most exact format that fits one GPU, or else one host.
    """
    fitting = [[x for x in _layouts(model, wanted) if _fits(x, wanted)] for model in options]
    for limit in (1, _HOST_GPUS, math.inf):
        for models in fitting:
            if models and models[0].layout.world_size <= limit:
                return models
    where = f"with {wanted.layout}" if wanted.layout else f"on up to {_REPLICA_SIZES[-1]} GPUs"
    advice = " Leave the layout out to get one that does." if wanted.layout else ""
    raise ConfigError(
        f"{options[-1].weight_bytes / 2**30:,.1f} GiB of weights and one request's KV cache do "
        f"not fit {where}.{advice}"
    )


def _layouts(model: Replica, wanted: Wanted) -> Iterator[Replica]:
    """For each number of GPUs, the most tensor parallelism that the model allows within a host."""
    scheme = None if model.only_experts else SCHEMES.get(model.quantization or "")
    schemes: tuple[Scheme, ...] = (scheme,) if scheme else ()
    facts = model.shape.family, model.shape.census, schemes
    if wanted.layout:
        check_division(wanted.layout, *facts)
        yield replace(model, layout=wanted.layout)
        return
    for size in _REPLICA_SIZES:
        layouts = (Layout(n, size // n) for n in (_HOST_GPUS, 4, 2, 1) if size % n == 0)
        if layout := next((x for x in layouts if not find_obstacle(x, *facts)), None):
            yield replace(model, layout=layout)


def _fits(model: Replica, wanted: Wanted) -> bool:
    length = wanted.input_len + wanted.output_len
    return count_sequences(model, wanted.free_gpu_memory_fraction, length) >= 1


def _choose(plans: Iterator[Plan]) -> Plan:
    """The smallest that meets the targets, or a larger one where weights crowd out the cache."""
    best = next(plans)
    for plan in plans:
        if not best.loaded:
            best = plan if plan.loaded else best
            continue
        is_crowded = best.kv_cache_bytes < best.weight_bytes
        takes_more = (plan.num_gpus or 0) > (best.num_gpus or 0)
        if not is_crowded or takes_more or _gpu_rate(plan) < _LEAST_GAIN * _gpu_rate(best):
            break
        best = plan
    return best


def _gpu_rate(plan: Plan) -> float:
    return plan.loaded.output_tokens_per_s / plan.gpus_per_replica if plan.loaded else 0


def _plan_for(model: Replica, wanted: Wanted) -> Plan:
    length, fraction = wanted.input_len + wanted.output_len, wanted.free_gpu_memory_fraction
    sequence_bytes, cache_bytes = model.kv_bytes(length), kv_cache_bytes(model, fraction)
    plan = Plan(
        model=wanted.model,
        gpu=model.card.name,
        num_params=model.shape.num_params,
        quantization=model.quantization,
        kv_cache_dtype=wanted.kv_cache_dtype,
        weight_bytes=model.weight_bytes,
        kv_bytes_per_sequence=round(sequence_bytes),
        fits=_fits(replace(model, layout=Layout()), wanted),
        gpus_per_replica=model.layout.world_size,
        tp_size=model.layout.tp_size,
        pp_size=model.layout.pp_size,
        kv_cache_bytes=round(cache_bytes),
        max_sequences=count_sequences(model, fraction, length),
    )
    if (share := model.kv_read_bytes(length) / sequence_bytes) < 1:
        plan.notes.append(
            f"Windows need only {share:.0%} of a sequence's KV. They give more of the rest back "
            "with a lower --max-batch-size."
        )
    _add_speeds(plan, model, wanted)
    return plan


def _stored_format(stored: StoredQuantization) -> str | None:
    """The nearest of Stoker's formats in size and arithmetic."""
    if stored.name is None or stored.name in SCHEMES:
        return stored.name
    # Such as a mixture, which its widest part bounds.
    widest = max(stored.schemes, key=lambda scheme: scheme.bits)
    return widest.name if widest.name in SCHEMES else "w4a8_awq"


def _formats_to_try(stored: str | None, asked: str) -> list[str | None]:
    if asked == "auto":
        return [stored] if stored else [None, "fp8", "int4_wo"]
    if stored not in (None, asked):
        raise ConfigError(f"The checkpoint is in {stored} already. Leave --quantization out.")
    return [None if asked == "none" else asked]


def _add_speeds(plan: Plan, model: Replica, wanted: Wanted) -> None:
    # Sequences are at every stage of their output, so more run than fit at their full length.
    mean_length = wanted.input_len + (wanted.output_len + PAGE_SIZE) / 2
    num_fitting = count_sequences(model, wanted.free_gpu_memory_fraction, mean_length)
    most = min(max(num_fitting, 1), MAX_BATCH_SIZE)
    if wanted.concurrency and wanted.concurrency > most:
        plan.notes.append(f"One replica runs {most:,} such requests at once. Others would queue.")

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
    tokens_per_gpu = loaded.output_tokens_per_s / plan.gpus_per_replica
    if wanted.requests_per_s:
        num_replicas = math.ceil(wanted.requests_per_s / loaded.requests_per_s)
        plan.num_gpus = num_replicas * plan.gpus_per_replica
        tokens_per_gpu = wanted.requests_per_s * wanted.output_len / plan.num_gpus
    if wanted.gpu_price:
        plan.dollars_per_million_output_tokens = wanted.gpu_price / 3600 / tokens_per_gpu * 1e6


def _expect(model: Replica, wanted: Wanted, batch_size: int) -> Expected:
    step = model.decode_seconds(batch_size, wanted.input_len + wanted.output_len / 2)
    alone = model.first_token_seconds(wanted.input_len)
    others_prompts = (batch_size - 1) * model.prefill_seconds(wanted.input_len, batch_size)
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


def _command(plan: Plan, wanted: Wanted, model: StoredModel) -> str:
    """It overrides whatever an engine was built with that would not give this plan."""
    assert plan.loaded is not None
    stored = model.quantization or StoredQuantization(None)
    is_quantized_already = stored.name is not None
    built = model.engine.manifest.defaults if model.engine else Defaults()
    words, before = ["stoker", "serve", wanted.model], ""
    if plan.quantization in SEARCHED_FORMATS and not is_quantized_already:
        making = ["stoker", "quantize", "--model-dir", wanted.model, "--qformat", plan.quantization]
        before, words[-1] = shlex.join([*making, "--output-dir", "quantized"]) + " && ", "quantized"
    elif plan.quantization and not is_quantized_already:
        words += ["--quantization", plan.quantization]
    if plan.gpus_per_replica > 1:
        words += str(Layout(plan.tp_size, plan.pp_size)).split()
    elif model.engine and model.engine.manifest.layout.world_size > 1:
        words += ["--tp-size", "1", "--pp-size", "1"]
    if wanted.kv_cache_dtype != stored.kv_cache_dtype:
        words += ["--kv-cache-dtype", wanted.kv_cache_dtype]
    if wanted.free_gpu_memory_fraction != KvCacheConfig.free_gpu_memory_fraction:
        words += ["--free-gpu-memory-fraction", str(wanted.free_gpu_memory_fraction)]
    if (built.max_seq_len or math.inf) < (length := wanted.input_len + wanted.output_len):
        words += ["--max-seq-len", str(length)]
    is_held_back = (built.max_batch_size or math.inf) < plan.loaded.concurrency
    if is_held_back or wanted.max_first_token_ms or wanted.min_user_tokens_per_s:
        words += ["--max-batch-size", str(plan.loaded.concurrency)]
    return before + shlex.join(words)
