"""From one row of a request's tensors to a prompt and its `SamplingParams`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stoker.core.errors import RequestError
from stoker.core.sampling import SamplingParams
from stoker.protocols.triton.pipeline import Pipeline
from stoker.protocols.triton.signature import Row
from stoker.protocols.triton.steps import read_word_list

# Roles that are fields of `SamplingParams`, with the same meaning.
_SAME = (
    *("max_tokens", "min_tokens", "end_id", "pad_id", "ignore_eos", "seed"),
    *("temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


@dataclass(slots=True)
class Prompt:
    row: Row
    ids: Sequence[int]
    params: SamplingParams
    stop_sequences: list[list[int]]  # Words that end the output, and stay in it.
    is_streaming: bool
    shows_input: bool


def read_prompt(row: Row, pipeline: Pipeline, context: int) -> Prompt:
    if pipeline.preprocessor and row.array("input_ids") is None:
        ids = pipeline.preprocessor.prompt_ids(row, context)
    else:
        ids = _given_ids(row)
    is_streaming = bool(row.scalar("stream"))
    excludes_input = row.scalar("exclude_input_in_output")
    if excludes_input is None:
        excludes_input = pipeline.behaviour.excludes_input
    options = {role: value for role in _SAME if (value := row.scalar(role)) is not None}
    _read_zeros_as_unset(options)
    if words := row.words("stop_words"):
        options |= {"stop": words, "include_stop_str_in_output": True}
    elif words := row.words("stop_strings"):
        options["stop"] = words
    if pipeline.postprocessor:
        options["skip_special_tokens"] = pipeline.postprocessor.skip_special_tokens
    params = SamplingParams(**options, detokenize=False)  # The postprocessor's tokenizer does it.
    stop_sequences = read_word_list(row, "stop_words_list")
    # As in TensorRT-LLM, a stream never repeats the prompt.
    return Prompt(
        row, ids, params, stop_sequences, is_streaming, not (excludes_input or is_streaming)
    )


def _given_ids(row: Row) -> list[int]:
    values, length = row.array("input_ids"), row.scalar("input_lengths")
    if values is None:
        raise RequestError("The request has no input_ids.", "input_ids")
    if length is not None and not 0 <= length <= len(values):
        raise RequestError(f"input_lengths is {length}, but input_ids holds {len(values)} ids.")
    return values[:length].tolist()


def _read_zeros_as_unset(options: dict[str, Any]) -> None:
    """To TensorRT-LLM a top-p of 0 turns the filter off, and with no top-k either it is greedy."""
    if options.get("top_p") == 0 and options.get("top_k"):
        del options["top_p"]
    if options.get("top_k") == 0 and "top_p" not in options and "temperature" not in options:
        del options["top_k"]
