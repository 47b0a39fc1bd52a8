"""Images in a prompt. Each stands for a run of the model's image token."""

from msgspec import Struct

MAX_IMAGE_TOKENS = 16384  # For one image. A larger one is scaled down.


class MediaAccess(Struct, frozen=True):
    """Where a request's images may be read from, besides the request itself."""

    domains: tuple[str, ...] = ()  # Hosts in lower case, each with any port that its URLs name.
    folder: str | None = None  # With every link resolved.


class Image(Struct, frozen=True, array_like=True):
    """Already at the size that the model reads."""

    start: int  # In the prompt.
    num_tokens: int
    height: int
    width: int
    pixels: bytes  # [height, width, RGB]
    mean: tuple[float, float, float]  # Of values from 0 to 1.
    deviation: tuple[float, float, float]
    key: bytes  # A hash of its size and pixels.

    @property
    def end(self) -> int:
        return self.start + self.num_tokens


class ImagePrompt(list[int]):
    """Token ids, with the images that some of them stand for."""

    def __init__(self, token_ids: list[int], images: list[Image]) -> None:
        super().__init__(token_ids)
        self.images = images
