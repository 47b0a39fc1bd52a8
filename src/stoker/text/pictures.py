"""Opens an image that a client sent, within limits."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from stoker.core.errors import ConfigError, RequestError
from stoker.core.extras import require_extra
from stoker.core.images import MediaAccess
from stoker.text.media import read_media

MAX_IMAGE_PIXELS = 40_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def open_picture(source: object, name: str, access: MediaAccess) -> Any:
    """A PIL image in RGB and upright, from a URL, a file's bytes or a PIL image."""
    try:
        require_extra("Image input", "images", "PIL")
    except ConfigError as error:
        raise RequestError(str(error), name) from None
    from PIL import Image, ImageOps

    with _blaming(name):
        if isinstance(source, Image.Image):
            picture = source
        else:
            picture = Image.open(io.BytesIO(read_media(source, name, access)), formats=_FORMATS)
        # So far only the header has been read.
        if not 0 < picture.width * picture.height <= MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        picture.load()
        with suppress(Exception):  # A viewer too would pass over damaged EXIF.
            picture = ImageOps.exif_transpose(picture)
        return _as_seen(picture)


def _as_seen(picture: Any) -> Any:
    """In RGB, on white. Plain conversion would clip 16 bits, and show what is transparent."""
    import numpy as np
    from PIL import Image

    if picture.mode.startswith("I;16"):
        levels = np.asarray(picture)
        alpha = 255 * (levels != picture.info.get("transparency", -1))
        picture = Image.fromarray(np.dstack([np.rint(levels / 257), alpha]).astype(np.uint8))
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    from PIL import Image

    try:
        yield
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise RequestError(
            f"{name} must have from 1 to {MAX_IMAGE_PIXELS:,} pixels.", name
        ) from None
    except Exception:  # Decoders raise nearly anything for damaged files.
        raise RequestError(f"{name} is not a whole PNG, JPEG, WebP or GIF image.", name) from None
