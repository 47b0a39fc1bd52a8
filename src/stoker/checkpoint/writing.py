"""Writing a model's folder, so that it appears whole or not at all."""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from stoker.checkpoint.hub import TEXT_FILES
from stoker.core.errors import ConfigError

_SHARD_BYTES = 2**30  # Bounds the memory that writing takes, and lets all cores hash an engine.
_PARTIAL = ".stoker-partial-"
_SETTINGS_FILES = ("generation_config.json", "preprocessor_config.json", "processor_config.json")


def check_target(shown: Path, may_replace: Callable[[Path], bool]) -> None:
    target = shown.expanduser()
    if target.exists() and not target.is_dir():
        raise ConfigError(f"{shown} is a file. Give a folder as --output-dir.")
    if target.exists() and _contents(target) and not may_replace(target):
        raise ConfigError(
            f"{shown} already holds files, which would be lost. "
            "Remove it, or give another --output-dir."
        )


@contextmanager
def new_folder(
    target: Path, may_replace: Callable[[Path], bool] = lambda folder: False
) -> Iterator[Path]:
    """Yields a folder to fill, which takes the place of `target` if nothing is raised."""
    shown, target = target, Path(os.path.realpath(target.expanduser()))
    # A volume cannot be renamed, and a shell would be left behind in a replaced folder.
    stays = os.path.ismount(target) or target == Path.cwd()
    staging = (target if stays else target.parent) / f"{_PARTIAL}{uuid.uuid4().hex[:8]}"
    new, old = staging / "new", staging / "old"
    try:
        check_target(shown, may_replace)
        new.mkdir(parents=True)
        yield new
        for path in new.rglob("*"):
            _flush(path)
        if stays:
            _move_contents(target, old)
            _move_contents(new, target)
        else:
            check_target(shown, may_replace)
            _swap(new, target, old)
        _flush(target.parent)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot write {shown}: {cause}.") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _contents(folder: Path) -> list[Path]:
    paths = folder.iterdir()
    return [p for p in paths if not p.name.startswith(_PARTIAL) and p.name != "lost+found"]


def _swap(new: Path, target: Path, old: Path) -> None:
    try:
        if target.exists():
            target.rename(old)
        new.rename(target)
    except BaseException:
        if old.exists() and not target.exists():
            old.rename(target)
        raise


def _move_contents(source: Path, target: Path) -> None:
    """Nothing loads without config.json, so it comes last."""
    target.mkdir(exist_ok=True)
    for path in sorted(_contents(source), key=lambda path: path.name == "config.json"):
        path.rename(target / path.name)


def _flush(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def copy_text_files(source: Path, target: Path, with_tokenizer: bool = True) -> None:
    """The settings for generation and for images, and the tokenizer with its chat templates."""
    for pattern in TEXT_FILES if with_tokenizer else _SETTINGS_FILES:
        for path in source.glob(pattern):
            copy = target / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


def save_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    path.touch()
    mode = path.stat().st_mode  # safetensors makes a file that only its owner can read.
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(mode)


def own_copy(tensor: Tensor) -> Tensor:
    """On the CPU, contiguous and sharing no memory, as safetensors needs."""
    return tensor.to("cpu", copy=True).contiguous()


class ShardWriter:
    """Takes tensors as they are made, and keeps no more than a shard of them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pending: dict[str, Tensor] = {}
        self._shards: list[list[str]] = []
        self.size_bytes = 0

    def add(self, tensors: dict[str, Tensor]) -> None:
        size_bytes = sum(x.nbytes for x in (self._pending | tensors).values())
        if self._pending and size_bytes > _SHARD_BYTES:
            self._write_shard()
        self._pending |= {name: own_copy(x) for name, x in tensors.items()}
        self.size_bytes += sum(x.nbytes for x in tensors.values())

    def finish(self) -> None:
        """Name the shards and index them, as transformers does."""
        self._write_shard()
        count, shard_of = len(self._shards), dict[str, str]()
        for index, names in enumerate(self._shards, 1):
            place = "" if count == 1 else f"-{index:05}-of-{count:05}"
            (self._folder / str(index)).rename(self._folder / f"model{place}.safetensors")
            shard_of |= dict.fromkeys(names, f"model{place}.safetensors")
        if count > 1:
            content = {"metadata": {"total_size": self.size_bytes}, "weight_map": shard_of}
            write_json(self._folder / "model.safetensors.index.json", content)

    def _write_shard(self) -> None:
        self._shards.append(list(self._pending))
        self._folder.mkdir(exist_ok=True)
        save_tensors(self._folder / str(len(self._shards)), self._pending)
        self._pending = {}
