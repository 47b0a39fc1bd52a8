"""From a config to a warm worker: load the model, size the cache, capture the graphs."""

import traceback
from collections.abc import Callable
from contextlib import nullcontext

import torch
from msgspec import structs

from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError
from stoker.core.status import EngineInfo, ModelCost
from stoker.layers.decoder import Decoder
from stoker.ops.cpu.threads import dismiss_idle_threads
from stoker.ops.kv_cache import CACHE_DTYPES, format_name, token_bytes
from stoker.ops.reference import ReferenceOps
from stoker.worker import device as devices
from stoker.worker import memory
from stoker.worker.adapters import Adapters
from stoker.worker.announcement import announce
from stoker.worker.blueprint import Blueprint, read_blueprint
from stoker.worker.caches import Caches, with_states_for_drafts
from stoker.worker.capacity import fit_capacity, within_limits
from stoker.worker.drafters.costs import describe_drafting
from stoker.worker.engine_kernels import adopt_tactics, install_kernels
from stoker.worker.loading import estimate_weight_bytes
from stoker.worker.share import Share
from stoker.worker.worker import Worker

MakeOps = Callable[[torch.device, torch.dtype], ReferenceOps]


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
    announce(worker.info, blueprint.config, has_windows)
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
    capacity, workspace = fit_capacity(config, family, model, weight_bytes, caches, share)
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
        capacity = share.agree(within_limits(capacity, config, family))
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
