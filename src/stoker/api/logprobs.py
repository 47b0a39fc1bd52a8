"""Scores in the forms that TensorRT-LLM's Python results have."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stoker.core.scores import Score

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int | None = None  # 1 is the likeliest token.


def as_logprobs(token_ids: Sequence[int], scores: Sequence[Score]) -> list[dict[int, Logprob]]:
    """For each token, itself first and then the likeliest at its place."""
    places = []
    for token_id, score in zip(token_ids, scores, strict=False):
        place = {token_id: Logprob(score.logprob, score.rank)}
        for rank, (top_id, logprob) in enumerate(
            zip(score.top_ids, score.top_logprobs, strict=True)
        ):
            place.setdefault(top_id, Logprob(logprob, rank + 1))
        places.append(place)
    return places


def as_logits(scores: Sequence[Score]) -> "Tensor":
    import torch

    if not scores:
        return torch.empty(0, 0)
    data = bytearray().join(score.logits for score in scores)
    return torch.frombuffer(data, dtype=torch.float32).view(len(scores), -1)
