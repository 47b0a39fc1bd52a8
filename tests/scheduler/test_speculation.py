"""Draft length follows acceptance and load, with a GPU's costs."""

import random

import pytest
from msgspec import structs

from stoker.core.plan import Verdict
from stoker.core.request import Request
from stoker.core.status import Drafting
from tests.support.fake_worker import CountingWorker, Transcript, fake_engine

COSTS = {"cost": 0.08, "waiting_cost": 0.1, "rows_per_step_time": 160}


def run(num_users, answer, num_tokens=600, num_pages=4096, page_size=64, prompt_length=1):
    """Each step's drafted tokens. `answer` gives the verdict on a wish, in the step it is made."""
    drafted, tables = [], {}

    class Worker(CountingWorker):
        def __init__(self, capacity, device):
            drafting = Drafting(max_depth=6, max_size=6, max_step_tokens=256, **COSTS)
            super().__init__(structs.replace(capacity, drafting=drafting), device)

        def _run(self, plan):
            tables.update({slot: set() for slot, _ in plan.admitted})
            for slot, index, _ in plan.page_updates.tolist():
                tables[slot].add(index)
            unheard = self._outputs[0].verdicts if self._outputs else {}
            for row, slot in enumerate(plan.slots.tolist()):
                end = plan.starts[row] + plan.lengths[row]
                end += len(unheard[slot].token_ids) if slot in unheard else 0
                end += plan.wishes[row].size if row in plan.wishes else 0
                assert end < prompt_length + num_tokens and (end - 1) // page_size in tables[slot]
            output = super()._run(plan)
            output.verdicts = {wish.slot: answer(wish) for wish in plan.wishes.values()}
            drafted.append(sum(wish.size for wish in plan.wishes.values()))
            return output

    limits = {
        "max_batch_size": 256,
        "max_num_tokens": 1024,
    }
    limits["max_seq_len"] = prompt_length + num_tokens
    engine, _ = fake_engine(num_pages=num_pages, page_size=page_size, worker_class=Worker, **limits)
    requests = [Request(i, [i] * prompt_length, num_tokens) for i in range(num_users)]
    transcript = Transcript(engine).run(requests)
    assert {len(tokens) for tokens in transcript.tokens.values()} == {num_tokens}
    assert engine.stats().num_used_pages == 0
    return drafted


def hit(wish):
    return Verdict([0] * wish.depth, wish.size, False)


def miss(wish):
    return Verdict([], wish.size, True)


@pytest.mark.parametrize("seed", range(12))
def test_a_step_planned_ahead_has_pages_whatever_is_accepted(seed):
    rng = random.Random(seed)

    def answer(wish):
        num_hits = rng.choice([wish.depth, rng.randint(0, wish.depth)])
        return Verdict([0] * num_hits, wish.size, num_hits < wish.depth)

    sizes = {"num_pages": rng.choice([24, 40, 200]), "page_size": rng.choice([2, 4])}
    assert sum(run(rng.randint(1, 5), answer, rng.randint(20, 45), **sizes)) > 10


def test_drafts_that_hit_grow_to_their_limit():
    assert len(run(1, hit)) < 600 / 6.5


@pytest.mark.parametrize("answer", [miss, lambda wish: Verdict([], 0, False)])
def test_useless_drafts_leave_most_steps_overlapped(answer):
    drafted = run(1, answer)
    assert 5 < sum(map(bool, drafted)) < len(drafted) / 7


def test_drafting_resumes_when_drafts_begin_to_hit():
    assert len(run(1, lambda wish: hit(wish) if len(wish.tokens) > 200 else miss(wish))) < 330


def test_a_long_context_stops_drafts_that_would_slow_its_attention(monkeypatch):
    monkeypatch.setitem(COSTS, "context_cost", 0.02)
    drafted = run(1, hit)
    assert all(drafted[1:20]) and not any(drafted[-200:])


def test_a_dear_drafter_is_tried_and_kept_only_if_it_pays(monkeypatch):
    monkeypatch.setitem(COSTS, "cost", 0.7)
    assert len(run(1, hit)) < 600 / 5
    assert 0 < sum(run(1, miss)) < 600 / 20
    monkeypatch.setitem(COSTS, "cost", 1.0)
    assert not any(run(1, hit))


def test_a_drafter_reads_a_prompt_only_if_the_output_can_pay_for_that(monkeypatch):
    monkeypatch.setitem(COSTS, "catch_up_cost", 0.04)
    assert not any(run(1, hit, num_tokens=20, prompt_length=800))
    assert len(run(1, hit, num_tokens=200, prompt_length=800)) < 200 / 5


def test_a_full_batch_drafts_nothing():
    assert not any(run(256, hit, num_tokens=20))
