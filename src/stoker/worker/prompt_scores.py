"""Scores for prompts, whose tokens leave the trunk beside the sampled ones to meet the head."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from stoker.core.plan import Ints, Plan
from stoker.core.request import Request
from stoker.core.scores import Scores
from stoker.ops.staging import upload
from stoker.worker.scoring import Scoring
from stoker.worker.steering import Reader


class Run(NamedTuple):
    """Positions of one prompt, few enough to meet the head together."""

    request: Request
    slot: int
    start: int
    indexes: Ints  # Among the step's tokens.


class PromptScorer:
    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._requests: dict[int, Request] = {}  # By slot, until the prompt's last chunk.

    def admit(self, slot: int, request: Request) -> None:
        self._requests.pop(slot, None)
        if request.prompt_detail is not None and not request.output_ids:
            self._requests[slot] = request

    def runs(self, plan: Plan) -> list[Run]:
        if not self._requests:
            return []
        runs = []
        firsts = np.cumsum(plan.lengths) - plan.lengths
        for row in np.flatnonzero(np.isin(plan.slots, list(self._requests))):
            slot, start = int(plan.slots[row]), int(plan.starts[row])
            request = self._requests.pop(slot) if plan.samples[row] else self._requests[slot]
            indexes = np.arange(firsts[row], firsts[row] + plan.lengths[row], dtype=np.int32)
            for offset in range(0, len(indexes), self._max_rows):
                runs.append(Run(request, slot, start + offset, indexes[offset:][: self._max_rows]))
        return runs


def score_run(run: Run, logits: Tensor) -> Reader:
    request, count = run.request, len(run.indexes)
    assert request.prompt_detail is not None
    following = np.zeros(count, np.int32)  # Nothing follows the last position.
    known = request.prompt_ids[run.start + 1 : run.start + 1 + count]
    following[: len(known)] = known
    scoring = Scoring(logits, [request.prompt_detail] * count)
    scoring.take_tokens(upload(following, logits.device))
    return lambda: [Scores(request.id, scoring.read(), run.start)]
