"""A PEFT folder's config and identity. It imports no torch, so that front ends can check one."""

import math
import re
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from stoker.checkpoint.files import read_json
from stoker.core.checks import quoted
from stoker.core.errors import ModelError

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")

# Each changes the mathematics, unless it is empty or false.
_REFUSED = (
    *("use_dora", "modules_to_save", "lora_bias", "layer_replication", "trainable_token_indices"),
    *("target_parameters", "alora_invocation_tokens", "use_qalora", "arrow_config", "use_bdlora"),
)
# These rewrite the base weights as training starts.
_REFUSED_INITS = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True)
class PeftFolder:
    weights_path: Path
    key: bytes
    rank: int
    alpha: float
    is_rank_stabilized: bool
    rank_pattern: dict[str, int]
    alpha_pattern: dict[str, float]
    base_name: str = ""  # Of the model that it was trained on.

    @property
    def max_rank(self) -> int:
        return max([self.rank, *self.rank_pattern.values()])

    def rank_of(self, module: str) -> int:
        return _for_module(self.rank_pattern, module, self.rank)

    def scale_of(self, module: str) -> float:
        rank, alpha = self.rank_of(module), _for_module(self.alpha_pattern, module, self.alpha)
        return alpha / (math.sqrt(rank) if self.is_rank_stabilized else rank)


def read_peft_folder(folder: Path) -> PeftFolder:
    path = folder / CONFIG_FILE
    weights = next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)
    if not path.is_file() or weights is None:
        # PEFT saves a named adapter, and a trainer each checkpoint, one folder down.
        below = max(folder.glob(f"*/{CONFIG_FILE}"), default=None)
        advice = f" Did you mean {below.parent}?" if below else ""
        raise ModelError(
            f"{folder} is not an adapter: it needs {CONFIG_FILE} and {WEIGHT_FILES[0]}.{advice}"
        )
    config = {key: value for key, value in read_json(path).items() if value is not None}
    refused = [key for key in _REFUSED if config.get(key)]
    if str(config.get("peft_type", "LORA")).upper() != "LORA":
        refused.append("peft_type")
    if config.get("bias", "none") != "none":
        refused.append("bias")
    if str(config.get("init_lora_weights")).startswith(_REFUSED_INITS):
        refused.append("init_lora_weights")
    if refused:
        raise ModelError(
            f"{path} sets {refused[0]} to {quoted(config[refused[0]])}, which Stoker cannot apply. "
            "Merge the adapter into its model with PEFT, and serve that."
        )
    if (use_rslora := config.get("use_rslora", False)) not in (False, True):
        raise ModelError(f"use_rslora in {path} must be true or false, not {quoted(use_rslora)}.")
    file = weights.stat()
    identity = (str(weights.resolve()), file.st_size, file.st_mtime_ns, file.st_ctime_ns, config)
    return PeftFolder(
        weights,
        sha256(ascii(identity).encode()).digest(),
        _number(path, "r", config.get("r", 8), int),
        _number(path, "lora_alpha", config.get("lora_alpha", 8), float),
        bool(use_rslora),
        _pattern(path, config, "rank_pattern", int),
        _pattern(path, config, "alpha_pattern", float),
        str(config.get("base_model_name_or_path", "")),
    )


def _number(path: Path, name: str, value: Any, kind: type) -> Any:
    least = 1 if kind is int else 0
    if type(value) not in (int, float) or not least <= value < 2**31 or value != kind(value):
        what = "a positive whole number" if kind is int else "a number"
        raise ModelError(f"{name} in {path} must be {what}, not {quoted(value)}.")
    return kind(value)


def _pattern(path: Path, config: dict[str, Any], name: str, kind: type) -> dict[str, Any]:
    pattern = config.get(name, {})
    try:
        for key in pattern.keys():  # noqa: SIM118
            re.compile(key)
            _ending_with(key)
    except (AttributeError, re.error, OverflowError, RecursionError):
        raise ModelError(f"{name} in {path} must map regular expressions to numbers.") from None
    return {key: _number(path, name, value, kind) for key, value in pattern.items()}


def _for_module(pattern: dict[str, Any], module: str, default: Any) -> Any:
    """As in PEFT, the first key that matches the end of the name, from a dot on."""
    found = (value for key, value in pattern.items() if _ending_with(key).fullmatch(module))
    return next(found, default)


def _ending_with(key: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?(?:{key})")
