"""What a config and a model's small files decide, before any weight is read."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from stoker.checkpoint.model import StoredModel, open_model, open_rank
from stoker.checkpoint.quantization import StoredQuantization
from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError
from stoker.core.schemes import SCHEMES, Scheme
from stoker.layers import engine_weights
from stoker.layers.decoder import Family
from stoker.layers.pieces import PiecesSource, SlicingSource
from stoker.layers.source import RandomSource, Source
from stoker.models.registry import find_family

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Blueprint:
    config: EngineConfig  # With an engine's defaults filled in.
    stored: StoredModel
    family: Family
    quantization: str | None
    schemes: tuple[Scheme, ...]
    scheme_to_apply: Scheme | None  # To layers that are stored in 16 or 32 bits.
    kv_cache_dtype: str

    @property
    def bytes_per_weight(self) -> float:
        """Inside the layers, scales included. 0 when they are not quantized."""
        return min((scheme.bytes_per_weight for scheme in self.schemes), default=0)

    @property
    def quantizes_only_experts(self) -> bool:
        return bool(self.stored.quantization and self.stored.quantization.only_experts)

    @property
    def needs_fp8_arithmetic(self) -> bool:
        return self.kv_cache_dtype == "fp8" or any(
            scheme.inputs == "fp8" for scheme in self.schemes
        )

    def open_source(self, device: torch.device, dtype: torch.dtype, rank: int = 0) -> Source:
        """`rank` is that of the folder to read first, in an engine that has several."""
        if self.config.load_format == "dummy":
            return RandomSource(device, dtype)
        stored = self.stored
        read = (stored.quantization or StoredQuantization(None)).read
        if stored.engine is not None:
            read = partial(engine_weights.read_layer, stored.engine.manifest)

        def open_folder(index: int) -> SlicingSource:
            weights = open_rank(stored.engine, index) if stored.engine else stored.open_weights()
            return SlicingSource(
                self.family.rearrange(weights), self.family.base_prefix, device, dtype, read
            )

        count = stored.engine.manifest.layout.world_size if stored.engine else 1
        return open_folder(0) if count == 1 else PiecesSource(open_folder, count, rank)


def read_blueprint(config: EngineConfig, config_path: Path | None = None) -> Blueprint:
    stored = open_model(
        config.model, config.revision, verify_key=config.verify_key, config_path=config_path
    )
    family = find_family(stored.config)
    config = _with_engine_defaults(config, stored)
    if (config.max_seq_len or 0) > family.max_seq_len:
        raise ConfigError(
            f"max_seq_len is {config.max_seq_len}, but the model's context is "
            f"{family.max_seq_len} tokens. Lower it or leave it unset."
        )
    declared = stored.quantization or StoredQuantization(None)
    if declared.name and config.quantization not in (None, declared.name):
        raise ConfigError(
            f"The model is already quantized as {declared.name}. Leave --quantization unset."
        )
    schemes = declared.schemes
    if config.quantization and not declared.name:
        schemes = (SCHEMES[config.quantization],)
    # Layers that a quantized checkpoint left in 16 bits stay so.
    applies = not declared.name or declared.is_deferred or config.load_format == "dummy"
    wanted_cache = config.kv_cache_config.dtype
    kv_cache_dtype = declared.kv_cache_dtype if wanted_cache == "auto" else wanted_cache
    check_cache_fits(kv_cache_dtype, family)
    _check_features_fit(config, family)
    return Blueprint(
        config,
        stored,
        family,
        declared.name or config.quantization,
        schemes,
        schemes[0] if schemes and applies else None,
        kv_cache_dtype,
    )


def _check_features_fit(config: EngineConfig, family: Family) -> None:
    if family.has_states and config.server_role:
        raise ConfigError(
            "Disaggregated serving hands over pages, and not the states of this model's recurrent "
            "layers. Leave --server-role unset."
        )


def check_cache_fits(kv_cache_dtype: str, family: Family) -> None:
    if kv_cache_dtype == "nvfp4" and family.has_latents:
        raise ConfigError("Latents cannot be cached in NVFP4. Use --kv-cache-dtype fp8 or int8.")
    if kv_cache_dtype == "nvfp4" and family.heads.dim % 16:
        raise ConfigError(
            f"An NVFP4 KV cache needs heads of a multiple of 16 dims, and this model's have "
            f"{family.heads.dim}. Use --kv-cache-dtype fp8 or int8."
        )


def _with_engine_defaults(config: EngineConfig, stored: StoredModel) -> EngineConfig:
    if stored.engine is None:
        if config.trust_engine:
            logger.info("No difference from --trust-engine: %s is not an engine.", config.model)
        return config
    defaults, cache = stored.engine.manifest.defaults, config.kv_cache_config
    limits: dict[str, Any] = {
        name: getattr(config, name) or getattr(defaults, name)
        for name in ("max_batch_size", "max_num_tokens", "max_seq_len")
    }
    if not config.max_num_tokens and limits["max_num_tokens"]:  # A step must hold a raised batch.
        limits["max_num_tokens"] = max(limits["max_num_tokens"], config.max_batch_size or 0)
    page_size = cache.tokens_per_block or defaults.tokens_per_block
    return replace(
        config,
        dtype=defaults.dtype if config.dtype == "auto" else config.dtype,
        kv_cache_config=replace(cache, tokens_per_block=page_size),
        **limits,
    )
