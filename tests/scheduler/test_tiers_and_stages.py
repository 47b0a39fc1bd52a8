"""Random traffic with a host tier, a pipeline, or states and drafts gives the plain tokens."""

import random
from collections import Counter

import pytest
from msgspec import structs

from stoker.core.layout import Layout
from stoker.core.plan import LAST_SAMPLED, Verdict
from stoker.core.request import Beams, Request
from stoker.core.status import Drafting
from stoker.worker.verification import Draft, with_drafts
from tests.scheduler.test_properties import POLICIES, draw_request
from tests.support.fake_worker import (
    FakeWorker,
    Transcript,
    assert_at_rest,
    fake_engine,
    next_token,
    plain_output,
)


def worker_with(num_host_pages=0, num_stages=1, is_slow=lambda: False, **more_capacity):
    class Worker(FakeWorker):
        def __init__(self, capacity, *more, **named):
            capacity = structs.replace(capacity, num_host_pages=num_host_pages, **more_capacity)
            super().__init__(capacity, *more, **named)
            self.info = structs.replace(self.info, layout=Layout(pp_size=num_stages))
            self.is_loading_pages, self.host, self.depths = is_slow, {}, Counter()

        def launch(self, plan):
            num_in_flight = len(self._outputs)
            self.depths[num_in_flight + 1] += 1
            assert num_in_flight < max(num_stages, 2)
            if num_stages > 1:  # The host fills in a decode's token, so it must have come.
                decodes = plan.slots[plan.token_ids[plan.lengths.cumsum() - 1] == LAST_SAMPLED]
                for other in self.plans[len(self.plans) - num_in_flight :]:
                    assert set(decodes).isdisjoint(other.slots[other.samples])
            offsets = range(self.info.capacity.page_size)
            for is_load, page, place in plan.host_copies:
                assert 0 <= place < num_host_pages
                if is_load:
                    self._cache |= {(page, i): self.host[place][i] for i in offsets}
                else:
                    self.host[place] = [self._cache.get((page, i)) for i in offsets]
            self._outputs.append(self._run(plan))

    return Worker


def with_chains(kind, rng):
    """Its drafts are right up to a random place. Only a sequence's state hears of the rest."""

    class Worker(kind):
        def _run(self, plan):
            kept, guessed, verdicts = {}, {}, {}
            for row, wish in plan.wishes.items():
                tokens, request = list(wish.tokens), self._requests[wish.slot]
                plan.token_ids[row], length = tokens[-1], len(tokens)
                num_drafted = rng.choice([wish.size, rng.randint(0, wish.size)])
                for _ in range((num_hits := rng.randint(0, num_drafted)) + 1):
                    tokens.append(next_token(tokens, request))
                kept[row] = tokens[length:]
                guessed[row] = Draft.chain(kept[row][:-1] + [99] * (num_drafted - num_hits))
                verdicts[wish.slot] = Verdict(kept[row][1:], num_drafted, num_hits < num_drafted)
            output = super()._run(with_drafts(plan, guessed))
            for row, tokens in kept.items():
                output.token_ids[row] = tokens[0]
                self._last_sampled[plan.slots[row]] = tokens[-1]
            output.verdicts = verdicts
            return output

    return Worker


def free_drafting(max_step_tokens):
    costs = {"cost": 0, "waiting_cost": 0, "rows_per_step_time": 999}
    return Drafting(max_depth=5, max_size=5, max_step_tokens=max_step_tokens, **costs)


def worker_with_states(rng, num_stages=1):
    drafting = free_drafting(rng.choice([1, 12]))
    states = {"num_snapshots": rng.choice([1, 3, 9]), "num_host_snapshots": rng.choice([1, 4, 99])}
    kind = worker_with(rng.choice([9, 200]), num_stages, drafting=drafting, **states)
    return with_chains(kind, rng)


@pytest.mark.parametrize("has_states", [False, True])
@pytest.mark.parametrize("policy", POLICIES)
def test_random_traffic(policy, has_states):
    num_restored = num_accepted = 0
    for seed in range(12):
        rng = random.Random(seed)
        size, stages = rng.choice([1, 2, 4]), rng.choice([1, 1, 2, 4])
        kind = worker_with(rng.choice([1, 9, 200]), stages, lambda rng=rng: rng.random() < 0.6)
        kind = worker_with_states(rng, stages) if has_states else kind
        limits = {"max_seq_len": 40, "max_num_tokens": rng.choice([8, 40]), "page_size": size}
        pages = int(40 // size * rng.choice([1, 2]))
        engine, _ = fake_engine(**limits, num_pages=pages, policy=policy, worker_class=kind)
        stems = [rng.choices(range(12), k=40) for _ in range(4)]
        requests = [draw_request(rng, index, stems, 40) for index in range(20)]
        transcript = Transcript(engine)
        for request in requests:
            engine.submit([request])
            if rng.random() < 0.2:  # Forks copy pages in the steps that load others.
                beams = Beams(100 + request.id, 2, 1.0, False)
                engine.submit([Request(beams.search_id, request.prompt_ids[:9], 5, beams=beams)])
            for _ in range(rng.choice([0, 1, 9])):
                transcript.step()
        transcript.run(max_steps=2000)
        for request in requests:
            assert transcript.result(request.id) == plain_output(request, 40), seed
        num_restored += engine.stats().total_restored_tokens
        num_accepted += engine.stats().total_accepted_tokens
        assert_at_rest(engine)
    assert num_restored > 50 and (num_accepted > 100) == has_states


def test_the_next_turn_begins_from_a_state_that_a_draft_passed():
    engine, _ = fake_engine(worker_class=worker_with_states(random.Random(0)))
    for first in range(6):
        output, _ = Transcript(engine).run([Request(0, [first] * 5, 21)]).result(0)
        transcript = Transcript(engine).run([turn := Request(0, [first] * 5 + output, 3)])
        assert transcript.result(0) == plain_output(turn, 64)
        assert transcript.finishes[0].num_cached_tokens == 24
    assert engine.stats().total_accepted_tokens > 20


def test_others_decode_while_a_prefix_comes_back():
    is_loading = [True]
    kind = worker_with(64, is_slow=lambda: is_loading[0] and loads())
    engine, worker = fake_engine(num_pages=16, worker_class=kind)

    def loads():
        return any(copy.is_load for plan in worker.plans for copy in plan.host_copies)

    transcript = Transcript(engine).run([Request(0, [1] * 33, 1)])
    transcript.run([Request(1, [2] * 60, 1)])  # Which evicts all of the first.
    engine.submit([Request(2, [3], 14)])
    transcript.step()
    engine.submit([Request(3, [1] * 33, 1)])
    for _ in range(8):
        transcript.step()
    assert loads() and len(transcript.tokens[2]) == 8 and 3 not in transcript.tokens
    is_loading[0] = False
    assert transcript.run().finishes[3].num_cached_tokens == 32


def test_a_pipeline_gives_every_stage_an_equal_step():
    engine, worker = fake_engine(num_pages=128, worker_class=worker_with(num_stages=4))
    Transcript(engine).run([Request(index, [index], 50) for index in range(8)])
    assert worker.depths[4] > 0.95 * len(worker.plans)
    assert {len(plan.slots) for plan in worker.plans[1:-8]} == {2}


def test_drafts_leave_a_pipeline_full():
    kind = with_chains(worker_with(num_stages=4, drafting=free_drafting(64)), random.Random(0))
    engine, worker = fake_engine(num_pages=128, worker_class=kind)
    requests = [Request(index, [index], 50) for index in range(8)]
    transcript = Transcript(engine).run(requests)
    assert [transcript.result(x.id) for x in requests] == [plain_output(x, 64) for x in requests]
    assert engine.stats().total_accepted_tokens > 150
    assert worker.depths[4] > 0.8 * len(worker.plans)
