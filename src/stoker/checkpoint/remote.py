"""Keeps a local copy of a folder in S3 or Google Cloud Storage, and fetches only changes.

The last listing is kept beside it, so that a whole copy can be told from a part without the bucket.
"""

import fcntl
import json
import logging
import os
import time
from hashlib import sha256
from pathlib import Path
from typing import Any

from stoker.core.errors import ModelError
from stoker.core.extras import needs_extra

logger = logging.getLogger(__name__)

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
_VERSION_KEYS = ("size", "ETag", "generation", "created")
_LISTING, _VERSIONS = "listing.json", "versions.json"  # Of the bucket's files, and of the copy's.
# Python's, botocore's, aiohttp's and Google's. By name, since those libraries are optional.
_NETWORK_ERRORS = {
    *("ConnectionError", "TimeoutError", "gaierror", "HTTPClientError"),
    *("ClientConnectionError", "ClientPayloadError", "TransportError"),
}
_LISTING_SECONDS = 60  # Above gcsfs's retries of a refused token, which must end as a refusal.
_QUIET_SECONDS = 30  # An engine's start asks several times, and each would wait for all retries.

_unreachable_at: dict[Path, float] = {}


def is_remote(name: str) -> bool:
    return name.startswith(("s3://", "gs://"))


def mirror(url: str, *, weights: bool = True) -> Path:
    """The copy's folder. Processes that ask at once take turns, so each file is fetched once.

    While the bucket cannot be reached, a copy that has all of its last listing is used as it is.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stoker", "remote")
    home = cache / sha256(url.rstrip("/").encode()).hexdigest()[:32]
    try:
        (home / "files").mkdir(parents=True, exist_ok=True)
        with (home / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            _update(url, home, weights)
    except ImportError:
        raise ModelError(needs_extra(url, "cloud")) from None
    except Exception as error:  # Each store's library has errors of its own.
        raise ModelError(f"Cannot copy {url}: {str(error) or type(error).__name__}") from None
    return home / "files"


def _update(url: str, home: Path, weights: bool) -> None:
    from fsspec.core import url_to_fs

    is_whole = _is_whole(home, weights)
    if is_whole and time.monotonic() < _unreachable_at.get(home, -_QUIET_SECONDS) + _QUIET_SECONDS:
        return
    try:
        store, root = url_to_fs(url.rstrip("/"), use_listings_cache=False)
        found = store.find(root, detail=True, **({"timeout": _LISTING_SECONDS} if is_whole else {}))
    except Exception as error:
        if not is_whole or not _is_outage(error):
            raise
        cause = str(error).partition("\n")[0] or type(error).__name__
        logger.warning("%s cannot be reached (%s). Using the last copy of it.", url, cause)
        _unreachable_at[home] = time.monotonic()
        return
    listed = {
        path.removeprefix(f"{root}/"): str([details.get(key) for key in _VERSION_KEYS])
        for path, details in found.items()
        if path.startswith(f"{root}/") and not path.endswith("/") and details["type"] == "file"
    }
    if listed != _read_record(home / _LISTING):
        _write_record(home / _LISTING, listed)  # First, so that a copy cut short is not whole.
    if not listed:
        raise FileNotFoundError("there are no files under it.")
    _copy_changes(store, root, listed, home, weights)


def _is_outage(error: BaseException) -> bool:
    """As against an answer, such as that access is refused or that the bucket is gone."""
    reply = getattr(error, "response", None)  # botocore's. gcsfs's errors have a code.
    details = reply.get("ResponseMetadata", {}) if isinstance(reply, dict) else {}
    if isinstance(status := details.get("HTTPStatusCode", getattr(error, "code", None)), int):
        return status >= 500 or status in (408, 429)
    kinds = {kind.__name__ for kind in type(error).__mro__}
    return bool(kinds & _NETWORK_ERRORS or (error.__cause__ and _is_outage(error.__cause__)))


def _is_whole(home: Path, weights: bool) -> bool:
    listed, versions = _read_record(home / _LISTING), _read_record(home / _VERSIONS)
    held = {name: version for name, version in versions.items() if (home / "files" / name).exists()}
    is_current = all(held.get(x) == listed[x] for x in listed if _is_wanted(x, weights))
    return bool(listed) and is_current and held.keys() <= listed.keys()


def _is_wanted(name: str, weights: bool) -> bool:
    return weights or not name.endswith(_WEIGHT_SUFFIXES)


def _read_record(path: Path) -> dict[str, str]:
    return json.loads(path.read_text()) if path.exists() else {}


def _write_record(path: Path, versions: dict[str, str]) -> None:
    path.with_name("part").write_text(json.dumps(versions))
    path.with_name("part").replace(path)


def _copy_changes(store: Any, root: str, listed: dict[str, str], home: Path, weights: bool) -> None:
    versions, folder = _read_record(home / _VERSIONS), home / "files"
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
        if not is_current and _is_wanted(name, weights):
            logger.info("Fetching %r.", name)
            store.get_file(f"{root}/{name}", str(home / "part"))
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (home / "part").replace(folder / name)  # An engine may have the old file mapped.
            versions[name] = version
            _write_record(home / _VERSIONS, versions)
