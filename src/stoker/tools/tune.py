"""Times every tactic at each of a model's sites on this GPU, and keeps the winners.

A tactic that differs from the reference is never timed. Small steps are timed as whole steps,
since their kernels overlap and what is fastest alone is often not fastest among its neighbours.
"""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from stoker.core.checks import quoted
from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError
from stoker.core.plan import Plan
from stoker.ops.cuda import attention as attention_op
from stoker.ops.cuda import experts as experts_op
from stoker.ops.cuda.backend import CudaOps, linear_op_for
from stoker.ops.cuda.tactics import Sites, Tactic
from stoker.ops.cuda.trials import AttentionTrial, fill_cache, linear_input, relative_error
from stoker.ops.operands import Activations, Attention, Linear, Router
from stoker.ops.reference import ReferenceOps, StepSize
from stoker.parallel.share import lone_share
from stoker.worker.graphs import Graphs
from stoker.worker.runner import Runner
from stoker.worker.startup import load_worker

logger = logging.getLogger(__name__)

Work = Callable[[], object]

_NUM_BLOCKS = 6  # Enough that weights and KV have left L2 by the time they are read again.
_LINEAR_ROWS = (1, 8, 16, 32, 64, 128, 192, 256, 384, 512, 640, 768, 1024, 1536, 2048, 4096, 8192)
_EXPERT_ROWS = (1, 16, 64, 256, 512, 1024, 2048, 4096, 8192)
_DECODE_ROWS = (1, 4, 16, 64, 256, 2048)
_PROMPT_ROWS = (256, 8192)
_MAX_WHOLE_STEP_ROWS = 256
_SHORT_CONTEXT, _LONG_CONTEXT = 192, 32768
_SAMPLE_MS = 10.0
_FINALISTS = 3


@dataclass
class Contest:
    """The tactics for one site at one number of rows."""

    site: str
    rows: int
    tactics: list[Tactic]
    run_once: Work
    prepare_check: Callable[[], Callable[[], float]]  # Gives a measure of the current error.
    tolerance: float
    workloads: list[Callable[[], Work]]  # Each stages its inputs for the current tactic.


def start_tuner(config: EngineConfig) -> "Tuner":
    worker = load_worker(replace(config, enable_cuda_graphs=False), share=lone_share(config))
    assert isinstance(worker.runner.ops, CudaOps)
    torch.cuda.set_device(worker.runner.ops.device)
    return Tuner(worker.runner, worker.runner.ops)


class Tuner:
    def __init__(self, runner: Runner, ops: CudaOps) -> None:
        self._runner, self.ops, self._capacity = runner, ops, runner.capacity
        self._model = replace(runner.model, blocks=runner.model.blocks[:_NUM_BLOCKS])
        # Those with the attention kernels that have tactics to choose from, and the most pages.
        layers = [b.attention for b in self._model.blocks if type(b.attention) is Attention]
        largest = max((layer.cache.shape for layer in layers), default=None)
        self._layers = [layer for layer in layers if layer.cache.shape == largest]
        self._num_pages = largest[1] if largest else self._capacity.num_pages
        # The most sequences that a timed step can give two pages each.
        self._max_rows = max(min(self._capacity.max_batch_size, self._num_pages // 2), 1)
        self._graphs = Graphs()
        self._winners: dict[str, dict[int, Tactic]] = {}

    def contests(self, only: str = "") -> list[Contest]:
        """For the sites whose names have `only` in them."""
        every = [*self._linear_contests(), *self._expert_contests(), *self._attention_contests()]
        if not (found := [contest for contest in every if only in contest.site]):
            sites = "; ".join(sorted({contest.site for contest in every}))
            raise ConfigError(f"No site has {quoted(only)} in its name. This model has: {sites}.")
        # One user's kernels depend most on one another, so they get a second round.
        return sorted(found + [c for c in found if c.rows == 1], key=lambda c: c.rows)

    @torch.inference_mode()
    def run(self, contests: list[Contest], on_done: Callable[[], object]) -> Sites:
        for block in self._model.blocks:
            fill_cache(block.attention)
        self._graphs.rehearse(partial(self.ops.compile, partial(self.run_each_tactic, contests)))
        for contest in contests:
            winners = self._winners.setdefault(contest.site, {})
            winners[contest.rows] = self._hold(contest)
            self.ops.tactics.sites[contest.site] = sorted(winners.items())
            on_done()
        return {site: _without_repeats(winners) for site, winners in self._winners.items()}

    def run_each_tactic(self, contests: list[Contest]) -> None:
        before = dict(self.ops.tactics.sites)
        for contest in contests:
            for tactic in contest.tactics:
                self.ops.tactics.force(contest.site, tactic)
                contest.run_once()
        self.ops.tactics.sites = before

    def _hold(self, contest: Contest) -> Tactic:
        measure_error = contest.prepare_check()
        times: dict[Tactic, list[float]] = {}
        for tactic in contest.tactics:
            self.ops.tactics.force(contest.site, tactic)
            try:
                error = measure_error()
            except Exception as failure:  # Such as needing more shared memory than there is.
                logger.debug(
                    "%s @%d: %s cannot run: %s", contest.site, contest.rows, tactic, failure
                )
                continue
            # Rounding queries and weights to FP8 costs as much as one more FP8 layer.
            if error <= contest.tolerance + 0.08 * (tactic.kernel == "prompt-fp8"):
                times[tactic] = [self._time(contest, tactic)]
            else:
                logger.warning(
                    "%s: %s is off by %.3g, so it is not used.", contest.site, tactic, error
                )
        if not times:
            raise ConfigError(f"No tactic for {contest.site} matches the reference on this GPU.")
        finalists = sorted(times, key=times.__getitem__)[:_FINALISTS]
        for tactic in (finalists + finalists[::-1]) * 2:  # In turns, as the card's clock drifts.
            times[tactic].append(self._time(contest, tactic))
        return min(finalists, key=lambda tactic: float(np.median(times[tactic][1:])))

    def _time(self, contest: Contest, tactic: Tactic) -> float:
        """The geometric mean over the contest's workloads, in milliseconds."""
        self.ops.tactics.force(contest.site, tactic)
        each = [_graph_ms(self._graphs, stage()) for stage in contest.workloads]
        shown = " ".join(f"{ms * 1000:.1f}" for ms in each)
        logger.debug("%s @%d: %s: %s us", contest.site, contest.rows, tactic, shown)
        return math.prod(each) ** (1 / len(each))

    def _linear_contests(self) -> Iterator[Contest]:
        by_site: dict[str, list[Linear]] = {}
        for linear in [*(x for b in self._model.blocks for x in b.linears), self._model.head]:
            if not linear.num_experts:
                site = linear_op_for(linear).site_of(linear, self.ops.dtype)
                by_site.setdefault(site, []).append(linear)
        for site, linears in by_site.items():
            is_head = linears[0].reader == "sampler"
            most = self._capacity.max_batch_size if is_head else self._capacity.max_num_tokens
            for rows in _up_to(most, _LINEAR_ROWS):
                yield self._linear_contest(site, linears, rows)

    def _linear_contest(self, site: str, linears: list[Linear], rows: int) -> Contest:
        ops, first = self.ops, linears[0]
        x = linear_input(ops, first, rows)
        to_norm = first.reader == "norm"
        shape = (rows if to_norm else 0, first.output_width)
        residual = torch.zeros(shape, dtype=ops.dtype, device=ops.device)

        def apply(ops: ReferenceOps, linear: Linear, residual: torch.Tensor) -> Activations:
            if not to_norm:
                return ops.linear(x, linear)
            # With the norm, whose work depends on what the tactic leaves for it.
            delta = ops.linear_onto(x, linear, residual)
            return ops.add_norm(delta, residual, self._model.blocks[0].mlp_norm)[1]

        def prepare_check() -> Callable[[], float]:
            before = torch.randn_like(residual)  # Its own, since timed runs add to theirs.
            wanted = apply(ReferenceOps(ops.device, ops.dtype), first, before.clone())
            return lambda: relative_error(apply(ops, first, before.clone()), wanted)

        runs = [partial(apply, ops, linear, residual) for linear in linears]
        workload: Callable[[], Work] = partial(_all_of, runs)
        is_small = rows <= min(_MAX_WHOLE_STEP_ROWS, self._max_rows)
        if is_small and first.reader != "sampler":
            workload = partial(self._whole_step, rows, _SHORT_CONTEXT)
        tactics = linear_op_for(first).candidate_tactics(ops.gpu, first, ops.dtype, rows)
        tolerance = 0.05 if first.output_format else 0.015
        return Contest(site, rows, tactics, runs[0], prepare_check, tolerance, [workload])

    def _expert_contests(self) -> Iterator[Contest]:
        """Both of the experts' layers run each time."""
        ops, blocks = self.ops, self._model.blocks
        mixtures = [(b.router, b.mlp_in, b.mlp_out) for b in blocks if b.router]
        for rows in _up_to(self._capacity.max_num_tokens, _EXPERT_ROWS) if mixtures else ():
            router, *linears = mixtures[0]
            x = linear_input(ops, router.gate, rows)
            runs = [partial(ops.experts, x, *each) for each in mixtures]

            prepare_check = partial(self._check_experts, x, *mixtures[0])
            for linear in linears:
                tactics = experts_op.candidate_tactics(
                    ops.gpu, linear, ops.dtype, rows * router.top_k
                )
                site, workload = experts_op.site_of(linear, ops.dtype), partial(_all_of, runs)
                yield Contest(site, rows, tactics, runs[0], prepare_check, 0.05, [workload])

    def _check_experts(
        self, x: Activations, router: Router, mlp_in: Linear, mlp_out: Linear
    ) -> Callable[[], float]:
        """On one routing, since a near tie could otherwise send a token to other experts."""
        ops = self.ops
        operands = (x, *ops.choose_experts(x, router), router, mlp_in, mlp_out)
        wanted = ReferenceOps(ops.device, ops.dtype).apply_experts(*operands)
        return lambda: relative_error(ops.apply_experts(*operands), wanted)

    def _attention_contests(self) -> Iterator[Contest]:
        if not self._layers:
            return
        ops, capacity, layer = self.ops, self._capacity, self._layers[0]
        longest = min(capacity.max_seq_len, _LONG_CONTEXT) - 1
        rows = [(min(start, longest), 1) for start in (0, 63, 64, 700)]
        rows += [(0, min(150, longest)), (longest // 100, min(40, longest // 2))]
        shape = (len(layer.cache), 2048 // capacity.page_size + 8, *layer.cache.shape[2:])
        small = replace(layer, cache=layer.cache.new_zeros(shape))
        trial = AttentionTrial(ops, small, rows, StepSize(256, len(rows), True))
        tolerance = 0.06 if layer.output_format else 0.03

        def prepare_check() -> Callable[[], float]:
            fill_cache(small)
            wanted, _ = trial.reference()
            return lambda: relative_error(trial.run(), wanted)

        checks = (trial.run, prepare_check, tolerance)
        for count in _up_to(self._max_rows, _DECODE_ROWS):
            stage = self._whole_step if count <= 16 else self._decodes
            workloads = [partial(stage, count, n) for n in (_SHORT_CONTEXT, _LONG_CONTEXT)]
            tactics = attention_op.decode_candidates(ops.gpu, layer, ops.dtype, count)
            site = attention_op.site_of("decode", layer, ops.dtype)
            yield Contest(site, count, tactics, *checks, list(workloads))
        for count in _up_to(min(capacity.max_num_tokens, longest // 2), _PROMPT_ROWS):
            shapes = [[(0, n)] * (count // n) for n in {min(count, n) for n in (128, 1024, 2048)}]
            shapes.append([(min(count, longest - count), count)])
            workloads = [partial(self._attend, shape, True) for shape in shapes]
            tactics = attention_op.prompt_candidates(ops.gpu, layer, ops.dtype, count)
            site = attention_op.site_of("prompt", layer, ops.dtype)
            yield Contest(site, count, tactics, *checks, list(workloads))

    def _contexts(self, count: int, mean: int) -> list[int]:
        """Lengths spread around `mean`, or around less when the cache cannot hold that much."""
        capacity = self._capacity
        room = (self._num_pages // count - 1) * capacity.page_size
        mean = min(mean, room, capacity.max_seq_len * 3 // 4 - 1)
        return [int(mean * (1 + (2 * i + 1 - count) / count / 3)) for i in range(count)]

    def _decodes(self, count: int, context: int) -> Work:
        return self._attend([(start, 1) for start in self._contexts(count, context)], False)

    def _attend(self, rows: list[tuple[int, int]], has_prompts: bool) -> Work:
        size = StepSize(sum(length for _, length in rows), len(rows), has_prompts)
        layers = self._layers[:3]
        trial = AttentionTrial(self.ops, layers[0], rows, size)
        batch = trial.batch()
        return _all_of([partial(self.ops.attention, trial.qkv, layer, batch) for layer in layers])

    def _whole_step(self, count: int, context: int) -> Work:
        runner = self._runner
        starts, slots = np.array(self._contexts(count, context), np.int32), np.arange(count)
        pages = starts // self._capacity.page_size + 1
        firsts = torch.from_numpy(np.cumsum(pages) - pages)[:, None]
        runner.tables.pages[:count, : pages.max()] = firsts + torch.arange(pages.max())
        ones = np.ones(count, np.int32)
        plan = Plan(slots.astype(np.int32), starts, ones, ones > 0, ones, ones[:0], [])
        step = runner.stage(plan, StepSize(count, count, False))
        return partial(runner.trunk, self._model, step)


def _all_of(works: list[partial]) -> Work:
    def run() -> None:
        for work in works:
            work()

    return run


def _up_to(most: int, sizes: tuple[int, ...]) -> list[int]:
    return sorted({min(size, most) for size in sizes})


def _without_repeats(winners: dict[int, Tactic]) -> list[tuple[int, Tactic]]:
    entries = sorted(winners.items())
    following = [tactic for _, tactic in entries[1:]] + [None]
    return [entry for entry, after in zip(entries, following, strict=True) if entry[1] != after]


def _graph_ms(graphs: Graphs, work: Work) -> float:
    graphs.capture(0, work)
    once = graphs.time_ms(0, 1)
    return once if once > _SAMPLE_MS / 2 else graphs.time_ms(0, int(_SAMPLE_MS / once))
