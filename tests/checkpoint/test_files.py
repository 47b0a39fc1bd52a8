"""Small files read the same however they were saved, and bad ones are named."""

import pytest

from stoker.checkpoint.files import read_json, read_text
from stoker.core.errors import ModelError


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_encodings_and_line_ends(tmp_path, encoding, line_end):
    text = '{\n"to": "Zürich"\n}'
    path = tmp_path / "config.json"
    path.write_bytes(text.replace("\n", line_end).encode(encoding))
    assert read_text(path) == text
    assert read_json(path) == {"to": "Zürich"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (b'{"a": 1,\n"b"', "line 2"),
        (b"[1]", "JSON object"),
        (b'{"a": "\xfc"}', "UTF-8"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_bad_file_is_named(tmp_path, content, cause):
    path = tmp_path / "config.json"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ModelError, match=cause) as error:
        read_json(path)
    assert str(path) in str(error.value)
