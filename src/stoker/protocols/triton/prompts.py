"""From one row of a request's tensors to a prompt and its `SamplingParams`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.core.checks import Checks
from stoker.core.constraints import Grammar, GuidedDecodingParams
from stoker.core.errors import RequestError
from stoker.core.lora import LoRARequest
from stoker.core.sampling import MAX_SEQUENCES, SamplingParams
from stoker.core.status import EngineInfo
from stoker.guides.grammars import grammar_of, part_for
from stoker.protocols.triton.pipeline import Pipeline
from stoker.protocols.triton.signature import Row
from stoker.protocols.triton.steps import read_word_list

GUIDE = "guided_decoding_guide"

# Roles that are fields of `SamplingParams`, with the same meaning.
_SAME = (
    *("max_tokens", "min_tokens", "end_id", "pad_id", "ignore_eos", "seed", "best_of"),
    *("temperature", "top_k", "top_p", "min_p", "no_repeat_ngram_size"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("return_context_logits", "return_generation_logits"),
)
_GUIDE_FIELDS = {"json_schema": "json", "regex": "regex", "ebnf_grammar": "grammar"}
_MAX_LOGITS_BYTES = 2**30  # A front end holds them all, and a message's limit is twice this.

_check = Checks(RequestError)


@dataclass(slots=True)
class Prompt:
    row: Row
    ids: Sequence[int]
    params: SamplingParams
    stop_sequences: list[list[int]]  # Words that end the output, and stay in it.
    is_streaming: bool
    shows_input: bool


def read_prompts(
    rows: Sequence[Row],
    pipeline: Pipeline,
    info: EngineInfo,
    adapter_of: Callable[[Row], LoRARequest | None],
) -> list[Prompt]:
    context = info.capacity.max_seq_len
    prompts = [_read_prompt(row, pipeline, context, adapter_of(row)) for row in rows]
    size_bytes = 4 * info.vocab_size * sum(_num_positions_with_logits(p, context) for p in prompts)
    if size_bytes > _MAX_LOGITS_BYTES:
        raise RequestError(
            f"The logits would take {size_bytes >> 20} MiB, and a request may have "
            f"{_MAX_LOGITS_BYTES >> 20}. Ask for fewer tokens."
        )
    return prompts


def _read_prompt(row: Row, pipeline: Pipeline, context: int, adapter: LoRARequest | None) -> Prompt:
    if pipeline.preprocessor and row.array("input_ids") is None:
        ids = pipeline.preprocessor.prompt_ids(row, context)
    else:
        ids = _given_ids(row)
    options = {role: value for role in _SAME if (value := row.scalar(role)) is not None}
    if options.get("top_k") and options.get("top_p") == 0:
        del options["top_p"]  # To TensorRT-LLM that is no filter. With no top-k it is greedy.
    if options.get("top_k") == 0:
        del options["top_k"]
    if row.scalar("return_log_probs") or row.scalar("return_cumulative_logprob"):
        options["logprobs"] = 0
    if words := row.words("stop_words"):
        options |= {"stop": words, "include_stop_str_in_output": True}
    elif words := row.words("stop_strings"):
        options["stop"] = words
    if pipeline.postprocessor:
        options["skip_special_tokens"] = pipeline.postprocessor.skip_special_tokens
    if (drafts := row.array("draft_input_ids")) is not None:
        options["draft_token_ids"] = drafts.tolist()
    params = SamplingParams(
        **options | _choices(row, pipeline) | _biases(row, pipeline),
        bad=row.words("bad_words") or None,
        bad_token_ids=read_word_list(row, "bad_words_list") or None,
        guided_decoding=_grammar(row),
        lora_request=adapter,
        detokenize=False,  # The postprocessor's tokenizer does it.
    )
    wants_stream, excludes_input = bool(row.scalar("stream")), row.scalar("exclude_input_in_output")
    if excludes_input is None:
        excludes_input = pipeline.behaviour.excludes_input
    return Prompt(
        row,
        ids,
        params,
        stop_sequences=read_word_list(row, "stop_words_list"),
        # Which beams win is known only at the end.
        is_streaming=wants_stream and not params.use_beam_search,
        # As in TensorRT-LLM, a stream never repeats the prompt.
        shows_input=not (excludes_input or wants_stream),
    )


def _given_ids(row: Row) -> list[int]:
    values, length = row.array("input_ids"), row.scalar("input_lengths")
    if values is None:
        raise RequestError("The request has no input_ids.", "input_ids")
    if length is not None:
        values = values[: _check.integer("input_lengths", length, 0, len(values))]
    return values.tolist()


def _choices(row: Row, pipeline: Pipeline) -> dict[str, Any]:
    count, width = row.scalar("num_return_sequences"), row.scalar("beam_width")
    if count is not None:
        _check.integer("num_return_sequences", count, 1, MAX_SEQUENCES)
    widest = pipeline.behaviour.max_beam_width or MAX_SEQUENCES
    if width is None or _check.integer("beam_width", width, 1, widest) == 1:
        return {"n": count or 1}
    stops_early = row.scalar("early_stopping")
    return {
        "use_beam_search": True,
        "best_of": width,
        "n": _check.integer("num_return_sequences", count or width, 1, width),
        # TensorRT-LLM's defaults, which are not transformers'.
        "length_penalty": row.scalar("length_penalty") or 0.0,
        "early_stopping": True if stops_early is None else stops_early,
    }


def _biases(row: Row, pipeline: Pipeline) -> dict[str, Any]:
    if (dense := row.array("embedding_bias")) is not None and len(dense):
        return {"embedding_bias": dense}
    sparse = pipeline.preprocessor.biases(row) if pipeline.preprocessor else {}
    if all(abs(weight) <= 100 for weight in sparse.values()):
        return {"logit_bias": sparse or None}
    dense = np.zeros(max(sparse) + 1, np.float32)  # Slower, but it has no bounds.
    dense[list(sparse)] = list(sparse.values())
    return {"embedding_bias": dense}


def _grammar(row: Row) -> Grammar | None:
    kind, guide = row.scalar(f"{GUIDE}_type"), row.scalar(GUIDE)
    if not kind and not guide:
        return None
    if _check.choice(f"{GUIDE}_type", kind, ("json", *_GUIDE_FIELDS)) == "json":
        if guide:
            raise RequestError(f"The type json takes no {GUIDE}. For a schema, use json_schema.")
        wanted = GuidedDecodingParams(json_object=True)
    elif guide:
        wanted = GuidedDecodingParams(**{_GUIDE_FIELDS[kind]: guide})
    else:
        raise RequestError(f"The type {kind} needs a {GUIDE}.", GUIDE)
    return grammar_of(part_for(wanted, GUIDE), GUIDE)


def _num_positions_with_logits(prompt: Prompt, context: int) -> int:
    params = prompt.params
    in_prompt = len(prompt.ids) * params.return_context_logits
    in_output = min(params.max_tokens or 0, context) * params.return_generation_logits
    return (in_prompt + in_output) * (params.best_of or params.n)
