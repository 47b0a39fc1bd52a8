"""What a model's generation_config.json says: its EOS ids, and how it wants to be sampled."""

import logging
from pathlib import Path
from typing import Any

from stoker.checkpoint.files import read_optional_json
from stoker.core.checks import quoted
from stoker.core.errors import ModelError, RequestError
from stoker.core.sampling import SamplingParams

logger = logging.getLogger(__name__)

_SAMPLING_OPTIONS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


def read_eos_ids(folder: Path) -> list[int]:
    for path in (folder / "generation_config.json", folder / "config.json"):
        stored = read_optional_json(path).get("eos_token_id")
        if stored is None:
            continue
        ids = stored if isinstance(stored, list) else [stored]
        if not all(type(token_id) is int for token_id in ids):
            raise ModelError(
                f"eos_token_id in {path} must be a token id or a list of them, "
                f"not {quoted(stored)}."
            )
        return ids
    return []


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    """Fields of `SamplingParams`. A bad value must not make every request fail, so it is left."""
    path = folder / "generation_config.json"
    stored = read_optional_json(path)
    defaults = {}
    for name in _SAMPLING_OPTIONS:
        if stored.get(name) is not None:
            try:
                defaults[name] = getattr(SamplingParams(**{name: stored[name]}), name)
            except RequestError as error:
                logger.warning("Ignoring a value in %s: %s", path, error)
    if stored.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults
