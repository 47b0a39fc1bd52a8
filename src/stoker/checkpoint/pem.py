"""Reads keys and certificates in PEM form, however an editor has saved them."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator

from stoker.checkpoint.files import encoding_of
from stoker.core.errors import ConfigError


def read_pem(path: str | os.PathLike[str]) -> bytes:
    """In the plain form that OpenSSL, gRPC and `cryptography` all take."""
    return _plain(_read(path))


@contextlib.contextmanager
def plain_pem_file(path: str) -> Iterator[str]:
    """For what takes only a path. Unless the file is plain already, it is a private copy's."""
    data = _read(path)
    if (pem := _plain(data)) == data or b"-----BEGIN" not in pem:
        yield os.path.expanduser(path)
        return
    with tempfile.NamedTemporaryFile(prefix="stoker-", suffix=f"-{os.path.basename(path)}") as copy:
        copy.write(pem)
        copy.flush()
        yield copy.name


def _read(path: str | os.PathLike[str]) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read()
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None


def _plain(data: bytes) -> bytes:
    # Joined files have a byte order mark at each joint, and may lack a line end there.
    text = data.decode(encoding_of(data), "ignore").encode("ascii", "ignore")
    lines = re.sub(rb"-----[ \t]*-----BEGIN", b"-----\n-----BEGIN", text).splitlines()
    # A key that was pasted from a manifest or a message is often indented.
    return b"".join(line.strip() + b"\n" for line in lines if line.strip())
