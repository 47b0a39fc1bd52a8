"""Cheap copies of a model folder, for tests that edit one file of it."""

import json
import shutil
from pathlib import Path

WEIGHT_SUFFIXES = (".safetensors", ".bin")


def edited_copy(source, target):
    """Copy a folder's small files and link its weights. Replace a link; never write through it."""
    source, target = Path(source), Path(target)
    for file in source.rglob("*"):
        if not file.is_file():
            continue
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if file.suffix in WEIGHT_SUFFIXES:
            copy.symlink_to(file.resolve())
        else:
            shutil.copyfile(file, copy)
    return target


def edit_json(path, *, remove=(), **changes):
    """Set and remove top-level keys of a JSON file, creating it if it is missing."""
    path = Path(path)
    content = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    for key in remove:
        content.pop(key, None)
    path.write_text(json.dumps(content | changes), encoding="utf-8")


def edit_weights(folder, edit):
    """Replace a copy's model.safetensors with its tensors as `edit(tensors)` leaves them."""
    from safetensors.torch import load_file, save_file

    path = Path(folder) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    path.unlink()
    save_file(tensors, path, metadata={"format": "pt"})
