"""A config's `parameters`. Each is read, refused by name, or reported as making no difference."""

import difflib
import logging
import re
from collections.abc import Callable
from typing import TypeVar

from stoker.core.checks import quoted
from stoker.core.errors import ModelError
from stoker.protocols.job import Json

Notes = list[tuple[int, str]]

_T = TypeVar("_T")

_TRUE = ("true", "1", "t", "y", "yes", "on")
_FALSE = ("false", "0", "f", "n", "no", "off")
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}

# They tune NVIDIA's runtime, or a feature that no request can use. Replies are the same.
_NO_EFFECT = frozenset(
    {
        *("FORCE_CPU_ONLY_INPUT_TENSORS", "EXECUTION_ENV_PATH", "executor_worker_path"),
        *("gpt_model_type", "batching_type", "batching_strategy", "tokenizer_type", "worker_path"),
        "num_nodes",  # The launcher knows.
        *("enable_chunked_context", "cuda_graph_mode", "cuda_graph_cache_size"),
        *("enable_trt_overlap", "multi_block_mode", "enable_context_fmha_fp32_acc"),
        *("cancellation_check_period_ms", "stats_check_period_ms"),
        *("iter_stats_max_iterations", "request_stats_max_iterations"),
        *("kv_cache_host_memory_bytes", "kv_cache_onboard_blocks", "cross_kv_cache_fraction"),
        *("guided_decoding_backend", "xgrammar_tokenizer_info_path"),
        *("speculative_decoding_fast_logits", "max_num_images"),
        *("gpt_model_path", "hf_model_path", "tokenizer_dir"),  # Where a model has no use for them.
    }
)
# What each would need, and the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[str, tuple[str, ...]]] = {
    "encoder_model_path": ("an encoder", ()),
    **dict.fromkeys(("multimodal_model_path", "visual_model_path"), ("images", ())),
    "multimodal_encoders_name": ("images", ()),
    "participant_ids": ("a choice among MPI's ranks", ("0",)),
    "gpu_weights_percent": ("weight streaming", ("1", "1.0")),
}


def set_parameters(config: Json) -> dict[str, str]:
    values = {name: v["string_value"].strip() for name, v in config.get("parameters", {}).items()}
    return {name: value for name, value in values.items() if value and "${" not in value}


class Parameters:
    """Reading one uses it up. `finish` deals with the rest."""

    def __init__(self, config: Json) -> None:
        self._left = set_parameters(config)
        self._known: set[str] = set()

    def text(self, *names: str) -> str | None:
        """Later names are other spellings of the first."""
        self._known.update(names)
        values = {self._left.pop(name) for name in names if name in self._left}
        if len(values) > 1:
            raise ModelError(f"The parameters {' and '.join(names)} disagree. Keep only one.")
        return values.pop() if values else None

    def flag(self, *names: str) -> bool | None:
        def read(value: str) -> bool:
            return (_TRUE + _FALSE).index(value.lower()) < len(_TRUE)

        return self.parsed(read, "true or false", *names)

    def count(self, *names: str) -> int | None:
        return self.parsed(read_count, "a whole number", *names)

    def parsed(self, read: Callable[[str], _T], expected: str, *names: str) -> _T | None:
        if (value := self.text(*names)) is None:
            return None
        try:
            return read(value)
        except (ValueError, OverflowError):
            raise ModelError(
                f"The parameter {names[0]} must be {expected}, not {quoted(value)}."
            ) from None

    def finish(self, notes: Notes) -> None:
        idle = []
        for name, value in self._left.items():
            feature, neutral = _UNSUPPORTED.get(name, (None, ()))
            if feature and value.lower() not in neutral:
                raise ModelError(
                    f"The parameter {name} ({quoted(value)}) needs {feature}, which is not "
                    "supported. Remove it."
                )
            if feature or name in _NO_EFFECT:
                idle.append(name)
            else:
                close = difflib.get_close_matches(name, [*self._known, *_NO_EFFECT], 1, 0.8)
                guess = f" Did you mean {close[0]}?" if close else ""
                notes.append(
                    (logging.WARNING, f"Ignoring the unknown parameter {quoted(name)}.{guess}")
                )
        note_no_effect(notes, idle)


def note_no_effect(notes: Notes, names: list[str]) -> None:
    if names:
        notes.append((logging.INFO, f"These make no difference here: {', '.join(names)}."))


def read_count(text: str) -> int:
    if (count := int(text)) < 0:
        raise ValueError(text)
    return count


def read_budget(text: str, total_bytes: int) -> int:
    """A share of the device, as 0.4 or 40%, or a size such as 24GiB."""
    if not (match := re.fullmatch(r"(\d*\.?\d+) *(%|[kmg]i?)?b?", text.lower())):
        raise ValueError(text)
    number, unit = float(match[1]), match[2] or ""
    if unit == "%" or (not unit and number <= 1):
        number, unit = total_bytes * number / (100 if unit else 1), ""
    if (size_bytes := int(number * _UNITS[unit])) < 2**20:
        raise ValueError(text)
    return size_bytes
