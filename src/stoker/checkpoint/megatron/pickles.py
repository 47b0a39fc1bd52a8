"""Reads the data in a pickle. Nothing that it names is imported or called."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any


class Record:
    """Stands for any object: what it was made from, and its attributes."""

    arguments: tuple[Any, ...]
    state: Any

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Record":
        record = super().__new__(cls)
        record.arguments, record.state = arguments, {}
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state[0] or state[1] if isinstance(state, tuple) and len(state) == 2 else state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.state[key] = value


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return type(name, (Record,), {})  # A pickle can change the class that it gets.

    def persistent_load(self, pid: Any) -> None:
        return None


def read_pickle(path: Path) -> Any:
    """Also the one inside a file from `torch.save`, without its tensors."""
    if not zipfile.is_zipfile(path):
        return _Unpickler(io.BytesIO(path.read_bytes())).load()
    with zipfile.ZipFile(path) as archive:
        (name,) = (each for each in archive.namelist() if each.endswith("/data.pkl"))
        return _Unpickler(io.BytesIO(archive.read(name))).load()
