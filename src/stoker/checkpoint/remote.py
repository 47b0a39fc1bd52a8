"""Keeps a local copy of a folder in S3 or Google Cloud Storage, and fetches only changes."""

import fcntl
import json
import logging
import os
from hashlib import sha256
from pathlib import Path
from typing import Any

from stoker.core.errors import ModelError
from stoker.core.extras import needs_extra

logger = logging.getLogger(__name__)

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
_VERSION_KEYS = ("size", "ETag", "generation", "created")


def is_remote(name: str) -> bool:
    return name.startswith(("s3://", "gs://"))


def mirror(url: str, *, weights: bool = True) -> Path:
    """The copy's folder. Processes that ask at once take turns, so each file is fetched once."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stoker", "remote")
    home = cache / sha256(url.rstrip("/").encode()).hexdigest()[:32]
    try:
        from fsspec.core import url_to_fs

        store, root = url_to_fs(url.rstrip("/"), use_listings_cache=False)
        (home / "files").mkdir(parents=True, exist_ok=True)
        with (home / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            _copy_changes(store, root, home, weights)
    except ImportError:
        raise ModelError(needs_extra(url, "cloud")) from None
    except Exception as error:  # Each store's library has errors of its own.
        raise ModelError(f"Cannot copy {url}: {str(error) or type(error).__name__}") from None
    return home / "files"


def _copy_changes(store: Any, root: str, home: Path, weights: bool) -> None:
    record, folder = home / "versions.json", home / "files"
    versions = json.loads(record.read_text()) if record.exists() else {}
    listed = {
        path.removeprefix(f"{root}/"): str([details.get(key) for key in _VERSION_KEYS])
        for path, details in store.find(root, detail=True).items()
        if path.startswith(f"{root}/") and not path.endswith("/") and details["type"] == "file"
    }
    if not listed:
        raise FileNotFoundError("there are no files under it.")
    for name in versions.keys() - listed.keys():
        (folder / name).unlink(missing_ok=True)
        del versions[name]
    # An empty folder could pass for a version.
    for path in sorted(folder.rglob("*"), reverse=True):
        if path.is_dir() and not any(path.iterdir()):
            path.rmdir()
    for name, version in listed.items():
        if {"", ".", ".."} & set(name.split("/")):
            raise ValueError(f"the name {name!r} cannot be a file's.")
        is_current = versions.get(name) == version and (folder / name).exists()
        if not is_current and (weights or not name.endswith(_WEIGHT_SUFFIXES)):
            logger.info("Fetching %r.", name)
            store.get_file(f"{root}/{name}", str(home / "part"))
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (home / "part").replace(folder / name)  # An engine may have the old file mapped.
            versions[name] = version
            (home / "part").write_text(json.dumps(versions))
            (home / "part").replace(record)
