"""Keeps one request's prompts and scores from taking all of a server's memory."""

from collections.abc import Sequence
from dataclasses import replace

from stoker.core.errors import RequestError
from stoker.core.sampling import SamplingParams

_MAX_BYTES = 2**31
_TOKEN_BYTES = 40
_LOGPROB_BYTES = 200


def within_memory(
    prompts: Sequence[Sequence[int]], params: SamplingParams, context: int
) -> SamplingParams:
    """An output with no limit of its own gets the one that its scores leave room for."""
    kept = params.num_prompt_tokens_kept(context) or context
    lengths = [min(len(prompt), kept, context) for prompt in prompts]
    num_each = params.best_of or params.n
    room = _MAX_BYTES - sum(lengths) * (
        _TOKEN_BYTES + num_each * _score_bytes(params.prompt_logprobs)
    )
    is_ranked = num_each > params.n or params.use_beam_search
    per_token = _score_bytes(params.logprobs or 0 if is_ranked else params.logprobs)
    limit = params.max_tokens
    longest = min(context - min(lengths), context if limit is None else limit)
    per_position = len(prompts) * num_each * per_token
    if per_position * longest <= room:
        return params
    num_fitting = room // per_position if per_position else 0
    if limit is None and num_fitting > (params.min_tokens or 0):
        return replace(params, max_tokens=num_fitting)
    advice = f", or ask for at most {num_fitting} tokens" if num_fitting > 0 else ""
    raise RequestError(
        f"The request's {len(prompts) * num_each} sequences would take more than "
        f"{_MAX_BYTES >> 30} GiB of the server's memory. Split it up{advice}.",
        "max_tokens" if num_fitting > 0 else "prompt",
    )


def _score_bytes(num_top: int | None) -> int:
    return 0 if num_top is None else _LOGPROB_BYTES * (num_top + 2)
