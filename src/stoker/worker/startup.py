"""From a config to a warm worker: load the model, size the cache, capture the graphs."""

import logging
import traceback
from collections.abc import Callable
from contextlib import nullcontext

import torch
from msgspec import structs

from stoker.core.config import EngineConfig, KvCacheConfig
from stoker.core.errors import ConfigError
from stoker.core.status import Capacity, EngineInfo, ModelCost
from stoker.layers.decoder import Decoder, Family
from stoker.ops.cpu.threads import dismiss_idle_threads
from stoker.ops.kv_cache import CACHE_DTYPES, format_name, token_bytes
from stoker.ops.reference import ReferenceOps
from stoker.worker import device as devices
from stoker.worker import memory
from stoker.worker.adapters import Adapters
from stoker.worker.blueprint import Blueprint, read_blueprint
from stoker.worker.caches import Caches, with_states_for_drafts
from stoker.worker.drafters.costs import describe_drafting
from stoker.worker.engine_kernels import adopt_tactics, install_kernels
from stoker.worker.host_pages import STAGING_BYTES, divide_host_memory
from stoker.worker.loading import estimate_weight_bytes
from stoker.worker.share import Share
from stoker.worker.worker import Worker

log = logging.getLogger(__name__)

MakeOps = Callable[[torch.device, torch.dtype], ReferenceOps]

# By device: sequences in a step, tokens in a step, and tokens in a page.
DEFAULT_LIMITS = {"cuda": (2048, 8192, 64), "cpu": (64, 512, 32)}


def load_worker(
    config: EngineConfig, make_ops: MakeOps = devices.make_ops, share: Share | None = None
) -> Worker:
    share = share or Share()
    device = share.device(config)
    on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    try:
        with on_device, torch.inference_mode():
            # The config alone shows most reasons to refuse a model, so weights are fetched last.
            blueprint = read_blueprint(config)
            worker = _load(blueprint, device, make_ops, share)
    except Exception as error:
        # A notebook keeps its last error, whose frames would hold the memory that a retry needs.
        traceback.clear_frames(error.__traceback__)
        if memory.is_exhaustion(error):
            raise ConfigError(
                f"{device} ran out of memory during start-up. Lower --free-gpu-memory-fraction, "
                "--max-num-tokens or --max-batch-size, or choose a smaller model."
            ) from None
        raise
    dismiss_idle_threads()
    has_windows = any(block.attention.window for block in worker.runner.model.blocks)
    _report(worker.info, blueprint.config, has_windows)
    return worker


def _load(blueprint: Blueprint, device: torch.device, make_ops: MakeOps, share: Share) -> Worker:
    config, family, quantization = blueprint.config, blueprint.family, blueprint.quantization
    dtype = devices.choose_dtype(config.dtype, device, blueprint.stored.config)
    if blueprint.needs_fp8_arithmetic:
        devices.check_fp8_support(device)
    weight_bytes = estimate_weight_bytes(family, device, dtype, blueprint.bytes_per_weight)
    memory.check_weights_fit(weight_bytes // share.layout.world_size, device, bool(quantization))

    source = share.open_source(blueprint, device, dtype)
    if device.type == "cuda":
        install_kernels(blueprint)
    ops = make_ops(device, dtype)
    adopt_tactics(blueprint, ops)
    model = share.load_model(blueprint, source, ops)

    drafter, banks, weight_bytes = None, None, model.size_bytes
    if config.speculative_config:
        drafter = share.load_drafter(config.speculative_config, blueprint, model, ops)
        weight_bytes += drafter.weight_bytes if drafter else 0
    if lora := config.lora_config:
        banks = share.make_banks(model, lora.lora_target_modules)
        memory.check_adapters_fit(banks.unit_bytes * lora.num_units, device)
        banks.allocate(lora.num_units)
        weight_bytes += banks.unit_bytes * lora.num_units

    cache_dtype = CACHE_DTYPES.get(blueprint.kv_cache_dtype, dtype)
    cost = _cost_of(model, cache_dtype)
    cache_dtypes = {block.attention: cache_dtype for block in model.blocks}
    cache_dtypes |= dict.fromkeys(drafter.attention_layers if drafter else (), dtype)
    caches = Caches(cache_dtypes, dtype)
    share.await_weights()
    capacity, workspace = _fit(config, family, model, weight_bytes, caches, share)
    layers = [block.attention for block in model.blocks]
    read_bytes = cost.layer_bytes + cost.head_bytes
    capacity = structs.replace(
        capacity,
        drafting=drafter and describe_drafting(drafter, read_bytes, layers, device),
        num_adapter_units=lora.num_units if lora else 0,
    )
    capacity = share.agree(with_states_for_drafts(capacity))
    # Stages would not agree on which windows there are.
    if share.layout.pp_size == 1 and not config.moves_pages:
        # More pages are no use beyond a stated limit, or where a step must hold a whole context.
        may_trade = config.enable_chunked_prefill and config.kv_cache_config.max_tokens is None
        capacity = caches.give_back_windows(capacity, layers, may_trade)
        capacity = share.agree(_within_limits(capacity, config, family))
    caches.allocate(capacity, device)
    adapters = Adapters(banks, lora, capacity.max_batch_size) if banks and lora else None
    runner = share.make_runner(model, ops, capacity, adapters)
    if drafter:
        drafter.attach(runner, config.enable_cuda_graphs)
    share.settle(model)
    if ops.is_capturable:
        runner.warm_up(capture_graphs=config.enable_cuda_graphs)
    info = EngineInfo(
        device=str(device),
        device_name=devices.describe_device(device),
        dtype=str(dtype).removeprefix("torch."),
        quantization=quantization,
        kv_cache_dtype=format_name(cache_dtype),
        vocab_size=family.vocab_size,
        model_max_seq_len=family.max_seq_len,
        capacity=capacity,
        cost=cost,
        weight_bytes=weight_bytes,
        workspace_bytes=workspace,
        kv_cache_bytes=caches.size_bytes,
        layout=share.layout,
        server_role=config.server_role,
    )
    return Worker(runner, info, drafter)


def _fit(
    config: EngineConfig,
    family: Family,
    model: Decoder,
    weight_bytes: int,
    caches: Caches,
    share: Share,
) -> tuple[Capacity, int]:
    """The limits that the config and the free memory allow, and the workspace that they need."""
    device = model.embedding.tokens.device
    max_batch_size, max_num_tokens, page_size = DEFAULT_LIMITS[device.type]
    page_size = config.kv_cache_config.tokens_per_block or page_size
    max_seq_len = config.max_seq_len or family.max_seq_len
    max_num_tokens = config.max_num_tokens or max(max_num_tokens, config.max_batch_size or 0)
    step_flags = "--max-num-tokens and --max-batch-size"
    if not config.enable_chunked_prefill and max_seq_len > max_num_tokens:
        max_num_tokens = max_seq_len
        step_flags = "--max-seq-len, which is a step's size without chunked prefill"
    max_batch_size = min(config.max_batch_size or max_batch_size, max_num_tokens)
    num_lanes = share.layout.tp_size if share.layout.attention_dp else 1  # Experts meet them all.
    workspace = memory.workspace_bytes(model, max_num_tokens * num_lanes, max_batch_size)
    if config.speculative_config or config.lora_config:  # Their own graphs and unfused products.
        workspace += workspace // 2
    page_bytes, num_host_pages, num_host_snapshots = page_size * max(caches.token_bytes, 1), 0, 0
    if host_bytes := config.kv_cache_config.host_cache_size:
        with_tokens = page_bytes + 4 * page_size
        on_host = min(share.layout.world_size, max(torch.cuda.device_count(), share.num_sharers))
        num_host_pages, num_host_snapshots = divide_host_memory(
            host_bytes, with_tokens, caches.state_bytes, on_host
        )
        workspace += STAGING_BYTES if device.type == "cuda" else 0
    budget = memory.cache_budget(
        config.kv_cache_config,
        device,
        page_bytes=page_bytes,
        workspace=workspace,
        step_flags=step_flags,
        num_sharers=share.num_sharers,
    )
    if config.max_memory_bytes is not None:
        budget = min(
            budget, memory.room_in_budget(config.max_memory_bytes, weight_bytes, workspace)
        )
    num_snapshots = 0
    if family.has_states:
        drafts = config.speculative_config is not None
        max_batch_size, num_snapshots = caches.fit_states(budget, max_batch_size, drafts)
        budget -= (max_batch_size + num_snapshots) * caches.state_bytes
    capacity = Capacity(
        num_pages=max(budget // page_bytes, 1),
        page_size=page_size,
        max_batch_size=max_batch_size,
        max_num_tokens=max_num_tokens,
        max_seq_len=max_seq_len,
        num_snapshots=num_snapshots,
        num_host_pages=num_host_pages,
        num_host_snapshots=num_host_snapshots,
    )
    return _within_limits(capacity, config, family), workspace


def _within_limits(capacity: Capacity, config: EngineConfig, family: Family) -> Capacity:
    """With no more pages than are wanted, and a context that they hold."""
    page_size, max_tokens = capacity.page_size, config.kv_cache_config.max_tokens
    # Every slot full at the model's own context, which leaves room for idle prefixes.
    num_pages = min(
        capacity.num_pages, max(capacity.max_batch_size, 64) * -(-family.max_seq_len // page_size)
    )
    if max_tokens is not None:
        num_pages = min(num_pages, -(-max_tokens // page_size))
    max_seq_len = min(config.max_seq_len or family.max_seq_len, num_pages * page_size)
    return structs.replace(capacity, num_pages=num_pages, max_seq_len=max_seq_len)


def _cost_of(model: Decoder, cache_dtype: torch.dtype) -> ModelCost:
    linears = [(x, block.share_used(x)) for block in model.blocks for x in block.linears]
    layers = [block.attention for block in model.blocks if block.attention.num_parts]
    return ModelCost(
        layer_params=round(sum(len(x.weight) * x.num_inputs * share for x, share in linears)),
        layer_bytes=round(sum(x.size_bytes * share for x, share in linears)),
        head_params=len(model.head.weight) * model.head.num_inputs,
        head_bytes=model.head.size_bytes,
        kv_bytes_per_token=sum(token_bytes(layer, cache_dtype) for layer in layers),
        attention_width=sum(layer.heads.widths[0] for layer in layers),
    )


def _way_to_more_context(info: EngineInfo, cache: KvCacheConfig) -> str:
    if cache.max_tokens is None and info.device == "cpu":
        return "set --kv-cache-max-tokens"
    if cache.max_tokens is not None and cache.max_tokens <= info.capacity.max_seq_len:
        return "raise --kv-cache-max-tokens"
    narrower = "" if info.kv_cache_dtype in CACHE_DTYPES else " or use --kv-cache-dtype fp8"
    return f"free some memory, raise --free-gpu-memory-fraction{narrower}"


def _report(info: EngineInfo, config: EngineConfig, has_windows: bool) -> None:
    capacity, size = info.capacity, memory.describe_bytes
    formats = info.dtype + (f" with {info.quantization} layers" if info.quantization else "")
    log.info("Running on %s (%s) in %s.", info.device, info.device_name, formats)
    if info.layout.world_size > 1:
        log.info(
            "It leads %d ranks (%s), and these sizes are its own.",
            info.layout.world_size,
            info.layout,
        )
    log.info(
        "Memory: weights %s, workspace %s, KV cache %s.",
        *map(size, (info.weight_bytes, info.workspace_bytes, info.kv_cache_bytes)),
    )
    log.info(
        "The %s KV cache holds %s tokens in pages of %d; the context is %s tokens.",
        info.kv_cache_dtype,
        f"{capacity.num_pages * capacity.page_size:,}",
        capacity.page_size,
        f"{capacity.max_seq_len:,}",
    )
    if tokens := capacity.num_host_pages * capacity.page_size:
        log.info("Host memory keeps %s more tokens.", f"{tokens:,}")
    if capacity.windows:
        tokens = capacity.windows.num_pages * capacity.page_size
        log.info("Windowed layers give pages back, and hold only %s tokens.", f"{tokens:,}")
    wanted = config.max_seq_len or info.model_max_seq_len
    if capacity.max_seq_len < wanted:
        log.warning(
            "The context shrank from %s to %s tokens to fit the KV cache. For more, %s.",
            f"{wanted:,}",
            f"{capacity.max_seq_len:,}",
            _way_to_more_context(info, config.kv_cache_config),
        )
        if has_windows and config.kv_cache_config.max_tokens is None:
            log.warning("With a low enough --max-batch-size, windowed layers give memory back.")
    if config.max_num_tokens and capacity.max_num_tokens > config.max_num_tokens:
        log.warning(
            "max_num_tokens rose to %d: without chunked prefill, a prompt must fit in one step.",
            capacity.max_num_tokens,
        )
