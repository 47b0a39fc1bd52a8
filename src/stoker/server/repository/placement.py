"""From a config's instance groups to one device for each replica."""

import logging

from stoker.core.checks import quoted
from stoker.core.errors import ModelError
from stoker.protocols.job import Json
from stoker.server import gpus
from stoker.server.repository.parameters import Notes, Parameters, read_count


def choose_devices(config: Json, parameters: Parameters, default: str, notes: Notes) -> list[str]:
    """KIND_CPU means no choice: the stock template has it, and runs on a GPU all the same."""
    groups = config.get("instance_group", [])
    num_gpus = len(gpus.visible_gpus())
    listed = parameters.parsed(_read_device_ids, "ids such as 0;1", "gpu_device_ids") or [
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


def _read_device_ids(text: str) -> list[int]:
    if "," in text:
        raise ModelError(
            f"gpu_device_ids ({quoted(text)}) spreads one model over several GPUs, which is not "
            "supported. Semicolons, as in 0;1, give each GPU a replica."
        )
    return [read_count(part) for part in text.split(";") if part.strip()]
