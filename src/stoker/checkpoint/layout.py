"""Which files of a model hold its weights. Downloading and loading choose by this one rule."""

from collections.abc import Container
from pathlib import Path, PurePosixPath

from stoker.checkpoint.files import read_json
from stoker.core.errors import ModelError

# In transformers' order of preference. Any other weight file in a folder is a stray.
WEIGHT_ENTRIES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def choose_weight_entry(file_names: Container[str]) -> str | None:
    """The whole weight file or the index of shards to load, if there is one."""
    return next((name for name in WEIGHT_ENTRIES if name in file_names), None)


def is_index(entry: str) -> bool:
    return entry.endswith(".index.json")


def read_index(path: Path) -> dict[str, str]:
    """The shard that holds each tensor, as a path inside the index's folder."""
    shard_of = read_json(path).get("weight_map")
    if not isinstance(shard_of, dict) or not shard_of:
        raise ModelError(f"{path} has no `weight_map`. Download it again.")
    for shard in shard_of.values():
        if not isinstance(shard, str) or not _stays_inside(PurePosixPath(shard)):
            raise ModelError(f"{path} names {shard!r}, which is not a file in its folder.")
    return shard_of


def weight_files(folder: Path, entry: str) -> list[str]:
    """The files that hold the tensors of a weight entry."""
    return sorted(set(read_index(folder / entry).values())) if is_index(entry) else [entry]


def _stays_inside(path: PurePosixPath) -> bool:
    return not path.is_absolute() and ".." not in path.parts
