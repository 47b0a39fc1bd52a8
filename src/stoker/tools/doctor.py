"""Checks that this machine can serve: its driver, memory, shared memory, limits and kernels."""

import resource
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import pynvml
import torch

from stoker.core.errors import StokerError
from stoker.worker import device as devices
from stoker.worker.memory import GIB, describe_bytes, free_bytes

Level = Literal["ok", "warning", "failed"]

_MIN_OPEN_FILES = 8192
_MIN_FREE_BYTES = 2 * GIB


class Finding(NamedTuple):
    name: str
    level: Level
    text: str


def examine(device_name: str) -> Iterator[Finding]:
    checks: dict[str, Callable[[], tuple[Level, str]]] = {
        "Driver": _driver,
        "Memory": lambda: _memory(devices.choose_device(device_name)),
        "/dev/shm": _shared_memory,
        "Temporary folder": _temporary_folder,
        "Open files": _open_files,
        "Test kernel": lambda: _kernel(devices.choose_device(device_name)),
    }
    for name, check in checks.items():
        try:
            yield Finding(name, *check())
        except Exception as error:  # Whatever breaks is the finding.
            kind = "" if isinstance(error, StokerError) else f"{type(error).__name__}: "
            yield Finding(name, "failed", f"{kind}{error}")


def _driver() -> tuple[Level, str]:
    try:
        pynvml.nvmlInit()
        driver = f"NVIDIA driver {pynvml.nvmlSystemGetDriverVersion()}"
    except pynvml.NVMLError:
        return "warning", "No NVIDIA driver, so only the CPU can serve. Docker needs --gpus all."
    if torch.version.cuda is None:
        return "failed", f"{driver}, but PyTorch {torch.__version__} has no CUDA. Reinstall it."
    if not torch.cuda.is_available():
        return "failed", (
            f"{driver}, but PyTorch sees no GPU. Check CUDA_VISIBLE_DEVICES, and that the driver "
            f"supports CUDA {torch.version.cuda}."
        )
    names = map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
    return "ok", f"{driver}, CUDA {torch.version.cuda}: {', '.join(names)}."


def _memory(device: torch.device) -> tuple[Level, str]:
    free = {place: free_bytes(place) for place in (torch.device("cpu"), device)}
    text = ", ".join(f"{describe_bytes(size)} free on {place}" for place, size in free.items())
    if min(free.values()) < _MIN_FREE_BYTES:
        return "warning", f"{text}. That is too little for all but the smallest models."
    return "ok", f"{text}."


def _shared_memory() -> tuple[Level, str]:
    free = shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else 0
    if free < GIB:
        return "warning", (
            f"{describe_bytes(free)} free. Stoker does not use it, but NCCL and PyTorch's data "
            "loaders do. Docker takes --shm-size 1g."
        )
    return "ok", f"{describe_bytes(free)} free."


def _temporary_folder() -> tuple[Level, str]:
    with tempfile.TemporaryFile():
        folder = tempfile.gettempdir()
    return (
        "ok",
        f"{folder} is writable, with {describe_bytes(shutil.disk_usage(folder).free)} free.",
    )


def _open_files() -> tuple[Level, str]:
    """A server raises its own soft limit."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if hard == resource.RLIM_INFINITY:
        return "ok", "No limit."
    if hard < _MIN_OPEN_FILES:
        return "warning", f"{hard:,}, and each client takes one. Raise `ulimit -Hn` to 65536."
    return "ok", f"Up to {hard:,}."


def _kernel(device: torch.device) -> tuple[Level, str]:
    """Masks logits with the device's own op, which on a GPU Triton compiles."""
    ops = devices.make_ops(device, torch.bfloat16 if device.type == "cuda" else torch.float32)
    logits = torch.ones(1, 64, device=device)
    masks = torch.tensor([[0b101, 0]], dtype=torch.int32, device=device)
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        first = torch.zeros(1, dtype=torch.int32, device=device)
        ops.mask_logits(logits, first, first, masks)
    if logits[0].isfinite().nonzero().flatten().tolist() != [0, 2]:
        return "failed", f"It gave a wrong result on {devices.describe_device(device)}."
    return "ok", f"Right on {devices.describe_device(device)}."
