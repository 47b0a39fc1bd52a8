"""The requests that a benchmark sends: random ones of fixed lengths, or a dataset's."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from msgspec import Struct

from stoker.checkpoint.files import read_text
from stoker.core.checks import Checks, quoted
from stoker.core.errors import ConfigError, ModelError

_check = Checks(lambda message, _name: ConfigError(message))

_BYTES_PER_TOKEN = 48  # While prompts are made: an array's item, a list's, and a Python integer.

# After a space, each is one token in the common vocabularies, so words stand in for tokens.
_COMMON_WORDS = """
    the of and to in is you that it he was for on are as with his they at be this have from or one
    had by word but not what all were we when your can said there use an each which she do how their
    if will up other about out many then them these so some her would make like him into time has
    look two more write go see number no way could people my than first water been call who oil its
    now find long down day did get come made may part over new sound take only little work know
    place year live me back give most very after thing our just name good man think say great where
    help through much before line right too mean old any same tell boy follow came want show also
    around form three small set put end does another well large must big even such because turn here
"""
WORDS = _COMMON_WORDS.split()


class BenchRequest(Struct, array_like=True):
    prompt: str | list[int]
    output_len: int


def random_id_requests(
    num_requests: int, input_len: int, output_len: int, vocab_size: int, seed: int | None = None
) -> list[BenchRequest]:
    """Prompts of random ids. With no seed each call differs, so none hits the prefix cache."""
    _check_room(num_requests, input_len)
    prompts = np.random.default_rng(seed).integers(vocab_size, size=(num_requests, input_len))
    return [BenchRequest(prompt, output_len) for prompt in prompts.tolist()]


def random_text_requests(
    num_requests: int,
    input_len: int,
    output_len: int,
    *,
    shared_prefix_len: int = 0,
    num_prefixes: int = 1,
    seed: int | None = None,
) -> list[BenchRequest]:
    """Prompts of `input_len` random words, which begin with one of `num_prefixes` prefixes."""
    if shared_prefix_len > input_len:
        raise ConfigError(
            f"The shared prefix ({shared_prefix_len}) is part of the prompt, "
            f"so it cannot be longer than input_len ({input_len})."
        )
    _check_room(num_requests, input_len)
    num_prefixes = min(num_prefixes, num_requests)
    rng = np.random.default_rng(seed)
    words = rng.integers(len(WORDS), size=(num_requests, input_len))
    prefixes = rng.integers(len(WORDS), size=(num_prefixes, shared_prefix_len))
    words[:, :shared_prefix_len] = prefixes[np.arange(num_requests) % num_prefixes]
    spaced = [f" {word}" for word in WORDS]
    return [BenchRequest("".join([spaced[i] for i in row]), output_len) for row in words.tolist()]


def _check_room(num_requests: int, input_len: int) -> None:
    if num_requests * input_len * _BYTES_PER_TOKEN > psutil.virtual_memory().available:
        raise ConfigError(
            f"{num_requests:,} prompts of {input_len:,} tokens do not fit in this host's memory. "
            "Lower --num-requests or --input-len."
        )


def read_dataset(path: Path, num_requests: int | None = None) -> list[BenchRequest]:
    """The first requests of a trtllm-bench dataset, or all of them.

    Each line is an object with `input_ids` or `prompt`, and `output_tokens`.
    """
    try:
        text = read_text(path)
    except ModelError as error:
        raise ConfigError(str(error)) from None
    requests: list[BenchRequest] = []
    # Not splitlines(): a JSON string may hold U+2028 and its kin unescaped.
    for number, line in enumerate(text.split("\n"), start=1):
        if len(requests) == num_requests:
            break
        # Joining files with `cat` leaves their byte order marks at the starts of lines.
        if line := line.lstrip("\ufeff").strip():
            try:
                requests.append(_parse_line(line))
            except ConfigError as error:
                raise ConfigError(f"{path}, line {number}: {error}") from None
    if not requests:
        raise ConfigError(f"{path} holds no requests.")
    if num_requests is not None and len(requests) < num_requests:
        raise ConfigError(
            f"{path} holds {len(requests)} requests, not the {num_requests} asked for."
        )
    return requests


def _parse_line(line: str) -> BenchRequest:
    try:
        entry = json.loads(line)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{error.msg}. Each line must be one whole JSON object.") from None
    if not isinstance(entry, dict):
        raise ConfigError(f"each line must be one JSON object, not {quoted(entry)}.")
    if "output_tokens" not in entry:
        raise ConfigError(f"output_tokens is missing; the line has {quoted(list(entry))}.")
    output_len = _check.integer("output_tokens", _whole(entry["output_tokens"]), 1)
    # Older versions of trtllm-bench call the ids `logits`.
    ids = entry.get("input_ids") or entry.get("logits")
    if ids:
        if not isinstance(ids, list):
            raise _check.refuse("input_ids", "a list of token ids", ids)
        return BenchRequest([_check.integer("Each id", _whole(id_), 0) for id_ in ids], output_len)
    prompt = entry.get("prompt")
    if not isinstance(prompt, str) or not prompt:
        raise ConfigError(f"give input_ids, or a prompt that is text, not {quoted(prompt)}.")
    return BenchRequest(prompt, output_len)


def _whole(value: Any) -> Any:
    """Data frames write 128 as 128.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
