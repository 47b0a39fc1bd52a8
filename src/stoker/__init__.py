"""Quantize, tune and serve large language models.

Names are imported on first use, so that the command line and the front ends start quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stoker.api.llm import LLM
    from stoker.api.logprobs import Logprob
    from stoker.api.model_runner import ModelRunner
    from stoker.api.outputs import CompletionOutput, RequestOutput
    from stoker.core.config import CapacitySchedulerPolicy, KvCacheConfig, SchedulerConfig
    from stoker.core.constraints import GuidedDecodingParams, ThinkingParams
    from stoker.core.errors import (
        ConfigError,
        EngineError,
        ModelError,
        OutputError,
        RequestError,
        StokerError,
    )
    from stoker.core.lora import LoraConfig, LoRARequest
    from stoker.core.sampling import SamplingParams
    from stoker.core.speculative import (
        DraftTargetDecodingConfig,
        Eagle3DecodingConfig,
        EagleDecodingConfig,
        LookaheadDecodingConfig,
        MedusaDecodingConfig,
        MTPDecodingConfig,
        NGramDecodingConfig,
        SpeculativeConfig,
    )
    from stoker.models.registry import register_model

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "CapacitySchedulerPolicy",
    "CompletionOutput",
    "ConfigError",
    "DraftTargetDecodingConfig",
    "Eagle3DecodingConfig",
    "EagleDecodingConfig",
    "EngineError",
    "GuidedDecodingParams",
    "KvCacheConfig",
    "LoRARequest",
    "Logprob",
    "LookaheadDecodingConfig",
    "LoraConfig",
    "MTPDecodingConfig",
    "MedusaDecodingConfig",
    "ModelError",
    "ModelRunner",
    "NGramDecodingConfig",
    "OutputError",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "SchedulerConfig",
    "SpeculativeConfig",
    "StokerError",
    "ThinkingParams",
    "__version__",
    "register_model",
]

# Light ones first.
_HOMES = (
    "core.errors",
    "core.config",
    "core.sampling",
    "core.speculative",
    "api.outputs",
    "api.llm",
    "api.model_runner",
    "models.registry",
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in _HOMES:
            if value := getattr(import_module(f"stoker.{home}"), name, None):
                globals()[name] = value
                return value
    raise AttributeError(f"module 'stoker' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
