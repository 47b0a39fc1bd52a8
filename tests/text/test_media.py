"""Images come only from the hosts and the folder that are allowed. All of those are made here."""

import base64
import io
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from PIL import Image

from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError, RequestError
from stoker.text import media
from stoker.text.pictures import open_picture


def read(url, **allowed):
    return media.read_media(url, "image", EngineConfig(model="m", **allowed).media_access)


@pytest.fixture
def host(tmp_path):
    """It serves `tmp_path`, and redirects from `/folder` to `/folder/`."""
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "a b.png").write_bytes(b"picture")
    (tmp_path / "private").write_bytes(b"private")
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_only_an_allowed_host_is_asked(host, monkeypatch):
    url = f"http://{host}/folder/a%20b.png"
    assert read(url, allowed_media_domains=[host]) == b"picture"
    for allowed in ([], ["127.0.0.1"]):
        with pytest.raises(RequestError, match="--allowed-media-domains"):
            read(url, allowed_media_domains=allowed)
    for path, status in [("folder", 301), ("absent", 404)]:
        with pytest.raises(RequestError, match=f"answered {status}"):
            read(f"http://{host}/{path}", allowed_media_domains=[host])
    monkeypatch.setattr(media, "MAX_FILE_BYTES", 3)
    with pytest.raises(RequestError, match="is larger than"):
        read(url, allowed_media_domains=[host])


def test_only_the_allowed_folder_is_read(host, tmp_path):
    folder = tmp_path / "folder"
    (folder / "link").symlink_to(tmp_path / "private")
    assert read((folder / "a b.png").as_uri(), allowed_local_media_path=folder) == b"picture"
    for name in ("link", "../private", "absent", "."):
        with pytest.raises(RequestError, match="--allowed-local-media-path"):
            read(f"file://{folder}/{name}", allowed_local_media_path=folder)
    with pytest.raises(RequestError, match="--allowed-local-media-path"):
        read((folder / "a b.png").as_uri())


def test_bad_settings_are_refused(tmp_path):
    for settings in [
        {"allowed_media_domains": "host"},
        {"allowed_media_domains": ["a/b"]},
        {"allowed_local_media_path": tmp_path / "absent"},
    ]:
        with pytest.raises(ConfigError, match=next(iter(settings))):
            EngineConfig(model="m", **settings)


def saved(picture, **options):
    picture.save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("picture", "options", "colour"),
    [
        (Image.new("I;16", (2, 1), 100 * 257), {}, (100, 100, 100)),
        (Image.new("I;16", (2, 1), 1000), {"transparency": 1000}, (255, 255, 255)),
        (Image.new("I;16", (2, 1), 232 * 257), {"transparency": 1000}, (232, 232, 232)),
        (Image.new("RGBA", (2, 1), (0, 0, 0, 0)), {}, (255, 255, 255)),
        (Image.new("LA", (2, 1), (0, 51)), {}, (204, 204, 204)),
        (Image.new("P", (2, 1), 0), {"transparency": 0}, (255, 255, 255)),
        (Image.new("RGB", (2, 1), (1, 2, 3)), {"exif": b"Exif\0\0not a TIFF"}, (1, 2, 3)),
    ],
)
def test_a_picture_is_read_as_a_viewer_shows_it(picture, options, colour):
    url = "data:image/png;base64," + base64.encodebytes(saved(picture, **options)).decode()
    opened = open_picture(url, "image", EngineConfig(model="m").media_access)
    assert opened.getpixel((1, 0)) == colour
