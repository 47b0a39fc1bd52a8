"""What windows and states leave of prefix reuse. `test_properties` checks that it stays correct."""

import pytest

from stoker.core.request import Beams, Request, Sampler
from tests.support.fake_worker import Transcript, fake_engine, plain_output

SYSTEM = [1, 2, 3, 4, 5] * 6
KINDS = pytest.mark.parametrize("kind", [{"window": (6, 0, 40)}, {"num_snapshots": 12}], ids=str)


def cached_counts(engine, prompts):
    counts = []
    for prompt in prompts:
        transcript = Transcript(engine).run([request := Request(0, prompt, 3)])
        assert transcript.result(0) == plain_output(request, 64)
        counts.append(transcript.finishes[0].num_cached_tokens)
    return counts


def test_a_prefix_whose_window_was_evicted_is_computed_once_more():
    engine, _ = fake_engine(num_pages=64, max_batch_size=1, max_num_tokens=4, window=(6, 0, 2))
    prompts = [[*SYSTEM, 7], [*SYSTEM, 8], [9] * 50, [*SYSTEM, 9], [*SYSTEM, 10]]
    assert cached_counts(engine, prompts) == [0, 28, 0, 0, 28]


def test_a_state_is_saved_where_prompts_part():
    engine, _ = fake_engine(num_pages=64, num_snapshots=12)
    prompts = [SYSTEM + [token] * 9 for token in (7, 7, 8, 9)]
    assert cached_counts(engine, prompts) == [0, 36, 0, 28]


@KINDS
def test_the_next_turn_begins_where_the_last_ended(kind):
    engine, _ = fake_engine(**kind)
    output, _ = Transcript(engine).run([Request(0, SYSTEM, 20)]).result(0)
    assert cached_counts(engine, [SYSTEM + output + [3]]) == [48]


@KINDS
@pytest.mark.parametrize("reuse", [True, False])
def test_a_beam_still_computes_one_token_a_round(kind, reuse):
    requests = [
        Request(i, SYSTEM, 12, Sampler(seed=i), beams=Beams(1, 3, 1.0, False)) for i in (1, 2, 3)
    ]
    engine, worker = fake_engine(num_pages=64, reuse=reuse, **kind)
    assert (
        Transcript(engine).run(requests).tokens == Transcript(fake_engine()[0]).run(requests).tokens
    )
    assert sum(worker.step_sizes) == 30 + 3 * 11


def run_counted(requests, **settings):
    limits = {"num_pages": 4000, "max_batch_size": 64, "max_num_tokens": 64, "max_seq_len": 256}
    engine, worker = fake_engine(**limits, **settings)
    transcript = Transcript(engine).run(requests)
    assert all(transcript.result(each.id) == plain_output(each, 256) for each in requests)
    return max(len(plan.slots) for plan in worker.plans), engine.stats().total_pauses


@pytest.mark.parametrize("policy", ["max_utilization", "guaranteed_no_evict"])
def test_a_pool_of_four_windows_runs_four_long_sequences_or_many_short_ones(policy):
    settings = {"window": (32, 0, 27), "policy": policy, "reuse": False}  # 9 pages for each.
    long = [Request(i, [i] * 100, 60) for i in range(12)]
    short = [Request(i, [i] * 2, 6) for i in range(12)]
    assert run_counted(long, **settings) == (4, 0)
    assert run_counted(short, **settings) == (12, 0)


def test_sequences_that_share_a_window_are_charged_for_it_once():
    requests = [Request(i, [1] * 100 + [i], 3) for i in range(12)]
    assert run_counted(requests, window=(32, 0, 27)) == (12, 0)
