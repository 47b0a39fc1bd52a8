"""Adapters by Triton's task id. Those that clients send are kept as PEFT folders, within a bound.

Every front end uses the same files. A task is a link to the folder of its latest weights, so that
new weights never change what a request in flight reads.
"""

import contextlib
import fcntl
import os
import shutil
import time
from hashlib import sha256
from pathlib import Path

from stoker.api.adapters import resolve_adapter
from stoker.core.errors import RequestError
from stoker.core.lora import LoraConfig, LoRARequest
from stoker.protocols.triton.lora_tensors import peft_files
from stoker.protocols.triton.signature import Row
from stoker.server.models.loaded import Route
from stoker.server.settings import Tenant

_MAX_TASKS = 4096
_TENSORS = ("lora_weights", "lora_config")


def task_adapter(root: str, route: Route, tenant: Tenant, row: Row) -> LoRARequest | None:
    """The adapter for one row of a request. It may write files, so call it on a thread."""
    task, weights, layout = row.scalar("lora_task_id"), *map(row.array, _TENSORS)
    has_tensors = any(each is not None and len(each) for each in (weights, layout))
    if task is None and not has_tensors:
        return route.adapter
    if route.adapter:
        raise RequestError("The model is an adapter already. Leave lora_task_id out.")
    if task is None or (has_tensors and (weights is None or layout is None)):
        raise RequestError("Send lora_weights and lora_config together, with a lora_task_id.")
    assert route.engine and route.engine.spec.text
    spec = route.engine.spec
    if (config := spec.replicas[0].lora_config) is None:
        raise RequestError("lora_task_id needs an engine that was started with --enable-lora.")
    owner = sha256(ascii((spec.name, spec.version)).encode()).hexdigest()[:32]
    link = Path(root, "tasks", owner, sha256(ascii((tenant.name, task)).encode()).hexdigest())
    if has_tensors:
        assert weights is not None and layout is not None and spec.text
        files = peft_files(weights, layout, Path(spec.text.model_folder))
        return LoRARequest(str(task), task, str(_store(link, files, config)))
    with contextlib.suppress(FileNotFoundError):
        _touch(folder := link.resolve(strict=True))
        return LoRARequest(str(task), task, str(folder))
    if (prefetched := spec.task_folders.get(str(task))) is None:
        raise RequestError(
            f"LoRA task {task} not found in cache. Send lora_weights and lora_config with it."
        )
    return LoRARequest(str(task), task, prefetched)


def _store(link: Path, files: dict[str, bytes], config: LoraConfig) -> Path:
    size_bytes, most = sum(map(len, files.values())), config.host_cache_bytes
    if size_bytes > most:
        raise RequestError(f"The adapter takes {size_bytes:,} bytes, and the cache has {most:,}.")
    folder = link.with_suffix("." + sha256(b"".join(files.values())).hexdigest())
    link.parent.mkdir(parents=True, exist_ok=True)
    with link.with_name("lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            _write(folder, files, config)
        _touch(folder)
        fresh = link.with_name("link")
        fresh.symlink_to(folder.name)
        fresh.replace(link)
        _evict(link.parent, most)
    return folder


def _touch(folder: Path) -> None:
    now = time.time_ns()  # A file system's own clock is too coarse to order requests.
    os.utime(folder, ns=(now, now))


def _write(folder: Path, files: dict[str, bytes], config: LoraConfig) -> None:
    try:
        folder.mkdir()
        for name, data in files.items():
            (folder / name).write_bytes(data)
        resolve_adapter(LoRARequest("", 0, str(folder)), config)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _evict(parent: Path, max_bytes: int) -> None:
    """Least recently used first."""
    total_bytes = 0
    newest_first = sorted(parent.glob("*.*"), key=lambda path: -path.stat().st_mtime_ns)
    for index, folder in enumerate(newest_first):
        total_bytes += sum(path.stat().st_size for path in folder.iterdir())
        if total_bytes > max_bytes or index >= _MAX_TASKS:
            if (link := folder.with_suffix("")).resolve() == folder.resolve():
                link.unlink()
            shutil.rmtree(folder)
