"""Puts images into a prompt as a model's processor would: markers, sizes and counts of tokens."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

from stoker.checkpoint.files import read_optional_json
from stoker.core.errors import ModelError, PromptTooLongError, RequestError
from stoker.core.images import MAX_IMAGE_TOKENS, Image, ImagePrompt, MediaAccess
from stoker.text.pictures import open_picture
from stoker.text.tokenizer import Tokenizer

_CLIP_MEAN, _CLIP_DEVIATION = (
    (0.48145466, 0.4578275, 0.40821073),
    (0.26862954, 0.26130258, 0.27577711),
)
_USUAL = {"do_resize": True, "do_rescale": True, "do_normalize": True, "do_center_crop": True}
_TEXT_PARTS = ("text", "input_text")
_BICUBIC = 3

Attached = list[tuple[object, str]]  # Each image as it was given, and where.


class ImageReader(ABC):
    token_id: int
    marker_ids: tuple[int, ...]  # What stands for an image in a chat.
    after_marker = ""
    access = MediaAccess()

    def __init__(self, processor: dict[str, Any]) -> None:
        self._mean: Any = tuple(map(float, processor.get("image_mean") or _CLIP_MEAN))
        self._deviation: Any = tuple(map(float, processor.get("image_std") or _CLIP_DEVIATION))
        self._filter = int(processor.get("resample", _BICUBIC))
        if len(self._mean) != 3 or len(self._deviation) != 3 or min(self._deviation) <= 0:
            raise ValueError("image_mean and image_std need three numbers each")

    @abstractmethod
    def _fit(self, picture: Any, name: str) -> Any:
        """At the size that the model reads."""

    @abstractmethod
    def count_tokens(self, height: int, width: int) -> int | None:
        """None for a size that the model does not read."""

    def attach(self, token_ids: Sequence[int], attached: Attached, context: int) -> ImagePrompt:
        """Each image token in `token_ids` becomes a run of them, for the next image."""
        places = [index for index, token in enumerate(token_ids) if token == self.token_id]
        if len(places) != len(attached):
            raise RequestError(
                f"There are {len(attached)} images, but the prompt has the image token "
                f"({self.token_id}) {len(places)} times. It needs one for each.",
                "prompt",
            )
        ids, images, done = list[int](), [], 0
        for place, (source, name) in zip(places, attached, strict=True):
            picture = self._fit(open_picture(source, name, self.access), name)
            (width, height), pixels = picture.size, picture.tobytes()
            count, key = self.count_tokens(height, width) or 0, _key_of(height, width, pixels)
            ids += token_ids[done:place]
            images.append(
                Image(len(ids), count, height, width, pixels, self._mean, self._deviation, key)
            )
            ids += [self.token_id] * count
            done = place + 1
            if len(ids) >= context:  # Before any more are decoded.
                raise PromptTooLongError(
                    f"With {name}, of {count} tokens, the prompt passes this model's maximum "
                    f"context length of {context} tokens. Send fewer or smaller images.",
                    "prompt",
                )
        return ImagePrompt([*ids, *token_ids[done:]], images)

    def check(self, images: Sequence[Image], prompt_length: int) -> None:
        """For images that another server has prepared."""
        end = 0
        for image in images:
            if not (
                end <= image.start < image.end <= prompt_length
                and image.num_tokens == self.count_tokens(image.height, image.width)
                and len(image.pixels) == 3 * image.height * image.width
                and image.key == _key_of(image.height, image.width, image.pixels)
                and (image.mean, image.deviation) == (self._mean, self._deviation)
            ):
                raise RequestError(
                    "The request's images were not prepared for this model.", "prompt"
                )
            end = image.end

    def inline(self, value: Any, name: str, tokenizer: Tokenizer, attached: Attached) -> Any:
        """A copy of messages, or of content, with markers in the text in place of its images."""
        if isinstance(value, Mapping):
            return {
                key: self.inline(x, f"{name}.{key}", tokenizer, attached)
                if key in ("content", "output")
                else x
                for key, x in value.items()
            }
        if not isinstance(value, list | tuple):
            return value
        items: list[Any] = []
        follows_image = False
        for index, item in enumerate(value):
            where, kind = (
                f"{name}[{index}]",
                item.get("type") if isinstance(item, Mapping) else None,
            )
            is_image = kind in ("image_url", "input_image", "image")
            if is_image:
                attached.append((_source_of(item), where))
                marker = "".join(tokenizer.spelling(each) or "" for each in self.marker_ids)
                item = {"type": "text", "text": marker + self.after_marker}
            # Text parts are joined by a line break, which does not belong beside an image.
            if (is_image or follows_image) and items and _is_text(items[-1]) and _is_text(item):
                items[-1] = {**items[-1], "text": items[-1]["text"] + item["text"]}
            else:
                items.append(self.inline(item, where, tokenizer, attached))
            follows_image = is_image
        return items


def _key_of(height: int, width: int, pixels: bytes) -> bytes:
    return sha256(f"{height} {width} ".encode() + pixels).digest()


def _is_text(part: Any) -> bool:
    return (
        isinstance(part, Mapping)
        and part.get("type") in _TEXT_PARTS
        and isinstance(part.get("text"), str)
    )


def _source_of(part: Mapping[str, Any]) -> object:
    """In OpenAI's two forms, Anthropic's, or transformers'."""
    source = part.get("image_url") or part.get("source") or part.get("image") or part.get("url")
    if not isinstance(source, Mapping):
        return source
    return (
        f"data:;base64,{source.get('data')}"
        if source.get("type") == "base64"
        else source.get("url")
    )


class _Llava(ImageReader):
    """The middle square of each image, at one size."""

    after_marker = "\n"

    def __init__(self, config: dict[str, Any], processor: dict[str, Any]) -> None:
        super().__init__(processor)
        self.token_id = int(config.get("image_token_index", config.get("image_token_id", 32000)))
        self.marker_ids, vision = (self.token_id,), config.get("vision_config") or {}
        self._side = int(vision.get("image_size", 224))
        size = processor.get("size") or self._side
        self._shortest = int(size["shortest_edge"] if isinstance(size, dict) else size)
        keeps_summary = config.get("vision_feature_select_strategy") == "full"
        self._num_tokens = (self._side // int(vision.get("patch_size", 32))) ** 2 + keeps_summary

    def count_tokens(self, height: int, width: int) -> int | None:
        return self._num_tokens if height == width == self._side else None

    def _fit(self, picture: Any, name: str) -> Any:
        _check_shape(picture, name)
        width, height = (self._shortest * side // min(picture.size) for side in picture.size)
        left, top = (width - self._side) // 2, (height - self._side) // 2
        resized = picture.resize((width, height), self._filter)
        return resized.crop((left, top, left + self._side, top + self._side))


class _QwenVl(ImageReader):
    """Each image keeps its shape, in whole cells of one token each."""

    def __init__(self, config: dict[str, Any], processor: dict[str, Any]) -> None:
        super().__init__(processor)
        usual = {"vision_start": 151652, "image": 151655, "vision_end": 151653}
        self.marker_ids = tuple(int(config.get(f"{x}_token_id", n)) for x, n in usual.items())
        self.token_id, vision = self.marker_ids[1], config.get("vision_config") or {}
        self._cell = int(vision.get("patch_size", 14)) * int(vision.get("spatial_merge_size", 2))
        size = processor.get("size") or {}
        self._least = int(processor.get("min_pixels") or size.get("shortest_edge") or 56 * 56)
        most = int(processor.get("max_pixels") or size.get("longest_edge") or 28 * 28 * 1280)
        self._most = min(most, MAX_IMAGE_TOKENS * self._cell**2)

    def count_tokens(self, height: int, width: int) -> int | None:
        count = (height // self._cell) * (width // self._cell)
        is_whole = height > 0 and not (height % self._cell or width % self._cell)
        return count if is_whole and count <= MAX_IMAGE_TOKENS else None

    def _fit(self, picture: Any, name: str) -> Any:
        _check_shape(picture, name)
        cell, area = self._cell, picture.width * picture.height
        cells = [round(side / cell) for side in picture.size]
        if math.prod(cells) * cell**2 > self._most:
            shrink = math.sqrt(area / self._most)
            cells = [max(math.floor(side / shrink / cell), 1) for side in picture.size]
        elif math.prod(cells) * cell**2 < self._least:
            growth = math.sqrt(self._least / area)
            cells = [math.ceil(side * growth / cell) for side in picture.size]
        return picture.resize((cells[0] * cell, cells[1] * cell), self._filter)


def _check_shape(picture: Any, name: str) -> None:
    if max(picture.size) > 200 * min(picture.size):
        raise RequestError(f"One side of {name} is over 200 times as long as the other.", name)


def read_image_reader(folder: Path) -> ImageReader | None:
    """None for a model that reads only text."""
    config = read_optional_json(folder / "config.json")
    kind = {"llava": _Llava, "qwen2_5_vl": _QwenVl}.get(str(config.get("model_type")))
    if kind is None:
        return None
    processor = read_optional_json(folder / "processor_config.json").get("image_processor")
    processor = processor or read_optional_json(folder / "preprocessor_config.json")
    try:
        for key, usual in (_USUAL | {"do_pad": False, "rescale_factor": 1 / 255}).items():
            if processor.get(key) not in (None, usual) and (
                key != "do_center_crop" or kind is _Llava
            ):
                raise ValueError(f"{key} is {processor[key]!r}")
        return kind(config, processor)
    except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise ModelError(
            f"The settings of {folder}'s image processor are not supported: {error}."
        ) from None
