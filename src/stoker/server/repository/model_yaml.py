"""A version folder's model.yaml, which holds `LLM`'s arguments as in the `llmapi` template."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any, TypeVar

import yaml

from stoker.checkpoint.files import read_text
from stoker.core.checks import quoted
from stoker.core.config import EngineConfig, KvCacheConfig, SchedulerConfig
from stoker.core.errors import ConfigError, ModelError
from stoker.core.lora import LoraConfig
from stoker.core.speculative import IDLE_ARGUMENTS, SpeculativeConfig
from stoker.core.yaml_files import with_plain_spaces
from stoker.protocols.job import Json
from stoker.server.repository.parameters import Notes, note_no_effect

FILE_NAME = "model.yaml"

_Config = TypeVar("_Config", EngineConfig, KvCacheConfig, SchedulerConfig)

_NUMBER_OR_SWITCH = re.compile(r"[0-9]+(\.[0-9]+)?|[Tt]rue|[Ff]alse")
_NAMES = ("model", "tokenizer", "revision")
_OPERATORS_OWN = ("verify_key", "trust_engine")
_SECTIONS: dict[str, Any] = {"speculative_config": SpeculativeConfig, "lora_config": LoraConfig}
_SPELLINGS = {
    "decoding_type": "mode",
    "speculative_model_dir": "draft_model",
    "speculative_model": "draft_model",
    "max_matching_ngram_size": "max_ngram_size",
    "is_public_pool": "shares_outputs",
    **dict.fromkeys(("num_nextn_predict_layers", "max_window_size"), "max_draft_len"),
    **dict.fromkeys(("eagle_choices", "medusa_choices"), "tree_paths"),
    "max_total_draft_tokens": "max_tree_size",
    "max_verification_set_size": "tree_width",
}
_OWN_KEYS = ("tokenizer", "triton_config")
NO_EFFECT = (
    *("backend", "trust_remote_code", "attn_backend", "guided_decoding_backend", "gpus_per_node"),
    *("cuda_graph_config", "use_cuda_graph", "cuda_graph_padding_enabled", "max_beam_width"),
    *("print_iter_log", "enable_iter_perf_stats", "return_perf_metrics", "num_postprocess_workers"),
    *("enable_partial_reuse", "context_chunking_policy", "stream_interval", *IDLE_ARGUMENTS),
    # These choose among TensorRT-LLM's kernels and collectives, and when its ranks take prompts.
    *("moe_config", "moe_backend", "moe_max_num_tokens", "nvfp4_gemm_config", "allreduce_strategy"),
    *("attention_dp_config", "enable_lm_head_tp_in_adp"),
    *("batch_wait_timeout_iters", "batch_wait_max_tokens_ratio"),
)


def read_model_yaml(folder: Path) -> Json:
    """Empty if there is none. Nulls and unfilled placeholders are left out."""
    if not (path := folder / FILE_NAME).exists():
        return {}
    try:
        arguments = yaml.safe_load(with_plain_spaces(read_text(path)))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}," if mark else path
        raise ModelError(
            f"{where} is not valid YAML: {getattr(error, 'problem', error)}."
        ) from None
    if not isinstance(arguments, dict | None):
        raise ModelError(f"{path} must hold keys and values, such as `model: NAME`.")
    arguments = _set_only(arguments or {})
    for name, kind in (("model", str), ("tokenizer", str), ("triton_config", dict)):
        if not isinstance(arguments.get(name, kind()), kind):
            raise ModelError(f"{name} in {path} cannot be {quoted(arguments[name])}.")
    return arguments


def apply_arguments(config: EngineConfig, arguments: Json, notes: Notes) -> EngineConfig:
    idle: list[str] = []
    try:
        config = _apply(config, {k: v for k, v in arguments.items() if k not in _OWN_KEYS}, idle)
    except ConfigError as error:
        raise ModelError(f"In {FILE_NAME}: {error}") from None
    note_no_effect(notes, idle)
    return config


def arguments_for(config: Any, defaults: Any) -> Json:
    """What `apply_arguments` needs to turn `defaults` into `config`."""
    arguments = {}
    for name, value in vars(config).items():
        if value != (default := getattr(defaults, name)):
            is_nested = dataclasses.is_dataclass(value)
            default = default or type(value)  # A section that was off has its class's defaults.
            arguments[name] = arguments_for(value, default) if is_nested else value
    return json.loads(json.dumps(arguments))  # Plain enums and lists.


def section_keys() -> dict[str, str]:
    """Each `section.key` that is read, with the `section.field` that it sets."""
    kinds: dict[str, Any] = {"kv_cache_config": KvCacheConfig, "scheduler_config": SchedulerConfig}
    return {
        f"{section}.{key}": f"{section}.{field}"
        for section, kind in (kinds | _SECTIONS).items()
        for key in (*kind.__dataclass_fields__, *_SPELLINGS)
        if (field := _SPELLINGS.get(key, key)) in kind.__dataclass_fields__
    }


def _apply(config: _Config, arguments: Json, idle: list[str]) -> _Config:
    changes = {}
    for name, value in arguments.items():
        if name in _OPERATORS_OWN:
            raise ConfigError(f"{name} decides what is trusted, so only the server's flag sets it.")
        if name in _SECTIONS and isinstance(value, dict):
            changes[name] = _read_section(name, value, idle)
        elif name in vars(config):
            is_nested = dataclasses.is_dataclass(getattr(config, name)) and isinstance(value, dict)
            changes[name] = _apply(getattr(config, name), value, idle) if is_nested else value
        elif name in NO_EFFECT:
            idle.append(name)
        elif not (str(name).endswith("_parallel_size") and value == 1):
            raise ConfigError(f"{quoted(name)}: {quoted(value)} is not supported. Remove it.")
    return dataclasses.replace(config, **changes)


def _read_section(section: str, values: Json, idle: list[str]) -> Any:
    kind, fields = _SECTIONS[section], Json()
    for name, value in values.items():
        if (own_name := _SPELLINGS.get(name, name)) in kind.__dataclass_fields__:
            if fields.setdefault(own_name, value) != value:
                raise ConfigError(f"{section} sets {own_name} twice, the second time as {name}.")
        elif name in NO_EFFECT:
            idle.append(name)
        else:
            raise ConfigError(f"{quoted(name)} in {section} is not supported. Remove it.")
    return kind(**fields)


def _set_only(arguments: Json, depth: int = 2) -> Json:
    return {
        name: _set_only(value, depth - 1)
        if isinstance(value, dict) and depth
        else _typed(name, value)
        for name, value in arguments.items()
        if value is not None and not (isinstance(value, str) and "${" in value)
    }


def _typed(name: str, value: object) -> object:
    """Templating tools put quotes around numbers and switches."""
    if isinstance(value, str) and name not in _NAMES and _NUMBER_OR_SWITCH.fullmatch(value):
        return yaml.safe_load(value)
    return value
