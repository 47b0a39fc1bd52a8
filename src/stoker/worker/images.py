"""Hands each step the encoded images that its rows cover, and the positions that follow from them.

A token's *shifts* are how far its position on each of RoPE's axes is from its place in the prompt.
"""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker.core.images import MAX_IMAGE_TOKENS, Image
from stoker.core.plan import Ints, Plan
from stoker.core.status import Capacity
from stoker.layers.vision import Vision
from stoker.ops.staging import upload

CACHED_TOKENS = MAX_IMAGE_TOKENS  # Of encoded images. The newest always stays.


class _Prompt(NamedTuple):
    images: list[Image]
    marks: Ints  # As `Vision.marks`, up to the first token after the last image.


class ImageFeed:
    def __init__(self, vision: Vision, like: Tensor, capacity: Capacity) -> None:
        """`like` has the device, dtype and width of embeddings. Call it before capturing graphs."""
        self._vision, self._device = vision, like.device
        self._features = vision.features = like.new_zeros(capacity.max_num_tokens, like.shape[1])
        self._marks = vision.marks = like.new_zeros(capacity.max_num_tokens, 4, dtype=torch.int32)
        self._prompts: dict[int, _Prompt] = {}  # By slot, for those with images.
        self._encoded: OrderedDict[bytes, Tensor] = OrderedDict()
        self._last_marks = np.zeros((capacity.max_batch_size, 4), np.int32)  # After those.
        self._ends = np.zeros(capacity.max_batch_size, np.int32)

    def feed(self, plan: Plan) -> None:
        for slot, request in plan.admitted:
            self._admit(slot, request.images)
        marks = np.repeat(self._last_marks[plan.slots], plan.lengths, 0)
        firsts = np.cumsum(plan.lengths) - plan.lengths
        for row in np.flatnonzero(plan.starts < self._ends[plan.slots]).tolist():
            slot, start, first = int(plan.slots[row]), int(plan.starts[row]), int(firsts[row])
            prompt, end = self._prompts[slot], min(start + int(plan.lengths[row]), self._ends[slot])
            marks[first : first + end - start] = prompt.marks[start:end]
            for image in prompt.images:
                if (low := max(image.start, start)) < (high := min(image.end, end)):
                    features = self._encode(image)[low - image.start : high - image.start]
                    self._features[first + low - start : first + high - start] = features
        self._marks[: len(marks)] = upload(marks, self._device)

    def _admit(self, slot: int, images: list[Image]) -> None:
        end = self._ends[slot] = images[-1].end if images else 0
        marks = np.zeros((end + 1, 4), np.int32)
        for image in images:
            places, own = self._vision.places(image), marks[image.start : image.end]
            own[:, 0] = 1
            own[:, 1:] += places - np.arange(image.num_tokens)[:, None]
            marks[image.end :, 1:] += places.max() + 1 - image.num_tokens
        self._prompts[slot], self._last_marks[slot] = _Prompt(images, marks), marks[-1]

    def _encode(self, image: Image) -> Tensor:
        if image.key not in self._encoded:
            rgb = np.frombuffer(image.pixels, np.uint8).reshape(image.height, image.width, 3)
            mean, deviation = upload(
                np.array([image.mean, image.deviation], np.float32), self._device
            )
            pixels = (upload(rgb.copy(), self._device) / 255 - mean) / deviation
            while (
                self._encoded
                and sum(map(len, self._encoded.values())) + image.num_tokens > CACHED_TOKENS
            ):
                self._encoded.popitem(last=False)
            self._encoded[image.key] = self._vision.encode(
                pixels.permute(2, 0, 1).to(self._features.dtype)
            )
        self._encoded.move_to_end(image.key)
        return self._encoded[image.key]
