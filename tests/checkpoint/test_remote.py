"""Copies of remote folders, from fsspec's own store in memory."""

import fsspec
import pytest

from stoker.checkpoint.remote import mirror
from stoker.core.errors import ModelError


def test_a_copy_follows_its_source_and_fetches_only_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    store, url = fsspec.filesystem("memory"), "memory://bucket/model"
    with pytest.raises(ModelError, match="no files under it"):
        mirror(url)
    store.pipe({f"{url}/{name}": b"1" for name in ("config.json", "a.safetensors", "2/old")})
    assert not (mirror(url, weights=False) / "a.safetensors").exists()
    before = (mirror(url) / "a.safetensors").stat()
    store.pipe(f"{url}/config.json", b"22")
    store.rm(f"{url}/2/old")
    folder = mirror(url + "/")
    assert sorted(path.name for path in folder.iterdir()) == ["a.safetensors", "config.json"]
    assert (folder / "config.json").read_text() == "22"
    assert (folder / "a.safetensors").stat().st_ino == before.st_ino
    store.pipe(f"{url}/../escaped", b"1")
    with pytest.raises(ModelError, match="cannot be a file's"):
        mirror(url)
