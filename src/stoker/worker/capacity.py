"""An engine's limits: its pages, slots and steps, from its config and the memory that is free."""

import torch
from msgspec import structs

from stoker.core.config import EngineConfig
from stoker.core.status import Capacity
from stoker.layers.decoder import Decoder, Family
from stoker.worker import memory
from stoker.worker.caches import Caches
from stoker.worker.host_pages import STAGING_BYTES, divide_host_memory
from stoker.worker.share import Share

# By device: sequences in a step, tokens in a step, and tokens in a page.
DEFAULT_LIMITS = {"cuda": (2048, 8192, 64), "cpu": (64, 512, 32)}


def fit_capacity(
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
    num_lanes = share.layout.num_lanes  # Experts meet them all.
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
    return within_limits(capacity, config, family), workspace


def within_limits(capacity: Capacity, config: EngineConfig, family: Family) -> Capacity:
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
