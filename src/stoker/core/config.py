"""What a user can set about an engine. Names follow TensorRT-LLM's where it has one."""

from dataclasses import dataclass, field
from enum import StrEnum


class CapacitySchedulerPolicy(StrEnum):
    """How requests are admitted to the KV cache."""

    MAX_UTILIZATION = "max_utilization"
    GUARANTEED_NO_EVICT = "guaranteed_no_evict"


@dataclass(frozen=True, kw_only=True)
class KvCacheConfig:
    """The paged KV cache. With both `max_tokens` and a fraction, the smaller cache wins."""

    enable_block_reuse: bool = True
    max_tokens: int | None = None
    free_gpu_memory_fraction: float = 0.9
    tokens_per_block: int | None = None  # A power of two up to 128; chosen by device when unset.
    dtype: str = "auto"  # "auto" or "fp8"


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    capacity_scheduler_policy: CapacitySchedulerPolicy = CapacitySchedulerPolicy.MAX_UTILIZATION


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """Everything that starts an engine. Limits left unset are chosen by model and device."""

    model: str  # A Hub name or a folder.
    revision: str | None = None
    load_format: str = "auto"  # "auto" or "dummy"
    dtype: str = "auto"  # "auto", "bfloat16", "float16" or "float32"
    quantization: str | None = None  # "fp8" or "fp8_pc_pt"
    device: str = "auto"  # "auto", "cpu", "cuda" or "cuda:N"
    max_batch_size: int | None = None
    max_num_tokens: int | None = None
    max_seq_len: int | None = None
    enable_chunked_prefill: bool = True
    enable_cuda_graphs: bool = True
    disable_overlap_scheduler: bool = False
    kv_cache_config: KvCacheConfig = field(default_factory=KvCacheConfig)
    scheduler_config: SchedulerConfig = field(default_factory=SchedulerConfig)
