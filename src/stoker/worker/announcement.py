"""What start-up tells the user: the device, the memory's division, and any limit that moved."""

import logging

from stoker.core.config import EngineConfig, KvCacheConfig
from stoker.core.status import EngineInfo
from stoker.ops.kv_cache import CACHE_DTYPES
from stoker.worker import memory

logger = logging.getLogger(__name__)


def _way_to_more_context(info: EngineInfo, cache: KvCacheConfig) -> str:
    if cache.max_tokens is None and info.device == "cpu":
        return "set --kv-cache-max-tokens"
    if cache.max_tokens is not None and cache.max_tokens <= info.capacity.max_seq_len:
        return "raise --kv-cache-max-tokens"
    narrower = "" if info.kv_cache_dtype in CACHE_DTYPES else " or use --kv-cache-dtype fp8"
    return f"free some memory, raise --free-gpu-memory-fraction{narrower}"


def announce(info: EngineInfo, config: EngineConfig, has_windows: bool) -> None:
    capacity, size = info.capacity, memory.describe_bytes
    formats = info.dtype + (f" with {info.quantization} layers" if info.quantization else "")
    logger.info("Running on %s (%s) in %s.", info.device, info.device_name, formats)
    if info.layout.world_size > 1:
        logger.info(
            "It leads %d ranks (%s), and these sizes are its own.",
            info.layout.world_size,
            info.layout,
        )
    logger.info(
        "Memory: weights %s, workspace %s, KV cache %s.",
        *map(size, (info.weight_bytes, info.workspace_bytes, info.kv_cache_bytes)),
    )
    logger.info(
        "The %s KV cache holds %s tokens in pages of %d; the context is %s tokens.",
        info.kv_cache_dtype,
        f"{capacity.num_pages * capacity.page_size:,}",
        capacity.page_size,
        f"{capacity.max_seq_len:,}",
    )
    if tokens := capacity.num_host_pages * capacity.page_size:
        logger.info("Host memory keeps %s more tokens.", f"{tokens:,}")
    if capacity.windows:
        tokens = capacity.windows.num_pages * capacity.page_size
        logger.info("Windowed layers give pages back, and hold only %s tokens.", f"{tokens:,}")
    if capacity.drafting:
        logger.info(
            "Drafts are up to %d tokens deep. Steps go without them while they do not pay.",
            capacity.drafting.max_depth,
        )
    wanted = config.max_seq_len or info.model_max_seq_len
    if capacity.max_seq_len < wanted:
        logger.warning(
            "The context shrank from %s to %s tokens to fit the KV cache. For more, %s.",
            f"{wanted:,}",
            f"{capacity.max_seq_len:,}",
            _way_to_more_context(info, config.kv_cache_config),
        )
        if has_windows and config.kv_cache_config.max_tokens is None:
            logger.warning("With a low enough --max-batch-size, windowed layers give memory back.")
    if config.max_num_tokens and capacity.max_num_tokens > config.max_num_tokens:
        logger.warning(
            "max_num_tokens rose to %d: without chunked prefill, a prompt must fit in one step.",
            capacity.max_num_tokens,
        )
