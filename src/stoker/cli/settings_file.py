"""Settings from STOKER_* variables and a YAML file. A flag beats a variable, and that the file.

The file's keys are the flags' names, and trtllm-serve's sections are translated to them. A
section takes what it does in a repository's model.yaml, even if no flag covers that.
"""

import difflib
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from stoker.cli.borrowed_flags import RENAMED, check_off, is_idle, is_lacking
from stoker.cli.command import note, own_flags
from stoker.cli.guards import check_guard
from stoker.core.checks import quoted
from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError
from stoker.core.lora import LoraConfig
from stoker.core.speculative import SpeculativeConfig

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
    "speculative_config.mode": "speculative_decoding_mode",
    "speculative_config.max_draft_len": "max_draft_len",
    "speculative_config.draft_model": "draft_model",
    "speculative_config.tree_width": "draft_tree_width",
    "lora_config.lora_dir": "lora_dir",
    "lora_config.max_lora_rank": "max_lora_rank",
    "lora_config.max_loras": "max_loras",
    "lora_config.lora_target_modules": "lora_target_modules",
}
_SECTIONS = {name.partition(".")[0] for name in _FLAGS}
_NO_EFFECT = (  # Beside model.yaml's.
    "lora_config.max_cpu_loras",
    "cache_transceiver_config.backend",
    "cache_transceiver_config.max_tokens_in_buffer",
)
_OFF_BY_DEFAULT = {"speculative_config": SpeculativeConfig, "lora_config": LoraConfig}
_FIELDS = "stoker.fields"  # In a context: by section, the file's values that no flag covers.
_NOT_FLAGS = ("CONFIG", "KEY_PASSWORD", "KV_TRANSFER_KEY")
_WORKERS_OWN = ("LOAD_FORMAT",)  # A router may share its variables with them. This is no typo.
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


def with_file_fields(config: EngineConfig, context: typer.Context) -> EngineConfig:
    """Adds what the file's sections set and no flag covers."""
    for name, fields in context.meta.get(_FIELDS, {}).items():
        section = getattr(config, name)
        section = replace(section, **fields) if section else _OFF_BY_DEFAULT[name](**fields)
        config = replace(config, **{name: section})
    return config


def _check_variables(context: typer.Context) -> None:
    """One that is nearly a flag's is a mistake. Others may be Kubernetes's, for a Service."""
    variables = {name.upper(): flag.name.upper() for name, (flag, _) in _spellings(context).items()}
    variables |= {name: name for name in (*variables.values(), *_NOT_FLAGS)}
    for name, value in os.environ.items():
        if (rest := name.removeprefix("STOKER_")) == name:
            continue
        if variables.get(rest) == rest:
            check_guard(rest.lower(), value, name)
        if variables.get(rest) != rest and rest not in _WORKERS_OWN:
            for guess in difflib.get_close_matches(rest.upper(), variables, 1, 0.85):
                advice = f"Did you mean STOKER_{variables[guess]}?"
                raise ConfigError(f"There is no setting {quoted(name)}. {advice}")
            note(context, logging.WARNING, f"Ignoring the unknown variable {quoted(name)}.")


def _defaults(context: typer.Context, values: dict[str, Any], path: Path) -> dict[str, Any]:
    from stoker.core.yaml_files import is_null
    from stoker.server.repository.model_yaml import NO_EFFECT

    flags, pairs = _spellings(context), _flattened(values)
    settings = _settings_by_key(flags)
    defaults: dict[str, Any] = {}
    idle, seen, own = [], set(), own_flags(context.command)
    for key, value in pairs:
        as_flag = "--" + key.replace("_", "-")
        is_borrowed = key not in flags and is_idle(as_flag, own)
        if key not in _SECTIONS and key not in settings and is_lacking(as_flag, own):
            check_off(as_flag, str(value), f"{key}, which {path} sets")
            is_borrowed = True
        has_no_effect = key in _NO_EFFECT or key.rpartition(".")[2] in NO_EFFECT
        if is_borrowed or has_no_effect or (key, value) == ("context_parallel_size", "1"):
            idle.append(key)
        elif (name := settings.get(key)) is None:
            if key not in _SECTIONS or not is_null(value):
                guess = _suggestion(key, settings, [each for each, _ in pairs], NO_EFFECT)
                raise ConfigError(f"{path} has no use for the key {quoted(key)}.{guess}")
        elif not value or is_null(value):
            check_guard(name, "", f"{key} in {path}")
        elif name in seen:
            raise ConfigError(f"{path} sets {name} twice, the second time as {key}.")
        else:
            seen.add(name)
            section, _, field = name.rpartition(".")
            if section:
                context.meta.setdefault(_FIELDS, {}).setdefault(section, {})[field] = _typed(value)
            else:
                flag, is_negated = flags.get(key) or _flag_named(name, flags)
                defaults[name] = _value_for(flag, is_negated, value, f"{key} in {path}")
    if idle:
        note(context, logging.INFO, f"These keys make no difference here: {', '.join(idle)}.")
    return defaults


def _settings_by_key(flags: dict[str, tuple[Any, bool]]) -> dict[str, str]:
    """What each key sets: a flag's parameter or, where there is none, a `section.field`."""
    from stoker.server.repository.model_yaml import section_keys

    settings = {key: flag.name for key, (flag, _) in flags.items()}
    has_engine = "load_format" in flags
    for key, field in ({key: key for key in _FLAGS} | section_keys()).items():
        if _FLAGS.get(field) in flags:
            settings[key] = settings[_FLAGS[field]]
        elif has_engine:
            settings[key] = field
    return settings


def _flag_named(name: str, flags: dict[str, tuple[Any, bool]]) -> tuple[Any, bool]:
    return next((flag, False) for flag, _ in flags.values() if flag.name == name)


def _suggestion(key: str, settings: dict[str, str], given: list[str], idle: tuple[str, ...]) -> str:
    """Never of what the file sets already, under any name."""
    taken = {settings.get(x, x) for x in given} | {x.partition(".")[0] for x in given}
    sections = {each.partition(".")[0] for each in settings if "." in each}
    known = [
        x for x in (*settings, *sections, *_NO_EFFECT, *idle) if settings.get(x, x) not in taken
    ]
    # With its section's name before it, any key would be close to all of that section's.
    prefix = "".join(key.rpartition(".")[:2])
    names = [each.removeprefix(prefix) for each in known if each.startswith(prefix)]
    guesses = difflib.get_close_matches(key.removeprefix(prefix), names, 1)
    return "".join(f" Did you mean {prefix}{each}?" for each in guesses)


def _typed(value: Any) -> Any:
    """What is neither a count nor a switch is left for the config to refuse."""
    if isinstance(value, list):
        return list(map(_typed, value))
    if not isinstance(value, str):
        return value
    return int(value) if value.isdecimal() else _TRUTHS.get(value.lower(), value)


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
