"""What a user can set about an engine. Names follow TensorRT-LLM's where it has one."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from stoker.core.checks import Checks
from stoker.core.errors import ConfigError
from stoker.core.images import MediaAccess
from stoker.core.layout import MAX_RANKS, Layout
from stoker.core.lora import LoraConfig
from stoker.core.schemes import KV_CACHE_RANGES, SCHEMES, SEARCHED_FORMATS
from stoker.core.speculative import SpeculativeConfig

DTYPES = ("auto", "bfloat16", "float16", "float32")
QUANTIZATIONS = tuple(name for name in SCHEMES if name not in SEARCHED_FORMATS)
KV_CACHE_DTYPES = ("auto", *KV_CACHE_RANGES)
LOAD_FORMATS = ("auto", "dummy")
PARALLEL_SIZES = tuple(
    f"{kind}_parallel_size" for kind in ("tensor", "pipeline", "moe_expert", "moe_tensor")
)

_check = Checks(lambda message, _name: ConfigError(message))
_store = object.__setattr__  # The classes are frozen.


def _check_limits(config: object, **least_by_name: int) -> None:
    for name, least in least_by_name.items():
        if (value := getattr(config, name)) is not None:
            _store(config, name, _check.integer(name, value, least))


def split_address(address: object) -> tuple[str, int]:
    found = re.fullmatch(r"([\w.-]+):([0-9]{1,5})", address) if isinstance(address, str) else None
    if not found or not 0 < int(found[2]) < 2**16:
        raise _check.refuse("leader_address", "HOST:PORT", address)
    return found[1], int(found[2])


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
    # The most tokens that a layer sees, sinks included. A list repeats over the layers.
    max_attention_window: Sequence[int] | None = None
    sink_token_length: int | None = None  # The first tokens, which stay in such a window.
    host_cache_size: int | None = None  # Bytes of host memory for evicted pages, on each rank.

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
        self._check_window()
        _check_limits(self, host_cache_size=0)
        if self.host_cache_size and not self.enable_block_reuse:
            raise ConfigError("kv_cache_host_memory_bytes is of no use without block reuse.")

    def _check_window(self) -> None:
        _check_limits(self, sink_token_length=0)
        sizes, sinks = self.max_attention_window, self.sink_token_length or 0
        if sizes is None:
            if sinks:
                raise ConfigError("sink_token_length needs a max_attention_window_size.")
            return
        listed = sizes if isinstance(sizes, list | tuple) and sizes else [sizes]
        sizes = tuple(_check.integer("max_attention_window_size", size, 1) for size in listed)
        _store(self, "max_attention_window", sizes)
        if sinks >= min(sizes):
            raise _check.refuse("sink_token_length", f"below the window of {min(sizes)}", sinks)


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
    # With none of the next six, an engine has the layout that it was built for.
    tensor_parallel_size: int | None = None
    pipeline_parallel_size: int | None = None
    moe_expert_parallel_size: int | None = None  # Times the next, it is the tensor-parallel size.
    moe_tensor_parallel_size: int | None = None
    enable_attention_dp: bool = False
    world_size: int | None = None  # All ranks. What the other sizes leave open is tensor-parallel.
    gpu_device_ids: tuple[int, ...] | None = None  # For each of a host's ranks.
    leader_address: str | None = None  # HOST:PORT, at which other hosts' ranks reach the first.
    rank_timeout_seconds: float = 10.0  # A rank that is silent for so long ends them all.
    server_role: str | None = None  # "context" or "generation", in disaggregated serving.
    kv_transfer_timeout_ms: int = 10_000
    allowed_media_domains: Sequence[str] = ()  # Hosts that images may be fetched from.
    allowed_local_media_path: str | None = None  # A folder that images may be read from.

    def __post_init__(self) -> None:
        self._check_media()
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
        self._check_ranks()
        self._check_role()

    @property
    def moves_pages(self) -> bool:
        """Then a page must hold all that its tokens leave in any layer."""
        return bool(self.server_role or self.kv_cache_config.host_cache_size)

    def layout(self, built: Layout | None = None) -> Layout:
        """`built` is the one that the model's files were written for."""
        tp, pp, ep, moe_tp = (getattr(self, name) for name in PARALLEL_SIZES)
        if built and not (tp or pp or ep or moe_tp) and self.world_size in (None, built.world_size):
            if built.attention_dp or not self.enable_attention_dp:
                return built
            # That switch says nothing of sizes, so the files' stay.
            tp, pp, ep = built.tp_size, built.pp_size, built.ep_size if built.ep_size > 1 else None
        pp = pp or 1
        tp = tp or (-(-self.world_size // pp) if self.world_size else (ep or 1) * (moe_tp or 1))
        ep = ep or (max(tp // moe_tp, 1) if moe_tp else tp if self.enable_attention_dp else 1)
        layout = Layout(tp, pp, ep, self.enable_attention_dp)
        if tp % ep or moe_tp not in (None, tp // ep):
            nearest = max(size for size in range(1, min(ep, tp) + 1) if tp % size == 0)
            raise ConfigError(
                f"--moe-tp-size times --ep-size must be --tp-size, which is {tp}. The nearest "
                f"that can work is --ep-size {nearest} --moe-tp-size {tp // nearest}."
            )
        if self.world_size not in (None, layout.world_size):
            raise ConfigError(
                f"--world-size is {self.world_size}, but {layout} has {layout.world_size} ranks."
            )
        _check.integer("The number of ranks", layout.world_size, 1, MAX_RANKS)
        return layout

    def _check_role(self) -> None:
        _check_limits(self, kv_transfer_timeout_ms=1)
        if (role := self.server_role) is None:
            return
        role = role.lower() if isinstance(role, str) else role
        _store(self, "server_role", _check.choice("server_role", role, ("context", "generation")))
        if not self.kv_cache_config.enable_block_reuse:
            raise ConfigError("--server-role needs block reuse, by which pages are handed over.")

    def _check_ranks(self) -> None:
        for name in PARALLEL_SIZES[2:]:
            if getattr(self, name) == -1:  # TensorRT-LLM's way to leave one unset.
                _store(self, name, None)
        _check_limits(self, **dict.fromkeys((*PARALLEL_SIZES, "world_size"), 1))
        _check.flag("enable_attention_dp", self.enable_attention_dp)
        if (ids := self.gpu_device_ids) is not None:
            if not isinstance(ids, list | tuple) or not ids:
                raise _check.refuse("gpu_device_ids", "a list of GPUs' numbers", ids)
            _store(self, "gpu_device_ids", tuple(_check.integer("A GPU", x, 0) for x in ids))
            if self.device not in ("auto", "cuda"):
                raise ConfigError(f"Give either gpu_device_ids or the device {self.device}.")
        if self.leader_address is not None:
            split_address(self.leader_address)
        name = "rank_timeout_seconds"
        _store(self, name, _check.number(name, self.rank_timeout_seconds, 1, 86400))
        self.layout()

    @property
    def media_access(self) -> MediaAccess:
        return MediaAccess(tuple(self.allowed_media_domains), self.allowed_local_media_path)

    def _check_media(self) -> None:
        hosts, folder = self.allowed_media_domains, self.allowed_local_media_path
        is_list = isinstance(hosts, list | tuple)
        if not (
            is_list and all(isinstance(x, str) and re.fullmatch(r"[\w.:\[\]-]+", x) for x in hosts)
        ):
            raise _check.refuse("allowed_media_domains", "a list of HOST or HOST:PORT", hosts)
        _store(self, "allowed_media_domains", tuple(host.lower() for host in hosts))
        if folder is not None:
            if not (isinstance(folder, str | os.PathLike) and os.path.isdir(folder)):
                raise _check.refuse("allowed_local_media_path", "a folder", folder)
            _store(self, "allowed_local_media_path", os.path.realpath(folder))

    def _check_quantization(self) -> None:
        if self.quantization not in SEARCHED_FORMATS:
            if self.quantization is not None:
                _check.choice("quantization", self.quantization, QUANTIZATIONS)
        elif self.load_format != "dummy":  # Random weights need only the layout.
            raise ConfigError(
                f"{self.quantization} takes too long to be made while a model loads. Run `stoker "
                f"quantize --qformat {self.quantization}` once; its result needs no flag."
            )
