"""Chooses the device, the dtype and the back end."""

import platform
import subprocess
import threading
from pathlib import Path
from typing import Any

import torch

from stoker.core.errors import ConfigError
from stoker.layers.settings import declared_dtype
from stoker.ops.cpu.backend import CpuOps, default_dtype
from stoker.ops.reference import ReferenceOps

_OLDEST_GPU = (8, 0)
_OLDEST_FP8_GPU = (8, 9)


def choose_device(name: str) -> torch.device:
    usable = torch.cuda.is_available()
    if name == "auto":
        name = "cuda" if usable and torch.cuda.get_device_capability() >= _OLDEST_GPU else "cpu"
    device = torch.device(name)
    if device.type == "cpu":
        return device
    if not usable or (device.index or 0) >= torch.cuda.device_count():
        raise ConfigError(
            f"The device {name} does not exist: PyTorch {torch.__version__} sees "
            f"{torch.cuda.device_count()} GPUs. Check the driver, or use --device cpu."
        )
    if torch.cuda.get_device_capability(device) < _OLDEST_GPU:
        raise ConfigError(f"{describe_device(device)} is older than Ampere. Use --device cpu.")
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def choose_dtype(name: str, device: torch.device, config: dict[str, Any]) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cpu":
        return default_dtype()
    # float16 is nearer to float32 weights, but only bfloat16 is sure to hold their activations.
    return torch.float16 if declared_dtype(config) == "float16" else torch.bfloat16


def check_fp8_support(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < _OLDEST_FP8_GPU:
        raise ConfigError(
            f"{describe_device(device)} has no FP8 arithmetic, which needs compute capability 8.9 "
            "or later. Choose another format for the layers and the KV cache, such as INT8."
        )


def make_ops(device: torch.device, dtype: torch.dtype) -> ReferenceOps:
    if device.type == "cpu":
        return CpuOps(device, dtype)
    try:
        from stoker.ops.cuda.backend import CudaOps
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"Running on a GPU needs Triton 3.6 or later ({error}). "
            "Install it with `pip install triton`, or use --device cpu."
        ) from error
    _start_triton()
    _hash_triton_ahead()
    return CudaOps(device, dtype)


def _start_triton() -> None:
    """Its driver is built from C on first use, which slim containers cannot do."""
    from triton.runtime import driver

    try:
        driver.active.get_current_target()
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        cause = "the compiler failed" if isinstance(error, subprocess.CalledProcessError) else error
        raise ConfigError(
            f"Triton cannot start ({cause}). It needs a C compiler, Python's headers and a "
            "writable TRITON_CACHE_DIR: on Debian or Ubuntu, `apt install gcc python3-dev`."
        ) from error


def _hash_triton_ahead() -> None:
    """Its cache's keys need a hash of the whole compiler, which can be made while weights load."""
    from triton.runtime import cache

    if hash_compiler := getattr(cache, "triton_key", None):
        threading.Thread(target=hash_compiler, name="stoker-triton-key").start()
