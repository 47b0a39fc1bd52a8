"""LoRA adapters: the room that an engine keeps for them, and how a request names one."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct

from stoker.core.checks import Checks
from stoker.core.errors import ConfigError, RequestError

UNIT_RANK = 16  # On the device, an adapter is a sum of units of this rank.
MAX_RANK = 512

_check = Checks(lambda message, _name: ConfigError(message))
_store = object.__setattr__


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    """The device keeps room for `max_loras` adapters of `max_lora_rank`, or more of lower rank."""

    max_lora_rank: int = 64
    max_loras: int = 8
    lora_target_modules: Sequence[str] = ()  # The layers that keep room. All, when empty.
    host_cache_bytes: int = 2**30

    def __post_init__(self) -> None:
        ranges = {"max_lora_rank": MAX_RANK, "max_loras": 1024, "host_cache_bytes": None}
        for name, most in ranges.items():
            _store(self, name, _check.integer(name, getattr(self, name), 1, most))
        names = self.lora_target_modules
        if not isinstance(names, list | tuple) or not all(isinstance(each, str) for each in names):
            raise _check.refuse("lora_target_modules", "a list of names", names)
        _store(self, "lora_target_modules", tuple(names))

    @property
    def units_per_adapter(self) -> int:
        return -(-self.max_lora_rank // UNIT_RANK)

    @property
    def num_units(self) -> int:
        return self.max_loras * self.units_per_adapter


@dataclass(frozen=True)
class LoRARequest:
    """An adapter is known by its files, so the name and the id are only labels."""

    lora_name: str
    lora_int_id: int
    lora_path: str  # A PEFT folder, or its Hugging Face name.

    def __post_init__(self) -> None:
        if not isinstance(self.lora_path, str | os.PathLike) or not os.fspath(self.lora_path):
            raise RequestError("lora_path must be an adapter's folder.", "lora_request")
        _store(self, "lora_path", os.fspath(self.lora_path))


class RoutedLoRARequest(LoRARequest):
    """A router's. Only its workers have the files, so its `Adapter` has the name for a folder."""


class Adapter(Struct, frozen=True, array_like=True):
    folder: str
    key: bytes  # 32 bytes, which change whenever its files do.
    num_units: int
