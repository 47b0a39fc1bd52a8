"""What the host does to a sequence's logits before each draw, beyond the device's own sampler."""

from typing import Any

from msgspec import Struct


class Thinking(Struct, frozen=True, array_like=True):
    """Thinking may open the output. A grammar starts after it."""

    opener: str
    closer: str
    is_open: bool  # The prompt has opened it already.
    budget: int | None  # After so many tokens, the closer is forced.


class Rules(Struct, array_like=True):
    bias_ids: bytes = b""  # int32, each once
    bias_values: bytes = b""  # float32
    bad_ids: list[list[int]] = []  # None of these runs is completed.
    no_repeat_ngram_size: int = 0
    grammar: str | None = None  # In llguidance's format.
    thinking: Thinking | None = None
    tokenizer_folder: str | None = None  # Set with either of the last two.
    # These never cross a socket.
    processors: list[Any] = []
    compiled: Any = None  # Filled in by the engine, from the three fields above.

    @property
    def has_masks(self) -> bool:
        return bool(self.bad_ids or self.no_repeat_ngram_size or self.tokenizer_folder)
