"""From a config's instance groups to the devices of each replica."""

import logging
from dataclasses import replace

from stoker.core.config import EngineConfig
from stoker.core.errors import ModelError
from stoker.engine.ranks.launchers import layout_of
from stoker.protocols.job import Json
from stoker.server import gpus
from stoker.server.repository.parameters import Notes, Parameters, read_count


def place_replicas(
    config: Json, parameters: Parameters, engine: EngineConfig, notes: Notes
) -> list[EngineConfig]:
    """In gpu_device_ids, commas separate a replica's ranks and semicolons the replicas."""
    listed = parameters.parsed(_read_device_ids, "ids such as 0,1 or 0;1", "gpu_device_ids") or []
    if len(sizes := set(map(len, listed))) > 1:
        raise ModelError("gpu_device_ids must list as many GPUs for each replica.")
    if (size := max(sizes, default=1)) > 1 and layout_of(engine).world_size == 1:
        engine = replace(engine, world_size=size)
    if (num_ranks := layout_of(engine).world_size) == 1:
        devices = _choose_devices(config, [ids[0] for ids in listed], engine.device, notes)
        return [replace(engine, device=each) for each in devices]
    if listed and (size > num_ranks or num_ranks % size):
        raise ModelError(f"gpu_device_ids lists {size} GPUs for a model of {num_ranks} ranks.")
    if listed and engine.device == "auto":
        return [replace(engine, gpu_device_ids=tuple(ids)) for ids in listed]
    if listed:
        notes.append((logging.INFO, f"Running on {engine.device}, not on the listed GPUs."))
    return [engine]


def _choose_devices(config: Json, listed: list[int], default: str, notes: Notes) -> list[str]:
    """KIND_CPU means no choice: the stock template has it, and runs on a GPU all the same."""
    groups = config.get("instance_group", [])
    num_gpus = len(gpus.visible_gpus())
    listed = listed or [
        gpu
        for group in groups
        if group["kind"] == "KIND_GPU" or group["gpus"]
        for gpu in group["gpus"] or range(max(num_gpus, 1))
    ]
    wanted = list(dict.fromkeys(listed))
    if len(listed) > len(wanted) or any(group["count"] > 1 for group in groups):
        note = "One engine serves all the instances on a GPU, so their count makes no difference."
        notes.append((logging.INFO, note))
    if not wanted:
        return [default]
    if default != "auto":
        notes.append((logging.INFO, f"Running on {default}, not on the listed GPUs {wanted}."))
        return [default]
    present = [gpu for gpu in wanted if 0 <= gpu < num_gpus]
    if missing := [gpu for gpu in wanted if gpu not in present]:
        instead = f"GPUs {present}" if present else "the default device"
        notes.append((logging.WARNING, f"There are no GPUs {missing} here. Running on {instead}."))
    return [default] if present in ([], [0]) else [f"cuda:{gpu}" for gpu in present]


def _read_device_ids(text: str) -> list[list[int]]:
    return [list(map(read_count, part.split(","))) for part in text.split(";") if part.strip()]
