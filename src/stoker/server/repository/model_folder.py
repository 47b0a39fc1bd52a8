"""One model's folder: what kind of model its config describes, its versions, and its code."""

import logging
import re
from pathlib import Path

from stoker.checkpoint.files import read_text
from stoker.core.checks import quoted
from stoker.core.errors import ModelError
from stoker.protocols.job import Json
from stoker.protocols.triton.stock import stock_configs
from stoker.server.models.specs import HookSource, Kind
from stoker.server.repository import model_yaml
from stoker.server.repository.parameters import Notes, note_no_effect

CONFIG_NAME = "config.pbtxt"
HOOKS_NAME = "hooks.py"

_UNSUPPORTED_FIELDS = (
    "sequence_batching",
    "batch_input",
    "batch_output",
    "model_repository_agents",
)
_IDLE_FIELDS = ("optimization", "model_warmup", "response_cache", "model_metrics", "runtime")


def complete_config(config: Json, folder: Path) -> None:
    """Fills in what Triton would, and refuses what cannot be served."""
    if config["name"] not in ("", folder.name):
        raise ModelError(
            f"The config names the model {quoted(config['name'])}, but its folder is "
            f"{quoted(folder.name)}. They must be the same."
        )
    config["name"] = folder.name
    config.setdefault("version_policy", {"latest": {"num_versions": 1}})
    if "${" in config["backend"]:
        config["backend"] = "tensorrtllm"
    runtime = config["backend"] or config["platform"]
    if runtime not in ("", "python", "tensorrtllm", "tensorrt_llm", "ensemble"):
        raise ModelError(f"Only TensorRT-LLM's models are served, not {quoted(runtime)}'s.")
    if runtime.startswith("tensorrt") and not config["input"] and not config["output"]:
        stock = stock_configs()["tensorrt_llm"]
        config |= {"input": stock["input"], "output": stock["output"]}
    for name in _UNSUPPORTED_FIELDS:
        if config.get(name, []) != []:
            raise ModelError(f"{name} is not supported. Remove it.")
    for name in config["metric_tags"]:
        if not re.fullmatch(r"\w+", name, re.ASCII):
            raise ModelError(f"The metric tag {quoted(name)} may hold only letters, digits and _.")


def note_idle_fields(config: Json, kind: Kind, notes: Notes) -> None:
    idle = [name for name in _IDLE_FIELDS if config.get(name)]
    if kind != "engine":
        batching = config.get("dynamic_batching", {})
        limits = batching.get("default_queue_policy", {})
        if batching.get("max_queue_delay_microseconds") or limits.get("max_queue_size"):
            idle.append("dynamic_batching")
        if any(group["count"] > 1 or group["gpus"] for group in config["instance_group"]):
            idle.append("instance_group")
    note_no_effect(notes, idle)


def kind_of(config: Json, folder: Path) -> Kind:
    """Told by its tensors, since people rename models."""
    inputs = {tensor["name"] for tensor in config["input"]}
    if config["platform"] == "ensemble" or "ensemble_scheduling" in config:
        return "ensemble"
    if "QUERY" in inputs:
        return "preprocessing"
    if "TOKENS_BATCH" in inputs:
        return "postprocessing"
    if "input_ids" in inputs:
        return "engine"
    if "text_input" in inputs:
        has_model = any(folder.glob(f"*/{model_yaml.FILE_NAME}")) or any(
            folder.glob("*/config.json")
        )
        return "engine" if has_model or "gpt_model_path" in config["parameters"] else "bls"
    raise ModelError(
        "Its config declares none of the inputs QUERY, TOKENS_BATCH, input_ids and text_input, so "
        "it is not one of TensorRT-LLM's models. Other Python models are not run."
    )


def _versions_in(folder: Path) -> list[int]:
    names = (path.name for path in folder.iterdir() if path.is_dir())
    return sorted(int(name) for name in names if re.fullmatch(r"0|[1-9][0-9]{0,17}", name))


def choose_versions(config: Json, folder: Path) -> list[int]:
    """Git drops empty folders, so a model without any has version 1."""
    present = _versions_in(folder) or [1]
    policy = config["version_policy"]
    if "all" in policy:
        return present
    if "specific" not in policy:
        return present[-max(policy.get("latest", {}).get("num_versions", 1), 1) :]
    wanted = sorted(set(policy["specific"]["versions"]))
    if not wanted or set(wanted) - set(present):
        raise ModelError(f"version_policy asks for {wanted}, but the versions here are {present}.")
    return wanted


def note_left_behind(kind: Kind, version_folder: Path, notes: Notes) -> None:
    """A version inherits nothing, which is easily missed by whoever copies in only new weights."""
    name, folder = model_yaml.FILE_NAME if kind == "engine" else HOOKS_NAME, version_folder.parent
    earlier = [folder / str(x) / name for x in _versions_in(folder) if x < int(version_folder.name)]
    found = [path for path in earlier if path.exists()]
    if found and not (version_folder / name).exists():
        problem = f"{version_folder} has no {name}, and {found[-1]} does not apply to it."
        notes.append((logging.WARNING, f"{problem} Copy that file if this version needs it."))


def read_hook(
    config: Json, kind: Kind, version_folder: Path, *, is_allowed: bool, notes: Notes
) -> HookSource | None:
    """Also reports a model.py. Releases differ too much to tell for sure that one is stock."""
    path = version_folder / HOOKS_NAME
    code = version_folder / Path(config["default_model_filename"] or "model.py").name
    if code.suffix == ".py" and code.exists() and not path.exists():
        stand_in = "engine" if kind == "engine" else f"built-in {kind}"
        advice = "If you changed NVIDIA's code, move the change into a hook (docs/triton.md)."
        notes.append(
            (logging.WARNING, f"{code} is not run: Stoker's {stand_in} does its job. {advice}")
        )
    if not path.exists():
        return None
    if kind not in ("preprocessing", "postprocessing"):
        raise ModelError(f"{path} would never run. Hooks belong to pre- and postprocessing models.")
    if not is_allowed:
        raise ModelError(f"{path} is code. Start the server with --allow-hooks to run it.")
    instead = f", in place of {code.name}" if code.exists() else ""
    notes.append((logging.INFO, f"Running {path}{instead}."))
    return HookSource(str(path), read_text(path))
