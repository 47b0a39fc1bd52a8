"""From the options in `SamplingParams` that the host enforces to a request's `Rules`."""

from collections.abc import Callable

import numpy as np

from stoker.core.constraints import GuidedDecodingParams
from stoker.core.errors import RequestError
from stoker.core.rules import Rules, Thinking
from stoker.core.sampling import SamplingParams
from stoker.guides.grammars import grammar_of, part_for
from stoker.text.model_text import ModelText

_MAX_BIAS = 1e9  # Stands in for infinity, which would turn logits into NaN.
_MAX_BUDGET = 2**31  # Past any context, and MessagePack can carry it.

CheckId = Callable[[object, str], int]


def rules_for(
    params: SamplingParams, text: ModelText, vocab_size: int, check_id: CheckId
) -> Rules | None:
    rules = Rules(
        bad_ids=_bad_ids(params, text, check_id),
        no_repeat_ngram_size=params.no_repeat_ngram_size or 0,
        processors=list(params.logits_processor or ()),  # type: ignore[arg-type]
    )
    if params.logit_bias or params.embedding_bias is not None:
        bias = _bias(params, vocab_size, check_id)
        ids = np.flatnonzero(bias)
        rules.bias_ids, rules.bias_values = ids.astype(np.int32).tobytes(), bias[ids].tobytes()
    if isinstance(guided := params.guided_decoding, GuidedDecodingParams):
        guided = grammar_of(part_for(guided, "guided_decoding"), "guided_decoding")
    if guided is not None:
        rules.grammar = guided.source
    if (wanted := params.thinking) and (rules.grammar or wanted.budget is not None):
        budget = wanted.budget and min(wanted.budget, _MAX_BUDGET)
        rules.thinking = Thinking(wanted.opener, wanted.closer, wanted.is_open, budget)
    if rules.grammar or rules.thinking:
        name = "guided_decoding" if rules.grammar else "thinking"
        text.require_tokenizer(name, name)
        rules.tokenizer_folder = text.tokenizer_folder
    return rules if rules.has_masks or rules.bias_ids or rules.processors else None


def _bias(params: SamplingParams, vocab_size: int, check_id: CheckId) -> np.ndarray:
    bias = np.zeros(vocab_size, np.float32)
    if (dense := params.embedding_bias) is not None:
        if len(dense) > vocab_size:
            raise RequestError(
                f"embedding_bias has {len(dense)} values, but the model has {vocab_size} logits.",
                "embedding_bias",
            )
        bias[: len(dense)] = np.clip(dense, -_MAX_BIAS, _MAX_BIAS)
    for token_id, value in (params.logit_bias or {}).items():
        bias[check_id(token_id, "logit_bias")] += value
    return bias


def _bad_ids(params: SamplingParams, text: ModelText, check_id: CheckId) -> list[list[int]]:
    runs = [
        [check_id(token_id, "bad_token_ids") for token_id in run]  # type: ignore[union-attr]
        for run in params.bad_token_ids or ()
    ]
    for word in params.bad or ():
        tokenizer = text.require_tokenizer("A bad word", "bad")
        # A word has other tokens at the start of a line than after a space.
        for spelling in dict.fromkeys([word, f" {word.lstrip()}" if word.strip() else word]):
            ids = tokenizer.encode(spelling, add_special_tokens=False)
            runs += [[check_id(token_id, "bad") for token_id in ids]] if ids else []
    return runs
