"""Moving compiled kernels between Triton's cache and an engine.

Triton keys an entry by its compiler, the card, the source and the settings. So an entry that does
not fit this machine is never looked up, and that kernel is compiled as usual.
"""

import json
from pathlib import Path

import triton
from triton.runtime.cache import FileCacheManager

from stoker.checkpoint.manifest import Target
from stoker.core.errors import ConfigError
from stoker.ops.cuda.gpu import Gpu
from stoker.ops.cuda.tactics import kernel_source_hash

_INDEX = "__grp__"  # Lists an entry's files by absolute path, so it cannot travel.
_NEEDED_SUFFIXES = (".cubin", ".json", ".so")  # The rest are the compiler's stages, as text.


def target_of(gpu: Gpu) -> Target:
    return Target(gpu.name, triton.__version__, kernel_source_hash())


def prune(cache: Path) -> None:
    """Leave in one of Triton's caches only what another machine needs."""
    for path in cache.glob("*/*"):
        if path.name.startswith(_INDEX) or path.suffix not in _NEEDED_SUFFIXES:
            path.unlink()


def install(files: dict[str, bytes]) -> None:
    """Add files, named `entry/file`, to Triton's cache. What it already has is kept."""
    entries: dict[str, dict[str, bytes]] = {}
    for name, content in files.items():
        key, _, file_name = name.partition("/")
        entries.setdefault(key, {})[file_name] = content
    try:
        for key, entry in entries.items():
            cache = FileCacheManager(key)
            paths = {name: cache.get_file(name) or cache.put(x, name) for name, x in entry.items()}
            for name in paths:
                if name.endswith(".json") and cache.get_group(name) is None:
                    cache.put_group(name, paths)
    except (OSError, json.JSONDecodeError) as error:
        raise ConfigError(
            f"Cannot add the engine's kernels to Triton's cache ({error}). "
            "Set TRITON_CACHE_DIR to a writable folder."
        ) from None
