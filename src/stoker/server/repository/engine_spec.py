"""From the config of a model that generates, and one of its version folders, to its engines."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from stoker.checkpoint.hub import resolve_model
from stoker.checkpoint.manifest import open_engine
from stoker.checkpoint.vocabulary import vocabulary_file
from stoker.core.config import EngineConfig, SchedulerConfig
from stoker.core.errors import ModelError
from stoker.engine.wire import Batching
from stoker.protocols.job import Json
from stoker.server.models.budgets import gpu_of, total_and_free_bytes
from stoker.server.models.specs import QueuePolicy
from stoker.server.repository import features, weights
from stoker.server.repository.model_yaml import apply_arguments
from stoker.server.repository.parameters import Notes, Parameters, read_budget, read_count
from stoker.server.repository.placement import place_replicas
from stoker.text.model_text import TextSource


def read_engines(
    config: Json,
    parameters: Parameters,
    arguments: Json,
    version_folder: Path,
    defaults: EngineConfig,
    paired_tokenizer: Callable[[], str | None],
    paired_draft: str | None,
    notes: Notes,
) -> dict[str, Any]:
    """The fields of a `ModelSpec` that concern its engines. `arguments` are model.yaml's."""
    locate = partial(weights.locate, folder=version_folder.parent)
    model = find_weights(parameters, arguments, version_folder, notes)
    engine = _apply_cache(defaults, parameters)
    engine = features.apply_speculation(engine, parameters, paired_draft, locate, notes)
    engine, task_folder = features.apply_lora(engine, parameters, locate, notes)
    engine = apply_arguments(engine, arguments | {"model": model}, notes)
    open_engine(model, engine.verify_key)  # Before any process reads its templates.
    folder = resolve_model(model, engine.revision, weights=False)
    engine = _apply_window(engine, parameters)

    tokenizer = arguments.get("tokenizer") or parameters.text("tokenizer_dir")
    has_own = vocabulary_file(folder) is not None
    tokenizer = locate(tokenizer) if tokenizer else None if has_own else paired_tokenizer()
    tensors = (*config["input"], *config["output"])
    has_text = any(tensor["name"] in ("text_input", "text_output") for tensor in tensors)
    text = TextSource.resolve(
        model,
        engine.revision,
        tokenizer=tokenizer,
        skip_tokenizer=not (tokenizer or has_own or has_text),
        media=engine.media_access,
    )
    budget = parameters.text("gpu_memory_budget")
    replicas = place_replicas(config, parameters, engine, notes)
    return {
        "replicas": [_apply_budget(each, budget) for each in replicas],
        "text": text,
        "task_folders": features.read_tasks(task_folder, engine),
        "files_stamp": weights.stamp_of(text.model_folder, text.tokenizer_folder),
        "weight_bytes": weights.weight_bytes(folder),
        **_read_queue(config, parameters, notes),
    }


def find_weights(
    parameters: Parameters, arguments: Json, version_folder: Path, notes: Notes
) -> str:
    named = parameters.text("gpt_model_path", "engine_dir")
    if "model" not in arguments:
        path = named and weights.locate(named, version_folder.parent)
        return weights.choose_model(version_folder, path, notes)
    model = weights.locate(arguments["model"], version_folder)
    weights.refuse_nvidia_engines(Path(model).expanduser())
    if named:
        notes.append((logging.INFO, "model.yaml names a model, so gpt_model_path is not used."))
    return model


def _apply_cache(engine: EngineConfig, parameters: Parameters) -> EngineConfig:
    fraction = ("kv_cache_free_gpu_mem_fraction", "kv_cache_free_gpu_memory_fraction")
    cache: dict[str, Any] = {
        "max_tokens": parameters.count("max_tokens_in_paged_kv_cache") or None,
        "free_gpu_memory_fraction": parameters.parsed(float, "a number", *fraction),
        "enable_block_reuse": parameters.flag("enable_kv_cache_reuse"),
    }
    if cache["enable_block_reuse"] is not False:  # Otherwise it is reported as idle.
        cache["host_cache_size"] = parameters.count("kv_cache_host_memory_bytes")
    changes = {name: value for name, value in cache.items() if value is not None}
    engine = replace(engine, kv_cache_config=replace(engine.kv_cache_config, **changes))
    policy: Any = parameters.text("batch_scheduler_policy")
    if policy is None:
        return engine
    policy = policy.lower().replace("guaranteed_completion", "guaranteed_no_evict")  # Its old name.
    return replace(engine, scheduler_config=SchedulerConfig(capacity_scheduler_policy=policy))


def _apply_window(engine: EngineConfig, parameters: Parameters) -> EngineConfig:
    def sizes(text: str) -> list[int]:
        return list(map(read_count, text.split(",")))

    window = parameters.parsed(sizes, "a whole number", "max_attention_window_size")
    sinks = parameters.count("sink_token_length")
    if not any(window or ()) and not sinks:
        return engine
    cache = replace(engine.kv_cache_config, max_attention_window=window, sink_token_length=sinks)
    return replace(engine, kv_cache_config=cache)


def _apply_budget(engine: EngineConfig, text: str | None) -> EngineConfig:
    if text is None:
        return engine
    try:
        size_bytes = read_budget(text, total_and_free_bytes(gpu_of(engine))[0])
    except ValueError:
        raise ModelError(
            f"The parameter gpu_memory_budget must be a share such as 0.4 or a size such as "
            f"24GiB, not {text!r}."
        ) from None
    return replace(engine, max_memory_bytes=size_bytes)


def _read_queue(config: Json, parameters: Parameters, notes: Notes) -> dict[str, Any]:
    """Guides write these as parameters, and Triton has them under `dynamic_batching`."""
    batching = config.get("dynamic_batching", {})
    policy = batching.get("default_queue_policy", {})

    def setting(name: str, section: Json) -> int:
        as_parameter = parameters.count(name)
        if as_parameter and section.get(name, 0) not in (0, as_parameter):
            raise ModelError(f"{name} is set twice, to different values. Keep only one.")
        return as_parameter or section.get(name, 0)

    delay_us = setting("max_queue_delay_microseconds", batching)
    timeout_us = setting("default_timeout_microseconds", policy)
    rejects = policy.get("timeout_action") != "DELAY"
    if not rejects:
        notes.append(
            (logging.WARNING, "With timeout_action DELAY, late requests keep their place.")
        )
    if batching.get("priority_queue_policy"):
        notes.append((logging.WARNING, "Ignoring priority_queue_policy: levels share one policy."))
    batch_size = min(batching.get("preferred_batch_size") or [config["max_batch_size"]])
    return {
        "batching": Batching(delay_us / 1e6, batch_size) if delay_us else Batching(),
        "queue": QueuePolicy(
            max_size=setting("max_queue_size", policy),
            timeout_seconds=timeout_us / 1e6 if rejects else 0,
            allows_shorter_timeout=rejects and policy.get("allow_timeout_override", False),
            default_priority_level=batching.get("default_priority_level", 0),
        ),
    }
