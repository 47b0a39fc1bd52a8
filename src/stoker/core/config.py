"""What a user can set about an engine. Names follow TensorRT-LLM's where it has one."""

import os
import re
from dataclasses import dataclass, field
from enum import StrEnum

from stoker.core.checks import Checks
from stoker.core.errors import ConfigError
from stoker.core.lora import LoraConfig
from stoker.core.schemes import KV_CACHE_RANGES, SCHEMES, SEARCHED_FORMATS
from stoker.core.speculative import SpeculativeConfig

DTYPES = ("auto", "bfloat16", "float16", "float32")
QUANTIZATIONS = tuple(name for name in SCHEMES if name not in SEARCHED_FORMATS)
KV_CACHE_DTYPES = ("auto", *KV_CACHE_RANGES)
LOAD_FORMATS = ("auto", "dummy")

_check = Checks(lambda message, _name: ConfigError(message))
_store = object.__setattr__  # The classes are frozen.


def _check_limits(config: object, **least_by_name: int) -> None:
    for name, least in least_by_name.items():
        if (value := getattr(config, name)) is not None:
            _store(config, name, _check.integer(name, value, least))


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
    dtype: str = "auto"  # "auto", "fp8", "int8" or "nvfp4"

    def __post_init__(self) -> None:
        _check.flag("enable_block_reuse", self.enable_block_reuse)
        _check.choice("The KV cache's dtype", self.dtype, KV_CACHE_DTYPES)
        _check_limits(self, max_tokens=2, tokens_per_block=1)
        if self.tokens_per_block not in (None, 1, 2, 4, 8, 16, 32, 64, 128):
            expected = "a power of two up to 128"
            raise _check.refuse("tokens_per_block", expected, self.tokens_per_block)
        name = "free_gpu_memory_fraction"
        _store(self, name, _check.number(name, self.free_gpu_memory_fraction, 0, 1))
        if self.free_gpu_memory_fraction == 0:
            raise _check.refuse(name, "above 0", 0)


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    capacity_scheduler_policy: CapacitySchedulerPolicy = CapacitySchedulerPolicy.MAX_UTILIZATION

    def __post_init__(self) -> None:
        policy = self.capacity_scheduler_policy
        name = policy.lower().replace("-", "_") if isinstance(policy, str) else policy
        name = _check.choice("The scheduler policy", name, list(CapacitySchedulerPolicy))
        _store(self, "capacity_scheduler_policy", CapacitySchedulerPolicy(name))


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """Everything that starts an engine. Limits left unset are chosen by model and device."""

    model: str  # A Hub name or a folder.
    revision: str | None = None
    load_format: str = "auto"  # "auto" or "dummy"
    dtype: str = "auto"  # "auto", "bfloat16", "float16" or "float32"
    quantization: str | None = None  # One of QUANTIZATIONS.
    device: str = "auto"  # "auto", "cpu", "cuda" or "cuda:N"
    max_batch_size: int | None = None
    max_num_tokens: int | None = None
    max_seq_len: int | None = None
    max_memory_bytes: int | None = None  # For weights, workspace and KV cache together.
    enable_chunked_prefill: bool = True
    enable_cuda_graphs: bool = True
    disable_overlap_scheduler: bool = False
    kv_cache_config: KvCacheConfig = field(default_factory=KvCacheConfig)
    scheduler_config: SchedulerConfig = field(default_factory=SchedulerConfig)
    speculative_config: SpeculativeConfig | None = None
    lora_config: LoraConfig | None = None
    verify_key: str | None = None  # The file of a public key that must have signed the engine.
    trust_engine: bool = False  # Use an engine's compiled kernels without a signature.

    def __post_init__(self) -> None:
        if isinstance(self.model, os.PathLike):
            _store(self, "model", os.fspath(self.model))
        if not isinstance(self.model, str) or not self.model.strip():
            raise _check.refuse("model", "a Hugging Face name or a folder", self.model)
        if not isinstance(self.revision, str | None):
            raise _check.refuse("revision", "a branch, tag or commit", self.revision)
        # Going through str() lets a torch.dtype or a torch.device stand for its name.
        _store(self, "dtype", str(self.dtype).removeprefix("torch."))
        _store(self, "device", str(self.device))
        _check.choice("dtype", self.dtype, DTYPES)
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", self.device):
            raise _check.refuse("device", "auto, cpu, cuda or cuda:N", self.device)
        _check.choice("load_format", self.load_format, LOAD_FORMATS)
        self._check_quantization()
        if isinstance(self.verify_key, os.PathLike):
            _store(self, "verify_key", os.fspath(self.verify_key))
        if not isinstance(self.verify_key, str | None) or self.verify_key == "":
            raise _check.refuse("verify_key", "the path of a public key", self.verify_key)
        _check.flag("trust_engine", self.trust_engine)
        _check_limits(self, max_batch_size=1, max_num_tokens=1, max_seq_len=2, max_memory_bytes=1)
        for name in ("enable_chunked_prefill", "enable_cuda_graphs", "disable_overlap_scheduler"):
            _check.flag(name, getattr(self, name))
        if not isinstance(self.kv_cache_config, KvCacheConfig):
            raise _check.refuse("kv_cache_config", "a KvCacheConfig", self.kv_cache_config)
        if not isinstance(self.scheduler_config, SchedulerConfig):
            raise _check.refuse("scheduler_config", "a SchedulerConfig", self.scheduler_config)
        if not isinstance(self.speculative_config, SpeculativeConfig | None):
            expected = "a config such as NGramDecodingConfig"
            raise _check.refuse("speculative_config", expected, self.speculative_config)
        if not isinstance(self.lora_config, LoraConfig | None):
            raise _check.refuse("lora_config", "a LoraConfig", self.lora_config)

    def _check_quantization(self) -> None:
        if self.quantization not in SEARCHED_FORMATS:
            if self.quantization is not None:
                _check.choice("quantization", self.quantization, QUANTIZATIONS)
        elif self.load_format != "dummy":  # Random weights need only the layout.
            raise ConfigError(
                f"{self.quantization} takes too long to be made while a model loads. Run `stoker "
                f"quantize --qformat {self.quantization}` once; its result needs no flag."
            )
