"""Sampling for steps in which some sequence has rules, or wants scores.

Masks and processors depend on a sequence's newest token, so the host waits here for the step before
this one. This step's forward pass is already queued, and runs while the masks are built.

Logits meet biases, processors and masks, in that order, and then the device's own sampler.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker.core.request import Request
from stoker.core.scores import Scores
from stoker.guides.guide import Guide
from stoker.guides.masks import MaskBuilder, mask_words
from stoker.ops.reference import ReferenceOps
from stoker.ops.staging import upload
from stoker.worker.scoring import BLOCK_ROWS, Scoring
from stoker.worker.verification import Samples

Reader = Callable[[], list[Scores]]  # Waits for the device.


@dataclass(slots=True)
class Reports:
    """What a step has to say besides its tokens."""

    readers: list[Reader] = field(default_factory=list)
    failures: dict[int, tuple[int, str]] = field(
        default_factory=dict
    )  # By sample: request id, cause.

    def errors(self, samples: Samples) -> dict[int, str]:
        """A failure at a draft's node counts only if the output got there."""
        return dict(failure for index, failure in self.failures.items() if samples.is_kept(index))


class _Row(NamedTuple):
    sample: int  # Its index among the step's samples.
    request: Request
    guide: Guide | None


class Steering:
    def __init__(self, ops: ReferenceOps, vocab_size: int) -> None:
        self._ops, self._vocab_size = ops, vocab_size
        self._masks = MaskBuilder(vocab_size)
        self._mask_buffers: dict[int, Tensor] = {}  # By a block's place in its step.
        self._requests: dict[int, Request] = {}  # By slot, as are the guides.
        self._guides: dict[int, Guide] = {}
        self._unheard: tuple[Samples, dict[int, Guide]] | None = None

    def admit(self, slot: int, request: Request) -> None:
        self._requests.pop(slot, None)
        self._guides.pop(slot, None)
        rules = request.rules
        if rules is not None or request.output_detail is not None:
            self._requests[slot] = request
        if rules is not None and (rules.has_masks or rules.processors):
            self._guides[slot] = Guide(request, self._vocab_size)

    def has_say(self, samples: Samples) -> bool:
        return bool(self._requests) and not self._requests.keys().isdisjoint(samples.slots.tolist())

    def sample(
        self, logits: Tensor, samples: Samples, draw: Callable[[slice], Tensor], reports: Reports
    ) -> None:
        """`draw` runs the device's sampler on some rows of `logits`, and returns their tokens."""
        slots, guides = samples.slots.tolist(), self._guides_for(samples)
        for first in range(0, len(logits), BLOCK_ROWS):
            block = slice(first, min(first + BLOCK_ROWS, len(logits)))
            rows = {
                index - first: _Row(index, request, guides.get(index))
                for index in range(first, block.stop)
                if (request := self._requests.get(slots[index]))
            }
            self._sample_block(logits[block], rows, partial(draw, block), samples, reports)
        reports.failures = {i: (g.request.id, g.error) for i, g in guides.items() if g.error}
        if guides:
            self._set_aside_slow(samples, reports)

    def _set_aside_slow(self, samples: Samples, reports: Reports) -> None:
        """They hear their tokens as this step is collected, and rest until they have masks."""
        assert self._unheard is not None
        listeners = self._unheard[1]
        for root in [root for root, guide in listeners.items() if guide.is_slow]:
            listeners[root].rest()
            reports.readers.append(partial(_look_ahead, listeners.pop(root), samples, root))

    def _guides_for(self, samples: Samples) -> dict[int, Guide]:
        """By sample, brought up to date. A draft's nodes get copies that have followed its path."""
        roots = zip(samples.roots.tolist(), samples.slots[samples.roots].tolist(), strict=True)
        own = {root: self._guides[slot] for root, slot in roots if slot in self._guides}
        if not own:
            return {}
        if self._unheard is not None:
            earlier, listeners = self._unheard
            earlier.tokens.wait()  # Then the device has read that step's masks too.
            for root, guide in listeners.items():
                for token in earlier.tokens_from(root):
                    guide.push(token)
        self._unheard, guides = (samples, own), dict(own)
        for root, draft in samples.drafts.items():
            nodes = zip(draft.token_ids, draft.parents, strict=True) if root in own else ()
            for index, (token, parent) in enumerate(nodes, root + 1):
                guides[index] = guides[root + parent].after(token)
        return guides

    def _sample_block(
        self,
        logits: Tensor,
        rows: dict[int, _Row],
        draw: Callable[[], Tensor],
        samples: Samples,
        reports: Reports,
    ) -> None:
        details = {
            at: x for at, row in rows.items() if (x := row.request.output_detail) is not None
        }
        if not details:
            self._adjust(logits, rows)
            draw()
            return

        scored, places = [rows[at] for at in details], self._upload(list(details))
        scoring = Scoring(logits[places], list(details.values()))
        # A beam adds up logprobs, so rules and penalties act on those, as in transformers.
        counts = [self._count_choices(row.request) for row in scored]
        if beams := [place for place, count in enumerate(counts) if count]:
            among_scored = self._upload(beams)
            logits[places[among_scored]] = scoring.logprobs[among_scored]
        self._adjust(logits, rows)
        tokens = draw()
        if beams:
            scoring.offer_choices(logits[places], counts)
        scoring.take_tokens(tokens[places])
        reports.readers.append(
            lambda: [
                Scores(row.request.id, [score])
                for row, score in zip(scored, scoring.read(), strict=True)
                if samples.is_kept(row.sample)
            ]
        )

    def _count_choices(self, request: Request) -> int:
        """Enough that a beam can fill the next round alone, even if its best tokens all stop."""
        if request.beams is None:
            return 0
        return min(request.beams.width + len(request.stop_ids), self._vocab_size)

    def _adjust(self, logits: Tensor, rows: dict[int, _Row]) -> None:
        places, biases, masked = [], [], {}
        for at, (_, request, guide) in rows.items():
            if (rules := request.rules) is None:
                continue
            if rules.bias_ids:
                places.append(np.frombuffer(rules.bias_ids, np.int32) + at * self._vocab_size)
                biases.append(np.frombuffer(rules.bias_values, np.float32))
            if guide and rules.has_masks:
                masked[at] = guide
        if places:
            added = (upload(np.concatenate(each), logits.device) for each in (places, biases))
            logits.view(-1).index_add_(0, *added)
        for at, (_, request, guide) in rows.items():
            if guide and request.rules and request.rules.processors and not guide.is_over:
                _run_processors(guide, logits[at])
        if masked:
            self._mask(logits, masked, next(iter(rows.values())).sample // BLOCK_ROWS)

    def _mask(self, logits: Tensor, guides: dict[int, Guide], block: int) -> None:
        """Rows, picks and then masks are built where the device copies them from."""
        count, words = len(guides), mask_words(self._vocab_size)
        if block not in self._mask_buffers:
            self._mask_buffers[block] = torch.empty(
                BLOCK_ROWS * (2 + words), dtype=torch.int32, pin_memory=logits.is_cuda
            )
        buffer, start = self._mask_buffers[block], 2 * BLOCK_ROWS
        host = buffer.numpy()
        masks, picks = self._masks.build(list(guides.values()), host[start:].reshape(-1, words))
        host[:count], host[BLOCK_ROWS : BLOCK_ROWS + count] = list(guides), picks
        sent = buffer[: start + masks.size].to(logits.device, non_blocking=True)
        rows, sent_picks = sent[:count], sent[BLOCK_ROWS : BLOCK_ROWS + count]
        self._ops.mask_logits(logits, rows, sent_picks, sent[start:].view(-1, words))

    def _upload(self, rows: list[int]) -> Tensor:
        return upload(np.array(rows, np.int32), self._ops.device)


def _look_ahead(guide: Guide, samples: Samples, root: int) -> list[Scores]:
    for token in samples.tokens_from(root):
        guide.push(token)
    guide.look_ahead()
    return []


def _run_processors(guide: Guide, logits: Tensor) -> None:
    """With TensorRT-LLM's arguments: request id, logits, tokens so far, stream and client id."""
    request = guide.request
    assert request.rules is not None
    request_id = request.id if request.fork is None else request.fork.family
    stream = torch.cuda.current_stream().cuda_stream if logits.is_cuda else None
    view = logits[None, None]
    try:
        for process in request.rules.processors:
            result = process(request_id, view, [guide.tokens.tolist()], stream, None)
            if isinstance(result, Tensor | np.ndarray):
                view.copy_(torch.as_tensor(result))
    except BaseException as error:  # Even sys.exit(), which would end the loop without a word.
        guide.fail(f"A logits processor raised {error!r}.")
