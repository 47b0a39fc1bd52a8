"""A worker with no model, which holds the scheduler to every rule of the `Plan` contract.

Its pages really store tokens, and what it samples is a hash of all that a row reads through its
page table. So a wrong, stale or overwritten page changes the output.
"""

import zlib
from collections import deque
from contextlib import nullcontext

import numpy as np
from msgspec import structs

from stoker.core.config import EngineConfig, KvCacheConfig, SchedulerConfig
from stoker.core.plan import LAST_SAMPLED, StepOutput
from stoker.core.request import Request
from stoker.core.scores import Score, Scores
from stoker.core.status import Capacity, EngineInfo, ModelCost, Windows
from stoker.engine.loop import Engine

VOCAB_SIZE = 12


def next_token(context, request):
    return zlib.crc32(repr((context, len(request.prompt_ids), request.sampler.seed)).encode()) % (
        VOCAB_SIZE
    )


def plain_output(request, max_seq_len):
    """The new tokens and finish reason of a request that runs with no scheduler at all."""
    tokens = request.prompt_ids + request.output_ids
    start = len(tokens)
    max_tokens = max_seq_len if request.max_tokens is None else request.max_tokens
    while len(tokens) < min(max_seq_len, len(request.prompt_ids) + max_tokens):
        tokens.append(next_token(tokens, request))
        if tokens[-1] in request.stop_ids:
            return tokens[start:], "stop"
    return tokens[start:], "length"


class CountingWorker:
    """Samples token 0 and only records the shape of each step, so it can run at full scale."""

    def __init__(self, capacity, device="cpu"):
        self.info = EngineInfo(
            device=device,
            device_name="fake",
            dtype="float32",
            quantization=None,
            kv_cache_dtype="float32",
            vocab_size=VOCAB_SIZE,
            model_max_seq_len=capacity.max_seq_len,
            capacity=capacity,
            cost=ModelCost(**dict.fromkeys(ModelCost.__struct_fields__, 1)),
            weight_bytes=0,
            workspace_bytes=0,
            kv_cache_bytes=0,
        )
        self.adapters = None
        self.step_sizes = []
        self.closed = False
        self._outputs = deque()

    def launch(self, plan):
        assert len(self._outputs) < 2
        self.step_sizes.append(len(plan.token_ids))
        self._outputs.append(self._run(plan))

    def collect(self):
        return self._outputs.popleft()

    def trace(self, name):
        return nullcontext()

    def close(self):
        self.closed = True

    def _run(self, plan):
        return StepOutput(np.zeros(np.count_nonzero(plan.samples), np.int32))


class FakeWorker(CountingWorker):
    def __init__(self, capacity, device="cpu"):
        super().__init__(capacity, device)
        self.plans = []
        self._cache = {}  # (page, offset): (token, the context that it was computed in)
        self._tables = {}
        self._window_cache, self._window_tables = {}, {}  # As above, but holding whole contexts.
        self._states = {}  # By slot or snapshot: the context that it has taken in.
        self._requests = {}
        self._last_sampled = {}
        self._named = deque()  # For each step in flight, the pages that each slot's row touches.

    def collect(self):
        self._named.popleft()
        return super().collect()

    def _run(self, plan):
        capacity = self.info.capacity
        self.plans.append(plan)
        slots = plan.slots.tolist()
        assert len(set(slots)) == len(slots) > 0
        assert 0 <= min(slots) <= max(slots) < capacity.max_batch_size
        assert plan.lengths.min() > 0
        assert plan.lengths.sum() == len(plan.token_ids) <= capacity.max_num_tokens
        for field in (plan.slots, plan.starts, plan.lengths, plan.token_ids, plan.page_updates):
            assert field.dtype == np.int32

        for slot, request in plan.admitted:
            assert not any(slot in step for step in self._named), "slot reused while in flight"
            self._requests[slot], self._tables[slot] = request, {}
            self._window_tables[slot] = {}
            self._last_sampled.pop(slot, None)
        for slot, index, page in plan.page_updates.tolist():
            assert 0 <= page < capacity.num_pages
            self._tables[slot][index] = page

        self._cache |= {
            (target, offset): self._cache.get((source, offset))
            for source, target in plan.page_copies
            for offset in range(capacity.page_size)
        }

        sampled, scores, written, named, contexts = [], [], {}, {}, []
        rows = np.split(plan.token_ids, plan.lengths.cumsum()[:-1])
        for slot, start, row, samples in zip(
            slots, plan.starts.tolist(), rows, plan.samples, strict=True
        ):
            new_tokens = [self._last_sampled[slot]] if row[0] == LAST_SAMPLED else row.tolist()
            assert len(new_tokens) == len(row) and min(new_tokens) >= 0
            assert start + len(row) < capacity.max_seq_len
            places = [self._place(slot, position) for position in range(start + len(row))]
            named[slot] = {page for page, _ in places}
            context = []
            for place in places[:start]:
                token, computed_after = self._cache[place]
                assert computed_after == context, "a page holds another prefix's state"
                context.append(token)
            for place, token in zip(places[start:], new_tokens, strict=True):
                written[place] = (slot, token, list(context))
                context.append(token)
            contexts.append((slot, start, context))
            if samples:
                self._last_sampled[slot] = next_token(context, self._requests[slot])
                sampled.append(self._last_sampled[slot])
                if (request := self._requests[slot]).beams:
                    gains = [-zlib.crc32(bytes([*context, i])) / 2**30 for i in range(VOCAB_SIZE)]
                    choices = [(i, gain, gain) for i, gain in enumerate(gains)]
                    scores.append(Scores(request.id, [Score(0.0, 1, [], [], choices=choices)]))

        if capacity.windows:
            self._check_windows(plan, contexts)
        if capacity.num_snapshots:
            self._check_states(plan, contexts)
        self._named.append(named)
        for place, (writer, token, context) in written.items():
            users = {s for step in self._named for s, pages in step.items() if place[0] in pages}
            assert users == {writer}, "a page is written while another sequence uses it"
            self._cache[place] = (token, context)
        return StepOutput(np.array(sampled, np.int32), scores)

    def _check_windows(self, plan, contexts):
        windows, size = self.info.capacity.windows, self.info.capacity.page_size
        cache, read, written = self._window_cache, set(), {}
        for slot, index, page in (
            [] if plan.window_updates is None else plan.window_updates.tolist()
        ):
            assert 0 <= page < windows.num_pages
            self._window_tables[slot][index] = page
        cache |= {(to, i): cache.get((at, i)) for at, to in plan.window_copies for i in range(size)}
        for slot, start, context in contexts:
            for at in range(len(context)):
                if at < windows.num_pinned or at > start - windows.size:
                    place = self._window_tables[slot][at // size], at % size
                    if at < start:
                        assert cache[place] == context[: at + 1], "a window's page was lost"
                        read.add(place)
                    else:
                        assert place not in written
                        written[place] = context[: at + 1]
        assert not read & written.keys()
        cache |= written

    def _check_states(self, plan, contexts):
        capacity, states, after_each = self.info.capacity, self._states, []
        copied = {target: states[source] for source, target in plan.state_copies}
        states |= {slot: None for slot, _ in plan.admitted} | copied
        for slot, start, context in contexts:
            assert not start or states[slot] == context[:start], "a state is of another prefix"
            states[slot] = context
            after_each += [(context[: at + 1], context) for at in range(start, len(context))]
        assert len({snapshot for _, snapshot in plan.snapshots}) == len(plan.snapshots)
        rows = np.repeat(np.arange(len(plan.slots)), plan.lengths)
        for token, snapshot in plan.snapshots:
            assert capacity.max_batch_size <= snapshot < capacity.num_states
            states[snapshot], whole = after_each[token]
            is_last = states[snapshot] == whole or len(states[snapshot]) % capacity.page_size == 0
            assert is_last or rows[token] in plan.trees

    def _place(self, slot, position):
        index, offset = divmod(position, self.info.capacity.page_size)
        return self._tables[slot][index], offset


def fake_engine(
    *,
    num_pages=32,
    page_size=4,
    max_batch_size=8,
    max_num_tokens=32,
    max_seq_len=64,
    policy="max_utilization",
    reuse=True,
    chunk=True,
    overlap=True,
    device="cpu",
    worker_class=FakeWorker,
    window=None,
    num_snapshots=0,
):
    """An engine and its worker. `window` is a size, pinned tokens, and pages beyond one window."""
    capacity = Capacity(
        num_pages=num_pages,
        page_size=page_size,
        max_batch_size=max_batch_size,
        max_num_tokens=max_num_tokens,
        max_seq_len=max_seq_len,
        num_snapshots=num_snapshots,
    )
    if window:
        size, pinned, spare = window
        count = capacity.most_window_pages(size, pinned) + spare
        count += 0 if chunk else -(-max_seq_len // page_size)
        capacity = structs.replace(
            capacity, windows=Windows(num_pages=count, size=size, num_pinned=pinned)
        )
    config = EngineConfig(
        model="fake",
        enable_chunked_prefill=chunk,
        disable_overlap_scheduler=not overlap,
        kv_cache_config=KvCacheConfig(enable_block_reuse=reuse),
        scheduler_config=SchedulerConfig(capacity_scheduler_policy=policy),
    )
    worker = worker_class(capacity, device)
    return Engine(worker, config), worker


class Transcript:
    """Steps an engine, and gathers each request's tokens and its one finish."""

    def __init__(self, engine):
        self.engine = engine
        self.tokens = {}
        self.finishes = {}
        self.num_steps = 0

    def step(self):
        deltas = self.engine.step()
        self.num_steps += 1
        for request_id, token in zip(deltas.request_ids, deltas.token_ids, strict=True):
            assert request_id not in self.finishes
            self.tokens.setdefault(request_id, []).append(token)
        for finish in deltas.finishes:
            assert finish.request_id not in self.finishes
            self.finishes[finish.request_id] = finish

    def run(self, requests=(), until=None, max_steps=20_000):
        """Submit `requests`, then step until the engine is idle or request `until` has finished."""
        self.engine.submit(requests)
        while self.engine.has_work and until not in self.finishes:
            assert self.num_steps < max_steps, "the engine is stuck"
            self.step()
        return self

    def result(self, request_id):
        return self.tokens.get(request_id, []), self.finishes[request_id].reason


def assert_at_rest(engine):
    """Nothing is held, and every slot and a whole context can be used again."""
    stats, capacity = engine.stats(), engine.info.capacity
    assert (stats.num_waiting, stats.num_running, stats.num_used_pages) == (0, 0, 0)
    longest = Request(-1, [5] * (capacity.max_seq_len - 2))
    assert Transcript(engine).run([longest]).result(-1) == plain_output(
        longest, capacity.max_seq_len
    )
    num_requests = min(capacity.max_batch_size, *(pool.num_pages for pool in capacity.pools))
    engine.submit([Request(index, [7], max_tokens=1) for index in range(num_requests)])
    while not (deltas := engine.step()).finishes:
        pass
    assert len(deltas.finishes) == num_requests
