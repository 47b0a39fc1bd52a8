"""Sampling for steps in which some sequence has rules, or wants scores.

Masks and processors depend on a sequence's newest token, so the host waits here for the step before
this one. This step's forward pass is already queued, and runs while the masks are built.

Logits meet biases, processors and masks, in that order, and then the device's own sampler.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from stoker.core.plan import Plan
from stoker.core.request import Request
from stoker.core.scores import Scores
from stoker.guides.guide import Guide
from stoker.guides.masks import build_masks
from stoker.ops.reference import ReferenceOps
from stoker.ops.staging import Download, upload
from stoker.worker.scoring import BLOCK_ROWS, Scoring

Reader = Callable[[], list[Scores]]  # Waits for the device.


@dataclass(slots=True)
class Reports:
    """What a step has to say besides its tokens."""

    readers: list[Reader] = field(default_factory=list)
    errors: dict[int, str] = field(default_factory=dict)  # By request id.


class Steering:
    def __init__(self, ops: ReferenceOps, vocab_size: int) -> None:
        self._ops, self._vocab_size = ops, vocab_size
        self._requests: dict[int, Request] = {}  # By slot, as are the guides.
        self._guides: dict[int, Guide] = {}
        self._unheard: tuple[Download, list[tuple[int, Guide]]] | None = None

    def admit(self, slot: int, request: Request) -> None:
        self._requests.pop(slot, None)
        self._guides.pop(slot, None)
        rules = request.rules
        if rules is not None or request.output_detail is not None:
            self._requests[slot] = request
        if rules is not None and (rules.has_masks or rules.processors):
            self._guides[slot] = Guide(request, self._vocab_size)

    def steered_rows(self, plan: Plan) -> dict[int, int]:
        """The slots of those sampled rows that need more than the device's sampler."""
        if not self._requests:
            return {}
        slots = plan.slots[plan.samples].tolist()
        return {row: slot for row, slot in enumerate(slots) if slot in self._requests}

    def sample(
        self,
        logits: Tensor,
        slots: dict[int, int],
        draw: Callable[[slice], Tensor],
        reports: Reports,
    ) -> None:
        """`draw` runs the device's sampler on some rows of `logits`, and returns their tokens."""
        guides = [(row, self._guides[slot]) for row, slot in slots.items() if slot in self._guides]
        if guides and self._unheard is not None:
            tokens, listeners = self._unheard
            token_ids = tokens.wait().tolist()
            for row, guide in listeners:
                guide.push(token_ids[row])
        drawn = []
        for first in range(0, len(logits), BLOCK_ROWS):
            block = slice(first, min(first + BLOCK_ROWS, len(logits)))
            rows = {row - first: slots[row] for row in range(first, block.stop) if row in slots}
            drawn.append(self._sample_block(logits[block], rows, lambda: draw(block), reports))  # noqa: B023
        if guides:
            self._unheard = Download(torch.cat(drawn)), guides
            reports.errors |= {g.request.id: g.error for _, g in guides if g.error is not None}

    def _sample_block(
        self, logits: Tensor, slots: dict[int, int], draw: Callable[[], Tensor], reports: Reports
    ) -> Tensor:
        requests = {row: self._requests[slot] for row, slot in slots.items()}
        scored = {row: each for row, each in requests.items() if each.output_detail is not None}
        if not scored:
            self._adjust(logits, slots)
            return draw()

        rows = self._upload(list(scored))
        scoring = Scoring(logits[rows], [each.output_detail for each in scored.values()])  # type: ignore[misc]
        # A beam adds up logprobs, so rules and penalties act on those, as in transformers.
        counts = [self._count_choices(request) for request in scored.values()]
        if beams := [place for place, count in enumerate(counts) if count]:
            places = self._upload(beams)
            logits[rows[places]] = scoring.logprobs[places]
        self._adjust(logits, slots)
        tokens = draw()
        if beams:
            scoring.offer_choices(logits[rows], counts)
        scoring.take_tokens(tokens[rows])
        ids = [request.id for request in scored.values()]
        reports.readers.append(
            lambda: [Scores(i, [score]) for i, score in zip(ids, scoring.read(), strict=True)]
        )
        return tokens

    def _count_choices(self, request: Request) -> int:
        """Enough that a beam can fill the next round alone, even if its best tokens all stop."""
        if request.beams is None:
            return 0
        return min(request.beams.width + len(request.stop_ids), self._vocab_size)

    def _adjust(self, logits: Tensor, slots: dict[int, int]) -> None:
        places, biases, masked = [], [], {}
        for row, slot in slots.items():
            if (rules := self._requests[slot].rules) is None:
                continue
            if rules.bias_ids:
                places.append(np.frombuffer(rules.bias_ids, np.int32) + row * self._vocab_size)
                biases.append(np.frombuffer(rules.bias_values, np.float32))
            if rules.has_masks:
                masked[row] = self._guides[slot]
        if places:
            added = (upload(np.concatenate(each), logits.device) for each in (places, biases))
            logits.view(-1).index_add_(0, *added)
        for row, slot in slots.items():
            if guide := self._guides.get(slot):
                _run_processors(guide, logits[row])
        if masked:
            masks = build_masks(list(masked.values()), self._vocab_size)
            self._ops.mask_logits(logits, self._upload(list(masked)), upload(masks, logits.device))

    def _upload(self, rows: list[int]) -> Tensor:
        return upload(np.array(rows, np.int32), self._ops.device)


def _run_processors(guide: Guide, logits: Tensor) -> None:
    """With TensorRT-LLM's arguments: request id, logits, tokens so far, stream and client id."""
    request = guide.request
    assert request.rules is not None
    if not request.rules.processors or guide.is_over:
        return
    request_id = request.id if request.fork is None else request.fork.family
    stream = torch.cuda.current_stream().cuda_stream if logits.is_cuda else None
    view = logits[None, None]
    try:
        for process in request.rules.processors:
            result = process(request_id, view, [guide.tokens.tolist()], stream, None)
            if isinstance(result, Tensor):
                view.copy_(result)
    except Exception as error:
        guide.fail(f"A logits processor raised {error!r}.")
