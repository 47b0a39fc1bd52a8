"""Settings from STOKER_* variables and a YAML file. A flag beats a variable, and that the file.

The file's keys are the flags' names, and trtllm-serve's sections are translated to them.
"""

import difflib
import logging
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from stoker.cli.borrowed_flags import RENAMED, is_idle
from stoker.cli.command import note, own_flags
from stoker.core.checks import quoted
from stoker.core.errors import ConfigError

_FLAGS = {
    "kv_cache_config.free_gpu_memory_fraction": "free_gpu_memory_fraction",
    "kv_cache_config.max_tokens": "kv_cache_max_tokens",
    "kv_cache_config.tokens_per_block": "tokens_per_block",
    "kv_cache_config.max_attention_window": "max_attention_window_size",
    "kv_cache_config.sink_token_length": "sink_token_length",
    "kv_cache_config.host_cache_size": "kv_cache_host_memory_bytes",
    "cache_transceiver_config.kv_transfer_timeout_ms": "kv_transfer_timeout_ms",
    "kv_cache_config.dtype": "kv_cache_dtype",
    "kv_cache_config.enable_block_reuse": "enable_block_reuse",
    "scheduler_config.capacity_scheduler_policy": "scheduler_policy",
    "speculative_config.decoding_type": "speculative_decoding_mode",
    "speculative_config.max_draft_len": "max_draft_len",
    "speculative_config.speculative_model_dir": "draft_model",
    "speculative_config.speculative_model": "draft_model",
    "lora_config.lora_dir": "lora_dir",
    "lora_config.max_lora_rank": "max_lora_rank",
    "lora_config.max_loras": "max_loras",
    "lora_config.lora_target_modules": "lora_target_modules",
}
_SECTIONS = {name.partition(".")[0] for name in _FLAGS}
_NO_EFFECT = (
    *("backend", "trust_remote_code", "attn_backend", "guided_decoding_backend", "gpus_per_node"),
    *("cuda_graph_config", "max_beam_width", "print_iter_log", "enable_iter_perf_stats"),
    *("return_perf_metrics", "num_postprocess_workers", "stream_interval"),
    *("kv_cache_config.enable_partial_reuse", "cache_transceiver_config.backend"),
    "cache_transceiver_config.max_tokens_in_buffer",
    *("scheduler_config.context_chunking_policy", "lora_config.max_cpu_loras"),
)
_NOT_FLAGS = ("CONFIG", "KEY_PASSWORD", "KV_TRANSFER_KEY")
_WORKERS_OWN = ("LOAD_FORMAT",)  # A router may share its variables with them. This is no typo.
_GUARDS = ("api_key", "admin_key", "tenants")
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _load(context: typer.Context, path: Path | None) -> None:
    from stoker.checkpoint.files import read_text
    from stoker.core.yaml_files import parse_settings

    _check_variables(context)
    if path is not None:
        context.default_map = _defaults(context, parse_settings(read_text(path), path), path)


SettingsFlag = Annotated[
    Path | None,
    typer.Option(
        "--config",
        "--extra-llm-api-options",
        metavar="FILE",
        help="YAML whose keys are these flags, or trtllm-serve's.",
        envvar="STOKER_CONFIG",
        callback=_load,
        is_eager=True,
    ),
]


def _check_variables(context: typer.Context) -> None:
    """One that is nearly a flag's is a mistake. Others may be Kubernetes's, for a Service."""
    variables = {name.upper(): flag.name.upper() for name, (flag, _) in _spellings(context).items()}
    variables |= {name: name for name in (*variables.values(), *_NOT_FLAGS)}
    for name, value in os.environ.items():
        if (rest := name.removeprefix("STOKER_")) == name:
            continue
        if rest.lower() in _GUARDS and not value.strip():
            raise ConfigError(f"{name} is empty, which would leave the server open. Unset it.")
        if variables.get(rest) != rest and rest not in _WORKERS_OWN:
            for guess in difflib.get_close_matches(rest.upper(), variables, 1, 0.85):
                advice = f"Did you mean STOKER_{variables[guess]}?"
                raise ConfigError(f"There is no setting {quoted(name)}. {advice}")
            note(context, logging.WARNING, f"Ignoring the unknown variable {quoted(name)}.")


def _defaults(context: typer.Context, values: dict[str, Any], path: Path) -> dict[str, Any]:
    from stoker.core.yaml_files import is_null, suggestion

    flags = _spellings(context)
    defaults: dict[str, Any] = {}
    idle, own = [], own_flags(context.command)
    for key, value in _flattened(values):
        is_borrowed = key not in flags and is_idle("--" + key.replace("_", "-"), own)
        if is_borrowed or key in _NO_EFFECT or (key, value) == ("context_parallel_size", "1"):
            idle.append(key)
        elif (found := flags.get(_FLAGS.get(key, key))) is None:
            if key not in _SECTIONS or not is_null(value):
                guess = suggestion(key, [*flags, *_FLAGS, *_SECTIONS, *_NO_EFFECT])
                raise ConfigError(f"{path} has no use for the key {quoted(key)}.{guess}")
        elif value and not is_null(value):
            flag, is_negated = found
            if flag.name in defaults:
                raise ConfigError(f"{path} sets {flag.name} twice, the second time as {key}.")
            defaults[flag.name] = _value_for(flag, is_negated, value, f"{key} in {path}")
        elif key in _GUARDS:
            raise ConfigError(f"{key} in {path} is empty, which would leave the server open.")
    if idle:
        note(context, logging.INFO, f"These keys make no difference here: {', '.join(idle)}.")
    return defaults


def _spellings(context: typer.Context) -> dict[str, tuple[Any, bool]]:
    """Each flag by each of its names, with whether that name turns it off."""
    own = {
        name: (flag, name in flag.secondary_opts)
        for flag in context.command.params
        for name in (*flag.opts, *flag.secondary_opts)
        if not flag.is_eager
    }
    borrowed = {name: own[meant] for name, meant in RENAMED.items() if meant in own}
    return {name.lstrip("-").replace("-", "_"): each for name, each in (borrowed | own).items()}


def _flattened(values: dict[str, Any]) -> list[tuple[str, Any]]:
    pairs = []
    for written, value in values.items():
        if (key := written.replace("-", "_")) in _SECTIONS and isinstance(value, dict):
            pairs += [(f"{key}.{inner.replace('-', '_')}", each) for inner, each in value.items()]
        else:
            pairs.append((key, value))
    return pairs


def _value_for(flag: Any, is_negated: bool, value: Any, where: str) -> Any:
    if flag.name == "lora" and isinstance(value, dict):
        value = [f"{name}={path}" for name, path in value.items()]
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) for each in items):
        raise ConfigError(f"{where} must be a value, with no keys under it.")
    if flag.multiple:
        return items
    if flag.name in ("lora_target_modules", "gpu_device_ids"):
        return ",".join(items)
    if isinstance(value, list):
        raise ConfigError(f"{where} must be one value, not a list.")
    if getattr(flag, "is_flag", False):
        if value.lower() not in _TRUTHS:
            raise ConfigError(f"{where} must be true or false, not {quoted(value)}.")
        return _TRUTHS[value.lower()] != is_negated
    return value
