"""The parameters that turn on speculation and LoRA for a repository's engine."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from stoker.api.adapters import resolve_adapter
from stoker.core.checks import quoted
from stoker.core.config import EngineConfig
from stoker.core.errors import ModelError
from stoker.core.lora import LoraConfig, LoRARequest
from stoker.core.speculative import LookaheadDecodingConfig, SpeculativeConfig
from stoker.server.adapters.named import adapter_folders
from stoker.server.repository.parameters import Notes, Parameters, note_no_effect

# Each request chooses among these for itself.
_PLAIN_MODES = ("auto", "top_k", "top_p", "top_k_top_p", "beam_search")
_LOOKAHEAD_SIZES = ("window", "ngram", "verification_set")


def apply_speculation(
    engine: EngineConfig,
    parameters: Parameters,
    paired_draft: str | None,
    locate: Callable[[str], str],
    notes: Notes,
) -> EngineConfig:
    """`paired_draft` has the weights of the model that a BLS model or a flag names as its draft."""
    mode = (parameters.text("decoding_mode") or "").lower()
    if mode in _PLAIN_MODES:
        note_no_effect(notes, ["decoding_mode"])
        mode = ""
    named = parameters.text("draft_model_path")
    if named and paired_draft:
        raise ModelError("It has a draft model in the repository, so remove draft_model_path.")
    choices = ("medusa_choices", "eagle_choices")
    changes: dict[str, Any] = {
        "draft_model": locate(named) if named else paired_draft,
        "max_draft_len": parameters.count("max_draft_len"),
        "tree_paths": parameters.parsed(_read_tree, "like {0}, {0, 0}, {1}", *choices),
    }
    changes = {name: value for name, value in changes.items() if value}
    sizes = {f"max_{x}_size": parameters.count(f"lookahead_{x}_size") for x in _LOOKAHEAD_SIZES}
    if mode == "lookahead":
        lookahead = LookaheadDecodingConfig(**{name: n for name, n in sizes.items() if n})
        changes = vars(lookahead) | changes
    elif any(sizes.values()):
        raise ModelError("The lookahead_*_size parameters need decoding_mode to be lookahead.")
    elif mode:
        changes["mode"] = mode
    if not changes:
        return engine
    usual = engine.speculative_config
    kept = vars(usual) if usual and "draft_model" not in changes and not mode else {}
    if mode in ("medusa", "eagle", "redrafter", "draft_target") and "draft_model" not in changes:
        if not (usual and usual.draft_model):
            raise ModelError(
                f"decoding_mode {mode} needs the draft's weights. Set the parameter "
                "draft_model_path to their folder."
            )
        changes["draft_model"] = usual.draft_model
    return replace(engine, speculative_config=SpeculativeConfig(**kept | changes))


def apply_lora(
    engine: EngineConfig, parameters: Parameters, locate: Callable[[str], str], notes: Notes
) -> tuple[EngineConfig, Path | None]:
    """Also returns the folder of adapters to have ready."""
    changes: dict[str, Any] = {
        "max_lora_rank": parameters.count("lora_cache_max_adapter_size"),
        "host_cache_bytes": parameters.count("lora_cache_host_memory_bytes"),
    }
    changes = {name: value for name, value in changes.items() if value}
    idle = ("lora_cache_optimal_adapter_size", "lora_cache_gpu_memory_fraction")
    given = [name for name in idle if parameters.text(name)]
    note_no_effect(notes, given)
    folder = parameters.text("lora_prefetch_dir")
    if changes or given or folder:
        engine = replace(engine, lora_config=replace(engine.lora_config or LoraConfig(), **changes))
    return engine, Path(locate(folder)) if folder else None


def read_tasks(folder: Path | None, engine: EngineConfig) -> dict[str, str]:
    tasks = {}
    for path in adapter_folders(folder) if folder else ():
        if not (path.name.isascii() and path.name.isdigit()):
            raise ModelError(
                f"Folders in lora_prefetch_dir are named by task id, unlike {quoted(path.name)}."
            )
        adapter = resolve_adapter(LoRARequest(path.name, 0, str(path)), engine.lora_config)
        tasks[str(int(path.name))] = adapter.folder
    return tasks


def _read_tree(text: str) -> list[Any]:
    paths = json.loads(f"[{text.replace('{', '[').replace('}', ']')}]")
    is_wrapped = len(paths) == 1 and isinstance(paths[0], list) and list in map(type, paths[0])
    return paths[0] if is_wrapped else paths
