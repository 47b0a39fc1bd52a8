"""Copies of remote folders, from fsspec's own store in memory and from a fake bucket."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest.mock import Mock
from urllib.parse import parse_qsl, unquote, urlsplit
from zlib import crc32

import fsspec
import pytest
import torch

from stoker import LLM
from stoker.checkpoint import remote
from stoker.checkpoint.remote import mirror
from stoker.core.errors import ModelError
from tests.support.commands import logits_of, stoker, write_keys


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


def s3_error(status, kind=OSError):
    """As s3fs wraps botocore's."""
    error, cause = kind("said the bucket"), Exception()
    error.__cause__, cause.response = cause, {"ResponseMetadata": {"HTTPStatusCode": status}}
    return error


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """Its `fail` makes a method raise from then on."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    store, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/model"
    store.pipe({f"{url}/{name}": b"1" for name in ("config.json", "a.bin", "b.bin")})

    def fail(method, error):
        monkeypatch.setattr(type(store), method, failing := Mock(side_effect=error))
        return failing

    return SimpleNamespace(store=store, url=url, fail=fail)


@pytest.mark.parametrize("error", [ConnectionRefusedError(), TimeoutError(), s3_error(503)])
def test_a_whole_copy_stands_in_for_an_unreachable_bucket(bucket, error, caplog, monkeypatch):
    folder, find = mirror(bucket.url), bucket.fail("find", error)
    assert mirror(bucket.url) == mirror(bucket.url, weights=False) == folder
    assert caplog.text.count("cannot be reached") == find.call_count == 1
    monkeypatch.setattr(remote, "_QUIET_SECONDS", 0)
    assert mirror(bucket.url) == folder and find.call_count == 2


@pytest.mark.parametrize(
    "error",
    [s3_error(403, PermissionError), s3_error(404, FileNotFoundError), OSError("Forbidden: b")],
)
def test_a_copy_does_not_hide_a_refusal(bucket, error):
    mirror(bucket.url)
    bucket.fail("find", error)
    with pytest.raises(ModelError, match="Cannot copy"):
        mirror(bucket.url)


@pytest.mark.parametrize("cause", ["no weights", "lost", "old weights", "cut short", "removed"])
def test_a_partial_copy_is_never_used(bucket, cause):
    folder = mirror(bucket.url, weights=cause != "no weights")
    if cause == "lost":
        (folder / "b.bin").unlink()
    elif cause == "old weights":
        bucket.store.pipe({f"{bucket.url}/{name}": b"22" for name in ("config.json", "a.bin")})
        mirror(bucket.url, weights=False)
    elif cause != "no weights":
        bucket.store.pipe(f"{bucket.url}/c.bin", b"1")
        bucket.fail("get_file", ConnectionResetError())
        if cause == "removed":
            bucket.store.rm(bucket.url, recursive=True)
        with pytest.raises(ModelError):
            mirror(bucket.url)
    bucket.fail("find", ConnectionRefusedError())
    with pytest.raises(ModelError, match="Cannot copy"):
        mirror(bucket.url)


@pytest.mark.parametrize("command", ["build", "convert"])
def test_a_bucket_may_hold_any_kind_of_model(command, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    store, folder = fsspec.filesystem("memory"), tmp_path / "model"
    monkeypatch.setattr(fsspec.core, "url_to_fs", lambda url, **_: (store, f"/{command}"))
    private, public = write_keys(tmp_path)
    signing = ("--sign-key", private) if command == "build" else ()
    stoker(command, tiny_llama, "--output_dir", folder, "--device", "cpu", *signing)
    store.put(str(folder), f"/{command}", recursive=True)
    key = str(public) if signing else None
    assert torch.equal(logits_of("s3://bucket/model", verify_key=key), logits_of(folder))


class FakeBucket(BaseHTTPRequestHandler):
    """As much of Google Cloud Storage's JSON API as listing and reading need."""

    def do_GET(self):
        url, files = urlsplit(self.path), self.server.files
        name, query = unquote(url.path.partition("/o/")[2]), dict(parse_qsl(url.query))
        items = {
            key: {"kind": "storage#object", "bucket": "b", "name": key, "size": str(len(data))}
            | {"generation": str(crc32(data))}
            for key, data in files.items()
        }
        status, body = 404, b'{"error": {"message": "Not Found"}}'
        if url.path.rstrip("/").endswith("/o"):
            found = [x for key, x in items.items() if key.startswith(query.get("prefix", ""))]
            status, body = 200, json.dumps({"kind": "storage#objects", "items": found}).encode()
        elif name in files and query.get("alt") == "media":
            status, body = 200, files[name]
            self.server.fetched.append(name)
        elif name in files:
            status, body = 200, json.dumps(items[name]).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def test_a_model_loads_from_google_cloud_storage(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # That would use gRPC.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    pytest.importorskip("gcsfs")
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeBucket) as bucket:
        bucket.files = {f"m/{path.name}": path.read_bytes() for path in tiny_llama.iterdir()}
        bucket.fetched, endpoint = [], f"http://127.0.0.1:{bucket.server_port}"
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", endpoint)
        # Anonymous, so that it looks for no credentials.
        settings = {"token": "anon", "project": "p", "endpoint_url": endpoint}
        for protocol in ("gs", "gcs"):
            monkeypatch.setitem(fsspec.config.conf, protocol, settings)
        threading.Thread(target=bucket.serve_forever, daemon=True).start()
        try:
            outputs = []
            for model in ("gs://b/m", tiny_llama):
                with LLM(model, skip_tokenizer_init=True, device="cpu") as llm:
                    outputs.append(llm.generate([5, 9], use_tqdm=False).outputs[0].token_ids)
            assert outputs[0] == outputs[1] and sorted(bucket.fetched) == sorted(bucket.files)
            changed = bucket.files["m/config.json"] = bucket.files["m/config.json"].swapcase()
            assert (mirror("gs://b/m") / "config.json").read_bytes() == changed
            assert bucket.fetched[len(bucket.files) :] == ["m/config.json"]
            with pytest.raises(ModelError, match="no files under it"):
                mirror("gs://b/absent")
        finally:
            bucket.shutdown()
