"""Finds the folder that holds a version's model, and notices when its files change."""

import hashlib
import logging
import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from stoker.checkpoint.manifest import WEIGHTS
from stoker.core.errors import ModelError
from stoker.server.repository.parameters import Notes
from stoker.server.repository.placeholders import how_to_fill

_WEIGHT_FILES = ("*.safetensors", "*.bin", f"{WEIGHTS}*.safetensors")
_MAX_DEPTH = 3  # Also ends any loop of links.


def locate(path: str, folder: Path) -> str:
    """Like Triton, tries the working directory. What is not there may be beside the config."""
    is_beside = not os.path.exists(os.path.expanduser(path)) and os.path.exists(folder / path)
    return str(folder / path) if is_beside else path


def choose_model(version_folder: Path, named: str | None, notes: Notes) -> str:
    """A version's own model comes first, or a new version could never differ from the last."""
    has_own = (version_folder / "config.json").exists()
    if has_own and not (named and _nvidia_engines(version_folder)):
        if named and os.path.realpath(named) != os.path.realpath(version_folder):
            notes.append(
                (logging.INFO, f"{version_folder} holds a model, so gpt_model_path is not used.")
            )
        named = str(version_folder)
    refuse_nvidia_engines(Path(named).expanduser() if named else version_folder)
    if not named:
        raise ModelError(
            f"gpt_model_path is not filled in, and {version_folder} holds no model. "
            + how_to_fill(version_folder.parent, "engine_dir")
        )
    return named


def refuse_nvidia_engines(folder: Path) -> None:
    if engines := _nvidia_engines(folder):
        output = shlex.quote(f"{os.path.abspath(folder)}-stoker")
        raise ModelError(
            f"{engines[0]} is a TensorRT engine, which only NVIDIA's runtime can load. Set "
            "gpt_model_path to the Hugging Face model or the checkpoint that it was built from, or "
            f"to the result of: stoker build --checkpoint-dir CHECKPOINT --output-dir {output}"
        )


def weight_bytes(folder: Path) -> int:
    sizes = (sum(map(_size, folder.glob(pattern))) for pattern in _WEIGHT_FILES)
    return next(filter(None, sizes), 0)


def stamp_of(*folders: str | Path | None) -> str:
    facts = [
        list(_describe(Path(folder), _MAX_DEPTH)) for folder in dict.fromkeys(folders) if folder
    ]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _describe(folder: Path, depth: int) -> Iterator[tuple[object, ...]]:
    try:
        paths = sorted(folder.iterdir())
    except OSError:
        return
    for path in paths:
        if path.name.startswith(".") or path.name == "__pycache__":
            continue
        try:
            if not path.is_dir():
                status = path.stat()
                yield str(path), status.st_size, status.st_mtime_ns, status.st_ino
            elif depth:
                yield (str(path), *_describe(path, depth - 1))
        except OSError:  # It has just been removed, or is a broken link.
            continue


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _nvidia_engines(folder: Path) -> list[Path]:
    if not os.path.isdir(folder):
        return [folder] if folder.suffix in (".engine", ".plan") and os.path.exists(folder) else []
    return (
        [] if weight_bytes(folder) else sorted([*folder.glob("*.engine"), *folder.glob("*.plan")])
    )
