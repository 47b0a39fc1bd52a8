"""Logprobs for a block of rows: worked out on the device, and read once the step has run."""

import torch
from torch import Tensor

from stoker.core.scores import Detail, Score
from stoker.ops.staging import Download

# Rows are scored so many at a time, which bounds the memory that their logprobs take.
BLOCK_ROWS = 128


class Scoring:
    """Made before anything changes `logits`, and told the tokens afterwards."""

    def __init__(self, logits: Tensor, details: list[Detail]) -> None:
        self.logprobs = logits.log_softmax(1)
        self._details = details
        top = self.logprobs.topk(max(detail.num_top for detail in details))
        self._top = Download(top.indices), Download(top.values)
        self._logits = Download(logits) if any(detail.has_logits for detail in details) else None
        self._choices: tuple[Download, ...] = ()
        self._num_choices = [0] * len(details)

    def offer_choices(self, adjusted: Tensor, counts: list[int]) -> None:
        """For beams: so many of each row's best tokens, by its `adjusted` logprobs."""
        top = adjusted.topk(max(counts))
        own = self.logprobs.gather(1, top.indices)
        self._choices = tuple(map(Download, (top.indices, top.values, own)))
        self._num_choices = counts

    def take_tokens(self, token_ids: Tensor) -> None:
        own = self.logprobs.gather(1, token_ids.long()[:, None])
        ranks = (self.logprobs > own).sum(1, dtype=torch.int32) + 1
        self._own = Download(own[:, 0]), Download(ranks)
        del self.logprobs

    def read(self) -> list[Score]:
        logprobs, ranks, top_ids, top_logprobs, *choices = (
            download.wait().tolist() for download in (*self._own, *self._top, *self._choices)
        )
        scores = []
        for row, detail in enumerate(self._details):
            top = slice(detail.num_top)
            score = Score(logprobs[row], ranks[row], top_ids[row][top], top_logprobs[row][top])
            if detail.has_logits and self._logits is not None:
                score.logits = self._logits.wait()[row].tobytes()
            if count := self._num_choices[row]:
                score.choices = list(zip(*(each[row][:count] for each in choices), strict=True))
            scores.append(score)
        return scores
