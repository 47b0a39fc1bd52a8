"""Runs prompts through engines on this thread, and notes which features acted on each.

Features have the names of the rows in docs/features.md.
"""

import re
from collections import defaultdict
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from unittest import mock

from msgspec.structs import replace

from stoker.api.prompts import encode_prompts, plain_prompt
from stoker.api.translator import Translator
from stoker.engine.startup import start_engine
from stoker.scheduler.host_tier import TieredPool
from stoker.scheduler.loans import Loans
from stoker.text.model_text import ModelText, TextSource

REUSE, CHUNKS, PAUSES = "Prefix reuse", "Chunked prompts", "Pauses"
WEIGHTS, KV, WINDOWS = "Quantized weights", "Quantized KV", "Windows, sinks"
EXPERTS, LATENTS, STATES, IMAGES = "Experts", "Latent attention", "Recurrent layers", "Images"
CHOICES, BEAMS, LOGPROBS, SCORING = "`n`, `best_of`", "Beams", "Logprobs", "Prompt logprobs"
GRAMMARS, BANS, PROCESSORS = "Grammars", "Bans, thinking budgets", "Logits processors"
DRAFTS, ADAPTERS, HOST = "Speculation", "Adapters", "Host memory"
HAND_OVER, ENGINES = "Disaggregation", "Engines"


def read_matrix(page):
    """Each pair's mark."""
    rows = re.findall(r"^\| \d+ (.*?) \|(.*)$", page.read_text("utf-8"), re.MULTILINE)
    names = [name for name, _ in rows]
    return {
        frozenset((name, other)): mark.strip()
        for index, (name, marks) in enumerate(rows)
        for other, mark in zip(names[:index], marks.split("|")[:-1], strict=True)
    }


@dataclass
class Outcome:
    """Of one prompt."""

    tokens: dict = field(default_factory=lambda: defaultdict(list))  # By sequence.
    logprobs: dict = field(default_factory=dict)  # By sequence, part and position.
    active: set = field(default_factory=set)
    is_done: bool = False


class Run:
    def __init__(self, engine, config):
        self.engine = engine
        source = TextSource.resolve(config.model, None, media=config.media_access)
        self.text = ModelText(source)
        self._translator = Translator(self.text, config, engine.info)
        self._owners, self._seated = {}, {}  # Outcomes, by request id and by slot.

    def __call__(self, prompts, params, context=None):
        """`context` is an engine that computes the prompts first."""
        limit = self.engine.info.capacity.max_seq_len
        ids = encode_prompts(self.text, list(map(plain_prompt, prompts)), params, limit)
        groups, outcomes = self._translator.translate(ids, params), [Outcome() for _ in prompts]
        for group, outcome in zip(groups, outcomes, strict=True):
            offer = _offer_of(context, group[0]) if context else b""
            for index, request in enumerate(group):
                self._owners[request.id], request.offer = (outcome, index), offer
        with self._watching_pages():
            self.engine.submit([request for group in groups for request in group])
            while self.engine.has_work:
                self._step(
                    [x for x, each in zip(outcomes, params, strict=True) if each.use_beam_search]
                )
        return outcomes

    def _step(self, searches):
        num_pauses = self.engine.stats().total_pauses
        deltas = self.engine.step()
        if plan := self.engine.plan:
            self._seated |= {slot: self._outcome_of(request) for slot, request in plan.admitted}
            for slot in plan.slots[~plan.samples].tolist():
                self._seated[slot].active.add(CHUNKS)
        if self.engine.stats().total_pauses > num_pauses:
            for outcome in searches:  # Beams hold no pages between rounds: others pause for them.
                outcome.active |= set() if outcome.is_done else {PAUSES}
        for request_id, token in zip(deltas.request_ids, deltas.token_ids, strict=True):
            outcome, index = self._owners[request_id]
            outcome.tokens[index].append(token)
        for scores in deltas.scores:
            outcome, index = self._owners[scores.request_id]
            part, first = SCORING, scores.prompt_position
            if first is None:
                part, first = (
                    LOGPROBS,
                    sum(key[:2] == (index, LOGPROBS) for key in outcome.logprobs),
                )
            outcome.active.add(part)
            for position, score in enumerate(scores.scores, first):
                if position < len(outcome.tokens[index]) or part == SCORING:
                    outcome.logprobs[index, part, position] = score.logprob
        for finish in deltas.finishes:
            assert finish.error is None, finish.error
            outcome, index = self._owners[finish.request_id]
            counts = {
                REUSE: finish.num_cached_tokens,
                PAUSES: finish.num_pauses,
                DRAFTS: finish.num_accepted_tokens,
            }
            outcome.active |= {name for name, count in counts.items() if count}
            outcome.active |= {CHOICES} if outcome.tokens[index] != outcome.tokens[0] else set()
            outcome.is_done = True

    def _outcome_of(self, request):
        return self._owners[request.fork.family if request.fork else request.id][0]

    @contextmanager
    def _watching_pages(self):
        load, end = TieredPool._load, Loans.end

        def on_load(pool, sequence, *arguments):
            # After a pause, a prompt that has been scored is like any other.
            if not (sequence.request.prompt_detail and sequence.output_length):
                self._outcome_of(sequence.request).active.add(HOST)
            load(pool, sequence, *arguments)

        def on_end(loans, loan, *, is_filled=False):
            if is_filled:
                self._outcome_of(loan.sequence.request).active.add(HAND_OVER)
            end(loans, loan, is_filled=is_filled)

        with (
            mock.patch.object(TieredPool, "_load", on_load),
            mock.patch.object(Loans, "end", on_end),
        ):
            yield


@contextmanager
def started(config):
    with closing(start_engine(config)) as engine:
        yield Run(engine, config)


def _offer_of(context, request):
    bare = {"beams": None, "rules": None, "prompt_detail": None, "output_detail": None}
    context.submit([replace(request, max_tokens=1, makes_offer=True, **bare)])
    while not (finishes := context.step().finishes):
        pass
    return finishes[0].offer
