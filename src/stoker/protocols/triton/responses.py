"""The output tensors of one response, from the sequences that it covers."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from stoker.core.scores import Score
from stoker.protocols.triton.sequences import OutputSequence
from stoker.protocols.triton.signature import Declared
from stoker.protocols.triton.steps import padded
from stoker.protocols.triton.tensors import Output

Grid = Sequence[Sequence[OutputSequence]]  # [batch][beam]
Values = tuple[tuple[int, ...], Any]  # A shape, and flat values.


class Facts(NamedTuple):
    """What is known of a request besides its tokens."""

    page_size: int
    vocab_size: int
    start_time: Callable[[], float]  # When the engine first scheduled it.


class _Kind(NamedTuple):
    make: Callable[[Grid, Facts], Values]
    switch: str | None = None  # The input that asks for it.
    is_constant: bool = False  # The same in each of a sequence's responses.


def _flat(value: Callable[[OutputSequence], object]) -> Callable[[Grid, Facts], Values]:
    """Text has no batch axis, as it has none from the stock postprocessing."""

    def make(grid: Grid, facts: Facts) -> Values:
        values = [value(each) for beams in grid for each in beams]
        return (len(values),), values

    return make


def _per_beam(value: Callable[[OutputSequence], object]) -> Callable[[Grid, Facts], Values]:
    return lambda grid, _: ((len(grid), len(grid[0])), list(map(value, chain(*grid))))


def _per_row(value: Callable[[OutputSequence, Facts], object]) -> Callable[[Grid, Facts], Values]:
    return lambda grid, facts: ((len(grid), 1), [value(beams[0], facts) for beams in grid])


def _output_ids(grid: Grid, facts: Facts) -> Values:
    first = grid[0][0]
    if len(grid) == len(grid[0]) == 1:
        return (1, 1, len(first.ids)), first.ids
    params, stop_ids = first.generation.params, first.generation.request.stop_ids
    filler = next(i for i in (params.pad_id, *stop_ids, 0) if i is not None and i >= 0)
    lines = padded([each.ids for each in chain(*grid)], filler)
    return (len(grid), len(grid[0]), lines.shape[1]), lines.ravel()


def _logprob(sequence: OutputSequence) -> float:
    """Of the whole output so far. At the end, that takes in the end id."""
    generation = sequence.generation
    scores = generation.scores[: sequence.end]
    return generation.logprob if sequence.has_ended else sum(score.logprob for score in scores)


def _new_scores(sequence: OutputSequence) -> list[Score]:
    return sequence.generation.scores[sequence.start : sequence.end]


def _output_log_probs(grid: Grid, facts: Facts) -> Values:
    lines = padded([[score.logprob for score in _new_scores(each)] for each in chain(*grid)], 0.0)
    return (len(grid), len(grid[0]), lines.shape[1]), lines.ravel()


def _logits(lines: list[list[Score]], leading: tuple[int, ...], facts: Facts) -> Values:
    logits = np.zeros((len(lines), max(map(len, lines)), facts.vocab_size), np.float32)
    for line, scores in zip(logits, lines, strict=True):
        for position, score in enumerate(scores):
            if score.logits:
                line[position] = np.frombuffer(score.logits, np.float32)
    return (*leading, *logits.shape[1:]), logits.ravel()


def _context_logits(grid: Grid, facts: Facts) -> Values:
    """A stream has them in its first response, and an empty tensor after that."""
    firsts = (beams[0] for beams in grid)
    lines = [[] if each.start else each.generation.running[0].prompt_scores for each in firsts]
    return _logits(lines, (len(grid),), facts)


def _generation_logits(grid: Grid, facts: Facts) -> Values:
    return _logits(list(map(_new_scores, chain(*grid))), (len(grid), len(grid[0])), facts)


def _prompt_ids(grid: Grid, facts: Facts) -> Values:
    lines = padded([beams[0].generation.request.prompt_ids for beams in grid], 0)
    return lines.shape, lines.ravel()


def _num_input_tokens(sequence: OutputSequence, facts: Facts) -> int:
    return len(sequence.generation.request.prompt_ids)


def _num_pages(sequence: OutputSequence, facts: Facts) -> int:
    return -(-(_num_input_tokens(sequence, facts) + sequence.end) // facts.page_size)


def _num_reused_pages(sequence: OutputSequence, facts: Facts) -> int:
    return sequence.generation.num_cached_tokens // facts.page_size


def _num_missed_pages(sequence: OutputSequence, facts: Facts) -> int:
    num_prompt_pages = -(-_num_input_tokens(sequence, facts) // facts.page_size)
    return num_prompt_pages - _num_reused_pages(sequence, facts)


def _nanoseconds(seconds: float | None) -> int:
    return round((seconds or 0) * 1e9)


def _reason(sequence: OutputSequence, name: str) -> str:
    return str(getattr(sequence.generation, name) if sequence.has_ended else None)


_PERFORMANCE: dict[str, Callable[[OutputSequence, Facts], object]] = {
    "kv_cache_alloc_new_blocks": lambda s, f: _num_pages(s, f) - _num_reused_pages(s, f),
    "kv_cache_alloc_total_blocks": lambda s, f: _num_pages(s, f) - _num_reused_pages(s, f),
    "kv_cache_reused_blocks": _num_reused_pages,
    "kv_cache_missed_block": _num_missed_pages,
    "kv_cache_hit_rate": lambda s, f: s.generation.num_cached_tokens / _num_input_tokens(s, f),
    "arrival_time_ns": lambda s, _: _nanoseconds(s.generation.arrival_time),
    "first_scheduled_time_ns": lambda _, f: _nanoseconds(f.start_time()),
    "first_token_time_ns": lambda s, _: _nanoseconds(s.generation.first_token_time),
    "last_token_time_ns": lambda s, _: _nanoseconds(s.generation.finish_time),
    "total_draft_tokens": lambda s, _: s.generation.num_drafted_tokens,
    "total_accepted_draft_tokens": lambda s, _: s.generation.num_accepted_tokens,
    "acceptance_rate": lambda s, _: (
        s.generation.num_accepted_tokens / max(s.generation.num_drafted_tokens, 1)
    ),
}

KINDS: dict[str, _Kind] = {
    "text_output": _Kind(_flat(lambda each: each.text)),
    "output_ids": _Kind(_output_ids),
    "sequence_length": _Kind(_per_beam(lambda each: len(each.ids))),
    "cum_log_probs": _Kind(_per_beam(_logprob), "return_log_probs"),
    "cumulative_logprob": _Kind(_flat(_logprob), "return_cumulative_logprob"),
    "output_log_probs": _Kind(_output_log_probs, "return_log_probs"),
    "context_logits": _Kind(_context_logits, "return_context_logits"),
    "generation_logits": _Kind(_generation_logits, "return_generation_logits"),
    "batch_index": _Kind(_per_row(lambda each, _: each.batch_index), is_constant=True),
    "sequence_index": _Kind(_per_row(lambda each, _: each.index), is_constant=True),
    "finish_reason": _Kind(_flat(lambda s: _reason(s, "finish_reason")), "return_finish_reason"),
    "stop_reason": _Kind(_flat(lambda s: _reason(s, "stop_reason")), "return_stop_reason"),
    "num_input_tokens": _Kind(_per_row(_num_input_tokens), "return_num_input_tokens", True),
    "num_output_tokens": _Kind(
        _per_row(lambda each, _: each.end - each.start), "return_num_output_tokens"
    ),
    # An ensemble may pass these on from its preprocessing.
    "REQUEST_INPUT_LEN": _Kind(_per_row(_num_input_tokens), is_constant=True),
    "INPUT_ID": _Kind(_prompt_ids, is_constant=True),
    **{name: _Kind(_per_row(value), "return_perf_metrics") for name, value in _PERFORMANCE.items()},
}


class Responder:
    """Makes the responses for one grid of sequences, as they advance."""

    def __init__(self, grid: Grid, wanted: Sequence[Declared], facts: Facts) -> None:
        self._grid = grid
        self._facts = facts
        self._parts: list[tuple[Declared, _Kind, Output | None]] = []
        rows = [beams[0].prompt.row for beams in grid]  # One that has not asked gets zeros.
        for tensor in wanted:
            kind = KINDS.get(tensor.role)
            switch = kind and tensor.is_optional and kind.switch
            if kind and (not switch or any(row.scalar(switch) for row in rows)):
                constant = self._make(tensor, kind) if kind.is_constant else None
                self._parts.append((tensor, kind, constant))

    def outputs(self) -> list[Output]:
        return [constant or self._make(tensor, kind) for tensor, kind, constant in self._parts]

    def _make(self, tensor: Declared, kind: _Kind) -> Output:
        return Output(tensor.name, tensor.datatype, *kind.make(self._grid, self._facts))
