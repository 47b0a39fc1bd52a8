"""Draft length follows acceptance and load, with a GPU's costs."""

import pytest
from msgspec import structs

from stoker.core.plan import Verdict
from stoker.core.request import Request
from stoker.core.status import Drafting
from tests.support.fake_worker import CountingWorker, Transcript, fake_engine

COSTS = {"cost": 0.08, "waiting_cost": 0.1, "rows_per_step_time": 160}


def run(num_users, answer, num_tokens=600):
    """Each step's drafted tokens. `answer` gives the verdict on a wish, in the step it is made."""
    drafted = []

    class Worker(CountingWorker):
        def __init__(self, capacity, device):
            drafting = Drafting(max_depth=6, max_size=6, max_step_tokens=256, **COSTS)
            super().__init__(structs.replace(capacity, drafting=drafting), device)

        def _run(self, plan):
            assert not (self._outputs and (plan.wishes or self._outputs[0].verdicts))
            output = super()._run(plan)
            output.verdicts = {wish.slot: answer(wish) for wish in plan.wishes.values()}
            drafted.append(sum(wish.size for wish in plan.wishes.values()))
            return output

    limits = {"max_batch_size": 256, "max_num_tokens": 1024, "max_seq_len": 1024}
    engine, _ = fake_engine(num_pages=4096, page_size=64, worker_class=Worker, **limits)
    transcript = Transcript(engine).run([Request(i, [i], num_tokens) for i in range(num_users)])
    assert {len(tokens) for tokens in transcript.tokens.values()} == {num_tokens}
    assert engine.stats().num_used_pages == 0
    return drafted


def hit(wish):
    return Verdict([0] * wish.depth, wish.size, False)


def miss(wish):
    return Verdict([], wish.size, True)


def test_drafts_that_hit_grow_to_their_limit():
    assert len(run(1, hit)) < 600 / 6.5


@pytest.mark.parametrize("answer", [miss, lambda wish: Verdict([], 0, False)])
def test_useless_drafts_leave_most_steps_overlapped(answer):
    drafted = run(1, answer)
    assert 5 < sum(map(bool, drafted)) < len(drafted) / 7


def test_drafting_resumes_when_drafts_begin_to_hit():
    assert len(run(1, lambda wish: hit(wish) if len(wish.tokens) > 200 else miss(wish))) < 330


def test_a_full_batch_drafts_nothing():
    assert not any(run(256, hit, num_tokens=20))
