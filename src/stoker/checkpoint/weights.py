"""A model's stored tensors, by name. Files are mapped, so only what is used gets read."""

import pickle
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from stoker.checkpoint.files import read_bytes
from stoker.checkpoint.layout import choose_weight_entry, is_index, read_index
from stoker.checkpoint.patchwork import Stored, whole
from stoker.core.errors import ModelError

_Readers = Mapping[str, Callable[[], Stored]]


class Weights:
    """The tensors of one checkpoint, whichever files they lie in."""

    def __init__(self, source: Path, readers: _Readers) -> None:
        self.source = source
        self._readers = readers
        self._read: set[str] = set()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def names(self) -> list[str]:
        return list(self._readers)

    def unread(self) -> list[str]:
        return [name for name in self._readers if name not in self._read]

    def dismiss(self, layers: set[str]) -> None:
        """Counts these layers' tensors as read."""
        self._read.update(name for name in self._readers if name.rpartition(".")[0] in layers)

    def read(self, name: str) -> torch.Tensor:
        """A CPU tensor in its stored dtype. Every read of a name shares memory: do not write."""
        return whole(self.peek(name))

    def peek(self, name: str) -> Stored:
        """As `read`, but what lies in several files is not put together."""
        if name not in self._readers:
            raise ModelError(
                f"{self.source} has no tensor {name}. Check that config.json belongs to it."
            )
        self._read.add(name)
        try:
            return self._readers[name]()
        except (SafetensorError, RuntimeError) as error:
            raise ModelError(f"Cannot read {name} from {self.source}: {error}") from None


def open_weights(folder: Path) -> Weights:
    """Open the weights that transformers would load from `folder`."""
    try:
        file_names = sorted(path.name for path in folder.iterdir())
    except OSError as error:
        raise ModelError(f"Cannot read {folder}: {error.strerror}.") from None
    entry = choose_weight_entry(file_names)
    if entry is None:
        raise ModelError(_explain_no_weights(folder, file_names))
    source = folder / entry
    return Weights(source, _open_shards(source) if is_index(entry) else _open_file(source))


def open_weight_file(path: Path) -> Weights:
    return Weights(path, _open_file(path))


def open_weight_files(folder: Path, names: list[str]) -> Weights:
    """The tensors of every safetensors file among `names`."""
    paths = [folder / name for name in names if name.endswith(".safetensors")]
    readers = {name: reader for path in paths for name, reader in _open_file(path).items()}
    return Weights(paths[0] if len(paths) == 1 else folder, readers)


def _open_shards(index: Path) -> _Readers:
    shard_of = read_index(index)
    shards = {}
    for shard in sorted(set(shard_of.values())):
        if not (index.parent / shard).is_file():
            raise ModelError(f"{index} names {shard}, which is missing. Download it again.")
        shards[shard] = _open_file(index.parent / shard)
    # A shard may hold tensors that the index omits. Where two hold the same one, the index decides.
    readers = {name: reader for shard in shards.values() for name, reader in shard.items()}
    for name, shard in shard_of.items():
        if name in shards[shard]:
            readers[name] = shards[shard][name]
    return readers


def _open_file(path: Path) -> _Readers:
    if not read_bytes(path, limit_bytes=64):
        raise _damaged(path, "it is empty")
    return _open_safetensors(path) if path.suffix == ".safetensors" else _open_pickle(path)


def _open_safetensors(path: Path) -> _Readers:
    try:
        file = safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise _damaged(path, str(error)) from None
    return {name: partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118


def _open_pickle(path: Path) -> _Readers:
    try:
        # Files from before PyTorch 1.6 are not archives and cannot be mapped.
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise ModelError(
            f"{path} is damaged, or holds Python objects that are unsafe to load. "
            "Download it again, or convert it to safetensors."
        ) from None
    except Exception as error:  # Unpickling damaged bytes can raise nearly anything.
        raise _damaged(path, str(error).partition(". ")[0] or type(error).__name__) from None
    if not isinstance(state, dict) or not any(map(torch.is_tensor, state.values())):
        raise _damaged(path, "it is not a dictionary of tensors")
    return {name: value.detach for name, value in state.items() if torch.is_tensor(value)}


def _damaged(path: Path, cause: str) -> ModelError:
    return ModelError(f"{path} is damaged or cut short ({cause}). Download it again.")


def _explain_no_weights(folder: Path, file_names: list[str]) -> str:
    message = (
        f"{folder} has no model.safetensors, model.safetensors.index.json or pytorch_model.bin"
    )
    suffixes = (".safetensors", ".bin", ".gguf", ".pth", ".pt", ".onnx", ".engine")
    if others := [name for name in file_names if name.endswith(suffixes)]:
        message += f" (it has {', '.join(others[:3])})"
    return message + '. Add them, or use load_format="dummy" for random weights.'
