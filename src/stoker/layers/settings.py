"""Typed access to a model's config.json, with errors that name the key."""

import math
from typing import Any

from stoker.core.config import DTYPES
from stoker.core.errors import ModelError
from stoker.ops.operands import Activation

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "relu2",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class Settings:
    """A key that is absent or null takes its default; without one, it is an error."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = {key: value for key, value in values.items() if value is not None}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str) -> dict[str, Any] | None:
        """An object as it stands, for `replace`."""
        return self._get(key, {}, (dict,), "an object") or None

    def replace(self, **changes: Any) -> "Settings":
        return Settings(self._values | changes)

    def refuse(self, *keys: str) -> None:
        """For settings that would change the mathematics in a way that is not implemented."""
        for key in keys:
            if value := self._values.get(key):
                raise ModelError(f"config.json sets {key} to {value!r}, which is not supported.")

    def count(self, key: str, default: int | None = None) -> int:
        value = self._get(key, default, (int, float), "a positive whole number")
        if not 1 <= value < 2**31 or value != int(value):
            raise ModelError(f"config.json: {key} must be a positive whole number, not {value}.")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default, (int, float), "a number")
        if not 0 <= value < math.inf:
            raise ModelError(f"config.json: {key} must be finite and not negative, not {value}.")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._get(key, default, (bool, int), "true or false"))

    def text(self, key: str, default: str | None = None) -> str:
        return self._get(key, default, (str,), "a string")

    def numbers(self, key: str, length: int) -> list[float]:
        values = self._get(key, None, (list,), "a list")
        if len(values) != length or not all(type(x) in (int, float) and x > 0 for x in values):
            raise ModelError(f"config.json: {key} must be {length} positive numbers.")
        return values

    def integers(self, key: str, default: list[int]) -> list[int]:
        values = self._get(key, default, (list,), "a list")
        if not all(isinstance(x, int) for x in values):
            raise ModelError(f"config.json: {key} must be a list of whole numbers.")
        return values

    def layers_of(self, kind: str, usual: list[bool]) -> list[bool]:
        """Which layers are of this kind and not full attention, if `layer_types` says."""
        if "layer_types" not in self:
            return usual
        kinds = self._get("layer_types", None, (list,), "a list")
        if len(kinds) != len(usual) or any(each not in (kind, "full_attention") for each in kinds):
            raise ModelError(
                f"config.json: layer_types needs {kind} or full_attention for each layer."
            )
        return [each == kind for each in kinds]

    def windows(self, slides: list[bool]) -> list[int | None]:
        """Each layer's `sliding_window`. `slides` says which have one, if `layer_types` won't."""
        window = self.count("sliding_window") if "sliding_window" in self else None
        return [window if each else None for each in self.layers_of("sliding_attention", slides)]

    def section(self, key: str) -> "Settings":
        return Settings(self._get(key, {}, (dict,), "an object"))

    def activation(self, key: str, default: str) -> Activation:
        name = self.text(key, default)
        if name not in _ACTIVATIONS:
            raise ModelError(
                f"config.json: {key} {name!r} is not supported. "
                f"Stoker runs {', '.join(_ACTIVATIONS)}."
            )
        return _ACTIVATIONS[name]

    def _get(self, key: str, default: Any, types: tuple[type, ...], wanted: str) -> Any:
        value = self._values.get(key, default)
        if value is None:
            raise ModelError(f"config.json lacks {key}. Copy the file from the original model.")
        if type(value) not in types:
            raise ModelError(f"config.json: {key} must be {wanted}, not {value!r}.")
        return value


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The text model's part of a multimodal config. Either part may say that the head is tied."""
    text = Settings(config).get("text_config") or {}
    return text | ({"tie_word_embeddings": True} if config.get("tie_word_embeddings") else {})


def declared_dtype(config: dict[str, Any]) -> str | None:
    """Of the weights. transformers 5 renamed the key, and may give it only for the text model."""
    parts = config, text_config(config)
    names = (part.get(key) for part in parts for key in ("dtype", "torch_dtype"))
    return next((name for name in names if name in DTYPES[1:]), None)
