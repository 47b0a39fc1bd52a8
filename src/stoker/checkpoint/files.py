"""Reading a model folder's small files, however an editor or a platform has saved them."""

import codecs
import json
from pathlib import Path
from typing import Any

from stoker.core.errors import ModelError

_LFS_POINTER = b"version https://git-lfs"
# UTF-32's marks begin with UTF-16's, so they come first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: str | Path) -> str:
    """The text of a UTF-8 or UTF-16 file, with no byte order mark and with `\\n` line ends."""
    data = read_bytes(path)
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        raise ModelError(
            f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: str | Path) -> dict[str, Any]:
    """The JSON object that a file holds."""
    text = read_text(path)
    if not text.strip():
        raise ModelError(f"{path} is empty. Restore it or download it again.")
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise ModelError(
            f"{path} is not valid JSON: {error.msg} (line {error.lineno}, column {error.colno}). "
            "Correct it or download it again."
        ) from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value


def read_bytes(path: str | Path, limit_bytes: int = -1) -> bytes:
    """A file's bytes, or its first `limit_bytes`. A Git LFS pointer in its place is refused."""
    try:
        with open(path, "rb") as file:
            data = file.read(limit_bytes)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror or error}.") from None
    if data.startswith(_LFS_POINTER):
        raise ModelError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
        )
    return data


def encoding_of(data: bytes) -> str:
    """The codec for a file that begins with `data`."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero byte of its first ASCII character.
    if data[:1] == b"\0":
        return "utf-16-be"
    if data[1:2] == b"\0":
        return "utf-16-le"
    return "utf-8-sig"


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
