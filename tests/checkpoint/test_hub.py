"""Resolving names against a small Hub that runs on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from stoker.checkpoint.hub import resolve_files, resolve_model
from stoker.core.errors import ModelError

COMMIT = "1" * 40
SMALL = {"config.json", "tokenizer.json", "additional_chat_templates/tool_use.jinja"}
WEIGHTS = {"model.safetensors.index.json", "model-1.safetensors"}
UNWANTED = {"consolidated.safetensors", "pytorch_model.bin", "onnx/config.json", "merges.txt"}
FILES = {name: name.encode() for name in SMALL | WEIGHTS | UNWANTED} | {
    "model.safetensors.index.json": b'{"weight_map": {"norm": "model-1.safetensors"}}'
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.paths.append(path)
        if "acme/gated" in path:
            self.reply(403, b"{}", {"X-Error-Code": "GatedRepo"})
        elif "acme/model" not in path:
            self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif path.endswith("/revision/absent"):
            self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        elif "/resolve/" in path:
            body = FILES[path.split("/", 5)[5]]
            self.reply(200, body, {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT})
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(body), "oid": "0"}
                for name, body in FILES.items()
            ]
            self.reply(200, json.dumps(tree).encode(), {})
        else:
            info = {
                "id": "acme/model",
                "sha": COMMIT,
                "siblings": [{"rfilename": n} for n in FILES],
            }
            self.reply(200, json.dumps(info).encode(), {})

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.paths = []
    url = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_ASSETS_CACHE": str(tmp_path / "assets"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(
        "huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets", raising=False
    )
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    stop(server)


def stop(server):
    server.shutdown()
    server.server_close()


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_downloads_only_what_is_needed(hub):
    assert files_in(resolve_model("acme/model", weights=False)) == SMALL
    assert files_in(resolve_model("acme/model")) == SMALL | WEIGHTS


def test_cached_model_makes_no_request(hub):
    folder = resolve_model("acme/model")
    hub.paths.clear()
    assert resolve_model("acme/model") == resolve_model("acme/model", weights=False) == folder
    assert hub.paths == []


@pytest.mark.parametrize("lost", ["tokenizer.json", "model-1.safetensors"])
def test_partial_cache_is_completed(hub, lost):
    (resolve_model("acme/model") / lost).unlink()
    assert files_in(resolve_model("acme/model")) == SMALL | WEIGHTS


def test_cache_of_another_library_works_offline(hub, tmp_path):
    folder = resolve_model("acme/model")
    shutil.rmtree(tmp_path / "assets")
    stop(hub)
    assert resolve_model("acme/model") == folder


def test_without_the_hub_only_a_whole_copy_is_used(hub):
    folder = resolve_model("acme/model")
    stop(hub)
    assert resolve_model("acme/model") == folder
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match="cannot be reached"):
        resolve_model("acme/model")


def test_an_adapter_that_is_cached_needs_no_hub(hub, monkeypatch):
    monkeypatch.delitem(FILES, "config.json")
    for name in ("adapter.json", "adapter.bin"):
        monkeypatch.setitem(FILES, name, name.encode())
    wanted = "acme/model", ["adapter.safetensors", "adapter.bin"], ["adapter.json"]
    folder = resolve_files(*wanted)
    stop(hub)
    assert resolve_files(*wanted) == folder and files_in(folder) == {"adapter.json", "adapter.bin"}


def test_unreachable_hub(hub):
    stop(hub)
    with pytest.raises(ModelError, match="cannot be reached"):
        resolve_model("acme/model")


@pytest.mark.parametrize(
    ("model", "revision", "cause"),
    [
        ("acme/unknown", None, "Check the spelling"),
        ("acme/gated", None, "is gated"),
        ("acme/model", "absent", "no revision 'absent'"),
        ("a/b/c", None, "neither a folder nor a Hub name"),
        ("./absent", None, "does not exist"),
        (__file__, None, "is a file"),
        ("", None, "empty"),
    ],
)
def test_bad_name(hub, model, revision, cause):
    with pytest.raises(ModelError, match=cause):
        resolve_model(model, revision)


def test_folder_and_ownerless_name(tmp_path, gpt2):
    assert resolve_model(str(tmp_path)) == tmp_path
    assert resolve_model("gpt2") == gpt2
