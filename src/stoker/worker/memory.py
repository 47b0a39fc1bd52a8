"""Divides a device's memory among weights, a step's workspace and the KV cache."""

from pathlib import Path

import psutil
import torch

from stoker.core.config import KvCacheConfig
from stoker.core.errors import ConfigError, ModelError
from stoker.layers.block import Block
from stoker.layers.decoder import Decoder
from stoker.ops.cuda.sizes import MAX_EXPERT_TILE_ROWS
from stoker.worker.graphs import release_cached_memory
from stoker.worker.images import CACHED_TOKENS

GIB = 2**30
# A CPU shares its memory with everything else, so by default the cache takes little of it.
_CPU_CACHE_BYTES = 2 * GIB
_CPU_CACHE_SHARE = 0.25
GPU_RESERVE_BYTES = GIB // 2  # Graphs, kernels' code, and the libraries' scratch space.
_CONTAINER_LIMITS = (  # In cgroup v2, and in v1.
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)


def describe_bytes(size_bytes: float) -> str:
    if size_bytes < 2**17:
        return f"{size_bytes / 2**10:.1f} KiB"
    return f"{size_bytes / GIB:.1f} GiB" if size_bytes >= GIB else f"{size_bytes / 2**20:.1f} MiB"


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        release_cached_memory()
        return torch.cuda.mem_get_info(device)[0]
    return min(psutil.virtual_memory().available, _container_room_bytes())


def _container_room_bytes() -> int:
    for path in _CONTAINER_LIMITS:
        try:
            limit = int(path.read_text())
        except (OSError, ValueError):  # No such cgroup, or the word "max".
            continue
        # Mapped files, such as the checkpoint just read, count as resident but give way on demand.
        used = psutil.Process().memory_info()
        return max(limit - (used.rss - used.shared), 0)
    return 2**63


def is_exhaustion(error: Exception) -> bool:
    """Only PyTorch's own GPU allocator has an error type for this."""
    signs = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def check_weights_fit(
    weight_bytes: int, device: torch.device, quantized: bool, loaded_bytes: int = 0
) -> None:
    free = free_bytes(device) + loaded_bytes
    if weight_bytes > free:
        smaller = "" if quantized else ", or halve its size with --quantization fp8"
        smaller += ". --tp-size divides it among GPUs" if device.type == "cuda" else ""
        raise ModelError(
            f"The model's weights need {describe_bytes(weight_bytes)}, but {device} has only "
            f"{describe_bytes(free)} of memory free. Free some, choose a smaller model{smaller}."
        )


def check_adapters_fit(size_bytes: int, device: torch.device) -> None:
    if size_bytes > (free := free_bytes(device)):
        raise ConfigError(
            f"Room for adapters takes {describe_bytes(size_bytes)}, but {device} has "
            f"{describe_bytes(free)} free. Lower --max-loras or --max-lora-rank, or name fewer "
            "--lora-target-modules."
        )


def expert_padding(block: Block) -> int:
    """The most values that a GPU adds as it sorts rows into whole tiles for each expert."""
    packed = block.mlp_in.packed
    if not block.router or (packed and packed.scheme.bits != 4):
        return 0
    return MAX_EXPERT_TILE_ROWS * (block.mlp_in.output_width + block.mlp_out.output_width)


def workspace_bytes(model: Decoder, max_num_tokens: int, max_batch_size: int) -> int:
    """An upper estimate of the largest step's activations and logits."""
    tokens = model.embedding.tokens
    vocab_size, hidden_size = tokens.shape
    width = int(1.5 * max(block.step_width for block in model.blocks)) + hidden_size
    activations = max_num_tokens * width * (tokens.itemsize if tokens.is_cuda else 4)
    # For many rows, a GPU may widen one packed layer at a time.
    linears = [x for block in model.blocks for x in block.linears if not x.num_experts]
    widened = (len(x.weight) * x.num_inputs for x in linears if x.packed)
    reserve = GPU_RESERVE_BYTES + max(widened, default=0) * tokens.itemsize if tokens.is_cuda else 0
    if tokens.is_cuda:
        reserve += max(map(expert_padding, model.blocks)) * tokens.itemsize
    if (vision := model.embedding.vision) and tokens.is_cuda:
        kept = (CACHED_TOKENS + max_num_tokens) * hidden_size
        reserve += (vision.max_tokens * vision.step_width + kept) * tokens.itemsize
    return activations + max_batch_size * vocab_size * 4 + reserve


def room_in_budget(budget: int, weights: int, workspace: int) -> int:
    """The bytes that a budget leaves for the KV cache."""
    if budget <= weights + workspace:
        raise ConfigError(
            f"The model's memory budget is {describe_bytes(budget)}, but its weights need "
            f"{describe_bytes(weights)} and a step needs {describe_bytes(workspace)}. Raise it."
        )
    return budget - weights - workspace


def cache_budget(
    config: KvCacheConfig,
    device: torch.device,
    *,
    page_bytes: int,
    workspace: int,
    step_flags: str,
    num_sharers: int = 1,
) -> int:
    """In bytes, and enough for a page."""
    free = free_bytes(device) // num_sharers
    budget = (free - workspace) * config.free_gpu_memory_fraction
    if device.type == "cpu" and config.max_tokens is None:
        budget = min(budget, _CPU_CACHE_BYTES, free * _CPU_CACHE_SHARE)
    if budget < page_bytes:
        raise ConfigError(
            f"No memory is left for the KV cache: {device} has {describe_bytes(free)} free after "
            f"the weights, and a step needs {describe_bytes(workspace)}. Lower {step_flags}, "
            "or raise --free-gpu-memory-fraction."
        )
    return int(budget)
