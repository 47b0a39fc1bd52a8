"""An engine's manifest: what was built, and the size and hash of every file.

A signature covers the manifest's bytes, and so the whole engine. Nothing here imports PyTorch.
"""

import hashlib
import os
import re
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from stoker.checkpoint import signing
from stoker.checkpoint.files import read_bytes, read_json
from stoker.checkpoint.remote import is_remote, mirror
from stoker.core.errors import ModelError
from stoker.core.layout import Layout
from stoker.core.schemes import Scheme

MANIFEST = "stoker-engine.json"
SIGNATURE = "stoker-engine.sig"
TACTICS = "tactics.json"
KERNELS = "kernels/"
WEIGHTS = "rank0/"
FORMAT_VERSION = 2  # It added layouts. An engine for one rank is still written as version 1.

_RANK_FOLDER = re.compile(r"rank[0-9]+/")
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")  # What file managers leave, and nothing reads.
_REBUILD = "Copy the engine again, or rebuild it with `stoker build`."

_Limit = Annotated[int, Meta(ge=1)] | None


class Defaults(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Settings that apply unless whoever starts the engine gives others."""

    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    max_batch_size: _Limit = None
    max_num_tokens: _Limit = None
    max_seq_len: _Limit = None
    tokens_per_block: _Limit = None


class Target(Struct, frozen=True):
    """What the tactics and the compiled kernels are for."""

    gpu: str
    triton: str
    kernel_source: str  # A hash.


class FileRecord(Struct, frozen=True):
    size_bytes: int
    sha256: str


class Manifest(Struct, kw_only=True):
    format_version: int = 1
    stoker_version: str
    quantization: str | None
    kv_cache_dtype: Literal["auto", "fp8", "int8", "nvfp4"]
    defaults: Defaults
    layout: Layout = Layout()
    target: Target | None = None
    schemes: list[Scheme]
    layers: dict[str, int]  # Each quantized layer's index in `schemes`.
    files: dict[str, FileRecord] = {}


_hashed_ahead: dict[Path, tuple[object, Future[FileRecord]]] = {}


@dataclass(frozen=True)
class EngineFolder:
    folder: Path
    manifest: Manifest
    is_verified: bool

    def names(self, prefix: str) -> list[str]:
        return [name for name in self.manifest.files if name.startswith(prefix)]

    def read(self, name: str) -> bytes:
        """Checked as it is read, so that it cannot have changed since."""
        data = read_bytes(self.folder / name)
        self._check_hash(name, hashlib.sha256(data).hexdigest())
        return data

    def check_hashes(self, names: list[str]) -> None:
        for name, record in _records(self.folder, names).items():
            self._check_hash(name, record.sha256)

    def _check_hash(self, name: str, sha256: str) -> None:
        if sha256 != self.manifest.files[name].sha256:
            raise ModelError(f"{self.folder / name} has changed since it was built. {_REBUILD}")


def open_engine(model: str | Path, verify_key: str | None = None) -> EngineFolder | None:
    """None if `model` is no engine. Checks all but the hashes of the weights, which take time."""
    folder = _local_folder(model)
    if not os.path.isfile(folder / MANIFEST):
        if os.path.isfile(folder / SIGNATURE) or os.path.isdir(folder / WEIGHTS):
            raise ModelError(f"{folder / MANIFEST} is missing. {_REBUILD}")
        if verify_key is not None:
            raise ModelError(
                f"{model} is not an engine, so it has no signature to verify. "
                "Make one with `stoker build --sign-key`, or leave out --verify-key."
            )
        return None
    if is_remote(str(model)):
        mirror(str(model))
    if verify_key is None:
        content = msgspec.json.encode(read_json(folder / MANIFEST))
    else:
        content = read_bytes(folder / MANIFEST)
        signing.verify(content, folder / SIGNATURE, verify_key)
    engine = EngineFolder(folder, _parse(content, folder / MANIFEST), verify_key is not None)
    files = engine.manifest.files
    for name, record in files.items():
        _check_size(folder / name, record.size_bytes)
    # A chat template or a config that was added later would be read like any other.
    if engine.is_verified and (extra := unlisted_files(engine)):
        raise ModelError(
            f"{folder / extra[0]} was not in the engine when it was signed. Remove it."
        )
    engine.check_hashes([name for name in files if not _RANK_FOLDER.match(name)])
    return engine


def weights_of(rank: int) -> str:
    return f"rank{rank}/"


def built_layout(model: str) -> Layout | None:
    """None if `model` is no engine. It checks nothing else, so it is quick."""
    path = _local_folder(model) / MANIFEST
    if not os.path.isfile(path):
        return None
    return _parse(msgspec.json.encode(read_json(path)), path).layout


def unlisted_files(engine: EngineFolder) -> list[str]:
    return [name for name in _list_files(engine.folder) if name not in engine.manifest.files]


def is_only_an_engine(folder: Path) -> bool:
    """Whether everything in `folder` came from a build, damaged or not."""
    try:
        manifest = _parse(read_bytes(folder / MANIFEST), folder)
    except ModelError:
        return False
    return not unlisted_files(EngineFolder(folder, manifest, False))


def seal(folder: Path, manifest: Manifest, signer: signing.Signer | None) -> None:
    """Record every file in `folder`, and write the manifest and its signature."""
    manifest.files = _records(folder, _list_files(folder))
    content = msgspec.json.format(msgspec.json.encode(manifest), indent=1) + b"\n"
    (folder / MANIFEST).write_bytes(content)
    if signer is not None:
        (folder / SIGNATURE).write_bytes(signer(content))


def _local_folder(model: str | Path) -> Path:
    """Of a bucket, a copy that may still lack the weights."""
    name = str(model)
    return mirror(name, weights=False) if is_remote(name) else Path(os.path.expanduser(name))


def _parse(content: bytes, path: Path) -> Manifest:
    try:
        values = msgspec.json.decode(content, type=dict)
        version = values.get("format_version")
        if type(version) is int and version > FORMAT_VERSION:
            raise ModelError(
                f"{path} has format version {version}, and this Stoker reads up to "
                f"{FORMAT_VERSION}. Upgrade Stoker, or rebuild the engine with this release."
            )
        manifest = msgspec.convert(values, Manifest)
    except msgspec.DecodeError as error:
        raise ModelError(f"{path} is damaged ({error}). {_REBUILD}") from None
    paths = map(PurePosixPath, manifest.files)
    if (
        version not in range(1, FORMAT_VERSION + 1)
        or not manifest.layout.can_exist
        or "config.json" not in manifest.files
        or any(path.is_absolute() or ".." in path.parts for path in paths)
        or not all(scheme.can_run for scheme in manifest.schemes)
        or not all(0 <= index < len(manifest.schemes) for index in manifest.layers.values())
    ):
        raise ModelError(f"{path} is damaged: it describes no engine that can exist. {_REBUILD}")
    return manifest


def _check_size(path: Path, size_bytes: int) -> None:
    if not os.path.isfile(path):
        raise ModelError(f"{path} is missing. {_REBUILD}")
    found = path.stat().st_size
    if found != size_bytes:
        read_bytes(path, limit_bytes=64)  # Explains a Git LFS pointer.
        change = "is cut short" if found < size_bytes else "has changed since it was built"
        raise ModelError(f"{path} {change}: {found:,} bytes, not {size_bytes:,}. {_REBUILD}")


def _list_files(folder: Path) -> list[str]:
    """A link to a folder counts as a file, since what it leads to is not walked."""
    paths = (p for p in folder.rglob("*") if not p.is_dir() or p.is_symlink())
    names = (path.relative_to(folder).as_posix() for path in paths if path.name not in _LITTER)
    return sorted(name for name in names if name not in (MANIFEST, SIGNATURE))


def hash_ahead(model: str) -> None:
    """Begins to hash a one-rank engine's weights, for a check that comes a few seconds later."""
    folder = Path(os.path.expanduser(model))
    if os.path.isfile(folder / MANIFEST) and not os.path.isdir(folder / weights_of(1)):
        pool = ThreadPoolExecutor(os.cpu_count())
        for path in folder.glob(f"{WEIGHTS}*.safetensors"):
            _hashed_ahead[path] = _identity(path), pool.submit(_record, path)
        pool.shutdown(wait=False)


def _identity(path: Path) -> object:
    """Changes whenever the file is written or replaced."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


def _record(path: Path) -> FileRecord:
    try:
        with open(path, "rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            return FileRecord(file.tell(), sha256)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None


def _records(folder: Path, names: list[str]) -> dict[str, FileRecord]:
    def record(name: str) -> FileRecord:
        path = folder / name
        identity, ahead = _hashed_ahead.pop(path, (None, None))
        return ahead.result() if ahead and identity == _identity(path) else _record(path)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(names, pool.map(record, names), strict=True))
