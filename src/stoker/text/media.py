"""Reads an image's URL: its own data, or a file on a host or in a folder that is allowed."""

import base64
import binascii
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from urllib.parse import SplitResult, unquote, urlsplit, urlunsplit

from stoker.core.checks import quoted
from stoker.core.errors import RequestError
from stoker.core.images import MediaAccess

MAX_FILE_BYTES = 20 * 2**20
_FETCH_SECONDS = 10.0
_NO_LINE_ENDS = str.maketrans("", "", "\r\n")  # The `base64` command wraps its lines.


def read_media(source: object, name: str, access: MediaAccess) -> bytes:
    """`source` is a URL, or the file's bytes."""
    data = _read_url(source, name, access) if isinstance(source, str) else source
    if not isinstance(data, bytes):
        raise _not_allowed(source, name)
    if len(data) > MAX_FILE_BYTES:
        raise RequestError(f"{name} is larger than {MAX_FILE_BYTES // 2**20} MiB.", name)
    return data


def _read_url(url: str, name: str, access: MediaAccess) -> bytes:
    if url.startswith("data:"):
        return _decode(url, name)
    try:
        parts = urlsplit(url)
        # The whole of it must be listed, so no other port or user name gets by.
        if parts.scheme in ("http", "https") and parts.netloc.lower() in access.domains:
            return _fetch(parts, name)
        if parts.scheme == "file" and not parts.netloc and access.folder is not None:
            path = Path(unquote(parts.path)).resolve()
            if path.is_relative_to(access.folder) and path.is_file():
                with path.open("rb") as file:
                    return file.read(MAX_FILE_BYTES + 1)
    except RequestError:
        raise
    except (OSError, HTTPException, RuntimeError, ValueError) as error:
        raise RequestError(f"{name} cannot be read: {type(error).__name__}.", name) from None
    raise _not_allowed(url, name)


def _decode(url: str, name: str) -> bytes:
    header, _, encoded = url.partition(",")
    try:
        if header.endswith(";base64"):
            return base64.b64decode(encoded.translate(_NO_LINE_ENDS), validate=True)
    except (binascii.Error, ValueError):
        pass
    raise RequestError(f"{name} is a data URL, but not in valid base64.", name)


def _fetch(url: SplitResult, name: str) -> bytes:
    """It follows no redirect, since that could lead to any host."""
    kind = HTTPSConnection if url.scheme == "https" else HTTPConnection
    deadline, data = time.monotonic() + _FETCH_SECONDS, bytearray()
    with closing(kind(url.netloc, timeout=_FETCH_SECONDS)) as connection:
        connection.request("GET", urlunsplit(("", "", url.path or "/", url.query, "")))
        response = connection.getresponse()
        if response.status != 200:
            raise RequestError(f"{name} cannot be read: its host answered {response.status}.", name)
        while len(data) <= MAX_FILE_BYTES and (piece := response.read1(2**16)):
            data += piece
            if time.monotonic() > deadline:
                raise TimeoutError
    return bytes(data)


def _not_allowed(source: object, name: str) -> RequestError:
    return RequestError(
        f"{name} must be a data URL (data:image/png;base64,...), not {quoted(source)}. Other URLs "
        "need a host in --allowed-media-domains, or a file in --allowed-local-media-path.",
        name,
    )
